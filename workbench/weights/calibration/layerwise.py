"""Calibration a stage at a time: activations go forward, and gradients come back, through a cache.

What the cache holds is not done again, and what it has lost is done again when it is next read.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.core.cache import DiskCache
from workbench.core.digest import digest
from workbench.core.errors import InputError
from workbench.core.mapping import ReadOnly
from workbench.core.memory import Allowance, trim
from workbench.core.progress import progress
from workbench.models import stages as staging
from workbench.models.paging import fastest_float32, reading_bytes
from workbench.models.probe import for_probing, peak_bytes
from workbench.models.stages import Span, Stages, State, States
from workbench.weights.calibration.fisher import Recorder, SensitivityRecorder, tied
from workbench.weights.calibration.stats import InputStats
from workbench.weights.calibration.storage import from_triangle, lower_triangle, symmetric

Windows = Sequence[tuple[str, Tensor]]  # each with where it came from
Use = tuple[str, int]  # a matrix of the module, and one of its `Stages.places`

_JOINED_STAGES = 16  # at most, so that a killed run loses only minutes
_ENOUGH_TOKENS = 15_000  # for each matrix; with more, every other window's gradient will do


@dataclass(frozen=True)
class Weighting:
    """How tokens count: for a `share` by their gradients, or with None alike but for the `sink`."""

    share: float | None = None
    sink: float = 0
    seed: int = 0


def expert_of(live: MatrixInfo) -> int | None:
    numbered = re.search(r"experts?[._](\d+)\b", live.name)
    return int(numbered[1]) if numbered else None


def routed_share(model: Catalog) -> float:
    """Return the share of the tokens that one expert sees; 1 if the model does not say."""
    experts = len({expert_of(info) for info in model.matrices.values()} - {None})
    return min(1.0, model.size("num_experts_per_tok", "moe_top_k") / max(experts, 1)) or 1.0


def calibration_disk(model: Catalog, names: Sequence[str], tokens: int) -> int:
    """Return about the most bytes that states and covariances take at once."""
    shared = ("k_proj", "v_proj", "up_proj", "w3", "attn_k", "attn_v", "ffn_up")  # as a neighbour
    own = (name for name in names if not any(f".{part}" in name for part in shared))
    covariances = sum(2 * model.matrices[name].shape[1] ** 2 for name in own)
    width = model.size("hidden_size", "n_embd", "d_model")
    stages = min(model.size("num_hidden_layers", "n_layer"), model.parameters // 2**24)
    return covariances + 4 * tokens * width * stages


class Layerwise(ReadOnly[str, InputStats]):
    """The statistics of the named matrices on some windows. `run` measures what is missing.

    The `key` identifies the model. Memory decides how the work is cut up, never what comes of it.
    """

    def __init__(
        self,
        stages: Stages,
        names: Sequence[str],
        cache: DiskCache,
        key: str,
        allowance: Allowance,
        windows: Windows,
        weighting: Weighting,
    ) -> None:
        self._entries, self._windows, self._weighting = dict.fromkeys(names), windows, weighting
        self._cache, self._allowance = cache, allowance
        self._has_gradients = weighting.share is not None
        self._model = stages.model.with_lazy({}, rough=self._has_gradients)
        self._stages, self._live = stages.on(self._model), self._model.names.live_matrices(names)
        self.key = digest(key, sorted(self._live), [ids for _, ids in windows], weighting)
        self._tokens = sum(len(ids) for _, ids in windows)
        self._stride = 2 if self._tokens * routed_share(self._model) > _ENOUGH_TOKENS else 1
        self._states = States(self._stages, cache, self.key)
        self._last: tuple[str, Tensor] = ("", torch.zeros(0))  # neighbours share a covariance

    def __getitem__(self, name: str) -> InputStats:
        """Return a matrix's statistics, from those of the module's matrices that hold its rows."""
        if name not in self._entries:
            raise KeyError(name)
        parts, (outputs, inputs) = self._model.names.parts[name], self._model.matrices[name].shape
        measured = [(part, stats) for part in parts if (stats := self._of_live(part.live))]
        if not measured:
            return InputStats.none(inputs)
        if (first := measured[0][1]).sensitivity is None:
            return first
        sensitivity = torch.zeros(outputs)
        for part, stats in measured:
            assert stats.sensitivity is not None
            sensitivity[part.rows] = stats.sensitivity[part.at] * part.scale**2
        return replace(first, sensitivity=sensitivity)

    def _of_live(self, live: MatrixInfo) -> InputStats | None:
        uses = []
        for place in self._stages.places(live):
            if (stats := self._read(live, place)) is None:
                self.run()
            if (stats := stats or self._read(live, place)) is None:
                raise InputError(f"{self._cache.folder}: cannot hold the calibration; raise `disk`")
            uses += [stats] * bool(stats.tokens)
        return tied(*uses) if len(uses) == 2 and live.is_of_tokens else next(iter(uses), None)

    def _entry(self, *parts: object) -> str:
        return f"calibration/{digest(self.key, *parts)}"

    def _read(self, live: MatrixInfo, place: int) -> InputStats | None:
        if (stored := self._cache.read_tensors(self._entry(live.name, place))) is None:
            return None
        if not (tokens := int(stored["tokens"])):
            return InputStats.none(live.shape[1])
        key, (last, covariance) = bytes(stored["covariance"].tolist()).decode(), self._last
        if key != last:
            if (triangle := self._cache.read_tensors(key)) is None:
                self._cache.drop(self._entry(live.name, place))
                return None
            covariance = symmetric(from_triangle(triangle["values"], live.shape[1]))
            self._last = key, covariance
        return InputStats(covariance, tokens, stored.get("sensitivity"))

    def _write(self, recorder: Recorder, uses: Sequence[Use]) -> None:
        products, lookups = recorder.statistics()
        written: dict[int, str] = {}
        for name, place in uses:
            # Outside the layers, a matrix is looked up before them and multiplies after them.
            is_early = place == 0 and (name, self._stages.end - 1) in uses
            stats = (not place and lookups.get(name)) or (None if is_early else products.get(name))
            stored = {"tokens": torch.tensor(stats.tokens if stats else 0)}
            if stats:
                if not (key := written.get(id(stats.covariance))):
                    key = written[id(stats.covariance)] = self._entry(name, place, "covariance")
                    self._cache.write_tensors(key, {"values": lower_triangle(stats.covariance)})
                stored["covariance"] = torch.tensor(list(key.encode()), dtype=torch.uint8)
            if stats and stats.sensitivity is not None:
                stored["sensitivity"] = stats.sensitivity
            self._cache.write_tensors(self._entry(name, place), stored)

    def _watched(self, span: Span) -> dict[Use, MatrixInfo]:
        return {
            (name, place): live
            for name, live in self._live.items()
            for place in self._stages.places(live)
            if span[0] <= place < span[1]
        }

    def _is_missing(self, watched: Iterable[Use]) -> bool:
        return not all(self._entry(*use) in self._cache for use in watched)

    def _recorder(self, stages: Stages, span: Span, watched: Iterable[Use]) -> Recorder:
        live = {name: self._live[name] for name, _ in watched}
        if self._weighting.share is None:
            return Recorder(stages, span, live, self._weighting.sink)
        return SensitivityRecorder(stages, span, live, self._weighting.share, self._stride)

    @cached_property
    def _peaks(self) -> dict[Span, int]:
        """The memory that one window takes in each stage, with the covariances of no expert."""
        stages, peaks, state = self._stages.on(for_probing(self._model)), {}, State()
        tokens = max((ids for _, ids in self._windows), key=len)

        def window(span: Span, recorder: Recorder) -> None:
            nonlocal state
            before = state
            with stages.model.running():
                if isinstance(recorder, SensitivityRecorder):
                    state = stages.run(span, tokens, before) if span[1] < stages.end else {}
                    recorder.backward(tokens, before, state or None, "", 0)
                else:
                    state = recorder.forward(tokens, before, "")

        for span in stages.spans():
            watched = self._watched(span)
            shared = [use for use, live in watched.items() if expert_of(live) is None]
            widest = max((live.shape[1] for live in watched.values()), default=0)
            peaks[span] = peak_bytes(partial(window, span, self._recorder(stages, span, shared)))
            peaks[span] += 12 * widest**2  # to finish and store one covariance
        return peaks

    @property
    def least_bytes(self) -> int:
        """The memory that the rest of the work needs."""
        if not self._is_missing(self._watched((0, self._stages.end))):
            return 0
        return max(self._peaks.values()) + reading_bytes(self._model)

    def run(self) -> None:
        """Measure each stage that has a matrix with no statistics in the cache."""
        spans = [span for span in self._stages.spans() if self._is_missing(self._watched(span))]
        if not spans:
            return
        self._allowance.require(self._model.name, self.least_bytes)
        self._cache.reserve(calibration_disk(self._model, list(self._entries), self._tokens))
        room = self._allowance.room(self.least_bytes, self._model.device)
        if self._has_gradients:
            spans = self._backwards(spans[0][0], spans[-1][1], room)
        with fastest_float32() if self._has_gradients else nullcontext():
            for span in progress(spans, "calibrating"):
                cuts = [cut for cut in self._stages.cuts if cut <= span[0]]
                self._states.fill(cuts, [ids for _, ids in self._windows], room)
                self._measure(span, room, is_last=span == spans[-1])
                self._drop([span[1]] if self._has_gradients else [])
        self._model.keep(0)
        self._drop(self._stages.cuts)

    def _backwards(self, first: int, last: int, room: int) -> list[Span]:
        """Return the stages that gradients must come back through, the latest first.

        The latest are joined as far as `room` allows, since a stage's states cost a forward pass.
        """
        numbers = range(len(self._windows))
        for top in (cut for cut in self._stages.cuts if cut >= last):
            if all(self._gradient_entry(top, number) in self._cache for number in numbers):
                break
        spans = [span for span in self._stages.spans(first) if span[1] <= top][::-1]
        weights, needed, joined = 0, 0, 0
        for span in spans:
            used = self._model.names.live.values()
            own = [live for live in used if span[0] <= self._stages.places(live)[-1] < span[1]]
            weights += sum(math.prod(live.shape) for live in own)
            needed += self._peaks[span] + _expert_bytes(self._watched(span).values())
            if needed + 4 * weights > room or weights > _JOINED_STAGES * staging.STAGE_WEIGHTS:
                break
            joined += 1
        return [(spans[joined - 1][0], top), *spans[joined:]] if joined else spans

    def _measure(self, span: Span, room: int, *, is_last: bool) -> None:
        """Run a stage on all windows: several times, if its experts' covariances do not fit."""
        watched = self._watched(span)
        experts = {use: expert_of(live) for use, live in watched.items()}
        count = math.ceil(_expert_bytes(watched.values()) / max(room, 1))
        count = max(1, min(count, len(set(experts.values()) - {None})))
        passes = [
            [use for use in watched if (experts[use] or 0) % count == n] for n in range(count)
        ]
        for uses in (passes := [uses for uses in passes if self._is_missing(uses)] or [[]]):
            recorder = self._recorder(self._stages, span, uses)
            self._model.keep(room - _expert_bytes(watched[use] for use in uses))
            trim()
            for number, (_, tokens) in enumerate(progress(self._windows, "windows")):
                made = self._record(recorder, span, number)
                if uses is not passes[-1] or is_last:
                    continue
                if self._has_gradients:
                    self._cache.write_tensors(self._gradient_entry(span[0], number), made)
                else:
                    self._cache.write_tensors(self._states.entry(span[1], tokens), made)
            self._model.keep(0)
            self._write(recorder, uses)

    def _record(self, recorder: Recorder, span: Span, number: int) -> State:
        """Run one window. Return the gradient before the stage, or else the state after it."""
        where, tokens = self._windows[number]
        state = self._states.at(span[0], tokens)
        with self._model.running():
            if not isinstance(recorder, SensitivityRecorder):
                return recorder.forward(tokens, state, where)
            if number % self._stride:
                recorder.forward(tokens, state, where)
                return {}
            seed = self._weighting.seed * len(self._windows) + number
            return recorder.backward(tokens, state, self._gradient(span[1], number), where, seed)

    def _gradient(self, cut: int, number: int) -> State | None:
        """Return the loss's gradient at a cut, for one window; None at the end."""
        if cut == self._stages.end:
            return None
        span, stored = self._stages.spans(cut)[0], self._gradient_entry(cut, number)
        if (gradient := self._cache.read_tensors(stored)) is None:
            return self._record(self._recorder(self._stages, span, []), span, number)
        return gradient

    def _gradient_entry(self, cut: int, number: int) -> str:
        return f"activations/{digest(self.key, 'gradient', cut, number)}"

    def _drop(self, cuts: Iterable[int]) -> None:
        for cut, (number, (_, tokens)) in product(cuts, enumerate(self._windows)):
            self._cache.drop(self._states.entry(cut, tokens))
            self._cache.drop(self._gradient_entry(cut, number))


def _expert_bytes(live: Iterable[MatrixInfo]) -> int:
    return sum(4 * info.shape[1] ** 2 for info in live if expert_of(info) is not None)
