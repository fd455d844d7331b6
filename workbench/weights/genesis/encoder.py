"""From a checkpoint to a `.genesis` file, one matrix at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints import genesis as layout
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.genesis import Block, GenesisFile, Header, Record
from workbench.checkpoints.names import Patterns
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import MatrixInfo
from workbench.core.errors import InputError, check_count, check_positive, warn
from workbench.core.files import StrPath, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size, parse_size
from workbench.models.corpus import as_texts
from workbench.models.texts import Texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats, warn_if_idle
from workbench.weights.calibration.windows import BLEND
from workbench.weights.codecs.codec import warn_if_no_saving
from workbench.weights.engine import calibrate
from workbench.weights.svd import Factors, break_even_rank, factorize, rank_for_energy

FEED_FORWARD_RANK, OTHER_RANK = 128, 64

_ENERGY_SLOTS = {"attention": 0, "feed-forward": 1, "head": 2}
_CONFIG_KEYS = {
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_attention_groups", "num_attention_heads", "n_head"),
    "ffn": ("intermediate_size", "n_inner"),
    "blocks": ("num_hidden_layers", "n_layer"),
    "vocab": ("vocab_size",),
}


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
    ranks = _fixed_ranks(infos, rank) if size is None else _ranks_within(infos, size, residual_rank)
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
    written = layout.write(path, header, map(record, progress(infos, "factoring"), ranks))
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


def _fixed_ranks(infos: Sequence[MatrixInfo], rank: int | None) -> list[int]:
    if rank is not None:
        check_count("rank", rank)
    return [rank or (FEED_FORWARD_RANK if i.kind == "feed-forward" else OTHER_RANK) for i in infos]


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
