"""Choose the conversion that a model needs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.settings import Settings
from workbench.checkpoints.shards import Pending
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer
from workbench.convert.contents import TYPES, Contents
from workbench.convert.vocabulary import tokenizer_keys
from workbench.core.errors import InputError, check_choice, naming, warn
from workbench.core.files import StrPath
from workbench.ggufio import GgufFile
from workbench.graph.architectures import glm
from workbench.graph.architectures.llama import LLAMA
from workbench.graph.architectures.plan import Plan
from workbench.graph.architectures.step35 import as_step35
from workbench.graph.load import MODEL_TYPES, graph_plan
from workbench.graph.origin import Source
from workbench.graph.step35 import Step35
from workbench.models.load import ModelSource, as_graph
from workbench.models.model import Model


def to_gguf(
    source: ModelSource,
    path: StrPath,
    type: str | None = None,
    *,
    copy_indexers: bool = False,
    mtp: bool = True,
    architecture: str | None = None,
) -> GgufFile:
    """Convert GLM-DSA, or a checkpoint or live model that runs on the Step35 graph.

    `type` is f32, f16, bf16 or q8_0; by default the checkpoint's own, or f32. For GLM-DSA,
    `copy_indexers` fills shared layers for builds that need it, and `mtp=False` drops draft layers.
    `architecture="step35"` writes a Llama as the graph sees it.
    """
    if type is not None:
        check_choice("type", type := type.lower(), TYPES)
    if isinstance(source, Model | torch.nn.Module):
        with naming((live := as_graph(source)).origin.name):
            contents = _graph_contents(live)
            return contents.write(path, contents.plain_types(type or "f32"))
    checkpoint = open_checkpoint(source)
    if Path(path).resolve() in [file.resolve() for file in checkpoint.files]:
        raise InputError(f"{path}: is the checkpoint being read; write somewhere else")
    with naming(checkpoint.name):
        kind, settings = checkpoint.config.get("model_type"), Settings(checkpoint.config)
        if kind == glm.MODEL_TYPE:
            plan = glm.glm_plan(settings, checkpoint.tensors, copy_indexers=copy_indexers, mtp=mtp)
        elif kind == "llama" and architecture != "step35":
            plan = LLAMA.plan(settings, checkpoint.tensors)
        elif kind is None or kind in MODEL_TYPES:
            plan = as_step35(*graph_plan(checkpoint, None))
        else:
            known = ", ".join([glm.MODEL_TYPE, *MODEL_TYPES])
            raise InputError(f"model_type {kind!r} cannot be converted, only {known}")
        check_choice("architecture", architecture or plan.architecture, [plan.architecture])
        tokenizer = load_tokenizer(checkpoint) if has_tokenizer(checkpoint) else None
        contents = _contents(
            checkpoint.name, plan.checked(checkpoint), checkpoint.tensor, tokenizer
        )
        return contents.write(path, contents.plain_types(type or _own_type(checkpoint)))


def _graph_contents(graph: Step35) -> Contents:
    if graph.edits:
        raise InputError(f"its edit of {graph.edits[0][0]} is not a weight, so no GGUF can hold it")
    shapes = graph.config.shapes()
    plan = as_step35(graph.config, Plan(shapes, {name: Source(name) for name in shapes}))
    tokenizer = graph.tokenizer if graph.origin.load_tokenizer else None
    return _contents(graph.origin.name, plan, graph.get_parameter, tokenizer)


def _contents(name: str, plan: Plan, read: Callable[[str], Any], tokenizer: Any) -> Contents:
    keys: dict[str, Any] = {"general.architecture": plan.architecture}
    keys |= {f"{plan.architecture}.{key}": value for key, value in plan.keys.items()}
    if tokenizer is None:
        warn(f"{name}: has no tokenizer, so llama.cpp will take only token ids")
        keys["tokenizer.ggml.model"] = "none"
    elif plan.architecture == glm.ARCHITECTURE:
        keys |= tokenizer_keys(tokenizer, plan.keys["vocab_size"], named=glm.TOKENS, prefer="glm4")
    else:
        keys |= tokenizer_keys(tokenizer, plan.keys["vocab_size"])
    tensors = {
        name: Pending(name, shape, torch.float32, partial(plan.pieces, name, read))
        for name, shape in plan.shapes.items()
    }
    return Contents(keys, tensors)


def _own_type(checkpoint: Checkpoint) -> str:
    stored = max(checkpoint.tensors.values(), key=lambda info: info.nbytes).dtype.lower()
    return stored if stored in TYPES else "f32"
