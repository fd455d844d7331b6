"""Where each matrix of a checkpoint is in the running module, which may rename, split and fuse.

A matrix has one name, the checkpoint's. The map is made from names and shapes, never from weights:
every stored row gets a number, and the numbers go through the conversion that the weights took.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import DTYPE_NAMES
from workbench.checkpoints.tensors import Catalog, MatrixInfo, TensorInfo, expert_name


@dataclass(frozen=True, eq=False)
class LiveRows(Rows):
    """Rows of a checkpoint's matrix that are rows `at` of the running module's matrix `live`."""

    live: MatrixInfo
    at: Tensor


class RowNumbers:
    """Stand-ins for a checkpoint's matrices, in which each entry holds the number of its row."""

    def __init__(self, stored: Catalog) -> None:
        self._stored, self._matrices = stored, list(stored.matrices.values())
        self._starts = torch.tensor([0, *accumulate(info.shape[0] for info in self._matrices)])
        self._first = {i.tensor: (n, i) for n, i in reversed(list(enumerate(self._matrices)))}

    def __contains__(self, name: str) -> bool:
        return name in self._first

    def of(self, name: str, *, narrow: bool = False) -> Tensor:
        """Return a tensor's stand-in: in its own shape, or if `narrow` with only two inputs."""
        (number, info), shape = self._first[name], self._stored.tensors[name].shape
        count = info.shape[0] * (shape[0] if len(shape) == 3 else 1)
        rows = (self._starts[number] + torch.arange(count)).int().view(*shape[:-2], -1, 1)
        rows = rows.expand(*rows.shape[:-1], 2 if narrow else info.shape[1])
        return rows.mT if info.transposed else rows

    def parts(
        self, parameter: str, converted: Tensor, scale: float = 1.0, *, narrow: bool = False
    ) -> Iterator[LiveRows]:
        """Read from a converted stand-in which rows went where."""
        stacked = converted.ndim == 3
        for expert, matrix in enumerate(converted if stacked else [converted]):
            transposed = not torch.equal(matrix[:, 0], matrix[:, -1])
            matrix = matrix.T if transposed else matrix
            name, slot = (expert_name(parameter, expert), expert) if stacked else (parameter, None)
            numbers = matrix[:, 0].long().contiguous()
            owners = torch.searchsorted(self._starts, numbers, right=True) - 1
            for owner in owners.unique().tolist():
                info, at = self._matrices[owner], (owners == owner).nonzero()[:, 0]
                # Otherwise its rows were cut or joined.
                if matrix.shape[1] == (2 if narrow else info.shape[1]):
                    shape, nbytes = (len(matrix), info.shape[1]), info.nbytes // info.shape[0]
                    live = MatrixInfo(
                        name, shape, info.kind, parameter, slot, transposed, nbytes * len(matrix)
                    )
                    yield LiveRows(
                        info.name, numbers[at] - self._starts[owner], live, at, scale=scale
                    )


@dataclass(frozen=True)
class Conversion:
    """What loading did to the `stored` tensors: `renamed` them whole, or moved them in `parts`."""

    stored: Catalog
    renamed: Mapping[str, str]
    parts: Sequence[LiveRows] = ()


class NameMap(Catalog):
    """A module's tensors under the checkpoint's names; one that it lacks keeps the module's.

    `parameter_of` leads from a whole tensor to its parameter, and `parts` from any matrix to its
    rows. `live` and `parts_in` lead back, from the module's own names for its matrices.
    """

    def __init__(
        self, conversion: Conversion, parameters: Mapping[str, Tensor], bits: float | None
    ) -> None:
        stored, tensors = conversion.stored, {}
        owner: dict[int, str] = {}  # by parameter, the first tensor that it holds
        self.parts: dict[str, list[LiveRows]] = {}
        for part in conversion.parts:
            name, parameter = stored.matrices[part.matrix].tensor, parameters[part.live.tensor]
            tensors[name] = _info(name, stored.tensors[name].shape, parameter, bits)
            owner.setdefault(id(parameter), name)
            self.parts.setdefault(part.matrix, []).append(part)
        taken = {*conversion.renamed.values(), *(part.live.tensor for part in conversion.parts)}
        unnamed = {name: name for name in parameters if name not in taken}
        self.parameter_of, aliases = {}, {}
        for name, own in {**conversion.renamed, **unnamed}.items():
            if (first := owner.setdefault(id(parameters[own]), name)) != name:
                aliases[name] = first
            else:
                self.parameter_of[name] = own
                tensors[name] = _info(name, parameters[own].shape, parameters[own], bits)
        aliases |= {a: n for a, n in stored.aliases.items() if n in tensors and a not in tensors}
        super().__init__(stored.name, tensors, stored.config, aliases)
        for name, info in self.matrices.items():
            if stack := self.parameter_of.get(info.tensor):
                own = stack if info.expert is None else expert_name(stack, info.expert)
                rows = torch.arange(info.shape[0])
                self.parts[name] = [
                    LiveRows(name, rows, replace(info, name=own, tensor=stack), rows)
                ]
        self.parts_in: dict[str, list[LiveRows]] = {}
        for part in (part for name in self.matrices for part in self.parts[name]):
            self.parts_in.setdefault(part.live.name, []).append(part)
        self.live = {name: parts[0].live for name, parts in self.parts_in.items()}

    def live_matrices(self, names: Iterable[str]) -> dict[str, MatrixInfo]:
        """Return the module's matrices that hold rows of these matrices of the checkpoint."""
        return {part.live.name: part.live for name in names for part in self.parts[name]}

    def pageable(
        self, stored: Catalog, parameters: Mapping[str, Tensor]
    ) -> dict[str, list[MatrixInfo]]:
        """Return the parameters that `stored` matrices fill exactly, each with its matrices."""
        held: dict[str, list[MatrixInfo]] = {}
        for live in sorted(self.live.values(), key=lambda live: live.expert or 0):
            parts = [p for p in self.parts_in[live.name] if p.matrix in stored.matrices]
            fits = all(
                stored.matrices[p.matrix].shape == self.matrices[p.matrix].shape for p in parts
            )
            shape = parameters[live.tensor].shape[-2:][:: -1 if live.transposed else 1]
            if fits and live.shape == shape and sum(len(p.at) for p in parts) == shape[0]:
                held.setdefault(live.tensor, []).append(live)
        return {
            n: live for n, live in held.items() if len(live) == parameters[n].shape[:-2].numel()
        }


def _info(name: str, shape: Sequence[int], parameter: Tensor, bits: float | None) -> TensorInfo:
    nbytes = round(math.prod(shape) * (bits or 8 * parameter.element_size()) / 8)
    return TensorInfo(name, tuple(shape), DTYPE_NAMES[parameter.dtype], nbytes)
