"""What `Model` needs of a module. `transformers_backend` and `graph_backend` each provide it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.models.name_map import Conversion


class Backend(ABC):
    """A module, with its `config` as a dict, its `context` length and its `vocabulary` size."""

    config: dict[str, Any]
    context: int | None
    vocabulary: int

    def __init__(self, module: Any) -> None:
        self.module = module
        self.parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))

    @abstractmethod
    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, time] ids to logits."""

    @abstractmethod
    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        """The name of the list that holds its layers, and those; none if that is not known."""

    @abstractmethod
    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        """Up to `count` ids after each row, always the likeliest."""

    @abstractmethod
    def conversion(self) -> Conversion:
        """How the tensors of its checkpoint, if that is known, became its parameters."""

    def as_stored(self, parameter: str, values: Tensor) -> Tensor:
        """A whole parameter's values as its checkpoint has them."""
        return values

    def module_with(self, changed: Mapping[str, Tensor]) -> Any:
        """A copy of the module with these parameters, which shares all others."""
        # deepcopy takes what its memo already holds, so this swaps tensors and keeps ties.
        memo = {id(t): t for t in (*self.parameters.values(), *self.module.buffers())}
        for name, tensor in changed.items():
            memo[id(self.parameters[name])] = torch.nn.Parameter(tensor, requires_grad=False)
        return copy.deepcopy(self.module, memo)
