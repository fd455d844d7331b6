"""The `.wbk` rounding of one matrix, on steps that make every weight cost the model the same.

docs/maths.md derives it, and tests/plain_encoder.py is the same without the care for speed.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.coding import entropy, trellis
from workbench.coding.compiled import compiled
from workbench.coding.entropy import Grid
from workbench.coding.trellis import Flags, Floats, Integers
from workbench.weights.calibration.stats import InputStats
from workbench.weights.quantize.error_feedback import Feedback
from workbench.weights.settings import DEFAULTS, Settings

_SAMPLE = 4096
_ENTRIES_AT_ONCE = 2**22
# ½·log2(1 + this · (weight / step)²) averages to the bits of Gaussian weights, near 4 bits.
_ENTROPY_FIT = 52
_GAUSSIAN = math.pi / 2  # a Gaussian's variance over its squared mean magnitude
SURPRISE = 1 / 8  # how far a level's own size counts towards its variance: tails are heavy
_MOST_RANK, _SAMPLED_ROWS = 64, 8192
_SIDE_BITS, _LEAST_GAIN = 4, 0.02  # for each row's size; and for each weight, to be worth the time
_ERROR_IN_STEPS = 0.25  # the trellis's, as a root mean square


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
        # The file holds one half step, and each row's and column's as a whole exponent on that.
        row_unit, column_unit = (float(np.median(s)) for s in (self.row_steps, self.column_steps))
        step = float(np.float32(2.0 ** (coarseness - 1) * row_unit * column_unit))
        columns, order = entropy.exponents(self.column_steps / column_unit), self.feedback.order
        steps, back = (step * entropy.octaves(columns)).astype(np.float32), order.argsort()
        rows, levels = np.empty(len(weight), np.int16), np.empty(weight.shape, np.int16)
        resting = np.empty(len(weight), bool)
        height = max(1, _ENTRIES_AT_ONCE // weight.shape[1] // trellis.RUN) * trellis.RUN
        for start in range(0, len(weight), height):
            part = slice(start, start + height)
            targets = _columns(weight[part], order)
            sizes, largest = _row_sizes(targets, steps)
            # A row with an outlier takes a step that reaches it, with room for the feedback.
            least = 2 * largest / entropy.LARGEST_LEVEL
            rows[part] = entropy.exponents(np.maximum(self.row_steps[part] / row_unit, least))
            row_steps = entropy.octaves(rows[part]).astype(np.float32)
            targets /= row_steps
            sizes /= row_steps
            resting[part] = _GAUSSIAN * sizes**2 < self.settings.least_variance
            resting[part] |= not self.settings.trellis
            levels[part] = _rows(self._levels(targets, steps, sizes, resting[part]), back)
        return Grid(levels, step, rows, columns[back], resting)

    def _levels(self, targets: Floats, steps: Floats, sizes: Floats, resting: Flags) -> Integers:
        """For [columns, rows] `targets`, whose column k has half steps of `steps[k]`."""
        levels, sizes = np.empty(targets.shape, np.int16), sizes / max(sizes.mean(), 1e-30)
        price = np.float32(self.settings.rate_price)

        def quantiser(block: slice, wanted: Floats) -> Floats:
            wanted = wanted / steps[block, None]
            _draw_in(wanted, sizes, np.abs(wanted).mean(1), price)
            levels[block] = trellis.search(wanted, resting)
            return levels[block] * steps[block, None]

        self.feedback.quantize(targets, quantiser)
        return levels


@compiled
def _draw_in(wanted: Floats, rows: Floats, columns: Floats, price: np.float32) -> None:
    """Shrink each by `price` over its variance, as its row's and column's sizes foretell that."""
    reach, own = np.float32(entropy.LARGEST_LEVEL - 4), np.float32(SURPRISE)
    for k in range(len(columns)):
        usual = np.float32((1 - SURPRISE) * _GAUSSIAN * columns[k] ** 2)
        for i in range(len(rows)):
            level = min(max(wanted[k, i], -reach), reach)
            variance = max(usual * rows[i] * rows[i] + own * level * level, np.float32(1e-30))
            wanted[k, i] = level - level * price / max(variance, price)


@compiled
def _row_sizes(targets: Floats, steps: Floats) -> tuple[Floats, Floats]:
    """Each row's mean and greatest magnitude, in half steps."""
    mean, largest = np.zeros_like(targets[0]), np.zeros_like(targets[0])
    for k in range(len(targets)):
        for i in range(len(mean)):
            size = abs(targets[k, i]) / steps[k]
            mean[i] += size / np.float32(len(targets))
            largest[i] = max(largest[i], size)
    return mean, largest


