"""Sums over text of what enters each matrix, and of how much its outputs matter."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.models.stages import Span, Stages, State
from workbench.weights.calibration.hooks import Products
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
        self.total, self.tokens, self.energy = torch.zeros(0, 0), 0, 0.0

    def add(self, values: Tensor) -> None:
        if not len(self.total):
            self.total = values.new_zeros(values.shape[1], values.shape[1])
        for start in range(0, len(self.total), _STRIP):
            strip = slice(start, start + _STRIP)
            self.total[strip, start:].addmm_(values[:, strip].T, values[:, start:])
        self.tokens += len(values)

    def add_weighted(self, values: Tensor, energy: Tensor, share: float) -> None:
        """Add tokens, each counting for this `share` by its gradient's `energy` over the mean."""
        self.energy += float(energy.sum())
        usual = self.energy / max(self.tokens + len(values), 1) or 1.0
        self.add(values * (1 - share + share * energy / usual).sqrt()[:, None])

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
        self._where, self._has_begun, self._length = where, False, len(tokens)
        with Products(self._stages.model, self._live.values(), self._hear):
            return self._stages.run(self._span, tokens, state, self._begin)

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
    """Adds a backward pass from labels that the model samples itself: a Fisher estimate."""

    def __init__(
        self, stages: Stages, span: Span, live: Mapping[str, MatrixInfo], weighted_share: float
    ) -> None:
        super().__init__(stages, span, live)
        self._weighted_share = weighted_share
        self._uses: list[tuple[str, str, Tensor, Tensor]] = []
        self._squares: dict[str, Tensor] = {}
        self._norms: dict[str, float] = defaultdict(float)
        self._lookups: dict[str, _Gram] = defaultdict(_Gram)
        self._counts: dict[str, Tensor] = {}
        self._tokens = 0

    def _listen(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        reader = self._reader(name, rows) if rows.is_floating_point() else ""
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
            after = self.forward(tokens, state, where)
        uses, self._uses, spread = self._uses, [], torch.zeros(0)
        self._tokens += len(tokens)
        if later is None:
            gradient, spread = _sample(self._checked(after["0"], "the output"), seed)
            later = {"0": gradient[None]}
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
                self._look_up(name, rows.flatten(), values)
                continue
            by_output, by_token = _sums_of_squares(values)
            if self._live[name].is_of_tokens and len(by_output) == len(spread):
                # Few tokens are ever sampled, but for logits the expectation is known.
                by_output = spread * (by_output.sum() / spread.sum())
            self._squares[name] = self._squares.get(name, 0) + by_output
            self._norms[name] += _gradient_energy(values, rows.flatten(0, -2).float(), seed)
            _, energy = shared.get((reader, rows.data_ptr()), (rows, 0))
            shared[reader, rows.data_ptr()] = rows, energy + by_token
        for (reader, _), (rows, energy) in shared.items():
            values = self._checked(rows, f"the input of {reader}")
            self._grams[reader].add_weighted(values, energy, self._weighted_share)
        return dict(zip(before, gradients, strict=False))

    def _look_up(self, name: str, ids: Tensor, gradient: Tensor) -> None:
        self._lookups[name].add(gradient)
        counts = ids.bincount(minlength=self._live[name].shape[0])
        self._counts[name] = self._counts.get(name, 0) + counts

    def statistics(self) -> tuple[dict[str, InputStats], dict[str, InputStats]]:
        products = {}
        for name, stats in super().statistics()[0].items():
            # Averaged apart, inputs and gradients miss how they go together, and how tokens cancel.
            apart = float(self._squares[name].sum()) * float(stats.covariance.trace())
            scale = self._norms[name] / apart if apart else 0.0
            rows = self._squares[name].cpu() * (scale / self._tokens)
            products[name] = replace(stats, sensitivity=rows)
        # For an embedding the sides swap: tokens pick the rows, and gradients weigh the columns.
        lookups = {
            name: InputStats(gram.finish(), gram.tokens, self._counts[name].cpu() / self._tokens)
            for name, gram in self._lookups.items()
        }
        return products, lookups


def _gradient_energy(gradients: Tensor, inputs: Tensor, seed: int) -> float:
    """Estimate the squared norm of a window's gradient for the weights, from random projections."""
    luck = torch.Generator().manual_seed(seed)
    directions = torch.randn(_PROJECTIONS, inputs.shape[1], generator=luck).to(inputs)
    return float((directions @ inputs.T @ gradients).square().sum()) / _PROJECTIONS


def _sample(logits: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Return the loss's gradient at the logits for sampled labels, and its expected square."""
    odds = logits.softmax(-1)
    luck = torch.rand(len(odds), 1, generator=torch.Generator().manual_seed(seed)).to(odds)
    running = (part.cumsum(-1) for part in odds.split(_rows_in_cache(odds)))
    found = map(torch.searchsorted, running, luck.split(_rows_in_cache(odds)))
    labels = torch.cat([*found]).clamp_max(odds.shape[1] - 1)
    spread = (odds.sum(0) - _sums_of_squares(odds)[0]).clamp_min(0)
    return odds.scatter_add_(1, labels, -torch.ones_like(luck)), spread


def tied(lookup: InputStats, head: InputStats) -> InputStats:
    """Combine the statistics of an embedding's two uses, where it is also the head."""
    assert lookup.sensitivity is not None and head.sensitivity is not None
    total = head.sensitivity.sum()
    rows = (lookup.sensitivity + head.sensitivity / total) / 2
    return InputStats(lookup.covariance + head.covariance * total, lookup.tokens, rows)
