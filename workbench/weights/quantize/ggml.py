"""Rounding a matrix into one of llama.cpp's block types, with error feedback.

Groups of columns are rounded strongest first. Each group's scale is searched when its turn comes,
on weights that have already moved to make up for the groups before it.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.coding.ggml import Blocks
from workbench.coding.ggml_formats import Format
from workbench.coding.trellis import Floats
from workbench.weights.calibration.stats import InputStats
from workbench.weights.quantize.error_feedback import Feedback, even_blocks

# Damping hedges against text unlike the calibration's. It adds to each variance a share of itself
# and of the median one, and more of both where the tokens are few beside the inputs.
_OWN_DAMPING, _MEDIAN_DAMPING, _FEW_TOKENS_DAMPING = 0.04, 0.2, 0.1
_LEAST_MEDIAN = 1e-3  # of the mean, for inputs that are mostly dead
_ENTRIES_AT_ONCE = 2**21


def group_feedback(inputs: InputStats, group: int) -> Feedback:
    """An order that keeps each `group` of neighbours together, as they share a scale."""
    variances = inputs.covariance.diagonal()
    grouped = variances.reshape(-1, group).numpy()
    groups = (-grouped.mean(1)).argsort(stable=True)
    order = groups[:, None] * group + (-grouped[groups]).argsort(stable=True)
    few = _FEW_TOKENS_DAMPING * len(variances) / max(inputs.tokens, 1)
    median = max(float(variances.median() / variances.mean()), _LEAST_MEDIAN)
    return Feedback.of(
        inputs,
        even_blocks(len(variances), group),
        own=_OWN_DAMPING + few,
        mean=(_MEDIAN_DAMPING + few) * median,
        order=order.ravel(),
    )


def no_feedback(width: int, group: int) -> Feedback:
    return replace(Feedback.none(np.ones(width, np.float32)), blocks=even_blocks(width, group))


def feedback_for(inputs: InputStats | None, width: int, group: int) -> Feedback:
    if inputs is None or inputs.is_empty:
        return no_feedback(width, group)
    return group_feedback(inputs, group)


def encode(weight: Tensor, inputs: InputStats | None, format: Format) -> bytes:
    """The blocks of an [outputs, inputs] matrix; with no `inputs`, those nearest to it."""
    feedback = feedback_for(inputs, weight.shape[1], format.group)
    parts = weight.split(max(256, _ENTRIES_AT_ONCE // weight.shape[1]))
    return b"".join(round_rows(part, feedback, format)[0].pack().tobytes() for part in parts)


def round_rows(weight: Tensor, feedback: Feedback, format: Format) -> tuple[Blocks, Tensor]:
    """Also each row's δ·H·δ, for its error δ and the damped covariance H over its mean variance."""
    columns = weight.T.contiguous().numpy()
    blocks, costs = Blocks(format, columns), np.zeros(len(weight))
    weights, alone = feedback.weights, np.eye(format.group, dtype=np.float32)

    def round_group(group: slice, wanted: Floats) -> Floats:
        lower = alone if weights is None else weights[group, group]
        values = blocks.round(feedback.order[group], wanted, lower)
        costs[:] += np.square(lower @ (wanted - values)).sum(0)
        return values

    feedback.quantize(columns[feedback.order], round_group)
    return blocks, torch.from_numpy(costs)
