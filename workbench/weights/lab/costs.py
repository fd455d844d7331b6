"""What one codec on one matrix costs, in bytes and in KL. Each pair is worked out once.

A change δ to row i adds about ½·gᵢ·δ·H·δ to the KL, for the row's sensitivity g and the inputs'
covariance H. That is the KL's second-order term, with each row taken apart from all others. It is
far off for the few matrices that matter most, and for attention under a fitted codec, whose errors
average out over the tokens that a head reads. Those terms are corrected by running the model.
"""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import TensorSource
from workbench.core.digest import source_digest
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.windows import TokenWindow, evenly_spaced, window_length
from workbench.weights.calibration.stats import InputStats, importance_sample
from workbench.weights.codecs.codec import Codec, run_codec
from workbench.weights.codecs.gptq import Gptq
from workbench.weights.codecs.rounding import Rounding
from workbench.weights.engine import Engine, Task
from workbench.weights.lab.coded import Assignment, MatrixCoder
from workbench.weights.lab.measure import Runner
from workbench.weights.lab.routing import Importance, Routing
from workbench.weights.matrix import Matrix

_CODE = source_digest("weights/lab/costs.py", "weights/lab/measure.py")
_SAMPLED_ROWS, _ROWS_PER_SAMPLE = 128, 64
_FEW_TOKENS = 0.5
_HEAVY = 8  # times the median matrix's harm
_PROBED_LAYERS = 6  # of each role in attention
_LARGE_KL, _LARGE_SHARE = 0.05, 0.25


@dataclass(frozen=True)
class Cost:
    """`error` is the RMS change of the outputs over their RMS, weighted as the KL is.

    `kl` is the second-order term times its measured `correction`.
    """

    nbytes: int
    kl: float
    error: float
    calibrated: bool = False
    correction: float = 1.0

    def corrected(self, factor: float) -> "Cost":
        return replace(self, kl=self.kl / self.correction * factor, correction=factor)


