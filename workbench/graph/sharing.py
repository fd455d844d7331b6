"""Sharing tensors: between embedding and head, and between a model and its changed copy."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from workbench.graph.config import Config, Shapes, check_shapes

M = TypeVar("M", bound=nn.Module)
Tensors = Mapping[str, Tensor]

_TABLE, _HEAD = "token_embd.weight", "output.weight"


def as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def untied_shapes(config: Config) -> Shapes:
    return replace(config, tied=False).shapes()


def tie_head(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """A tied head is the embedding's own parameter. Giving another head unties it."""
    table = tensors.get(_TABLE)
    if config.tied and table is not None and tensors.get(_HEAD, table) is table:
        return config, {**tensors, **dict.fromkeys((_TABLE, _HEAD), as_parameter(table))}
    return replace(config, tied=False), tensors


def merged(model: nn.Module, config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """The model's tensors with these in their place. A tied head follows a new embedding."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    if config.tied and _HEAD in own and own[_HEAD] is own.get(_TABLE):
        del own[_HEAD]
        return tie_head(config, {**own, **tensors})
    return replace(config, tied=False), {**own, **tensors}


def sharing_copy(model: M, config: Config, tensors: Tensors) -> M:
    """New modules that hold `config` and `tensors`, and otherwise what the old ones hold."""
    own = dict(model.named_parameters(remove_duplicate=False))
    check_shapes(shapes_of(own), shapes_of(tensors))

    def twin(module: nn.Module) -> Any:
        # A deep copy would also copy whatever a hook records into.
        made = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(made)[name] = value.copy() if isinstance(value, dict | set) else value
        if vars(module).get("config") == vars(model)["config"]:
            vars(made)["config"] = config
        return made

    copy: M = twin(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if name:
            copy.set_submodule(name, twin(module))
    for name, tensor in tensors.items():
        owner, _, slot = name.rpartition(".")
        setattr(copy.get_submodule(owner), slot, as_parameter(tensor))
    return copy
