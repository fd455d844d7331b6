"""Where a graph's weights came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError


@dataclass(frozen=True)
class Source:
    """A tensor under its GGUF name is `checkpoint[name][..., rows, :] * scale + offset`."""

    name: str
    rows: slice = field(default_factory=lambda: slice(None))
    scale: float = 1.0
    offset: float = 0.0

    def convert(self, stored: Tensor) -> Tensor:
        chosen = stored if self.rows == slice(None) else stored[..., self.rows, :]
        return chosen if (self.scale, self.offset) == (1, 0) else chosen * self.scale + self.offset


@dataclass
class Origin:
    """The checkpoint's tensors, which of them makes each of the graph's, and its tokenizer."""

    name: str = "a Step35 model"
    sources: Mapping[str, Source] = field(default_factory=dict)
    stored: Mapping[str, TensorInfo] = field(default_factory=dict)
    stored_bits: float | None = None
    load_tokenizer: Callable[[], Any] | None = None

    @property
    def stored_names(self) -> dict[str, str]:
        names = {name: source.name for name, source in self.sources.items()}
        return names if len(set(names.values())) == len(names) else {}

    @cached_property
    def tokenizer(self) -> Any:
        if self.load_tokenizer is None:
            raise InputError(f"{self.name}: has no tokenizer; give it token ids")
        return self.load_tokenizer()