class Costs:
    """The costs of codecs on an engine's matrices, of which up to so many are `corrected`."""

    def __init__(self, engine: Engine, corrected: int = 12) -> None:
        # A measured KL would hold the changes of expert, which `Routing` adds by itself.
        is_routed = any(info.kind == "router" for info in engine.source.matrices.values())
        self._most_corrected = 0 if is_routed else corrected
        self.engine, self.runner = engine, Runner(engine)
        self.source: TensorSource = engine.source
        self._usual: dict[tuple[str, bool], float] = {}

    def of(self, codecs: Assignment) -> dict[str, Cost]:
        """Return each matrix's cost in one recipe. A large term that leads it is measured."""
        costs = {}
        for name, (cost,) in self.options({n: [codec] for n, codec in codecs.items()}).items():
            if isinstance(cost, str):
                raise InputError(cost)
            costs[name] = cost
        least = max(_LARGE_KL, _LARGE_SHARE * sum(cost.kl for cost in costs.values()))
        for name in [name for name in costs if self._most_corrected and costs[name].kl > least]:
            costs[name] = costs[name].corrected(self._measured([name], codecs[name]))
        return costs

    def options(self, choices: Mapping[str, Sequence[Codec]]) -> dict[str, list[Cost | str]]:
        """Return each choice's cost for each matrix; or, where a codec refuses it, the reason."""
        pairs = [(name, codec) for name, codecs in choices.items() for codec in codecs]
        if self._most_corrected:
            self.runner.require(pairs, window_length(self.engine.model, None), calibrates=True)
        found = self._second_order(choices)
        for name in progress(found, "correcting"):
            found[name] = [
                cost
                if isinstance(cost, str)
                else cost.corrected(self._correction(name, cost.calibrated))
                for cost in found[name]
            ]
        return found

    def _second_order(self, choices: Mapping[str, Sequence[Codec]]) -> dict[str, list[Cost | str]]:
        self.engine.calibration.check_covers(choices)
        coder = MatrixCoder(self.engine)
        loader = cache(lambda name, inputs: partial(self._sample, coder, name, inputs))

        def task(name: str, codec: Codec) -> Task:
            inputs = coder.inputs_for(codec)
            load = loader(name, "pooled" if inputs == "pooled" else "own")
            is_head = self.source.matrices[name].kind == "head"
            work = partial(_cost, codec, inputs != "none", is_head)
            return Task(self._key(name, coder.digest(codec)), load, work)

        def cost(task: Task) -> Cost | str:
            stored = json.loads(self.engine.result(task))
            return stored if isinstance(stored, str) else Cost(*stored)

        tasks = {name: [task(name, codec) for codec in codecs] for name, codecs in choices.items()}
        pairs = [(name, codec) for name, codecs in choices.items() for codec in codecs]
        coder.run((task for listed in tasks.values() for task in listed), pairs, "costing")
        return {name: [*map(cost, listed)] for name, listed in tasks.items()}

    def _key(self, *parts: object) -> str:
        return self.engine.key("costs", _CODE, self.engine.calibration_digest, *parts)

    @cached_property
    def importances(self) -> dict[str, Importance]:
        """Those of all calibrated matrices."""

        def importance(name: str) -> tuple[float, float, int]:
            rows = self._sample(MatrixCoder(self.engine), name, "own")
            energies = rows.matrix.weight.square().mean(1).double()
            noise = float(rows.sensitivity.double() @ energies) * float(rows.covariance.trace()) / 2
            return rows.whole_kl, noise, rows.tokens

        def all_of_them() -> dict[str, tuple[float, float, int]]:
            names = [n for n in self.source.matrices if n in self.engine.calibration.inputs]
            return {name: importance(name) for name in progress(names, "weighing")}

        stored = self.engine.cache.json(self._key("importances"), all_of_them)
        return {name: Importance(*values) for name, values in stored.items()}

    @cached_property
    def routing(self) -> Routing:
        return Routing.of(self.source.matrices, self.importances)

    @cached_property
    def heaviest(self) -> list[str]:
        """The matrices in which noise does the most harm, whose costs are corrected."""
        harms = {n: each.noise_kl for n, each in self.importances.items() if each.tokens}
        least = _HEAVY * statistics.median(harms.get(name, 0) for name in self.source.matrices)
        heavy = [name for name, harm in harms.items() if harm > least]
        return sorted(heavy, key=lambda name: -harms[name])[: self._most_corrected]

    def _correction(self, name: str, calibrated: bool) -> float:
        """Return a matrix's correction for any codec: that of 4 bits, fitted or not."""
        group, names = name, [name]
        if name not in self.heaviest:
            group = layer_and_role(name)[1]
            names = self._attention.get(group, []) if calibrated and self._most_corrected else []
        if names and (group, calibrated) not in self._usual:
            probe = Gptq(4) if calibrated else Rounding(4)
            self._usual[group, calibrated] = self._measured(names, probe)
        return self._usual[group, calibrated] if names else 1.0

    @cached_property
    def _attention(self) -> dict[str, list[str]]:
        """For each role in attention, some of its ordinary matrices, from early to late."""
        roles: dict[str, list[str]] = {}
        for name, each in self.importances.items():
            if self.source.matrices[name].kind == "attention" and each.tokens:
                roles.setdefault(layer_and_role(name)[1], []).append(name)
        light = {role: [n for n in own if n not in self.heaviest] for role, own in roles.items()}
        return {role: evenly_spaced(own, _PROBED_LAYERS) for role, own in light.items()}

    def _measured(self, names: Sequence[str], probe: Codec) -> float:
        """Return the KL that a codec on these matrices really adds, over their second-order sum."""
        coder = MatrixCoder(self.engine)

        def measured() -> float:
            found = self._second_order({name: [probe] for name in names}).values()
            if not (kl := sum(cost.kl for (cost,) in found if isinstance(cost, Cost))):
                return 1.0
            changed = {name: partial(coder.decoded, name, probe) for name in names}
            by_window = self.runner.per_token(changed, self._unseen).groupby("window")["kl"].mean()
            # One window in an odd script can have fifty times the KL of the others.
            return float(by_window.median()) / kl

        key = self._key(names, coder.digest(probe), [window.tokens for window in self._unseen])
        return float(self.engine.cache.json(key, measured))

    @cached_property
    def _unseen(self) -> list[TokenWindow]:
        return [TokenWindow(tokens, 1) for _, tokens in self.engine.unseen if len(tokens) > 1]

    def of_change(self, name: str, changed: Tensor) -> float:
        """Return the KL that these weights would add in the matrix's place."""
        self.engine.calibration.check_covers([name])
        rows = self._sample(MatrixCoder(self.engine), name, "own")
        kl = kl_of(rows.matrix.weight - changed, rows.sensitivity, rows.covariance)
        return kl * self._correction(name, False)

    def _sample(self, coder: MatrixCoder, name: str, inputs: str) -> "_RowSample":
        matrix = coder.loader(name, inputs)()
        own = matrix.require_inputs() if inputs == "own" else self.engine.calibration.inputs[name]
        if own.is_empty:
            return _RowSample(matrix, self._idle_statistics(name))
        return _RowSample(matrix, replace(own, covariance=matrix.require_inputs().covariance))

    def _idle_statistics(self, name: str) -> InputStats:
        """Count a matrix that no token reached as another expert's one token: other text will."""
        matrices, inputs = self.source.matrices, self.engine.calibration.inputs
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


