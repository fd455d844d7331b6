"""Sums over text of what enters each matrix, and of how much its outputs matter."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.models.model import Model
from workbench.weights.calibration.hooks import Products
from workbench.weights.calibration.stats import InputStats

_STRIP = 256
_CACHED_VALUES = 1 << 19


def _rows_in_cache(values: Tensor) -> int:
    """Logits are too large to copy quickly, so we work on a few rows at a time."""
    return max(1, _CACHED_VALUES // values.shape[1])


def _sums_of_squares(values: Tensor) -> tuple[Tensor, Tensor]:
    """Down each column, and along each row."""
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

    def add(self, values: Tensor) -> None:
        if not len(self.total):
            self.total = values.new_zeros(values.shape[1], values.shape[1])
        for start in range(0, len(self.total), _STRIP):
            strip = slice(start, start + _STRIP)
            self.total[strip, start:].addmm_(values[:, strip].T, values[:, start:])
        self.tokens += len(values)

    def finish(self) -> Tensor:
        upper = self.total.triu_().div_(max(self.tokens, 1))
        return upper.add_(upper.triu(1).T).cpu()


class InputRecorder:
    """Covariances of inputs, from forward passes alone."""

    def __init__(self, model: Model, live: Mapping[str, MatrixInfo]) -> None:
        self._model, self._live = model, live
        self._grams: dict[str, _Gram] = defaultdict(_Gram)
        self._same_as: dict[str, str] = {}
        self._last: tuple[Tensor | None, str] = (None, "")
        self._where = ""

    def read(self, tokens: Tensor, where: str) -> None:
        self._where, model = where, self._model
        needs_head = any(info.is_of_tokens for info in self._live.values())
        with model.running(), Products(model, self._live.values(), self._listen):
            model.backend.forward(tokens[None].to(model.module.device), last_only=not needs_head)

    def _listen(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        if rows.is_floating_point() and self._reader(name, rows) == name:
            self._grams[name].add(self._checked(rows, f"the input of {name}"))
        return output

    def _reader(self, name: str, rows: Tensor) -> str:
        """Query, key and value read the very same tensor, as do gate and up: one sum serves."""
        if rows is not self._last[0]:
            self._last = (rows, name)
        self._same_as[name] = self._last[1]
        return self._last[1]

    def _checked(self, rows: Tensor, what: str) -> Tensor:
        values = rows.detach().flatten(0, -2).float()  # a float16 of 300 overflows when squared
        check_finite(values, f"in {self._where}, {what}")
        return values

    def statistics(self) -> dict[str, InputStats]:
        found = {name: InputStats(gram.finish(), gram.tokens) for name, gram in self._grams.items()}
        widths = {name: info.shape[1] for name, info in self._live.items()}
        return {
            name: found.get(self._same_as.get(name, name))
            or InputStats(torch.zeros(()).expand(width, width), 0)
            for name, width in widths.items()
        }


class SensitivityRecorder(InputRecorder):
    """Adds a backward pass from labels that the model samples itself: a Fisher estimate."""

    def __init__(self, model: Model, live: Mapping[str, MatrixInfo], weighted_share: float) -> None:
        super().__init__(model, live)
        self._weighted_share = weighted_share
        self._labels = torch.Generator().manual_seed(0)
        self._uses: list[tuple[str, str, Tensor, Tensor]] = []
        self._squares: dict[str, Tensor] = {}
        self._energy: dict[str, float] = defaultdict(float)
        self._lookups: dict[str, _Gram] = defaultdict(_Gram)
        self._counts: dict[str, Tensor] = {}
        self._tokens = 0

    def _listen(self, name: str, rows: Tensor, output: Tensor) -> Tensor:
        if not output.requires_grad:
            output = output.detach().requires_grad_().clone()  # the model may edit it in place
        reader = self._reader(name, rows) if rows.is_floating_point() else ""
        self._uses.append((name, reader, rows.detach(), output))
        return output

    def read(self, tokens: Tensor, where: str) -> None:
        self._where, self._uses, model = where, [], self._model
        with (
            model.running(),
            torch.enable_grad(),
            Products(model, self._live.values(), self._listen),
        ):
            logits = model.backend.forward(tokens[None].to(model.module.device))
        self._tokens += len(tokens)
        if not self._uses:
            return
        pull, spread = self._sample(self._checked(logits, "the output"))
        outputs = [output for *_, output in self._uses]
        gradients = torch.autograd.grad(
            logits, outputs, pull[None].to(logits), materialize_grads=True
        )
        shared: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        for (name, reader, rows, _), gradient in zip(self._uses, gradients, strict=True):
            values = self._checked(gradient, f"the gradient at {name}")
            if not reader:
                self._look_up(name, rows.flatten(), values)
                continue
            by_output, by_token = _sums_of_squares(values)
            if self._live[name].is_of_tokens and len(by_output) == len(spread):
                # Few tokens are ever sampled, but for logits the expectation is known.
                by_output = spread * (by_output.sum() / spread.sum())
            self._squares[name] = self._squares.get(name, 0) + by_output
            _, energy = shared.get((reader, rows.data_ptr()), (rows, 0))
            shared[reader, rows.data_ptr()] = rows, energy + by_token
        for (reader, _), (rows, energy) in shared.items():
            self._add_weighted(reader, self._checked(rows, f"the input of {reader}"), energy)
        self._uses = []

    def _sample(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The loss's gradient at the logits for sampled labels, and its expected square."""
        odds = logits.softmax(-1)
        luck = torch.rand(len(odds), 1, generator=self._labels).to(odds)
        running = (part.cumsum(-1) for part in odds.split(_rows_in_cache(odds)))
        found = map(torch.searchsorted, running, luck.split(_rows_in_cache(odds)))
        labels = torch.cat([*found]).clamp_max(odds.shape[1] - 1)
        spread = (odds.sum(0) - _sums_of_squares(odds)[0]).clamp_min(0)
        return odds.scatter_add_(1, labels, -torch.ones_like(luck)), spread

    def _look_up(self, name: str, ids: Tensor, gradient: Tensor) -> None:
        self._lookups[name].add(gradient)
        counts = ids.bincount(minlength=self._live[name].shape[0])
        self._counts[name] = self._counts.get(name, 0) + counts

    def _add_weighted(self, name: str, values: Tensor, energy: Tensor) -> None:
        gram = self._grams[name]
        self._energy[name] += float(energy.sum())
        usual = self._energy[name] / max(gram.tokens + len(values), 1) or 1.0
        share = self._weighted_share
        gram.add(values * (1 - share + share * energy / usual).sqrt()[:, None])

    def statistics(self) -> dict[str, InputStats]:
        found = super().statistics()
        for name, squares in self._squares.items():
            stats = found[name]
            found[name] = InputStats(stats.covariance, stats.tokens, squares.cpu() / self._tokens)
        # For an embedding the sides swap: tokens pick the rows, and gradients weigh the columns.
        for name, gram in self._lookups.items():
            covariance, rows = gram.finish(), self._counts[name].cpu() / self._tokens
            if (as_head := found[name].sensitivity) is not None:
                covariance += found[name].covariance * as_head.sum()
                rows = (rows + as_head / as_head.sum()) / 2
            found[name] = InputStats(covariance, gram.tokens, rows)
        return found
