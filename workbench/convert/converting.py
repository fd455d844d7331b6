"""Convert a checkpoint or a live graph to GGUF, without calibration."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.shards import Pending
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer, stop_ids
from workbench.convert.contents import TYPES, GgufContents, copied_keys
from workbench.convert.metadata import COPIED, general_keys
from workbench.convert.template import template_contents
from workbench.convert.vocabulary import tokenizer_keys
from workbench.core.errors import InputError, check_choice, naming, warn
from workbench.core.files import StrPath, check_output
from workbench.families.plan import GgufPlan
from workbench.families.registry import file_plan, graph_plan
from workbench.families.step35 import as_step35
from workbench.families.unpacked import unpacked
from workbench.ggufio import GgufFile, open_gguf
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
    template: StrPath | None = None,
) -> GgufFile:
    """Convert a checkpoint under its family's architecture, or a live graph as `step35`.

    `type` is f32, f16, bf16 or q8_0; by default the checkpoint's own, or f32. For GLM-DSA,
    `copy_indexers=False` leaves shared layers bare, and `mtp=False` drops draft layers.
    An unknown family needs a `template`: an unquantized GGUF of the same model.
    """
    if type is not None:
        check_choice("type", type := str(type).lower(), TYPES)
    if isinstance(source, Model | torch.nn.Module):
        with naming((live := as_graph(source)).origin.name):
            if template:
                raise InputError("a live graph is always written as step35, with no template")
            contents = _graph_contents(live)
            return contents.write(path, contents.plain_types(type or "f32"))
    check_output(path)  # before any download

    def check(name: str, config: Mapping[str, Any], _: int) -> None:
        with naming(name):
            file_plan(config)

    checkpoint = open_checkpoint(source, check=None if template else check)
    check_output(
        path, *checkpoint.files, checkpoint.folder, *(open_gguf(template).paths if template else ())
    )
    contents = gguf_contents(checkpoint, template, copy_indexers=copy_indexers, mtp=mtp)
    with naming(checkpoint.name):
        return contents.write(path, contents.plain_types(type or _own_type(checkpoint)))


def gguf_contents(
    checkpoint: Checkpoint, template: StrPath | None = None, **glm_options: bool
) -> GgufContents:
    """Return the keys and lazy tensors of a checkpoint's GGUF. Only a template reads weights."""
    checkpoint = unpacked(checkpoint)
    with naming(checkpoint.name):
        if template is not None:
            return template_contents(checkpoint, template)
        if checkpoint.is_gguf:
            plan = as_step35(*graph_plan(checkpoint, None))
        else:
            plan = file_plan(
                checkpoint.config, {*map(unwrapped, checkpoint.tensors)}, **glm_options
            )
        plan = plan.checked(checkpoint)
        contents = _contents(checkpoint.name, plan, checkpoint.tensor, checkpoint)
    return replace(contents, rows=partial(plan.rows, checkpoint=checkpoint))


def _graph_contents(graph: Step35) -> GgufContents:
    if graph.edits:
        raise InputError(f"its edit of {graph.edits[0][0]} is not a weight, so no GGUF can hold it")
    plan = as_step35(graph.config, GgufPlan.unchanged(graph.config.shapes()))
    return _contents(graph.origin.name, plan, graph.get_parameter, graph.origin.checkpoint)


def _contents(
    name: str, plan: GgufPlan, read: Callable[[str], Tensor], source: Checkpoint | None
) -> GgufContents:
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
    return GgufContents(keys, tensors)


def _own_type(checkpoint: Checkpoint) -> str:
    stored = max(checkpoint.tensors.values(), key=lambda info: info.nbytes).dtype.lower()
    return stored if stored in TYPES else "f32"
