"""Where a graph's weights came from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.core.errors import InputError


@dataclass
class Origin:
    """Where the weights came from: their names there, their stored size, and their tokenizer."""

    name: str = "a Step35 model"
    stored_names: Mapping[str, str] = field(default_factory=dict)
    stored_bits: float | None = None
    load_tokenizer: Callable[[], Any] | None = None

    @cached_property
    def tokenizer(self) -> Any:
        if self.load_tokenizer is None:
            raise InputError(f"{self.name}: has no tokenizer; give it token ids")
        return self.load_tokenizer()
