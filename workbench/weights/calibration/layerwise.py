"""Calibration a stage at a time: activations go forward, and gradients come back, through a shelf.

What the shelf already holds is not done again, so a run that was killed goes on where it stopped.
"""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.checkpoints.shelf import Shelf
from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.core import memory
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.stages import Stages, State
from workbench.weights.calibration.fisher import Recorder, SensitivityRecorder
from workbench.weights.calibration.stats import InputStats


@dataclass(frozen=True)
class Pass:
    """One run of a stage over all windows, which watches these `live` matrices."""

    stage: int
    live: Mapping[str, MatrixInfo]
    key: str
    is_last: bool  # of its stage


def expert_of(live: MatrixInfo) -> int | None:
    numbered = re.search(r"experts?[._](\d+)\b", live.name)
    return int(numbered[1]) if numbered else None


def routed_share(model: Catalog) -> float:
    """The share of the tokens that one expert sees; 1 if the model has none, or does not say."""
    experts = len({expert_of(info) for info in model.matrices.values()} - {None})
    return min(1.0, model.size("num_experts_per_tok", "moe_top_k") / max(experts, 1)) or 1.0


class Layerwise:
    """Measures `live` matrices on `windows`, which are keyed by where in the text they lie.

    With a `weighted_share` it measures sensitivities too. Experts whose covariances take more than
    `room` bytes are measured in several passes.
    """

    def __init__(
        self,
        model: Model,
        live: Mapping[str, MatrixInfo],
        windows: Sequence[tuple[str, Tensor]],
        shelf: Shelf,
        *,
        weighted_share: float | None = None,
        sink_share: float = 0,
        seed: int = 0,
        room: int = sys.maxsize,
        stages: Stages | None = None,
    ) -> None:
        self._model, self._windows, self._shelf, self._room = model, windows, shelf, room
        self._share, self._seed, self._stages = weighted_share, seed, stages or Stages(model)
        self._sink_share = sink_share
        watched: list[dict[str, MatrixInfo]] = [{} for _ in range(len(self._stages))]
        for name, info in live.items():
            for stage in self._stages.of(info):
                watched[stage][name] = info
        used = [stage for stage, mine in enumerate(watched) if mine]
        order = (
            range(used[-1] + 1)
            if weighted_share is None
            else range(len(watched) - 1, used[0] - 1, -1)
        )
        self.passes = [each for stage in order for each in _passes(stage, watched[stage], room)]

    def advance(self, stages: int) -> None:
        """Put on the shelf the states that this many first stages give."""
        for stage in progress(range(stages), "reading ahead"):
            if f"state {stage + 1}, {len(self._windows) - 1}" not in self._shelf:
                self._measure(Pass(stage, {}, "", True), backward=False)

    def run(
        self, passes: Sequence[Pass], later: Callable[[str], InputStats | None]
    ) -> Iterator[tuple[Pass, dict[str, InputStats]]]:
        """Each pass with its statistics. The caller keeps them, and `later` gives them back."""
        backward = self._share is not None
        if backward and passes:
            self.advance(passes[0].stage)
        for each in progress(passes, "calibrating"):
            yield each, self._measure(each, backward=backward).statistics(later)
            for number in range(len(self._windows) * each.is_last):
                self._shelf.drop(f"state {each.stage}, {number}")
                self._shelf.drop(f"pull {each.stage + 1}, {number}")

    def _measure(self, each: Pass, *, backward: bool) -> Recorder:
        model, shelf, stage = self._model, self._shelf, each.stage
        is_final, where = stage == len(self._stages) - 1, (model, self._stages, stage, each.live)
        recorder = (
            SensitivityRecorder(*where, self._share or 0, self._seed)
            if backward
            else Recorder(*where, self._sink_share)
        )
        model.keep(self._room - _expert_bytes(each.live))
        memory.trim()

        def stored(key: str) -> State:
            return {place: value.to(model.device) for place, value in shelf.get(key).items()}

        for number, (origin, tokens) in enumerate(progress(self._windows, "windows")):
            state = stored(f"state {stage}, {number}") if stage else {}
            with model.running():
                if isinstance(recorder, SensitivityRecorder):
                    pull = None if is_final else stored(f"pull {stage + 1}, {number}")
                    key, made = (
                        f"pull {stage}, {number}",
                        recorder.backward(tokens, state, pull, origin),
                    )
                else:
                    key, made = (
                        f"state {stage + 1}, {number}",
                        recorder.forward(tokens, state, origin),
                    )
            if each.is_last and (stage > 0 if backward else not is_final):
                shelf.put(key, made)
        return recorder


def _expert_bytes(live: Mapping[str, MatrixInfo]) -> int:
    return sum(4 * i.shape[1] ** 2 for i in live.values() if expert_of(i) is not None)


def _passes(stage: int, live: Mapping[str, MatrixInfo], room: int) -> list[Pass]:
    experts = {name: expert_of(info) for name, info in live.items()}
    count = max(
        1, min(math.ceil(_expert_bytes(live) / max(room, 1)), len(set(experts.values()) - {None}))
    )
    return [
        Pass(
            stage,
            {name: info for name, info in live.items() if (experts[name] or 0) % count == number},
            f"stage {stage}, pass {number} of {count}",
            number == count - 1,
        )
        for number in range(count)
    ]


def gather(model: Model, name: str, live: Mapping[str, InputStats]) -> InputStats:
    """A matrix's statistics, from those of the module's matrices that hold its rows."""
    parts, (outputs, inputs) = model.names.parts_of(name), model.matrices[name].shape
    measured = [(part, live[part.live.name]) for part in parts if part.live.name in live]
    if not measured:
        return InputStats.none(inputs)
    if (first := measured[0][1]).sensitivity is None:
        return first
    sensitivity = torch.zeros(outputs)
    for part, stats in measured:
        if stats.sensitivity is not None:
            sensitivity[part.rows] = stats.sensitivity[part.at] * part.scale**2
    return replace(first, sensitivity=sensitivity)
