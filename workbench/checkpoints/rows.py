"""Which rows of a checkpoint make a tensor of a GGUF file, or of a running module.

A `Transform` is the rule, known from a config alone. `Rows` lists the rows of one matrix, and so
can also hold what has no rule: a template's order, or what transformers did while loading.
"""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog, expert_name
from workbench.core.errors import InputError, check_count


@dataclass(frozen=True, eq=False)
class Rows:
    """`checkpoint.matrix(matrix)[rows][:, columns] * scale`, which may then be `transposed`."""

    matrix: str
    rows: Tensor
    _: KW_ONLY
    scale: float = 1.0
    columns: Tensor | None = None  # None: as they are stored
    transposed: bool = False

    def cut(self, matrix: Tensor) -> Tensor:
        """Return this part of the checkpoint's matrix, as the tensor holds it."""
        part = matrix[self.rows] if self.columns is None else matrix[self.rows][:, self.columns]
        part = part if self.scale == 1 else part.float() * self.scale
        return part.T if self.transposed else part


def negative_exp(values: Tensor) -> Tensor:
    """Return -exp(x) in float32: Mamba stores the logarithm of its decay rates."""
    return -values.float().exp()


def rope_permutation(weight: Tensor, heads: int) -> Tensor:
    """Interleave the two halves of each head, for graphs that rotate neighbours. Biases too.

    >>> import torch
    >>> rope_permutation(torch.arange(8), heads=1).tolist()
    [0, 4, 1, 5, 2, 6, 3, 7]
    """
    check_count("heads", heads)
    if not weight.ndim or not weight.numel() or len(weight) % (2 * heads):
        raise InputError(f"need a multiple of {2 * heads} rows; got {tuple(weight.shape)}")
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 2).clone()


@dataclass(frozen=True)
class Transform:
    """A tensor under its GGUF name is `checkpoint[name][..., rows, :] * scale + offset`.

    The other fields are never set for the graph's own tensors. With `experts`, that many tensors,
    numbered at the `{}` in `name`, are stacked. With `groups`, `rows` are taken from each of that
    many runs of rows. With `interleaved`, that many heads go through `rope_permutation`.
    `swapped` is (a, b, n): the last a x b runs of n rows, or of n columns if `of_columns`, are put
    in the order b x a. `squeezed` drops the middle axis of a convolution's kernel, and `decay`
    takes -exp of a stored logarithm.

    >>> Transform("x", swapped=(2, 3, 1)).convert(torch.arange(8)).tolist()
    [0, 1, 2, 5, 3, 6, 4, 7]
    """

    name: str
    rows: slice = field(default_factory=lambda: slice(None))
    scale: float = 1.0
    offset: float = 0.0
    experts: int = 0
    groups: int = 0
    transposed: bool = False
    interleaved: int = 0
    swapped: tuple[int, int, int] | None = None
    of_columns: bool = False
    squeezed: bool = False
    decay: bool = False

    def names(self) -> Iterator[str]:
        return map(self.name.format, range(self.experts)) if self.experts else iter([self.name])

    def convert(self, stored: Tensor) -> Tensor:
        x = stored.unflatten(0, (self.groups, -1)) if self.groups else stored
        x = x if self.rows == slice(None) else x[..., self.rows, :]
        x = x.mT if self.transposed else x
        x = rope_permutation(x, self.interleaved) if self.interleaved else x
        if self.swapped:
            x = x[:, self._order(x.shape[1])] if self.of_columns else x[self._order(len(x))]
        x = x.squeeze(1) if self.squeezed else x
        x = negative_exp(x) if self.decay else x
        return x if (self.scale, self.offset) == (1, 0) else x.float() * self.scale + self.offset

    def _order(self, count: int) -> Tensor:
        assert self.swapped
        numbers, kept = torch.arange(count), count - math.prod(self.swapped)
        moved = numbers[kept:].view(self.swapped).transpose(0, 1)
        return torch.cat([numbers[:kept], moved.flatten()])

    def restore(self, converted: Tensor) -> Tensor:
        """Undo `convert`: return the chosen rows as they were stored, by group if there are any."""
        assert not (self.swapped or self.squeezed or self.decay), "no family reads these back"
        is_scaled = (self.scale, self.offset) != (1, 0)
        x = (converted - self.offset) / self.scale if is_scaled else converted
        if self.interleaved:
            x = x[rope_permutation(torch.arange(len(x)), self.interleaved).argsort()]
        return x.mT if self.transposed else x

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the smallest stored shape that gives a result of this shape."""
        shape = shape[1:] if self.experts else shape
        shape = (shape[0], 1, *shape[1:]) if self.squeezed else shape
        shape = (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape
        shape = (*shape[:-2], self.rows.stop, shape[-1]) if self.rows.stop else shape
        return (shape[0] * shape[1], *shape[2:]) if self.groups else shape

    def matrix_rows(self, checkpoint: Catalog, shape: tuple[int, ...]) -> list[Rows]:
        """Return the rows that make a result of this shape, in order; none if it is not of rows."""
        if len(shape) == 1 or self.squeezed or (self.groups and self.transposed):
            return []
        matrices = list(self.names())
        if len(shape) == 3 and not (self.experts or self.groups):
            matrices = [expert_name(self.name, number) for number in range(shape[0])]
        height, width = checkpoint.matrices[matrices[0]].shape
        columns = self._order(width) if self.of_columns else None
        swapped = None if self.of_columns else self.swapped
        of_rows = replace(self, scale=1.0, transposed=False, swapped=swapped)
        rows = of_rows.convert(torch.arange(height)[:, None]).flatten()
        return [Rows(matrix, rows, scale=self.scale, columns=columns) for matrix in matrices]
