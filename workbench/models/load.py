"""From what the user gave to a model that can run."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.checkpoint import Checkpoint, embedding_and_head
from workbench.checkpoints.open import SafetensorsCheckpoint, open_checkpoint
from workbench.checkpoints.tensors import Catalog, TensorInfo
from workbench.checkpoints.tokenizers import load_tokenizer, stop_ids, transformers_errors
from workbench.checkpoints.wbk import WbkFile, restore
from workbench.core.errors import InputError, naming
from workbench.core.files import StrPath
from workbench.core.memory import Allowance
from workbench.core.sizes import Size
from workbench.families.registry import hub_plan, unpacked
from workbench.graph.step35 import Step35
from workbench.models.graph_loading import build, load
from workbench.models.model import Model
from workbench.models.paging import Pager, reading_bytes
from workbench.models.read_back import read_back
from workbench.models.scorer import scoring_bytes
from workbench.models.transformers_loading import (
    NotCausalError,
    load_foreign_gguf,
    load_module,
    skeleton,
)
from workbench.models.windows import window_length

ModelSource = StrPath | Checkpoint | Model | torch.nn.Module


def load_model(source: ModelSource) -> Model:
    """Load a checkpoint that has a config and a tokenizer. Takes 4 bytes of memory a weight.

    A Step35 checkpoint, or a graph from `workbench.step35.load`, runs on that graph.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, torch.nn.Module):
        return on_graph(source)
    checkpoint = unpacked(
        open_checkpoint(source, check=lambda name, config, _: _check_fits(implied_by(name, config)))
    )
    if checkpoint.is_step35:
        return on_graph(checkpoint)
    if checkpoint.is_gguf:
        _check_fits(checkpoint)
        module, bits = load_foreign_gguf(checkpoint), checkpoint.bits_per_weight
        stops = stop_ids(checkpoint, tokenizer := load_tokenizer(checkpoint))
        return _causal(Model(module, tokenizer, checkpoint.name, stored_bits=bits, stops=stops))
    return _causal(_through_transformers(checkpoint, lazy=False))


def load_paged(checkpoint: Checkpoint, device: torch.device) -> Model:
    """Load a model of any size: its matrices stay on disk, but for those it is told to `keep`."""
    if (checkpoint := unpacked(checkpoint)).is_step35:
        model = on_graph(build(checkpoint, None, torch.float32, "cpu", lazy=True))
    elif checkpoint.is_gguf:  # transformers' own reader takes a file whole
        return load_model(checkpoint).on(device)
    else:
        model = _through_transformers(checkpoint, lazy=True)
    return _causal(model.paged(Pager(checkpoint, model.names, device)))


def load_within(
    sources: Sequence[ModelSource],
    memory: Size | None,
    device: torch.device,
    window: int | None = None,
    share: float = 1,
) -> list[Model]:
    """Load models to run side by side. Each keeps what `memory` holds, up to a `share` of it.

    A GGUF that cannot be paged alone is read back through the last checkpoint among them.
    """
    allowance, cpu = Allowance(memory), torch.device("cpu")
    opened = {
        number: open_checkpoint(source, check=lambda name, config, _: implied_by(name, config))
        for number, source in enumerate(sources)
        if not isinstance(source, Model | torch.nn.Module)
    }
    wanted = sum(4 * checkpoint.parameters for checkpoint in opened.values())
    for number, checkpoint in opened.items():
        if isinstance(checkpoint, WbkFile) and (share < 1 or allowance.room(0) < 2 * wanted):
            opened[number] = _Decoded(checkpoint)
    given = [
        s.conversion.stored if isinstance(s, Model) else opened.get(n)
        for n, s in enumerate(sources)
    ]
    for original in [each for each in given if isinstance(each, Checkpoint) and not each.keys][-1:]:
        opened = {number: read_back(file, original, allowance) for number, file in opened.items()}
    models = [
        load_paged(opened[n], cpu) if n in opened else load_model(s) for n, s in enumerate(sources)
    ]
    if opened:
        length = min(window_length(model, window) for model in models)
        least = max(scoring_bytes(models[n], length) + reading_bytes(opened[n]) for n in opened)
        allowance.require(models[0].name, least)
    for number, checkpoint in opened.items():
        models[number] = models[number].on(device)
        kept = min(allowance.room(least, device) / wanted, share)
        models[number].keep(math.ceil(kept * 4 * checkpoint.parameters))
    return models


