"""Choose the conversion that a model needs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.config import check_rope
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.settings import Settings
from workbench.checkpoints.shards import Pending
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer, stop_ids
from workbench.convert.contents import TYPES, Contents, Rows, copied_keys
from workbench.convert.metadata import COPIED, general_keys
from workbench.convert.template import template_contents
from workbench.convert.vocabulary import tokenizer_keys
from workbench.core.errors import InputError, check_choice, naming, warn
from workbench.core.files import StrPath, check_output
from workbench.ggufio import GgufFile, open_gguf
from workbench.graph.architectures import glm
from workbench.graph.architectures.families import FAMILIES, unpacked
from workbench.graph.architectures.plan import Plan
from workbench.graph.architectures.step35 import as_step35
from workbench.graph.load import graph_plan, hub_plan
from workbench.graph.origin import Source
from workbench.graph.step35 import Step35
from workbench.models.load import ModelSource, as_graph
from workbench.models.model import Model


def to_gguf(
    source: ModelSource,
    path: StrPath,
    type: str | None = None,
    *,
    copy_indexers: bool = True,
    mtp: bool = True,
    architecture: str | None = None,
    template: StrPath | None = None,
) -> GgufFile:
    """Convert a checkpoint under its family's architecture, or a live graph as `step35`.

    `type` is f32, f16, bf16 or q8_0; by default the checkpoint's own, or f32. For GLM-DSA,
    `copy_indexers=False` leaves shared layers bare, and `mtp=False` drops draft layers.
    `architecture="step35"` writes Llama or GraniteMoE as the graph sees it. Any other family needs
    a `template`: an unquantized GGUF of the same model.
    """
    if type is not None:
        check_choice("type", type := str(type).lower(), TYPES)
    if isinstance(source, Model | torch.nn.Module):
        with naming((live := as_graph(source)).origin.name):
            if template or architecture not in (None, "step35"):
                raise InputError("a live graph is always written as step35, with no template")
            contents = _graph_contents(live)
            return contents.write(path, contents.plain_types(type or "f32"))
    check_output(path)  # before any download

    def check(name: str, config: Mapping[str, Any], _: int) -> None:
        with naming(name):
            file_plan(config, None, architecture)

    checkpoint = open_checkpoint(source, check=None if template else check)
    check_output(
        path, *checkpoint.files, checkpoint.folder, *(open_gguf(template).paths if template else ())
    )
    contents = gguf_contents(
        checkpoint, template, architecture=architecture, copy_indexers=copy_indexers, mtp=mtp
    )
    with naming(checkpoint.name):
        return contents.write(path, contents.plain_types(type or _own_type(checkpoint)))


def gguf_contents(
    checkpoint: Checkpoint,
    template: StrPath | None = None,
    *,
    architecture: str | None = None,
    **glm_options: bool,
) -> Contents:
    """The keys and lazy tensors of a checkpoint's GGUF. Reads weights only to check a template."""
    checkpoint = unpacked(checkpoint)
    with naming(checkpoint.name):
        if template is not None:
            contents = template_contents(checkpoint, template)
        else:
            contents = _checkpoint_contents(checkpoint, architecture, glm_options)
        written = contents.keys["general.architecture"]
        check_choice("architecture", architecture or written, [written])
    return contents


def file_plan(
    config: Mapping[str, Any],
    stored: Collection[str] | None = None,
    architecture: str | None = None,
    **glm_options: bool,
) -> Plan:
    """Without the `stored` names, this refuses all that a config alone can show."""
    kind = Settings(config).get("model_type", str, None)
    check_rope(config)
    if kind in (None, "step3p5") or architecture == "step35":
        return as_step35(*hub_plan(config, stored))
    if kind not in FAMILIES:
        raise InputError(
            f"model_type {kind!r} cannot be converted without --template, an unquantized GGUF of "
            f"it from llama.cpp's converter; those that can are {', '.join(FAMILIES)}, step3p5"
        )
    if FAMILIES[kind] is glm:
        return glm.plan(Settings(config), stored, **glm_options)
    return FAMILIES[kind].plan(Settings(config), stored)


def _checkpoint_contents(
    checkpoint: Checkpoint, architecture: str | None, glm_options: Mapping[str, bool]
) -> Contents:
    if checkpoint.is_gguf:
        plan = as_step35(*graph_plan(checkpoint, None))
    else:
        plan = file_plan(
            checkpoint.config, {*map(unwrapped, checkpoint.tensors)}, architecture, **glm_options
        )
    contents = _contents(
        checkpoint.name, plan := plan.checked(checkpoint), checkpoint.tensor, checkpoint
    )
    return replace(contents, rows=partial(_rows, checkpoint, plan))


def _graph_contents(graph: Step35) -> Contents:
    if graph.edits:
        raise InputError(f"its edit of {graph.edits[0][0]} is not a weight, so no GGUF can hold it")
    shapes = graph.config.shapes()
    plan = as_step35(graph.config, Plan(shapes, {name: Source(name) for name in shapes}))
    return _contents(graph.origin.name, plan, graph.get_parameter, graph.origin.checkpoint)


def _contents(
    name: str, plan: Plan, read: Callable[[str], Tensor], source: Checkpoint | None
) -> Contents:
    files = source.shareable_files() if source and not source.keys else {}
    keys = {
        "general.architecture": plan.architecture,
        **general_keys(name, plan, files),
        **{f"{plan.architecture}.{key}": value for key, value in plan.keys.items()},
    }
    if source and source.keys:
        copied = copied_keys(source).items()
        keys |= {key: value for key, value in copied if key.startswith((*COPIED, "tokenizer."))}
    elif source and has_tokenizer(source):
        tokenizer = load_tokenizer(source, files)
        keys |= tokenizer_keys(tokenizer, stop_ids(source, tokenizer, files), plan)
    if keys.setdefault("tokenizer.ggml.model", "none") == "none":
        warn(f"{name}: has no tokenizer, so llama.cpp will take only token ids")
    tensors = {
        name: Pending(name, shape, torch.float32, partial(plan.pieces, name, read))
        for name, shape in plan.shapes.items()
    }
    return Contents(keys, tensors)


def _rows(checkpoint: Checkpoint, plan: Plan, name: str) -> list[Rows]:
    source, shape = plan.sources.get(name), plan.shapes[name]
    if source is None or len(shape) == 1 or (source.groups and source.transposed):
        return []
    stacked = len(shape) == 3 and not (source.experts or source.groups)
    matrices = (
        [f"{source.name}.expert_{n}" for n in range(shape[0])] if stacked else [*source.names()]
    )
    numbers = torch.arange(checkpoint.matrices[matrices[0]].shape[0])[:, None]
    rows = replace(source, scale=1.0, transposed=False).convert(numbers).flatten()
    return [Rows(matrix, rows, source.scale) for matrix in matrices]


def _own_type(checkpoint: Checkpoint) -> str:
    stored = max(checkpoint.tensors.values(), key=lambda info: info.nbytes).dtype.lower()
    return stored if stored in TYPES else "f32"
