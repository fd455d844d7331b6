"""When two codecs are the same, so that work done for one serves the other."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from workbench.weights.codecs.codec import Codec


@dataclass(frozen=True, eq=False)
class _Itself:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def identity(value: Any) -> Hashable:
    """Equal for codecs of one class and the same settings, as those are now.

    A label is not enough: a reader edits a class and runs its cell again, or changes an attribute.

    >>> from workbench.weights import Gptq, Rounding
    >>> identity(Rounding(4)) == identity(Rounding(4)) != identity(Gptq(4))
    True
    """
    if isinstance(value, Codec):
        named: list[str] = [field.name for field in fields(value)] if is_dataclass(value) else []
        settings = vars(value) | {name: getattr(value, name) for name in named}
        public = {key: item for key, item in settings.items() if key[0] != "_"}
        # A private attribute may be a setting or a cache, so such a codec is only ever itself.
        return type(value), identity(public), len(public) < len(settings) and _Itself(value)
    if isinstance(value, Mapping):
        return tuple((key, identity(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(identity, value))
    if isinstance(value, Tensor):
        return identity(value.tolist())
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return value if isinstance(value, Hashable) else repr(value)
