"""`.genesis` version 4: matrices as int8 low-rank factors. Lossy, and not a whole model.

Compressing and restoring both hold one matrix at a time.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints import genesis as layout
from workbench.checkpoints import shards
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.genesis import Block, GenesisFile, Header, Record, read, write
from workbench.checkpoints.names import Patterns
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.shards import (
    Pending,
    Restored,
    check_dtype,
    pending_tensors,
    write_folder,
)
from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.core.errors import InputError, check_count, check_positive, warn
from workbench.core.files import StrPath, as_path, check_new_folder, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size, parse_size
from workbench.models.texts import Texts, as_texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats, warn_if_idle
from workbench.weights.calibration.windows import BLEND
from workbench.weights.codecs.codec import warn_if_no_saving
from workbench.weights.engine import calibrate
from workbench.weights.svd import Factors, break_even_rank, factorize, rank_for_energy

__all__ = [
    "Block",
    "GenesisFile",
    "Header",
    "Record",
    "Restored",
    "compress",
    "read",
    "restore",
    "write",
]

_USUAL_RANKS, _OTHER_RANK = {"feed-forward": 128}, 64
_ENERGY_SLOTS = {"attention": 0, "feed-forward": 1, "head": 2}
_CONFIG_KEYS = {
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_attention_groups", "num_attention_heads", "n_head"),
    "ffn": ("intermediate_size", "n_inner"),
    "blocks": ("num_hidden_layers", "n_layer"),
    "vocab": ("vocab_size",),
}
MAX_BLOCKS = 10_000
_PREFIX = "model.language_model"
_SECOND_SHARD_FROM, _SECOND_SHARD_TO = 48, 59


def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    rank: int | None = None,
    energy: float | Sequence[float] | None = None,
    bits: float | None = None,
    size: Size | None = None,
    residual_rank: int = 0,
    select: Patterns | None = None,
    calibration: Texts | Calibration | None = None,
    blend: float = BLEND,
    fast: bool = False,
    device: str | torch.device | None = None,
) -> GenesisFile:
    """Store every matrix but the embeddings, or the selected ones, as int8 factors.

    Give at most one of: `rank`; `energy`, the share to keep (one number, or four for attention,
    feed-forward, head and other); `bits` per weight; `size` of the file in bytes. With none, ranks
    are the original encoder's: 128 for feed-forward matrices and 64 for the rest.
    A `calibration`, or texts to make one from on `device`, whitens the factoring, and `fast`
    approximates it. Beside your texts, the default ones get the `blend` share of the tokens.
    """
    rules = {"rank": rank, "energy": energy, "bits": bits, "size": size}
    if len(given := [name for name, value in rules.items() if value is not None]) > 1:
        raise InputError(f"give one of rank, energy, bits and size, not {' and '.join(given)}")
    size = None if size is None else parse_size(size)
    if rank is not None:
        check_count("rank", rank)
    check_count("residual_rank", residual_rank, 0)
    targets = None if energy is None else _energy_targets(energy)
    checkpoint = open_checkpoint(source)
    if isinstance(calibration, Calibration):
        seen = calibration.texts
    else:
        seen = () if calibration is None else as_texts(calibration, "calibration")
    check_output(path, *checkpoint.files, checkpoint.folder, *(text.path for text in seen))
    infos = _choose(checkpoint, select)
    if bits is not None:
        check_positive("bits", bits)
        size = math.floor(bits * sum(math.prod(info.shape) for info in infos) / 8)
    if size is None:
        ranks = [rank or _USUAL_RANKS.get(info.kind, _OTHER_RANK) for info in infos]
    else:
        ranks = _ranks_within(infos, size, residual_rank)
    if calibration is not None and not isinstance(calibration, Calibration):
        calibration = calibrate(checkpoint, select or "*", text=seen, blend=blend, device=device)
        # A tower for vision or audio is not in the model that reads text.
        others = {i.name: InputStats.none(i.shape[1]) for i in infos}
        calibration = replace(calibration, inputs={**others, **calibration.inputs})
    names = [info.name for info in infos if calibration]
    inputs = calibration.inputs if calibration else {}
    if calibration:
        calibration.check_covers(names)
        calibration.check_model(checkpoint, names)

    def block(info: MatrixInfo, weight: Tensor, rank: int, share: float | None = None) -> Block:
        stats = inputs.get(info.name)
        factors = factorize(weight, None if share else rank, inputs=stats, fast=fast)
        if info.transposed:
            factors = Factors(factors.right, factors.left, factors.singular_values)
        return Block.of(factors, rank_for_energy(factors.singular_values, share) if share else rank)

    def record(info: MatrixInfo, rank: int) -> Record:
        share = targets[_ENERGY_SLOTS.get(info.kind, 3)] if targets else None
        weight = checkpoint.matrix(info.name)
        main = block(info, weight, rank, share)
        if not residual_rank:
            return Record(info.name, main)
        u, v = main.scaled()
        (weight.T if info.transposed else weight).addmm_(u, v.T, alpha=-1)
        return Record(info.name, main, block(info, weight, residual_rank))

    sizes: dict[str, Any] = {field: checkpoint.size(*keys) for field, keys in _CONFIG_KEYS.items()}
    header = Header(**sizes, energy=targets or Header().energy)
    written = write(path, header, map(record, progress(infos, "factoring"), ranks))
    _warn_of_waste(written, infos)
    idle = [name for name in names if inputs[name].is_empty]
    warn_if_idle(idle)
    calibrated = sum(math.prod(checkpoint.matrices[name].shape) for name in {*names} - {*idle})
    summary = calibration.summary if calibration else ""
    return replace(written, calibrated=calibrated, calibrated_on=summary)


def _energy_targets(energy: float | Sequence[float]) -> tuple[float, ...]:
    targets = tuple(energy) if isinstance(energy, Sequence) else (energy,) * 4
    if len(targets) != 4 or not all(0 < target <= 1 for target in targets):
        raise InputError(f"energy must be one or four shares, above 0 and at most 1; got {energy}")
    return targets


def _choose(checkpoint: Checkpoint, select: Patterns | None) -> list[MatrixInfo]:
    """In the original encoder's order: shard by shard, and by name within a shard."""
    if select is None:
        infos = [info for info in checkpoint.matrices.values() if info.kind != "embedding"]
    else:
        infos = [checkpoint.matrices[name] for name in checkpoint.select(select)]
    if not infos:
        raise InputError(f"{checkpoint.name}: holds no matrix other than embeddings")
    position = {name: number for number, name in enumerate(checkpoint.tensors)}
    return sorted(infos, key=lambda info: position[info.tensor])


