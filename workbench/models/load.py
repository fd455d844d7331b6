"""From what the user gave to a model that can run."""

import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.graph.architectures.families import check_foreign, unpacked
from workbench.graph.load import load
from workbench.graph.step35 import Step35
from workbench.models.model import Model
from workbench.models.transformers_backend import conversion_from, load_module

ModelSource = StrPath | Checkpoint | Model | torch.nn.Module


def load_model(source: ModelSource) -> Model:
    """Load a checkpoint that has a config and a tokenizer. Takes 4 bytes of memory a weight.

    A Step35 checkpoint, or a graph from `workbench.step35.load`, runs on that graph.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, torch.nn.Module):
        return on_graph(source)
    checkpoint = unpacked(open_checkpoint(source))
    if checkpoint.is_step35:
        return on_graph(checkpoint)
    if checkpoint.is_gguf:
        check_foreign(checkpoint)
    module, tokenizer = load_module(checkpoint)
    conversion = None if checkpoint.is_gguf else conversion_from(checkpoint, module)
    bits = checkpoint.bits_per_weight
    return Model(module, tokenizer, checkpoint.name, stored_bits=bits, conversion=conversion)


def as_graph(source: ModelSource) -> Step35:
    module = source.module if isinstance(source, Model) else source
    if isinstance(module, Step35):
        return module
    if isinstance(module, torch.nn.Module):
        raise InputError(
            f"a {type(module).__name__} is not on the Step35 graph; load its checkpoint with "
            "step35.load, or wrap it and its tokenizer in models.Model"
        )
    return load(module)


def on_graph(source: ModelSource) -> Model:
    graph = as_graph(source)
    return Model(graph, graph.tokenizer, graph.origin.name, stored_bits=graph.origin.stored_bits)
