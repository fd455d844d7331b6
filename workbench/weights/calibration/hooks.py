"""Catching each use of a matrix while a model runs."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from workbench.checkpoints.tensors import MatrixInfo
from workbench.models.model import Model
from workbench.models.paging import Paged

_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm)

Listener = Callable[[str, Tensor, Tensor], Tensor]


class Products(TorchFunctionMode):
    """While active, the output of each `live` matrix becomes `listener(name, input, output)`.

    The input of an embedding lookup is its ids. This watches products, not modules, since routers
    and stacked experts have no module of their own.
    """

    def __init__(self, model: Model, live: Iterable[MatrixInfo], listener: Listener) -> None:
        super().__init__()
        self._listener, parameters, infos = listener, model.backend.parameters, list(live)
        self._names = {_identity(info.view(parameters[info.tensor])): info.name for info in infos}
        self._stacks = {id(parameters[i.tensor]) for i in infos if i.expert is not None}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (
            func in _MATMULS
            and len(args) == 2
            and id(args[1]) in self._stacks
            and args[0].ndim == 3
        ):
            return torch.stack([self._routed(*pair) for pair in zip(*args, strict=True)])
        output = func(*args, **(kwargs or {}))
        if func in (functional.linear, functional.embedding) and len(args) > 1:
            return self._heard(args[1], args[0], output)
        if func is torch.addmm and len(args) == 3:
            return self._heard(args[2].T, args[1], output)
        if func in _MATMULS and len(args) == 2 and min(x.ndim for x in args) > 1:
            if _identity(args[0]) in self._names:  # W·xᵀ, as in Mamba
                return self._heard(args[0], args[1].mT, output.mT).mT
            return self._heard(args[1].mT, args[0], output)
        return output

    def _heard(self, weight: Tensor, rows: Tensor, output: Tensor) -> Tensor:
        name = self._names.get(_identity(weight))
        return output if name is None else self._listener(name, rows, output)

    def _routed(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Llama 4 gives every expert every token, as zeros where the token went elsewhere."""
        chosen, output = rows.any(1), rows.new_zeros(len(rows), weight.shape[1])
        if not len(rows := rows[chosen]):
            return output
        return output.index_put([chosen], self._heard(weight.T, rows, rows @ weight))


def _identity(weight: Tensor) -> Hashable:
    """Of a matrix as [outputs, inputs]. Used the other way round, it is not the same."""
    if weight.ndim != 2:
        return None
    if isinstance(weight, Paged):
        return weight.live[0].name, weight.flipped
    return weight.data_ptr(), weight.shape, weight.stride(1)
