"""The `.wbk` rounding of one matrix, on steps that make every weight cost the model the same.

docs/maths.md derives it, and `plain.py` is the same encoder without the care for speed and memory.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.coding import entropy, trellis
from workbench.coding.entropy import Grid
from workbench.coding.trellis import Floats, Integers
from workbench.weights.calibration.stats import InputStats
from workbench.weights.quantize.error_feedback import Feedback
from workbench.weights.settings import DEFAULTS, Settings

_SAMPLE = 4096
_ENTRIES_AT_ONCE = 2**22
# ½·log2(1 + this · (weight / step)²) averages to the entropy of rounded Gaussian weights.
_ENTROPY_FIT = 67


def shrinking_blocks(count: int, widest: int) -> list[slice]:
    """They shrink towards the end, where few columns are left to take up an error."""
    blocks, start = [], 0
    while start < count:
        blocks.append(slice(start, start + max(1, min(widest, (count - start) // 4))))
        start = blocks[-1].stop
    return blocks


def feedback_for(
    inputs: InputStats, settings: Settings = DEFAULTS, device: torch.device | None = None
) -> Feedback:
    variances = inputs.covariance.diagonal()
    own = settings.own_damping + settings.few_tokens_damping * len(variances) / inputs.tokens
    if not settings.feedback:
        damped = variances * (1 + own) + settings.mean_damping * variances.mean()
        return Feedback.none(damped.float().numpy())
    blocks = shrinking_blocks(len(variances), settings.block)
    return Feedback.of(inputs, blocks, own=own, mean=settings.mean_damping, device=device)


def _sampled(weight: Tensor) -> tuple[Floats, Integers, Integers]:
    i, k = np.random.default_rng(0).integers(0, weight.shape, (_SAMPLE, 2)).T
    return weight.numpy()[i, k], i, k


def _outlier_size(sizes: Floats) -> float:
    return entropy.OUTLIER * float(np.quantile(sizes, 0.99)) or math.inf


@dataclass(frozen=True, eq=False)
class Rounder:
    """How to round one matrix: entry (i, k) has a step of 2^coarseness · row step · column step."""

    row_steps: Floats
    column_steps: Floats  # in the feedback's order
    feedback: Feedback
    settings: Settings
    sample: Floats  # magnitudes of some weights, in steps at coarseness 0

    @classmethod
    def of(cls, weight: Tensor, rows: Floats, feedback: Feedback, settings: Settings) -> "Rounder":
        columns = feedback.costs**-0.5
        if not settings.column_steps:
            columns = np.full_like(columns, feedback.costs.mean() ** -0.5)
        values, i, k = _sampled(weight)
        sample = np.abs(values) / rows[i] / columns[feedback.order.argsort()[k]]
        return cls(rows, columns, feedback, settings, sample)

    @classmethod
    def data_free(
        cls, weight: Tensor, step: float = 1.0, settings: Settings = DEFAULTS
    ) -> "Rounder":
        """One step for all entries: at coarseness 0, `step` times their RMS, outliers aside."""
        most = _outlier_size(np.abs(_sampled(weight)[0]))
        parts = weight.split(max(1, _ENTRIES_AT_ONCE // weight.shape[1]))
        energy = sum(float((part * (part.abs() < most)).double().square().sum()) for part in parts)
        rms = math.sqrt(energy / weight.numel()) or 1.0
        rows = np.full(len(weight), step * rms, np.float32)
        return cls.of(weight, rows, Feedback.none(np.ones(weight.shape[1], np.float32)), settings)

    @classmethod
    def calibrated(
        cls,
        weight: Tensor,
        sensitivity: Tensor | None,
        feedback: Feedback,
        settings: Settings = DEFAULTS,
        *,
        of_tokens: bool = False,
    ) -> "Rounder":
        if sensitivity is None or not settings.sensitivity:
            sensitivity = weight.new_ones(len(weight))
        doubt = (settings.token_damping if of_tokens else settings.row_damping) * sensitivity.mean()
        return cls.of(weight, (sensitivity + doubt).rsqrt().numpy(), feedback, settings)

    @cached_property
    def typical(self) -> float:
        """The coarseness at which a step is as large as a typical weight."""
        # A Gaussian's median, but found from the mean, which rows that are tiny cannot drag down.
        return math.log2(
            0.85 * float(self.sample.clip(max=_outlier_size(self.sample)).mean()) or 1.0
        )

    def estimate(self, coarseness: float) -> float:
        """Roughly the bytes that `encode` gives."""
        sizes = self.sample.astype(np.float64) * 2.0**-coarseness
        bits = np.log2(1 + _ENTROPY_FIT * sizes**2).mean() / 2
        return float(bits) * len(self.row_steps) * len(self.column_steps) / 8

    def encode(self, weight: Tensor, coarseness: float) -> bytes:
        return entropy.pack(self.grid(weight.numpy(), coarseness))

    def grid(self, weight: Floats, coarseness: float) -> Grid:
        # The file holds one step, and each row's and column's as a whole exponent on that.
        row_unit, column_unit = (float(np.median(s)) for s in (self.row_steps, self.column_steps))
        step = float(np.float32(2.0**coarseness * row_unit * column_unit))
        columns, order = entropy.exponents(self.column_steps / column_unit), self.feedback.order
        steps = (step * entropy.octaves(columns)).astype(np.float32)
        rows, levels = np.empty(len(weight), np.int16), np.empty(weight.shape, np.int16)
        height = max(1, _ENTRIES_AT_ONCE // weight.shape[1] // trellis.RUN) * trellis.RUN
        for start in range(0, len(weight), height):
            part = slice(start, start + height)
            targets = weight[part].take(order, 1)
            # A row with an outlier takes a step that reaches it, with room for the feedback.
            least = 4 * np.abs(targets / steps).max(1) / entropy.LARGEST_LEVEL
            rows[part] = entropy.exponents(np.maximum(self.row_steps[part] / row_unit, least))
            targets /= entropy.octaves(rows[part]).astype(np.float32)[:, None]
            levels[part] = self._levels(targets, steps).take(order.argsort(), 0).T
        return Grid(levels, step, rows, columns[order.argsort()])

    def _levels(self, targets: Floats, steps: Floats) -> Integers:
        """[rows, columns] `targets`, whose column k has `steps[k]`, to [columns, rows] levels."""
        sizes, settings = np.abs(targets / steps), self.settings
        row_sizes = sizes.mean(1) / max(sizes.mean(), 1e-30)
        levels, reach = np.empty(targets.T.shape, np.int16), entropy.LARGEST_LEVEL - 2

        def quantiser(block: slice, wanted: Floats) -> Floats:
            wanted = (wanted.T / steps[block]).clip(-reach, reach)
            variance = math.pi / 2 * np.square(np.outer(row_sizes, np.abs(wanted).mean(0)))
            price = settings.rate_price / variance.clip(settings.least_variance)
            found, values = (trellis.search if settings.trellis else trellis.nearest)(wanted, price)
            levels[block] = found.T
            return (values * steps[block]).T

        self.feedback.quantize(np.ascontiguousarray(targets.T), quantiser)
        return levels
