"""Choose the conversion that a model needs."""

from pathlib import Path

import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.convert import glm, graph
from workbench.convert.writing import TYPES, write_gguf
from workbench.core.errors import InputError, check_choice, naming
from workbench.core.files import StrPath
from workbench.ggufio import GgufFile, open_gguf
from workbench.graph.load import MODEL_TYPES
from workbench.models.load import ModelSource, as_graph
from workbench.models.model import Model


def to_gguf(
    source: ModelSource,
    path: StrPath,
    type: str | None = None,
    *,
    copy_indexers: bool = False,
    mtp: bool = True,
) -> GgufFile:
    """Convert GLM-DSA, or a checkpoint or live model that runs on the Step35 graph.

    `type` is f32, f16, bf16 or q8_0; by default the checkpoint's own, or f32. For GLM-DSA,
    `copy_indexers` fills shared layers for builds that need it, and `mtp=False` drops draft layers.
    """
    if type is not None:
        check_choice("type", type := type.lower(), TYPES)
    if isinstance(source, Model | torch.nn.Module):
        live = as_graph(source)
        with naming(live.origin.name):
            write_gguf(path, *graph.graph_contents(live), type or "f32")
        return open_gguf(path)
    checkpoint = open_checkpoint(source)
    if Path(path).resolve() in [file.resolve() for file in checkpoint.files]:
        raise InputError(f"{path}: is the checkpoint being read; write somewhere else")
    with naming(checkpoint.name):
        kind = checkpoint.config.get("model_type")
        if kind == glm.MODEL_TYPE:
            contents = glm.glm_contents(checkpoint, copy_indexers=copy_indexers, mtp=mtp)
        elif kind is None or kind in MODEL_TYPES:
            contents = graph.checkpoint_contents(checkpoint)
        else:
            known = ", ".join([glm.MODEL_TYPE, *MODEL_TYPES])
            raise InputError(f"model_type {kind!r} cannot be converted, only {known}")
        write_gguf(path, *contents, type or _own_type(checkpoint))
    return open_gguf(path)


def _own_type(checkpoint: Checkpoint) -> str:
    stored = max(checkpoint.tensors.values(), key=lambda info: info.nbytes).dtype.lower()
    return stored if stored in TYPES else "f32"
