"""Find a checkpoint's rows in a GGUF of the same model, by value, for a family that has no plan.

Converters cut, join and reorder a matrix's rows, transpose its heads, or reorder its columns. Each
row is looked for among those of the checkpoint's matrices of the same layer and expert.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby, takewhile

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import kind_of, layer_and_role
from workbench.checkpoints.rows import Rows, negative_exp
from workbench.checkpoints.tensors import MatrixInfo, expert_name
from workbench.core.errors import InputError
from workbench.core.progress import progress

_VALUES_AT_ONCE, _PROBES = 1 << 22, 64
_FAR = 0.8  # a squared error, relative to the row; that of an unrelated row is about 2
# Covers the rows of some values with those of the named matrices, or with their columns.
Finder = Callable[[Tensor, Sequence[str], bool], list[Rows]]


def match_rows(
    checkpoint: Checkpoint, file: Checkpoint, *, exact: bool
) -> tuple[dict[str, list[Rows]], set[str]]:
    """Return the checkpoint's rows in each matrix of a file, and the vectors that the file holds.

    Rows must be equal if it is `exact`, and else near. A tensor that has no match is refused.
    """

    def place(name: str) -> tuple[int | None, int | None]:
        expert, is_draft = re.search(r"experts?[._](\d+)", name), name.startswith("mtp.")
        layer = checkpoint.size("num_hidden_layers") if is_draft else layer_and_role(name)[0]
        return layer, int(expert[1]) if expert else None

    def read(name: str, turned: bool) -> Tensor:
        return checkpoint.matrix(name).T if turned else checkpoint.matrix(name)

    hashes = lru_cache(16)(lambda kind, *which: _row_hashes(read(*which).to(kind)))
    find = partial(_equal_rows, hashes) if exact else partial(_nearest_rows, read)
    matrices, others = dict[object, list[MatrixInfo]](), dict[object, list[str]]()
    for matrix in checkpoint.matrices.values():
        matrices.setdefault(place(matrix.name), []).append(matrix)
    for name, info in checkpoint.tensors.items():
        if name not in checkpoint.matrices or min(info.shape) == 1:
            others.setdefault(place(name)[0], []).append(name)
    found, vectors = {}, set()
    for name, info in progress(file.tensors.items(), "matching"):
        parts, layer = [], place(name)[0]
        is_stack = expert_name(name, 0) in file.matrices
        for expert in range(info.shape[0]) if is_stack else [None]:
            if len(info.shape) > 1 and name.endswith("weight"):
                near = matrices.get((layer, expert)) or matrices.get((layer, None), [])
                # A head may equal the embedding.
                near = sorted(near, key=lambda matrix: matrix.kind != kind_of(name))
                parts.append(_in_any_layout(file._read(name, expert), near, find))
        if parts and all(parts):
            found[name] = [run for runs in parts for run in runs]
        elif held := _holding(file.tensor(name), checkpoint, others.get(layer, [])):
            vectors.update(held)
        elif not name.startswith("rope_"):  # RoPE's factors come from the config
            raise InputError(
                f"nothing in it matches {name} of {file.name}, which is of another model, or was "
                "changed by more than a new order of rows or columns"
            )
    return found, vectors


def _in_any_layout(values: Tensor, matrices: Sequence[MatrixInfo], find: Finder) -> list[Rows]:
    """Find the values as rows, as transposed runs of rows, or as a matrix's reordered columns."""
    height, width = values.shape[-2:]
    wide, tall = ([m.name for m in matrices if m.shape[1] == size] for size in (width, height))
    if parts := find(values.flatten(0, -2), wide, False):
        return parts
    if len(parts := find(turned := values.mT.flatten(0, -2), tall, False)) == 1:
        return [Rows(parts[0].matrix, head, transposed=True) for head in parts[0].rows.split(width)]
    parts = find(turned, [m.name for m in matrices if m.shape == values.shape], True)
    if len(parts) == 1 and not torch.equal(parts[0].rows, torch.arange(width)):
        return [Rows(parts[0].matrix, torch.arange(height), columns=parts[0].rows)]
    return []


