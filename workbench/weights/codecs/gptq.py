"""GPTQ: `Rounding` with error feedback."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from workbench.coding.trellis import Floats
from workbench.weights.codecs.packing import Groups, bit_planes, raw
from workbench.weights.codecs.rounding import Rounding, signed_steps
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.error_feedback import Feedback, even_blocks

DAMPING = 0.01


@dataclass(frozen=True)
class Gptq(Rounding):
    """`Rounding`'s grid and bytes, but each column's error is passed on to the columns after it.

    This is GPTQ (arXiv 2210.17323) with static groups, strongest inputs first.
    """

    uses_inputs = True

    @property
    def method(self) -> str:
        return super().method.replace("rounding", "GPTQ")

    def encode(self, matrix: Matrix) -> bytes:
        inputs, half = matrix.require_inputs(), 2 ** (self.bits - 1)
        if inputs.is_empty:
            return super().encode(matrix)
        columns = even_blocks(matrix.shape[1], 1)
        factor = partial(Feedback.of, inputs, columns, own=0, mean=DAMPING, dtype=torch.float64)
        feedback = matrix.factored("gptq", factor)
        groups = Groups(self.group)
        steps = signed_steps(matrix.weight, self.bits, groups)
        divisors = groups.divisors(steps, matrix.shape).numpy().T[feedback.order]
        levels = np.empty_like(divisors)

        def quantiser(column: slice, wanted: Floats) -> Floats:
            levels[column] = np.rint(wanted / divisors[column]).clip(-half, half - 1)
            values: Floats = levels[column] * divisors[column]
            return values

        feedback.quantize(matrix.weight.numpy().T[feedback.order], quantiser)
        codes = torch.from_numpy(levels[feedback.order.argsort()].T + half)
        return raw(steps) + bit_planes(codes, self.bits)
