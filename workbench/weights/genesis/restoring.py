"""From a `.genesis` file to safetensors shards, one tensor at a time."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from workbench import display
from workbench.errors import InputError, check_choice, check_count, warn
from workbench.files import StrPath, atomic_folder
from workbench.models import shards
from workbench.models.checkpoint import Checkpoint, open_checkpoint
from workbench.models.shards import Pending
from workbench.models.tensors import MatrixInfo, check_finite
from workbench.weights.genesis import layout
from workbench.weights.genesis.layout import GenesisFile

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
MAX_BLOCKS = 10_000

_PREFIX = "model.language_model"
_SECOND_SHARD_FROM, _SECOND_SHARD_TO = 48, 59


@dataclass(frozen=True, repr=False)
class Restored:
    """What was written: `matrices` from the file and `other_tensors`; and what is `missing`."""

    folder: Path
    matrices: int
    other_tensors: int
    shards: int
    nbytes: int
    missing: str

    def __repr__(self) -> str:
        return (
            f"{self.folder.name}: {self.matrices:,} rebuilt matrices and {self.other_tensors:,} "
            f"other tensors, {self.nbytes:,} bytes in {self.shards} shard{'s' * (self.shards > 1)}"
        )

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self))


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
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    check_count("shard_bytes", shard_bytes)
    file, cast = layout.read(path), DTYPES[dtype] if dtype else None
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
    with atomic_folder(folder, needs_bytes=sum(tensor.nbytes for tensor in tensors)) as staging:
        for name, shard in plan.items():
            shards.write_shard(staging / name, shard)
        if not placeholders:
            shards.write_index(staging, plan)
        if checkpoint:
            _copy_side_files(checkpoint, staging, dtype)
        nbytes = sum(written.stat().st_size for written in staging.iterdir())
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
    return Restored(Path(folder), matrices, others, len(plan), nbytes, missing)


def _over_base(
    file: GenesisFile, base: Checkpoint, cast: torch.dtype | None
) -> tuple[list[Pending], int]:
    """Every tensor of the base, and how many of them the file leaves as they are."""
    if base.is_gguf:
        raise InputError(f"{base.name}: a base must be a safetensors checkpoint, not GGUF")
    patches: dict[str, dict[str, MatrixInfo]] = {}
    for name, entry in file.entries.items():
        info = base.matrices.get(base.aliases.get(name, name))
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

    tensors = []
    for name, stored_as in base.tensors.items():
        own = shards.DTYPES[stored_as.dtype]
        dtype = cast if cast and own.is_floating_point else own
        tensors.append(Pending(name, stored_as.shape, dtype, partial(make, name, dtype)))
    return tensors, len(tensors) - len(patches)


def _copy_side_files(base: Checkpoint, folder: Path, dtype: str | None) -> None:
    base.copy_side_files(folder)
    if base.config and dtype:  # transformers takes its dtype from the config
        config = {key: value for key, value in base.config.items() if key != "torch_dtype"}
        text = json.dumps(config | {"dtype": dtype}, indent=2)
        (folder / "config.json").write_text(text, encoding="utf-8")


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