def _row_hashes(values: Tensor) -> list[int]:
    """Return a 64-bit hash of each row."""
    width, seeded = values.shape[-1], torch.Generator().manual_seed(0)
    salt = torch.randint(-(2**62), 2**62, (width,), generator=seeded)
    bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16)
    sums = [(rows * salt).sum(1) for rows in bits.split(_VALUES_AT_ONCE // width + 1)]
    return torch.cat(sums).tolist()


def _equal_rows(
    hashes: Callable[..., list[int]], values: Tensor, names: Sequence[str], turned: bool
) -> list[Rows]:
    """Cover the rows with the longest runs of equal ones; nothing if one is missing."""
    wanted, matrices = _row_hashes(values), {n: hashes(values.dtype, n, turned) for n in names}
    places = {name: {digest: n for n, digest in enumerate(matrices[name])} for name in names}
    parts, at = [], 0

    def run(name: str) -> list[int]:
        if wanted[at : at + len(matrices[name])] == matrices[name]:  # keeps equal rows apart
            return list(range(len(matrices[name])))
        ahead = map(wanted.__getitem__, range(at, len(wanted)))
        return [places[name][digest] for digest in takewhile(places[name].__contains__, ahead)]

    while at < len(wanted):
        runs = {name: run(name) for name in matrices if wanted[at] in places[name]}
        if not runs:
            return []
        best = max(runs, key=lambda name: len(runs[name]))
        parts.append(Rows(best, torch.tensor(runs[best])))
        at += len(runs[best])
    return parts


def _nearest_rows(
    read: Callable[[str, bool], Tensor], values: Tensor, names: Sequence[str], turned: bool
) -> list[Rows]:
    """Pair each row with the nearest unpaired one; nothing if rounding cannot explain the rest."""
    values = values.float()
    probes = values[_spread(len(values))]
    errors = [_errors(probes, read(name, turned)).amin(1) for name in names]
    votes = torch.stack([torch.full([len(probes)], _FAR), *errors]).argmin(0) - 1
    names = [names[vote] for vote in votes.unique() if vote >= 0]
    matrices = [read(name, turned) for name in names]
    owners = [(name, row) for name, m in zip(names, matrices, strict=True) for row in range(len(m))]
    if len(owners) < len(values):
        return []
    pool, order = torch.cat(matrices) if names[1:] else matrices[0], list(range(len(values)))
    if names[1:] or _is_reordered(values, pool):
        taken, order = torch.zeros(len(pool)), []
        for row in (row for rows in values.split(512) for row in _errors(rows, pool)):
            order.append(int((row + taken).argmin()))
            taken[order[-1]] = torch.inf
    sample = _spread(len(values), 1024)
    ours, theirs = values[sample], pool[torch.tensor(order)[sample]]
    far = (ours - theirs).square().sum(1) > _FAR * theirs.square().sum(1)
    # Rounding shrinks values by about the share of them that it loses. More is a rescaling.
    slope = (ours * theirs).sum() / theirs.square().sum()
    lost = (ours - slope * theirs).square().sum() / ours.square().sum()
    if (
        far.float().mean() > 0.02
        or abs(1 - slope) > 0.02 + 2 * lost
        or _is_reordered(ours.T, theirs.T)
    ):
        return []
    runs = groupby(map(owners.__getitem__, order), lambda owner: owner[0])
    return [Rows(name, torch.tensor([row for _, row in run])) for name, run in runs]


def _spread(count: int, most: int = _PROBES) -> Tensor:
    """Pick rows at random, since a regular step could fall on those that a reordering keeps."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]


def _errors(values: Tensor, matrix: Tensor) -> Tensor:
    """Return the relative squared distance of each row of the values from each of the matrix."""
    ours = values.norm(dim=1, keepdim=True).square() + 1e-30
    return torch.addmm(matrix.norm(dim=1).square(), values, matrix.T, alpha=-2).div(ours) + 1


def _is_reordered(values: Tensor, matrix: Tensor) -> bool:
    """Tell whether several rows are much nearer to another row of the matrix than to their own."""
    errors = _errors(values[probes := _spread(len(values))], matrix)
    own, best = errors[range(len(probes)), probes], errors.amin(1)
    return int(((best < _FAR) & (own > 2 * best + 1e-4)).sum()) > 1


def _holding(values: Tensor, checkpoint: Checkpoint, names: Sequence[str]) -> list[str]:
    """List the stored vectors that hold these values in some order: as is, less 1, or as logs."""

    def holds(stored: Tensor) -> bool:
        wanted = values.flatten().sort().values
        # The converter adds Gemma's 1 in float16, if that is the checkpoint's type.
        changes = stored, stored.float() + 1, stored + 1, negative_exp(stored)
        return any(torch.allclose(c.sort().values.to(wanted), wanted, 1e-6, 0) for c in changes)

    alike = (n for n in names if torch.Size(checkpoint.tensors[n].shape).numel() == values.numel())
    return [name for name in alike if holds(checkpoint.tensor(name).flatten())]
