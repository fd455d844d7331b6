"""Sums over text of what enters each matrix, and of how much its outputs matter."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoints.names import without_expert
from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.models.products import Products
from workbench.models.stages import Span, Stages, State
from workbench.weights.calibration.stats import InputStats

_STRIP = 256
_CACHED_VALUES = 1 << 19
_PROJECTIONS = 8


def _rows_in_cache(values: Tensor) -> int:
    """Return how many rows to work on at a time: logits are too large to copy quickly."""
    return max(1, _CACHED_VALUES // values.shape[1])


def _sums_of_squares(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums of squares down each column, and along each row."""
    columns, rows = values.new_zeros(values.shape[1]), []
    for part in values.split(_rows_in_cache(values)):
        squares = part.square()
        columns += squares.sum(0)
        rows.append(squares.sum(1))
    return columns, torch.cat(rows)


class _Gram:
    """A running sum of x·xᵀ. Only strips on and above the diagonal are computed."""

    def __init__(self) -> None:
        self.total, self.tokens = torch.zeros(0, 0), 0
        self._energy, self._weighted = 0.0, 0

    def add(self, values: Tensor) -> None:
        if not len(self.total):
            self.total = values.new_zeros(values.shape[1], values.shape[1])
        for start in range(0, len(self.total), _STRIP):
            strip = slice(start, start + _STRIP)
            self.total[strip, start:].addmm_(values[:, strip].T, values[:, start:])
        self.tokens += len(values)

    def add_weighted(self, values: Tensor, energy: Tensor, share: float, stride: int) -> None:
        """Add tokens, each counting for this `share` by its gradient's `energy` over the mean.

        For that share, each stands for `stride` tokens, of which the others have no gradient.
        """
        self._energy += float(energy.sum())
        self._weighted += len(values)
        usual = self._energy / max(self._weighted, 1) or 1.0
        self.add(values * (1 - share + share * stride * energy / usual).sqrt()[:, None])

    def finish(self) -> Tensor:
        upper = self.total.triu_().div_(max(self.tokens, 1))
        return upper.add_(upper.triu(1).T).cpu()


def _with_first_raised(values: Tensor, share: float) -> Tensor:
    """Scale the first row up, if need be, until its energy is that `share` of all the rows'."""
    first, whole = float(values[0].square().sum()), float(values.square().sum())
    if not 0 < first < share * whole:
        return values
    return torch.cat([values[:1] * (share * whole / first) ** 0.5, values[1:]])


