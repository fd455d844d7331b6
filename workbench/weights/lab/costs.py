"""What one codec on one matrix costs, in bytes and in KL. Each pair is worked out once.

A change δ to row i adds about ½·gᵢ·δ·H·δ to the KL, for the row's sensitivity g and the inputs'
covariance H. That is the KL's second-order term, with each row taken apart from all others.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import TensorSource
from workbench.checkpoints.wbk import is_mask, weight_count
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats, drawn
from workbench.weights.codecs.codec import Codec, run_codec
from workbench.weights.lab.identity import identity
from workbench.weights.matrix import Matrix, Source, load_matrix, open_source

_SAMPLED_ROWS, _ROWS_PER_SAMPLE = 128, 64
_FEW_TOKENS = 0.5


@dataclass(frozen=True)
class Cost:
    """`error` is the RMS change of the outputs over their RMS, weighted as the KL is."""

    nbytes: int
    kl: float
    error: float


@dataclass(frozen=True)
class Stake:
    """The `kl` of a change as large as the matrix itself, and the `tokens` that reached it."""

    kl: float
    tokens: int


class Costs:
    """The costs known for a model and a calibration. They last as long as both do."""

    def __init__(self, source: Source, calibration: Calibration) -> None:
        if not isinstance(calibration, Calibration):
            raise InputError(
                f'need a calibrate(model, "*", sensitivity=True); got {calibration!r:.60}'
            )
        self.source, self.calibration = open_source(source), calibration
        shelves = _KEPT.setdefault(calibration, WeakKeyDictionary())
        owner, version = _weights_of(self.source)
        self.kept: dict[Hashable, Any] = shelves.setdefault(owner, {}).setdefault(version, {})

    @property
    def weights(self) -> int:
        return weight_count(self.source)

    @property
    def other_bytes(self) -> int:
        """What the model's norms, biases and other tensors that are no matrices take."""
        if "other bytes" not in self.kept:
            stored = sum(info.nbytes for info in self.source.tensors.values() if not is_mask(info))
            self.kept["other bytes"] = stored - sum(i.nbytes for i in self.source.matrices.values())
        return int(self.kept["other bytes"])

    def of(self, codecs: Mapping[str, Codec]) -> dict[str, Cost]:
        """The cost of each matrix under its codec."""
        costs = {}
        for name, (cost,) in self.options({n: [codec] for n, codec in codecs.items()}).items():
            if isinstance(cost, str):
                raise InputError(cost)
            costs[name] = cost
        return costs

    def options(self, choices: Mapping[str, Sequence[Codec]]) -> dict[str, list[Cost | str]]:
        """The cost of each choice for each matrix; or, where a codec refuses it, the reason."""
        distinct = {id(codec): codec for codecs in choices.values() for codec in codecs}
        pages = {
            at: self.kept.setdefault(("costs", identity(codec)), {})
            for at, codec in distinct.items()
        }
        missing = {
            name: new
            for name, codecs in choices.items()
            if (new := [codec for codec in codecs if name not in pages[id(codec)]])
        }
        self._check_covered(missing)
        for name, codecs in progress(missing.items(), "costing"):
            trial = self._trial(name)
            for codec in codecs:
                try:
                    pages[id(codec)][name] = trial.cost(codec)
                except InputError as refusal:
                    pages[id(codec)][name] = str(refusal)
        return {name: [pages[id(c)][name] for c in codecs] for name, codecs in choices.items()}

    def stakes(self, names: Iterable[str]) -> dict[str, Stake]:
        wanted, known = list(names), self.kept.setdefault("stakes", {})
        self._check_covered(missing := [name for name in wanted if name not in known])
        for name in progress(missing, "costing"):
            self._trial(name)
        return {name: known[name] for name in wanted}

    def of_change(self, name: str, changed: Tensor) -> float:
        """The KL that these weights would add in the matrix's place."""
        self._check_covered([name])
        trial = self._trial(name)
        return kl_of(trial.matrix.weight - changed, trial.sensitivity, trial.covariance)

    def _check_covered(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.calibration.inputs:
                raise InputError(
                    f"the calibration of {self.calibration.model} does not cover {name}; make it "
                    'with calibrate(model, "*", sensitivity=True)'
                )

    def _trial(self, name: str) -> "_Trial":
        matrix = load_matrix(self.source, name, self.calibration)
        own = matrix.require_inputs()
        trial = _Trial(matrix, self._stand_in(name) if own.is_empty else own)
        stake = Stake(trial.stake, 0 if own.is_empty else own.tokens)
        self.kept.setdefault("stakes", {})[name] = stake
        return trial

    def _stand_in(self, name: str) -> InputStats:
        """No token reached it, yet other text's will. It counts as a fellow expert's one token."""
        matrices, inputs = self.source.matrices, self.calibration.inputs
        info, role = matrices[name], layer_and_role(without_expert(name))[1]
        alike = [n for n, other in matrices.items() if other.shape == info.shape and n in inputs]
        alike.sort(key=lambda other: without_expert(other) != without_expert(name))
        for other in (n for n in alike if layer_and_role(without_expert(n))[1] == role):
            if not (stats := inputs[other]).is_empty:
                usual = _sensitivity(other, stats).mean() / stats.tokens
                variance = stats.covariance.diagonal().mean()
                return InputStats(
                    variance * torch.eye(info.shape[1]), 0, usual.expand(info.shape[0])
                )
        return replace(InputStats.none(info.shape[1]), sensitivity=torch.zeros(info.shape[0]))


class _Trial:
    """One matrix, and a sample of its rows, drawn by how much they matter."""

    def __init__(self, matrix: Matrix, stats: InputStats) -> None:
        self.matrix, self._tokens = matrix, stats.tokens
        self.sensitivity = _sensitivity(matrix.name, stats).float()
        self.covariance = stats.covariance.float()
        count = max(_SAMPLED_ROWS, matrix.shape[0] // _ROWS_PER_SAMPLE)
        self._sample, self._weights = matrix, self.sensitivity
        if matrix.shape[0] > 2 * count and self.sensitivity.any() and matrix.weight.any():
            rows, times = drawn(self.sensitivity * matrix.weight.norm(dim=1).square(), count)
            inputs = replace(matrix.require_inputs(), sensitivity=self.sensitivity[rows])
            self._sample = Matrix(matrix.weight[rows], matrix.name, inputs=inputs)
            self._weights = (self.sensitivity[rows] * times).float()
        self.stake = kl_of(self._sample.weight, self._weights, self.covariance)

    def cost(self, codec: Codec) -> Cost:
        nbytes = codec.size_by_rows(self.matrix.shape)
        matrix, weights = (
            (self.matrix, self.sensitivity) if nbytes is None else (self._sample, self._weights)
        )
        trip = run_codec(matrix, codec)
        change = matrix.weight - trip.decoded
        kl = kl_of(change, weights, self.covariance)
        if trip.calibrated and self._tokens:
            # It hid its errors where these tokens do not reach, but other text reaches further.
            unseen = min(_FEW_TOKENS * matrix.shape[1] / self._tokens, 1.0)
            spread = float(change.square() @ self.covariance.diagonal() @ weights) / 2
            kl += unseen * max(spread - kl, 0.0)
        error = math.sqrt(kl / self.stake) if self.stake else 0.0
        return Cost(len(trip.data) if nbytes is None else nbytes, kl, error)


def kl_of(change: Tensor, sensitivity: Tensor, covariance: Tensor) -> float:
    by_row = (change @ covariance).mul_(change).sum(1).double()
    return max(float(by_row @ sensitivity.double()) / 2, 0.0)


def _sensitivity(name: str, stats: InputStats) -> Tensor:
    if stats.sensitivity is None:
        raise InputError(f"{name}: its calibration was made without sensitivity=True")
    return stats.sensitivity


def _weights_of(source: TensorSource) -> tuple[object, Hashable]:
    """What holds the weights, and a mark that differs once they have been edited."""
    if isinstance(source, Model):
        return source.module, tuple((id(p), p._version) for p in source.backend.parameters.values())
    assert isinstance(source, Checkpoint)
    states = ((path.resolve(), path.stat()) for path in source.files)
    return Checkpoint, tuple((path, state.st_size, state.st_mtime_ns) for path, state in states)


_KEPT: WeakKeyDictionary[Calibration, WeakKeyDictionary[Any, dict[Hashable, dict[Any, Any]]]]
_KEPT = WeakKeyDictionary()
