"""Rounding with error feedback, on steps that make every weight cost the output the same.

With H the inputs' covariance and g the outputs' sensitivity, a change δ to row i adds about
½·g[i]·δ·H·δ to the KL. Columns are rounded a block at a time, and each block is first moved to
make up for the errors before it, as in GPTQ. A step is inverse to the root of what is left of its
entry's cost, as in WaterSIC (arXiv 2603.04956), so one `coarseness` spreads bits over a model.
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
from workbench.core.errors import InputError
from workbench.weights.calibration.stats import InputStats

_BLOCK = 32
# Damping hedges against text unlike the calibration's. These values measured best on GPT-2.
_OWN_DAMPING, _FEW_TOKENS_DAMPING, _MEAN_DAMPING = 0.015, 0.1, 3e-4
_ROW_DAMPING, _TOKEN_DAMPING = 0.1, 1.0
# What the trellis pays for a large level, which takes more bits to code.
_RATE_PRICE, _LEAST_VARIANCE = 0.025, 0.05
_SAMPLE = 4096
_ENTRIES_AT_ONCE = 2**23


@dataclass(frozen=True, eq=False)
class Columns:
    """The `order` of rounding; in that order, each column's step and the feedback into it."""

    order: Integers
    steps: Floats
    feedback: Floats | None

    @classmethod
    def alike(cls, count: int) -> "Columns":
        return cls(np.arange(count), np.ones(count, np.float32), None)

    @classmethod
    def of(cls, inputs: InputStats) -> "Columns":
        variances = inputs.covariance.diagonal()
        rising, mean = variances.argsort(stable=True), float(variances.mean())
        damped = (inputs.covariance[rising][:, rising] / mean).float()
        own = _OWN_DAMPING + _FEW_TOKENS_DAMPING * len(damped) / inputs.tokens
        damped.diagonal().mul_(1 + own).add_(_MEAN_DAMPING)
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            raise InputError("the input covariance is not positive semi-definite")
        upper = lower.flip(0, 1)  # upper·upperᵀ is the covariance, strongest column first
        steps = torch.empty(len(upper))
        for block in _blocks(len(upper)):
            own_part, earlier = upper[block, block], upper[: block.start, block]
            steps[block] = 1 / (own_part.norm(dim=1) * math.sqrt(mean))
            earlier.copy_(torch.linalg.solve_triangular(own_part, earlier, upper=True, left=False))
        return cls(rising.flip(0).numpy(), steps.numpy(), upper.T.contiguous().numpy())


def _blocks(count: int, *, shrinking: bool = True) -> list[slice]:
    """They shrink towards the end, where few columns are left to take up an error."""
    blocks, start = [], 0
    while start < count:
        width = max(1, min(_BLOCK, (count - start) // 4)) if shrinking else 4 * _BLOCK
        blocks.append(slice(start, start + width))
        start = blocks[-1].stop
    return blocks


@dataclass(frozen=True, eq=False)
class Rounder:
    """How to round one matrix. Entry steps are 2^coarseness · rows[i] · columns.steps[k]."""

    rows: Floats
    columns: Columns
    sample: Floats  # magnitudes of some weights, in steps at coarseness 0

    @classmethod
    def of(cls, weight: Tensor, rows: Floats, columns: Columns) -> "Rounder":
        i, k = np.random.default_rng(0).integers(0, weight.shape, (_SAMPLE, 2)).T
        sample = np.abs(weight.numpy()[i, columns.order[k]]) / rows[i] / columns.steps[k]
        return cls(rows, columns, sample)

    @classmethod
    def data_free(cls, weight: Tensor, step: float = 1.0) -> "Rounder":
        """One step for all entries: at coarseness 0, `step` times their RMS."""
        rms = float(weight.double().square().mean().sqrt()) or 1.0
        rows = np.full(len(weight), step * rms, np.float32)
        return cls.of(weight, rows, Columns.alike(weight.shape[1]))

    @classmethod
    def calibrated(
        cls, weight: Tensor, sensitivity: Tensor | None, columns: Columns, *, tokens: bool = False
    ) -> "Rounder":
        """Rows that are `tokens` get more benefit of the doubt: other text brings other tokens."""
        if sensitivity is None:
            sensitivity = torch.ones(len(weight))
        doubt = (_TOKEN_DAMPING if tokens else _ROW_DAMPING) * sensitivity.mean()
        return cls.of(weight, (sensitivity + doubt).rsqrt().numpy(), columns)

    @cached_property
    def typical(self) -> float:
        """The coarseness at which a step is as large as a typical weight."""
        return math.log2(float(np.median(self.sample)) or float(self.sample.mean()) or 1.0)

    def estimate(self, coarseness: float) -> float:
        """Roughly the bytes that `encode` gives."""
        sizes = self.sample.astype(np.float64) * 2.0**-coarseness
        bits = np.log2(1 + 67 * sizes**2).mean() / 2
        return float(bits) * len(self.rows) * len(self.columns.steps) / 8

    def encode(self, weight: Tensor, coarseness: float) -> bytes:
        return entropy.pack(self.grid(weight.numpy(), coarseness))

    def grid(self, weight: Floats, coarseness: float) -> Grid:
        row_unit, column_unit = float(np.median(self.rows)), float(np.median(self.columns.steps))
        step = float(np.float32(2.0**coarseness * row_unit * column_unit))
        columns = entropy.exponents(self.columns.steps / column_unit)
        column_steps = (step * entropy.octaves(columns)).astype(np.float32)
        rows, levels = np.empty(len(weight), np.int16), np.empty(weight.shape, np.int16)
        height = max(1, _ENTRIES_AT_ONCE // weight.shape[1] // trellis.RUN) * trellis.RUN
        for start in range(0, len(weight), height):
            part = slice(start, start + height)
            targets = weight[part].take(self.columns.order, 1) / column_steps
            # A row with an outlier takes a step that reaches it, with room for the feedback.
            least = 4 * np.abs(targets).max(1) / entropy.LARGEST_LEVEL
            rows[part] = entropy.exponents(np.maximum(self.rows[part] / row_unit, least))
            targets /= entropy.octaves(rows[part]).astype(np.float32)[:, None]
            found = self._levels(np.ascontiguousarray(targets.T), column_steps / step)
            levels[part] = found.take(self.columns.order.argsort(), 0).T
        return Grid(levels, step, rows, columns[self.columns.order.argsort()])

    def _levels(self, targets: Floats, steps: Floats) -> Integers:
        """`targets` is [columns, rows] in steps, and is left holding the errors."""
        sizes = np.abs(targets)
        row_sizes = sizes.mean(0) / max(sizes.mean(), 1e-30)
        levels, feedback = np.empty(targets.shape, np.int16), self.columns.feedback
        for block in _blocks(len(targets), shrinking=feedback is not None):
            wanted = targets[block]
            if feedback is not None:
                carried = feedback[block, : block.start] * steps[: block.start] / steps[block, None]
                wanted = (carried @ targets[: block.start] + wanted).astype(np.float32)
            wanted = wanted.clip(2 - entropy.LARGEST_LEVEL, entropy.LARGEST_LEVEL - 2)
            variance = math.pi / 2 * np.square(np.outer(row_sizes, np.abs(wanted).mean(1)))
            found, values = trellis.search(wanted.T, _RATE_PRICE / variance.clip(_LEAST_VARIANCE))
            levels[block] = found.T
            targets[block] -= values.T
        return levels