class _Decoded(SafetensorsCheckpoint):
    """A `.wbk` in a temporary folder, so that no matrix is decoded again for each window."""

    def __init__(self, file: WbkFile) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="workbench-")
        folder = restore(file.path, Path(self._scratch.name, "model")).folder
        super().__init__(file.name, sorted(folder.glob("*.safetensors")))


def implied_by(name: str, config: Mapping[str, Any]) -> Catalog:
    """Return the tensors that a config describes. Refuse a model that cannot run."""
    if config.get("model_type") == "step3p5":
        with naming(name):
            graph, plan = hub_plan(config, None)
        shapes, tied = dict(plan.stored_shapes()), graph.tied
    else:
        empty = skeleton(name, config)
        shapes = {key: tuple(parameter.shape) for key, parameter in empty.named_parameters()}
        tied = len(shapes) < len([*empty.named_parameters(remove_duplicate=False)])
    tensors = {
        key: TensorInfo(key, shape, "F32", 4 * math.prod(shape)) for key, shape in shapes.items()
    }
    embedding = embedding_and_head(tensors)[0]
    return Catalog(
        name, tensors, config, {"lm_head.weight": embedding} if tied and embedding else {}
    )


def _check_fits(catalog: Catalog) -> None:
    what = f"{catalog.name}, with {catalog.parameters:,} parameters as float32"
    advice = "; a Study, compress and evaluate read it a layer at a time"
    Allowance().require(what, 4 * catalog.parameters, advice)


def _through_transformers(checkpoint: Checkpoint, *, lazy: bool) -> Model:
    empty = skeleton(checkpoint.name, checkpoint.config)
    if not lazy:
        _check_fits(checkpoint)
    tokenizer, bits = load_tokenizer(checkpoint), checkpoint.bits_per_weight
    module, conversion = load_module(checkpoint, empty, lazy=lazy)
    name, stops = checkpoint.name, stop_ids(checkpoint, tokenizer)
    return Model(module, tokenizer, name, stored_bits=bits, stops=stops, conversion=conversion)


def _causal(model: Model) -> Model:
    """Refuse a decoder whose config turns its attention both ways: its score would be a sham."""
    tokens = torch.tensor([[1, 2, 3], [1, 2, 4]], device=model.device) % model.vocabulary
    with transformers_errors(model.name), model.running():
        first, second = model.backend.forward(tokens)[:, :2]
    if (first - second).abs().max() > 1e-3 * first.abs().max():
        raise NotCausalError(f"{model.name}: is not a causal language model: it reads ahead")
    return model


def as_graph(source: ModelSource) -> Step35:
    module = source.module if isinstance(source, Model) else source
    if isinstance(module, Step35):
        return module
    if isinstance(source, Model):
        raise InputError(f"{source.name}: is loaded by transformers; give its checkpoint instead")
    if isinstance(module, torch.nn.Module):
        raise InputError(
            f"a {type(module).__name__} is not on the Step35 graph; give its checkpoint, or wrap "
            "it and its tokenizer in models.Model"
        )
    return load(module)


def on_graph(source: ModelSource) -> Model:
    graph = as_graph(source)
    origin, tokenizer = graph.origin, graph.tokenizer
    stops = stop_ids(origin.checkpoint, tokenizer) if origin.checkpoint else ()
    return Model(graph, tokenizer, origin.name, stored_bits=origin.stored_bits, stops=stops)
