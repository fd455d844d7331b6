"""Catching each use of a matrix while a model runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.checkpoints.tensors import MatrixInfo
from workbench.models.model import Model

# Where each way of applying a matrix takes its input and its weight.
_USES: dict[Callable[..., Any], tuple[int, int]] = {
    torch.nn.functional.embedding: (0, 1),
    torch.nn.functional.linear: (0, 1),
    torch.addmm: (1, 2),
    torch.matmul: (0, 1),
    Tensor.matmul: (0, 1),
}

Listener = Callable[[str, Tensor, Tensor], Tensor]


class Products(TorchFunctionMode):
    """While active, the output of each `live` matrix becomes `listener(name, input, output)`.

    The input of an embedding lookup is its ids. This watches products, not modules, since routers
    and stacked experts have no module of their own.
    """

    def __init__(self, model: Model, live: Iterable[MatrixInfo], listener: Listener) -> None:
        super().__init__()
        self._listener, parameters = listener, model.backend.parameters
        self._name_at = {info.view(parameters[info.tensor]).data_ptr(): info.name for info in live}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _USES and len(args) > _USES[func][1]:
            rows, weight = (args[position] for position in _USES[func])
            if weight.ndim == 2 and (name := self._name_at.get(weight.data_ptr())):
                return self._listener(name, rows, output)
        return output
