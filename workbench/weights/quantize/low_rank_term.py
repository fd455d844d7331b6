"""What the rows of an embedding have in common, stored once as two thin factors.

The rest is smaller, so it takes fewer bits at the same steps. docs/maths.md has the reckoning.
"""

import numpy as np
import torch
from torch import Tensor

from workbench.coding import entropy
from workbench.weights.quantize.error_feedback import Feedback
from workbench.weights.quantize.steps import Rounder
from workbench.weights.settings import DEFAULTS

_MOST_RANK, _SAMPLED_ROWS = 64, 8192
_SIDE_BITS, _LEAST_GAIN = 4, 0.02  # for each row's size; and for each weight, to be worth the time
_ERROR_IN_STEPS = 0.25  # the trellis's, as a root mean square


def common_part(weight: Tensor) -> tuple[int, bytes, bytes] | None:
    """The rank and the coded left and right factors, if they save more bits than they take."""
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