class Recorder:
    """Watches the `live` matrices of one stage, window after window.

    A window's first token is an attention sink: all the others read it, so an error there is an
    error everywhere. Its inputs are often weak, so they count for at least the `sink_share`.
    """

    def __init__(
        self, stages: Stages, span: Span, live: Mapping[str, MatrixInfo], sink_share: float = 0
    ) -> None:
        self._sink_share, self._length = sink_share, 0
        self._stages, self._span, self._live = stages, span, live
        self._grams: dict[str, _Gram] = defaultdict(_Gram)
        self._same_as: dict[str, str] = {}
        self._last: tuple[Tensor | None, str] = (None, "")
        self._where, self._has_begun = "", False

    def forward(self, tokens: Tensor, state: State, where: str) -> State:
        """Run the stage on a window, from the state before it."""
        return self._run(self._span, tokens, state, where)

    def _run(self, span: Span, tokens: Tensor, state: State, where: str) -> State:
        self._where, self._has_begun, self._length = where, False, len(tokens)
        with Products(self._stages.model.backend.parameters, self._live.values(), self._hear):
            return self._stages.run(span, tokens, state, self._begin)

    def _begin(self) -> None:
        self._has_begun = True

    def _hear(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        return self._listen(name, rows, output) if self._has_begun else output

    def _listen(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        if rows.is_floating_point() and self._reader(name, rows) == name:
            values = self._checked(rows, f"the input of {name}")
            if len(values) == self._length:  # an expert's first row may be any token's
                values = _with_first_raised(values, self._sink_share)
            self._grams[name].add(values)
        return output

    def _reader(self, name: str, rows: Tensor) -> str:
        """Return the first matrix to read these rows. Query, key and value share one sum."""
        if rows is not self._last[0]:
            self._last = (rows, name)
        self._same_as[name] = self._last[1]
        return self._last[1]

    def _checked(self, rows: Tensor, what: str) -> Tensor:
        values = rows.detach().flatten(0, -2).float()  # a float16 of 300 overflows when squared
        check_finite(values, f"in {self._where}, {what}")
        return values

    def statistics(self) -> tuple[dict[str, InputStats], dict[str, InputStats]]:
        """Return the statistics of the matrices that multiplied a token, and that looked one up."""
        found = {name: InputStats(gram.finish(), gram.tokens) for name, gram in self._grams.items()}
        return {name: found[reader] for name, reader in self._same_as.items()}, {}


class SensitivityRecorder(Recorder):
    """Adds a backward pass from labels that the model samples itself: a Fisher estimate.

    One window in `stride` goes through `backward`, and the others through `forward` alone. Those
    stop after the last layer if they can, since the logits are slow and the head has tokens enough.
    """

    def __init__(
        self, stages: Stages, span: Span, live: Mapping[str, MatrixInfo], share: float, stride: int
    ) -> None:
        super().__init__(stages, span, live)
        self._share, self._stride, self._skips_head = share, stride, len(stages.starts) > 1
        self._uses: list[tuple[str, str, Tensor, Tensor]] = []
        self._squares: dict[str, Tensor] = {}
        self._norms: dict[str, float] = defaultdict(float)
        self._lookups: dict[str, _Gram] = defaultdict(_Gram)
        self._counts: dict[str, Tensor] = {}
        self._spread, self._tokens = torch.zeros(()), 0

    def forward(self, tokens: Tensor, state: State, where: str) -> State:
        start, stop = self._span[0], min(self._span[1], self._stages.end - self._skips_head)
        return self._run((start, stop), tokens, state, where) if start < stop else {}

    def _listen(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        reader = self._reader(name, rows) if rows.is_floating_point() else ""
        if not reader:
            counts = rows.flatten().bincount(minlength=self._live[name].shape[0])
            self._counts[name] = self._counts.get(name, 0) + counts
        if not torch.is_grad_enabled():
            if reader == name:
                values = self._checked(rows, f"the input of {name}")
                self._grams[name].add(values * (1 - self._share) ** 0.5)
            return output
        if not output.requires_grad:
            output = output.detach().requires_grad_()
        self._uses.append((name, reader, rows.detach(), output))
        # The model may edit it in place, as when it adds a residual. Logits are too large to copy.
        return (
            output
            if self._live[name].is_of_tokens and reader and not output.is_leaf
            else output.clone()
        )

    def backward(
        self, tokens: Tensor, state: State, later: State | None, where: str, seed: int
    ) -> State:
        """Return the loss's gradient before the stage, given the `later` one (none at the end)."""
        before = {
            key: value.requires_grad_() for key, value in state.items() if value.is_floating_point()
        }
        with torch.enable_grad():
            after = self._run(self._span, tokens, state, where)
        uses, self._uses = self._uses, []
        self._tokens += len(tokens)
        if later is None:
            odds = self._checked(after["0"], "the output").softmax(-1)
            # Few tokens are ever sampled, but the logits' expected squared gradient is known.
            for part in odds.split(_rows_in_cache(odds)):
                self._spread = self._spread + (part - part.square()).sum(0)
            later = {"0": _sampled_gradient(odds, seed)[None]}
        if not (ends := [key for key in later if after[key].requires_grad]):
            return {}
        gradients = torch.autograd.grad(
            [after[key] for key in ends],
            [*before.values(), *(output for *_, output in uses)],
            [later[key].to(after[key]) for key in ends],
            materialize_grads=True,
        )
        shared: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        for (name, reader, rows, _), gradient in zip(uses, gradients[len(before) :], strict=True):
            values = self._checked(gradient, f"the gradient at {name}")
            if not reader:
                self._lookups[name].add(values)
                continue
            by_output, by_token = _sums_of_squares(values)
            self._squares[name] = self._squares.get(name, 0) + by_output
            self._norms[name] += _gradient_energy(values, rows.flatten(0, -2).float(), seed)
            _, energy = shared.get((reader, rows.data_ptr()), (rows, 0))
            shared[reader, rows.data_ptr()] = rows, energy + by_token
        for (reader, _), (rows, energy) in shared.items():
            values = self._checked(rows, f"the input of {reader}")
            stride = 1 if self._skips_head and self._live[reader].is_of_tokens else self._stride
            self._grams[reader].add_weighted(values, energy, self._share, stride)
        return dict(zip(before, gradients, strict=False))

    def statistics(self) -> tuple[dict[str, InputStats], dict[str, InputStats]]:
        def pool(name: str) -> str:  # an expert's gate and up are one matrix on some backends
            return name if without_expert(name) == name else self._same_as[name]

        products, norms, totals = {}, defaultdict[str, float](float), defaultdict[str, float](float)
        for name, squares in self._squares.items():
            if self._live[name].is_of_tokens and squares.shape == self._spread.shape:
                self._squares[name] = self._spread
            norms[pool(name)] += self._norms[name]
            totals[pool(name)] += float(self._squares[name].sum())
        for name, stats in super().statistics()[0].items():
            rows = self._squares.get(name, torch.zeros(self._live[name].shape[0])).cpu()
            # Averaged apart, inputs and gradients miss how they go together, and how tokens cancel.
            apart = totals[pool(name)] * float(stats.covariance.trace()) * self._tokens
            products[name] = replace(stats, sensitivity=rows * (norms[pool(name)] / (apart or 1)))
        # For an embedding the sides swap: tokens pick the rows, and gradients weigh the columns.
        lookups = {}
        for name, gram in self._lookups.items():
            tokens = int((counts := self._counts[name].cpu()).sum())
            lookups[name] = InputStats(gram.finish(), tokens, counts / tokens)
        return products, lookups


def _gradient_energy(gradients: Tensor, inputs: Tensor, seed: int) -> float:
    """Estimate the squared norm of a window's gradient for the weights, from random projections."""
    generator = torch.Generator().manual_seed(seed)
    directions = torch.randn(_PROJECTIONS, inputs.shape[1], generator=generator).to(inputs)
    return float((directions @ inputs.T @ gradients).square().sum()) / _PROJECTIONS


def _sampled_gradient(odds: Tensor, seed: int) -> Tensor:
    """Turn the `odds` into the loss's gradient at the logits, for labels sampled from them."""
    draws = torch.rand(len(odds), 1, generator=torch.Generator().manual_seed(seed)).to(odds)
    running = (part.cumsum(-1) for part in odds.split(_rows_in_cache(odds)))
    found = map(torch.searchsorted, running, draws.split(_rows_in_cache(odds)))
    labels = torch.cat([*found]).clamp_max(odds.shape[1] - 1)
    return odds.scatter_add_(1, labels, -torch.ones_like(draws))


def tied(lookup: InputStats, head: InputStats) -> InputStats:
    """Combine the statistics of an embedding's two uses, where it is also the head."""
    assert lookup.sensitivity is not None and head.sensitivity is not None
    total = head.sensitivity.sum()
    rows = (lookup.sensitivity + head.sensitivity / total) / 2
    return InputStats(lookup.covariance + head.covariance * total, lookup.tokens, rows)
