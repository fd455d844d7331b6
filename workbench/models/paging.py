"""Matrices that stay on disk until a product needs them, so that a model of any size can run.

A `Paged` tensor stands in for a parameter. Taking an expert or a transpose of it reads nothing, and
autograd keeps the stand-in for the backward pass, so memory holds only what the `Pager` keeps.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.models.name_map import NameMap

VALUES_AT_ONCE = 2**24  # a larger matrix is multiplied a run of rows at a time
_ROWS_AT_ONCE = 4096  # a product with more, such as a head's, is a third slower
_LEAST_FOR_BFLOAT16 = 2**17  # weights; a smaller product would not repay converting its inputs
_HAS_BFLOAT16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))

aten = torch.ops.aten

LazyMatrices = Mapping[str, Callable[[], Tensor]]


def fastest_float32() -> AbstractContextManager[Any]:
    """Select oneDNN, which is the faster on AMD's processors. On AMX it works in bfloat16."""
    return torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16")


def reading_bytes(catalog: Catalog) -> int:
    """Return the memory that reading the largest matrix takes."""
    largest = max((math.prod(info.shape) for info in catalog.matrices.values()), default=0)
    reads_whole = isinstance(catalog, Checkpoint) and not catalog.reads_rows
    return 14 * largest if reads_whole else 12 * min(largest, VALUES_AT_ONCE)


@dataclass(eq=False)
class Pager:
    """Reads a module's matrices as float32: those that are `changed`, or else the checkpoint's.

    If it is `rough`, large products are in bfloat16 on processors where that is faster.
    """

    checkpoint: Checkpoint
    names: NameMap
    device: torch.device
    changed: LazyMatrices = field(default_factory=dict)
    rough: bool = False

    def __post_init__(self) -> None:
        self._made: dict[str, Tensor] = {}
        self.keep(0)

    def keep(self, room: int) -> None:
        """Drop what is kept, and keep the next `room` bytes."""
        # A model reads its matrices in a cycle, so dropping the oldest would never give a hit.
        self._kept: dict[tuple[str, int, torch.dtype], Tensor] = {}
        self._room = room

    def stored_rows(self, name: str, wanted: Tensor) -> Tensor:
        """Return a copy of some rows of a matrix, under its name in the checkpoint."""
        if name not in self.changed:
            return self.checkpoint.rows(name, wanted)
        if name not in self._made:  # every stage looks its tokens up, so an embedding stays
            matrices = self.checkpoint.matrices
            self._made = {n: m for n, m in self._made.items() if matrices[n].kind == "embedding"}
            self._made[name] = self.changed[name]()
        return self._made[name][wanted]

    def stand_ins(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: Paged(self, live, stacked=parameters[name].ndim == 3, flipped=live[0].transposed)
            for name, live in self.names.pageable(self.checkpoint, parameters).items()
        }

    def rows(self, live: MatrixInfo, wanted: Tensor) -> Tensor:
        found = torch.empty(0)
        for part in self.names.parts_in[live.name]:
            source = torch.full([live.shape[0]], -1).index_put_([part.at], part.rows)[wanted]
            values = self.stored_rows(part.matrix, source[source >= 0]).mul_(part.scale)
            if len(values) == len(wanted):
                return values.to(self.device)
            found = found if len(found) else torch.empty(len(wanted), live.shape[1])
            found[source >= 0] = values
        return found.to(self.device)

    def runs(
        self, live: MatrixInfo, dtype: torch.dtype = torch.float32
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield the matrix as runs of rows: one run, if its file cannot be read in parts."""
        outputs, inputs = live.shape
        height = min(max(1, VALUES_AT_ONCE // inputs), _ROWS_AT_ONCE)
        height = height if self.checkpoint.reads_rows else outputs
        for start in range(0, outputs, height):
            rows = slice(start, min(start + height, outputs))
            if (values := self._kept.get((live.name, start, dtype))) is None:
                values = self.rows(live, torch.arange(rows.start, rows.stop)).to(dtype)
                if values.nbytes <= self._room:
                    self._kept[live.name, start, dtype] = values
                    self._room -= values.nbytes
            yield rows, values


class Paged(Tensor):
    """One `live` matrix, or a stack of them; [outputs, inputs] unless it is `flipped`."""

    pager: Pager
    live: Sequence[MatrixInfo]
    flipped: bool

    def __new__(
        cls, pager: Pager, live: Sequence[MatrixInfo], *, stacked: bool, flipped: bool
    ) -> "Paged":
        shape = (*[len(live)] * stacked, *live[0].shape[:: -1 if flipped else 1])
        made: Paged = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.float32, device=pager.device
        )
        made.pager, made.live, made.flipped = pager, live, flipped
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.live[0].tensor}, on disk>"

    def _expert(self, number: int) -> "Paged":
        return Paged(self.pager, [self.live[number]], stacked=False, flipped=self.flipped)

    def _turned(self, flip: bool) -> "Paged":
        return Paged(self.pager, self.live, stacked=self.ndim == 3, flipped=self.flipped != flip)

    def _values(self) -> Tensor:
        if self.ndim == 3:
            return torch.stack([self._expert(n)._values() for n in range(len(self))])
        matrix = torch.cat([values for _, values in self.pager.runs(self.live[0])])
        return matrix.T if self.flipped else matrix

    def _after(self, x: Tensor) -> Tensor:
        """Return x @ self."""
        if self.pager.rough and _HAS_BFLOAT16 and x.is_cpu and self.numel() >= _LEAST_FOR_BFLOAT16:
            x = x.bfloat16()
        runs = self.pager.runs(self.live[0], x.dtype)
        if not self.flipped:
            parts = ((x[:, rows] @ values).float() for rows, values in runs)
            return functools.reduce(Tensor.add_, parts)
        shape = len(x), self.shape[1]
        # numpy asks for huge pages, which fill far faster.
        product = torch.from_numpy(np.empty(shape, np.float32)) if x.is_cpu else x.new_empty(shape)
        for rows, values in runs:
            if len(values) == shape[1]:
                return (x @ values.T).float()
            product[:, rows] = x @ values.T
        return product

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        match func.overloadpacket, args:
            case ((aten.detach | aten.alias), [Paged() as w]):
                return w._turned(False)
            case aten.t, [Paged() as w]:
                return w._turned(True)
            case aten.transpose, [Paged() as w, a, b] if {a % w.ndim, b % w.ndim} == {
                w.ndim - 2,
                w.ndim - 1,
            }:
                return w._turned(True)
            case aten.permute, [Paged() as w, [1, 0]]:
                return w._turned(True)
            case aten.select, [Paged(ndim=3) as w, 0, expert]:
                return w._expert(expert)
            case aten.unbind, [Paged(ndim=3) as w] | [Paged(ndim=3) as w, 0]:
                return [w._expert(number) for number in range(len(w))]
            case aten.embedding, [Paged(flipped=False) as w, ids, *_] if (
                w.pager.checkpoint.reads_rows
            ):
                return w.pager.rows(w.live[0], ids.flatten().cpu()).view(*ids.shape, -1)
            case aten.mm, [x, Paged() as w] if not isinstance(x, Paged):
                return w._after(x)
            case aten.addmm, [bias, x, Paged() as w] if not kwargs:
                return w._after(x).add_(bias)
            case aten.bmm, [x, Paged() as w]:
                return torch.stack(
                    [w._expert(number)._after(x[number]) for number in range(len(w))]
                )
        return func(*map(_read, args), **(kwargs or {}))


def _read(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_read(item) for item in value]
    return value._values() if isinstance(value, Paged) else value
