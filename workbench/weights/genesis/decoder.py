"""From a `.genesis` file to safetensors shards, one tensor at a time."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoints import genesis as layout
from workbench.checkpoints import shards
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.genesis import GenesisFile
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.shards import (
    Pending,
    Restored,
    check_dtype,
    pending_tensors,
    write_folder,
)
from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.core.errors import InputError, warn
from workbench.core.files import StrPath, as_path, check_new_folder

MAX_BLOCKS = 10_000

_PREFIX = "model.language_model"
_SECOND_SHARD_FROM, _SECOND_SHARD_TO = 48, 59


def restore(
    path: StrPath,
    folder: StrPath,
    *,
    base: StrPath | Checkpoint | None = None,
    dtype: str | None = None,
    placeholders: bool = False,
    shard_bytes: int = 2_000_000_000,
) -> Restored:
    """Write the file's matrices to a new folder.

    With a `base`, all else comes from it and transformers loads the result. `dtype` is by default
    the base's, or bfloat16. `placeholders` gives the original decoder's two zero-filled shards.
    """
    if base is not None and placeholders:
        raise InputError("give a base or placeholders, not both")
    check_new_folder(folder)
    cast, file = check_dtype(dtype), layout.read(path)
    checkpoint = None if base is None else open_checkpoint(base)
    if checkpoint:
        tensors, others = _over_base(file, checkpoint, cast)
        missing = "" if checkpoint.config else "config.json, which the base lacks too"
    else:
        cast = cast or torch.bfloat16
        zeros = _placeholders(file, cast) if placeholders else {}
        tensors = [
            Pending(entry.name, entry.shape, cast, partial(file.tensor, entry.name))
            for entry in file.entries.values()
            if entry.name not in zeros
        ] + list(zeros.values())
        others = len(zeros)
        missing = (
            "embeddings, norms, biases, config and tokenizer, which a .genesis file leaves out"
        )
    plan = _original_shards(tensors) if placeholders else shards.split_by_size(tensors, shard_bytes)
    beside = checkpoint.files_to_pack() if checkpoint else {}
    nbytes = write_folder(folder, plan, beside, dtype, index=not placeholders)
    if placeholders:
        warn(
            f"{folder}: this model is dead: its embeddings and norms are zeros, so it guesses "
            "uniformly and cannot be trained; restore with a base for one that runs"
        )
    elif missing:
        warn(
            f"{folder}: not a whole model; missing: {missing}; restore with a whole base to run it"
        )
    matrices = len(file.entries) if checkpoint else len(tensors) - others
    return Restored(as_path(folder), matrices, others, len(plan), nbytes, missing)


def _over_base(
    file: GenesisFile, base: Checkpoint, cast: torch.dtype | None
) -> tuple[list[Pending], int]:
    """Every tensor of the base, and how many of them the file leaves as they are."""
    if base.is_gguf:
        raise InputError(f"{base.name}: a base must be a safetensors checkpoint, not GGUF")
    patches: dict[str, dict[str, MatrixInfo]] = {}
    for name, entry in file.entries.items():
        info = base.matrices.get(base.aliases.get(name, name))
        if info is None and name in base.tensors:  # a table, which older files hold as a matrix
            info = MatrixInfo(name, entry.shape, "other", name, None, False, entry.nbytes)
        if info is None:
            raise InputError(f"{base.name}: is not the base of {file.path.name}: it has no {name}")
        if (stored := base.tensors[info.tensor].shape[-2:]) != entry.shape:
            raise InputError(
                f"{base.name}: is not the base of {file.path.name}: its {name} has shape {stored}, "
                f"not {entry.shape}"
            )
        patches.setdefault(info.tensor, {})[name] = info

    def make(name: str, dtype: torch.dtype) -> Tensor:
        patch = patches.get(name, {})
        if whole := [record for record, info in patch.items() if info.expert is None]:
            return file.tensor(whole[0])
        tensor = base.tensor(name)
        if name.endswith("weight") or patch:  # other tensors may be masks that hold infinity
            check_finite(tensor, f"{base.name}: {name}")
        if patch:
            tensor = tensor.to(torch.promote_types(tensor.dtype, dtype))
        for record, info in patch.items():
            tensor[info.expert] = file.tensor(record)
        return tensor

    return pending_tensors(base, cast, make), len(base.tensors) - len(patches)


def _placeholders(file: GenesisFile, dtype: torch.dtype) -> dict[str, Pending]:
    """The original decoder's zeros, named for the one model that it was written for."""
    hidden, blocks, vocab = file.header.hidden, file.header.blocks, file.header.vocab
    if blocks > MAX_BLOCKS or max(vocab, 1) * hidden > layout.MAX_MATRIX_VALUES:
        raise InputError(
            f"{file.path}: its header claims impossible sizes: {blocks:,} blocks and an embedding "
            f"of {vocab:,} x {hidden:,}"
        )
    if not vocab * hidden:
        raise InputError(f"{file.path}: its header lacks the sizes that placeholders need")
    shapes: dict[str, tuple[int, ...]] = {
        f"{_PREFIX}.embed_tokens.weight": (vocab, hidden),
        f"{_PREFIX}.final_layernorm.weight": (hidden,),
        "model.embed_vision.embedding_projection.bias": (hidden,),
    }
    for block in range(blocks):
        shapes[f"{_PREFIX}.layers.{block}.layer_scalar"] = (1,)
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            shapes[f"{_PREFIX}.layers.{block}.{norm}_layernorm.weight"] = (hidden,)
    return {
        name: Pending(name, shape, dtype, partial(torch.zeros, shape, dtype=dtype))
        for name, shape in shapes.items()
    }


def _original_shards(tensors: Sequence[Pending]) -> dict[str, list[Pending]]:
    def in_second(tensor: Pending) -> bool:
        layers = [int(number) for number in re.findall(r"layers\.([0-9]{1,9})\.", tensor.name)]
        if len(tensor.shape) == 1:  # a placeholder; those outside the blocks go last
            return not layers or layers[0] >= _SECOND_SHARD_FROM
        return any(_SECOND_SHARD_FROM <= layer <= _SECOND_SHARD_TO for layer in layers)

    return {
        shards.shard_name(1, 2): [tensor for tensor in tensors if not in_second(tensor)],
        shards.shard_name(2, 2): [tensor for tensor in tensors if in_second(tensor)],
    }
