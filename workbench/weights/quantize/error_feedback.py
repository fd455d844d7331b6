"""Rounding columns in turn, each first moved to make up for the errors before it, as in GPTQ.

docs/maths.md derives it. The loop knows no grid: a block quantiser does the rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from workbench.coding.trellis import Floats, Integers
from workbench.weights.calibration.stats import InputStats

# Given a block and the [its columns, rows] values wanted there, the values that it can store.
BlockQuantiser = Callable[[slice, Floats], Floats]

_PANEL = 128  # columns that take up all earlier errors in one product


@dataclass(frozen=True, eq=False)
class Feedback:
    """Columns are rounded in `order`, a block at a time. All else is indexed in that order.

    With U·Uᵀ the damped covariance, `weights[block, block]` is the transpose of U's own block, and
    `weights[block, :block.start]` moves the block by the errors before it. An error of 1 in column
    k costs `costs[k]` once later blocks have made up for it.
    """

    order: Integers
    blocks: Sequence[slice]
    costs: Floats
    weights: Floats | None
    device: torch.device | None = None  # an accelerator for the large products

    @classmethod
    def none(cls, costs: Floats) -> "Feedback":
        """Every column is rounded as it is."""
        return cls(np.arange(len(costs)), even_blocks(len(costs), _PANEL), costs, None)

    @classmethod
    def of(
        cls,
        inputs: InputStats,
        blocks: Sequence[slice],
        *,
        own: float,
        mean: float,
        order: Integers | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | None = None,
    ) -> "Feedback":
        """`own` and `mean` damp as in `InputStats.root`. By default the strongest go first."""
        variances = inputs.covariance.diagonal()
        backwards = variances.argsort(stable=True) if order is None else torch.tensor(order).flip(0)
        upper = inputs.root(own, mean, backwards, dtype, device).flip(0, 1)
        costs = upper.new_empty(len(upper), dtype=torch.float32)
        for block in blocks:
            own_part, earlier = upper[block, block], upper[: block.start, block]
            costs[block] = own_part.square().sum(1) * float(variances.mean())
            earlier.copy_(torch.linalg.solve_triangular(own_part, earlier, upper=True, left=False))
        weights = upper.T.float().contiguous().cpu().numpy()
        return cls(backwards.flip(0).numpy(), blocks, costs.cpu().numpy(), weights, device)

    def quantize(self, targets: Floats, quantiser: BlockQuantiser) -> None:
        """Round [columns, rows] `targets`, given in `order`. They are left holding the errors."""
        for _, grouped in groupby(self.blocks, lambda block: block.start // _PANEL):
            blocks = list(grouped)
            start, stop = blocks[0].start, blocks[-1].stop
            moved = targets[start:stop] + self._carried(slice(start, stop), 0, targets)
            for block in blocks:
                wanted = moved[block.start - start : block.stop - start]
                targets[block] -= quantiser(block, wanted + self._carried(block, start, targets))

    def _carried(self, block: slice, since: int, errors: Floats) -> Floats | float:
        if self.weights is None or since == block.start:
            return 0.0
        left, right = self.weights[block, since : block.start], errors[since : block.start]
        if self.device is None or len(right) < _PANEL:
            return left @ right
        product = torch.tensor(left, device=self.device) @ torch.tensor(right, device=self.device)
        return product.cpu().numpy()


def even_blocks(count: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, count)) for start in range(0, count, width)]