def _ranks_within(infos: Sequence[MatrixInfo], size: int, residual_rank: int) -> list[int]:
    """Near-equal bits per weight for all matrices, in a file of at most `size` bytes."""
    ranks = [1] * len(infos)
    least = layout.HEADER_BYTES
    for info in infos:
        residual = [min(residual_rank, *info.shape)] if residual_rank else []
        least += layout.record_bytes(info.name, info.shape, [1, *residual])
    if size < least:
        raise InputError(f"{size:,} bytes is too small: even rank 1 takes {least:,}")
    # Grant one more rank at a time, to the matrix that it leaves with the fewest bits per weight.
    steps = sorted(
        (rank / break_even_rank(info.shape), number)
        for number, info in enumerate(infos)
        for rank in range(2, min(info.shape) + 1)
    )
    spare = size - least
    for _, number in steps:
        if (cost := sum(infos[number].shape)) <= spare:
            ranks[number] += 1
            spare -= cost
    return ranks


def _warn_of_waste(written: GenesisFile, infos: Sequence[MatrixInfo]) -> None:
    warn_if_no_saving(written.path.name, written.nbytes, sum(info.nbytes for info in infos))
    entries = written.entries.values()
    if past := [e for e in entries if e.rank + e.residual_rank >= break_even_rank(e.shape)]:
        warn(
            f"{len(past)} of {len(entries)} matrices are at or past their break-even rank, where "
            f"factoring saves nothing over plain int8: {past[0].name} takes {past[0].nbytes:,} "
            f"bytes for {math.prod(past[0].shape):,} weights"
        )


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
    cast, file = check_dtype(dtype), read(path)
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