class _RowSample:
    """One matrix, and a `sample` of its rows, chosen and weighted by how much they matter."""

    def __init__(self, matrix: Matrix, stats: InputStats) -> None:
        self.matrix, self.tokens = matrix, stats.tokens
        self.sensitivity = _sensitivity(matrix.name, stats).float()
        self.covariance = stats.covariance.float()
        count = max(_SAMPLED_ROWS, matrix.shape[0] // _ROWS_PER_SAMPLE)
        count //= 1 + (without_expert(matrix.name) != matrix.name)  # a stack's errors average out
        self.sample, self.weights = matrix, self.sensitivity
        if matrix.shape[0] > 2 * count and self.sensitivity.any() and matrix.weight.any():
            energies = self.sensitivity * matrix.weight.norm(dim=1).square()
            rows, times = importance_sample(energies, count)
            inputs = replace(matrix.require_inputs(), sensitivity=self.sensitivity[rows])
            self.sample = Matrix(matrix.weight[rows], matrix.name, inputs=inputs)
            self.weights = (self.sensitivity[rows] * times).float()
        self.whole_kl = kl_of(self.sample.weight, self.weights, self.covariance)


def _cost(codec: Codec, gets_inputs: bool, is_head: bool, rows: _RowSample) -> bytes:
    """Return a `Cost`'s fields as JSON, or the codec's reason for refusing the matrix."""
    nbytes = codec.size_by_rows(rows.matrix.shape)
    matrix, weights = (
        (rows.matrix, rows.sensitivity) if nbytes is None else (rows.sample, rows.weights)
    )
    try:
        trip = run_codec(matrix if gets_inputs else Matrix(matrix.weight, matrix.name), codec)
    except InputError as refusal:
        return json.dumps(str(refusal)).encode()
    change = matrix.weight - trip.decoded
    kl = kl_of(change, weights, rows.covariance)
    if trip.calibrated and rows.tokens:
        # It hid its errors where these tokens do not reach, but other text reaches further.
        inputs_per_token = matrix.shape[1] / matrix.require_inputs().tokens
        spread = float(change.square() @ rows.covariance.diagonal() @ weights) / 2
        hedged = kl + min(_FEW_TOKENS * inputs_per_token, 1.0) * max(spread - kl, 0.0)
        # A head's variances can be mostly a mean that all text shares, which is no risk.
        is_bounded = is_head and inputs_per_token < 1
        kl = min(hedged, kl / (1 - inputs_per_token) ** 2) if is_bounded else hedged
    error = math.sqrt(kl / rows.whole_kl) if rows.whole_kl else 0.0
    size = len(trip.data) if nbytes is None else nbytes
    return json.dumps([size, kl, error, trip.calibrated]).encode()


def kl_of(change: Tensor, sensitivity: Tensor, covariance: Tensor) -> float:
    by_row = (change @ covariance).mul_(change).sum(1).double()
    return max(float(by_row @ sensitivity.double()) / 2, 0.0)


def _sensitivity(name: str, stats: InputStats) -> Tensor:
    if stats.sensitivity is None:
        raise InputError(f"{name}: its calibration was made without sensitivity=True")
    return stats.sensitivity
