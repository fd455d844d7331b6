"""A codec that prepares a matrix for another."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from workbench.weights.codecs.codec import Codec, check_codec


@dataclass(frozen=True)
class Wrapper(Codec):
    """A step before a `base` codec. It has the base's setting, rank and bits, for plots."""

    base: Codec

    def __post_init__(self) -> None:
        check_codec(self.base)

    @property
    @abstractmethod
    def _step(self) -> str:
        """The name of the step, with every setting that matters."""

    @property
    def method(self) -> str:
        return f"{self._step} + {self.base.method}"

    @property
    def setting(self) -> str:
        return self.base.setting

    @property
    def rank(self) -> int | None:
        return getattr(self.base, "rank", None)

    @property
    def bits(self) -> float:
        return getattr(self.base, "bits", math.nan)

    @property
    def uses_inputs(self) -> bool:
        return self.base.uses_inputs
