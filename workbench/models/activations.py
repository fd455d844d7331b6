"""What a model's layers gave for each window, kept on disk so that a run can begin at any layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from workbench.core.cache import DiskCache
from workbench.core.digest import digest
from workbench.core.progress import progress
from workbench.models.stages import Stages, State


@dataclass(frozen=True)
class Activations:
    """The states of the `stages`' model, in a cache. The `key` identifies that model."""

    stages: Stages
    cache: DiskCache
    key: str

    def at(self, cut: int, tokens: Tensor) -> State:
        """Return a window's state at a cut. A missing one is made from the nearest before it."""
        if not cut:
            return {}
        if (state := self.cache.read_tensors(self.entry(cut, tokens))) is None:
            earlier = (n for n in range(cut - 1, 0, -1) if self.entry(n, tokens) in self.cache)
            before = self.at(start := next(earlier, 0), tokens)
            with self.stages.model.running():
                state = self.stages.run((start, cut), tokens, before)
            self.cache.write_tensors(self.entry(cut, tokens), state)
        return {place: value.to(self.stages.model.device) for place, value in state.items()}

    def fill(self, cuts: Iterable[int], windows: Sequence[Tensor], room: int) -> None:
        """Make the states at these cuts in turn, keeping `room` bytes of weights for each."""
        cuts = [0, *filter(None, cuts)]
        missing = [t for t in windows if cuts[-1] and self.entry(cuts[-1], t) not in self.cache]
        for _, cut in progress(list(pairwise(cuts)) if missing else [], "running the original"):
            self.stages.model.keep(room)
            for tokens in progress(missing, "windows"):
                if self.entry(cut, tokens) not in self.cache:
                    self.at(cut, tokens)
        self.stages.model.keep(0)

    def entry(self, cut: int, tokens: Tensor) -> str:
        return f"activations/{digest(self.key, cut, tokens)}"