@compiled
def _columns(matrix: Floats, order: Integers) -> Floats:
    """matrix.T[order], a strip at a time so that it stays in the cache."""
    turned = np.empty(matrix.shape[::-1], matrix.dtype)
    for top in range(0, len(matrix), 16):
        for k in range(len(order)):
            for i in range(top, min(top + 16, len(matrix))):
                turned[k, np.uint32(i)] = matrix[np.uint32(i), np.uint32(order[k])]
    return turned


@compiled
def _rows(turned: Integers, back: Integers) -> Integers:
    """turned[back].T, likewise."""
    matrix = np.empty(turned.shape[::-1], turned.dtype)
    for left in range(0, len(back), 32):
        for i in range(len(matrix)):
            for k in range(left, min(left + 32, len(back))):
                matrix[i, np.uint32(k)] = turned[np.uint32(back[np.uint32(k)]), i]
    return matrix


def common_part(weight: Tensor) -> tuple[int, bytes, bytes] | None:
    """Code what an embedding's rows have in common: return the rank, and two thin factors.

    The rest is smaller, so it takes fewer bits at the same steps. None if that saves too little.
    """
    rows, columns = weight.shape
    some = weight[:: rows // _SAMPLED_ROWS + 1]
    # Rows count alike, and so do columns: each has a size of its own in the file anyway.
    lengths = some.norm(dim=1, keepdim=True)
    if not (usual := float(lengths.median())):
        return None
    some = some / lengths.clamp_min(usual / 16) * usual
    scales = some.square().mean(0).sqrt().clamp_min(usual * 1e-6)
    some /= scales
    variances, directions = (part.flip(-1) for part in torch.linalg.eigh(some.T @ some / len(some)))
    ranks = torch.arange(1, min(_MOST_RANK, min(some.shape) // 4) + 1)
    # What each column keeps, with the factors' errors in place of what was taken from it.
    shares = directions[:, : len(ranks)].square()
    kept = (1 - (shares * variances[: len(ranks)]).cumsum(1)).clamp_min(1e-6)
    left_over = (kept / (1 - shares.cumsum(1)).clamp_min(1e-6)).log().mean(0).exp()
    taken = torch.tensor(
        [
            rows * (variances[:rank] / rest).clamp_min(2).log2().sum() / 2
            + columns * (variances[:rank] / rest * rows / columns).clamp_min(2).log2().sum() / 2
            for rank, rest in zip(ranks, left_over, strict=True)
        ]
    )
    gains = -left_over.log2() / 2 - (taken + _SIDE_BITS * (rows + columns)) / (rows * columns)
    if not len(gains) or gains.max() < _LEAST_GAIN:
        return None
    rank, noise = int(ranks[gains.argmax()]), float(left_over[gains.argmax()].sqrt())
    # The rest takes up the factors' errors, so these need only be as small as it is.
    strengths = (rows * variances[:rank]).clamp_min(noise**2).sqrt()
    right = _coded(directions[:, :rank] * scales[:, None], scales * noise, 1 / strengths)
    basis = entropy.unpack(right, (columns, rank)).values() / scales[:, None]
    left = weight @ (torch.linalg.pinv(basis).T / scales[:, None])
    return rank, _coded(left, torch.full([rows], noise), torch.ones(rank)), right


def _coded(factor: Tensor, row_errors: Tensor, column_errors: Tensor) -> bytes:
    feedback = Feedback.none(column_errors.numpy().astype(np.float32) ** -2)
    steps = row_errors.numpy() / np.float32(_ERROR_IN_STEPS)
    return Rounder.of(factor, steps, feedback, DEFAULTS).encode(factor, 0)
