"""The `.wbk` encoder of one matrix, written to be read and changed. Letters are docs/maths.md's.

A test holds `weights/quantize/steps.py` to it. It leaves out the switches, and the care for speed
and for outliers.
"""

import numpy as np
from torch import Tensor

from workbench.coding import entropy, trellis
from workbench.weights.quantize.steps import SURPRISE, shrinking_blocks
from workbench.weights.settings import Settings


def encode(
    weight: Tensor, covariance: Tensor, sensitivity: Tensor, tokens: int, c: float, s: Settings
) -> bytes:
    """[rows, columns] weights at coarseness `c`; `entropy.unpack` reads the bytes back."""
    order = covariance.diagonal().argsort(stable=True).flip(0).numpy()  # strongest input first
    w, h = weight.numpy()[:, order], covariance.double().numpy()[order][:, order]
    own = s.own_damping + s.few_tokens_damping * len(h) / tokens
    h = h + np.diag(own * h.diagonal() + s.mean_damping * h.diagonal().mean())
    g = (sensitivity + s.row_damping * sensitivity.mean()).numpy()

    u = np.linalg.cholesky(h[::-1, ::-1])[::-1, ::-1]  # h = u·uᵀ, with u upper triangular
    blocks = shrinking_blocks(len(h), s.block)
    row_steps = 1 / np.sqrt(g)
    column_steps = 1 / np.concatenate([np.linalg.norm(u[b, b], axis=1) for b in blocks])
    unit = float(np.float32(2 ** (c - 1) * np.median(row_steps) * np.median(column_steps)))
    rows, columns = (entropy.exponents(v / np.median(v)) for v in (row_steps, column_steps))
    steps = unit * np.outer(entropy.octaves(rows), entropy.octaves(columns))

    levels, errors = np.zeros(w.shape, np.int16), np.zeros(w.shape)
    row_sizes = np.abs(w / steps).mean(1, keepdims=True)
    resting = np.pi / 2 * row_sizes[:, 0] ** 2 < s.least_variance
    for b in blocks:
        feedback = u[: b.start, b] @ np.linalg.inv(u[b, b])
        wanted = (w[:, b] + errors[:, : b.start] @ feedback) / steps[:, b]
        usual = np.pi / 2 * (row_sizes / row_sizes.mean() * np.abs(wanted).mean(0)) ** 2
        variance = (1 - SURPRISE) * usual + SURPRISE * wanted**2
        wanted *= 1 - s.rate_price / variance.clip(s.rate_price)
        levels[:, b] = trellis.search(wanted.T.astype(np.float32, "C"), resting).T
        errors[:, b] = w[:, b] - levels[:, b] * steps[:, b]
    back = order.argsort()
    return entropy.pack(entropy.Grid(levels[:, back], unit, rows, columns[back], resting))
