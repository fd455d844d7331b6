"""Catching each use of a matrix while a model runs."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from workbench.checkpoints.tensors import MatrixInfo
from workbench.models.paging import Paged

_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm)


class Products(TorchFunctionMode):
    """While active, each `live` matrix reads `before(name, x)`, and gives `after(name, x, y)`.

    The input of an embedding lookup is its ids. This watches products, not modules, since routers
    and stacked experts have no module of their own.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        live: Iterable[MatrixInfo],
        after: Callable[[str, Tensor, Tensor], Tensor] = lambda name, x, y: y,
        before: Callable[[str, Tensor], Tensor] = lambda name, x: x,
    ) -> None:
        super().__init__()
        self._before, self._after, infos = before, after, list(live)
        self._names = {_identity(info.view(parameters[info.tensor])): info.name for info in infos}
        self._stacks = {id(parameters[i.tensor]) for i in infos if i.expert is not None}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (functional.linear, functional.embedding) and len(args) > 1:
            return self._product(args[1], args[0], lambda x: func(x, *args[1:], **kwargs))
        if func is torch.addmm and len(args) == 3:
            return self._product(args[2].T, args[1], lambda x: func(args[0], x, args[2], **kwargs))
        if func in _MATMULS and len(args) == 2 and min(x.ndim for x in args) > 1 and not kwargs:
            left, right = args
            if id(right) in self._stacks and left.ndim == 3:
                return torch.stack([self._routed(*pair) for pair in zip(left, right, strict=True)])
            if _identity(left) in self._names:  # W·xᵀ, as in Mamba
                return self._product(left, right.mT, lambda x: func(left, x.mT).mT).mT
            return self._product(right.mT, left, lambda x: func(x, right))
        return func(*args, **kwargs)

    def _product(self, weight: Tensor, rows: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        if (name := self._names.get(_identity(weight))) is None:
            return run(rows)
        rows = self._before(name, rows) if rows.is_floating_point() else rows
        return self._after(name, rows, run(rows))

    def _routed(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Llama 4 gives every expert every token, as zeros where the token went elsewhere."""
        chosen, output = rows.any(1), rows.new_zeros(len(rows), weight.shape[1])
        if not len(rows := rows[chosen]):
            return output
        return output.index_put([chosen], self._product(weight.T, rows, lambda x: x @ weight))


def _identity(weight: Tensor) -> Hashable:
    """Of a matrix as [outputs, inputs]. Used the other way round, it is not the same."""
    if weight.ndim != 2:
        return None
    if isinstance(weight, Paged):
        return weight.live[0].name, weight.flipped
    return weight.data_ptr(), weight.shape, weight.stride(1)
