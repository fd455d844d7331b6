"""Rounding a matrix into one of llama.cpp's block types, with error feedback.

Groups of columns are rounded strongest first. Each group's scale is searched when its turn comes,
on weights that have already moved to make up for the groups before it.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from workbench.coding.ggml import Blocks, Format
from workbench.coding.trellis import Floats
from workbench.weights.calibration.stats import InputStats
from workbench.weights.quantize.error_feedback import Feedback, even_blocks

# Damping hedges against text unlike the calibration's. It adds to each variance a share of itself
# and of the median one, and more of both where the tokens are few beside the inputs.
_OWN_DAMPING, _MEDIAN_DAMPING, _FEW_TOKENS_DAMPING = 0.005, 0.2, 0.3
_LEAST_MEDIAN = 1e-3  # of the mean, for inputs that are mostly dead
_ROWS_FOR_ORDER, _ENTRIES_AT_ONCE = 256, 2**21


def group_feedback(weight: Tensor, inputs: InputStats | None, group: int) -> Feedback:
    """Order and factor the inputs, keeping together each `group` that shares a scale.

    Those with strong inputs and large steps go first, while most is left to make up for them.
    """
    blocks = even_blocks(weight.shape[1], group)
    if inputs is None or inputs.is_empty:
        return replace(Feedback.none(np.ones(weight.shape[1], np.float32)), blocks=blocks)
    variances = inputs.covariance.diagonal()
    strengths = variances.sqrt().reshape(-1, group).numpy()
    some_rows = weight[:: len(weight) // _ROWS_FOR_ORDER + 1].unflatten(1, (-1, group))
    steps = some_rows.abs().amax(2).square().mean(0).numpy()
    groups = (-steps * strengths.mean(1)).argsort(stable=True)
    order = groups[:, None] * group + (-strengths[groups]).argsort(stable=True)
    few = _FEW_TOKENS_DAMPING * len(variances) / max(inputs.tokens, 1)
    median = max(float(variances.median() / variances.mean()), _LEAST_MEDIAN)
    return Feedback.of(
        inputs,
        blocks,
        own=_OWN_DAMPING + few,
        mean=(_MEDIAN_DAMPING + few) * median,
        order=order.ravel(),
    )


def encode(weight: Tensor, feedback: Feedback, format: Format) -> bytes:
    """Return the blocks of an [outputs, inputs] matrix, given its `group_feedback`."""
    parts = weight.split(max(256, _ENTRIES_AT_ONCE // weight.shape[1]))
    return b"".join(_round_rows(part, feedback, format).pack().tobytes() for part in parts)


def _round_rows(weight: Tensor, feedback: Feedback, format: Format) -> Blocks:
    columns = weight.T.contiguous().numpy()
    blocks, alone = Blocks(format, columns), np.eye(format.group, dtype=np.float32)

    def round_group(group: slice, wanted: Floats) -> Floats:
        lower = alone if feedback.weights is None else feedback.weights[group, group]
        return blocks.round(feedback.order[group], wanted, lower)

    feedback.quantize(columns[feedback.order], round_group)
    return blocks
