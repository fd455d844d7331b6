"""Save a running model as a checkpoint folder, in the names and layout that it came with."""

from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints import shards
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.shards import check_dtype, pending_tensors, write_folder
from workbench.checkpoints.tensors import TensorSource
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.core.errors import InputError
from workbench.core.files import StrPath, atomic_folder
from workbench.graph.step35 import Step35
from workbench.models.backend import Backend

_SHARD_BYTES = 2_000_000_000


def save_like(checkpoint: Checkpoint, model: TensorSource, folder: StrPath, dtype: str) -> None:
    """Save in a checkpoint's layout, and copy what the model lacks, such as a vision tower."""

    def make(name: str, _: torch.dtype) -> Tensor:
        is_held = name in model.tensors or name in model.aliases
        return (model if is_held else checkpoint).tensor(name)

    tensors = pending_tensors(checkpoint, check_dtype(dtype), make)
    write_folder(
        folder, shards.split_by_size(tensors, _SHARD_BYTES), checkpoint.files_to_pack(), dtype
    )


def save_graph(graph: Step35, model: TensorSource, folder: StrPath, dtype: str) -> None:
    origin = graph.origin
    if origin.checkpoint is None or origin.checkpoint.keys:
        raise InputError(f"{model.name}: a graph saves only if it came from a checkpoint folder")
    if graph.edits or graph.config != origin.config:
        raise InputError(f"{model.name}: only its weights can be saved, not its edits or config")
    save_like(origin.checkpoint, model, folder, dtype)


def save_module(backend: Backend, tokenizer: Any, folder: StrPath, dtype: str) -> None:
    """Save with transformers' own writer, for a module that came from GGUF or from no file."""
    cast = {n: p.detach().to(check_dtype(dtype)) for n, p in backend.module.named_parameters()}
    module = backend.module_with(cast)
    needed = sum(tensor.nbytes for tensor in cast.values())
    with atomic_folder(folder, needs_bytes=needed) as staging, transformers_errors(str(folder)):
        module.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
