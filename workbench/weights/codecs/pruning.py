"""Setting weights to zero: by magnitude, as Wanda does, or with feedback as SparseGPT does."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.coding.trellis import Floats
from workbench.core.errors import InputError, check_choice, check_count
from workbench.weights.calibration.stats import InputStats
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.gptq import DAMPING
from workbench.weights.codecs.packing import Groups, Unpacker, bit_planes, raw
from workbench.weights.codecs.rounding import signed_steps
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.error_feedback import Feedback, even_blocks

_METHODS = {"weights": "magnitude pruning", "variances": "Wanda", "covariance": "SparseGPT"}
_MASKED_AT_ONCE = 128  # columns, in SparseGPT

# Given some columns and the [rows, those columns] values wanted there, the nearest stored values.
Nearest = Callable[[slice, Tensor], Tensor]


@dataclass(frozen=True)
class Pruned(Codec):
    """Prune a share `sparsity` of the weights, or to a pattern: "2:4" keeps 2 of 4 in a row.

    What the choice is `using`: the "weights" alone; the inputs' "variances" too, row by row (Wanda,
    arXiv 2306.11695); or their "covariance", with error feedback (SparseGPT, arXiv 2301.00774).
    The mask takes a bit for each weight. Those kept are bfloat16, or with 2 to 8 `bits` they lie on
    the grid of `Rounding(bits, group)`.

    >>> codec = Pruned("2:4")
    >>> codec.decode(codec.encode(Matrix([[-2.0, 0.5, 3.0, 1.0]])), (1, 4)).tolist()
    [[-2.0, 0.0, 3.0, 0.0]]
    """

    sparsity: float | str = 0.5
    bits: int = 16
    _: KW_ONLY
    using: str = "weights"
    group: int | str = 32

    def __post_init__(self) -> None:
        is_share = isinstance(self.sparsity, int | float) and 0 <= self.sparsity < 1
        if not is_share and not self._pattern:
            raise InputError(
                'sparsity must be at least 0 and below 1, or a pattern such as "2:4"; '
                f"got {self.sparsity!r}"
            )
        check_count("bits", self.bits)
        check_choice("bits", self.bits, (*range(2, 9), 16))
        check_choice("using", self.using, _METHODS)
        Groups(self.group)

    @property
    def method(self) -> str:
        amount = self.sparsity if self._pattern else f"{100 * float(self.sparsity):g} %"
        name = f"{_METHODS[self.using]}, {amount}"
        return name if self.group == 32 else f"{name} (group {self.group})"

    @property
    def setting(self) -> str:
        return f"{self.bits} bits"

    @property
    def uses_inputs(self) -> bool:
        return self.using != "weights"

    @property
    def _pattern(self) -> tuple[int, int] | None:
        parts = re.fullmatch(r"([0-9]+):([0-9]+)", str(self.sparsity))
        return (
            (int(parts[1]), int(parts[2])) if parts and 0 < int(parts[1]) < int(parts[2]) else None
        )

    def encode(self, matrix: Matrix) -> bytes:
        if self.bits == 16:
            kept, values = self._prune(matrix, lambda _, wanted: wanted.bfloat16().float())
            return bit_planes(kept, 1) + raw(values[kept].bfloat16())
        groups, half = Groups(self.group), 2 ** (self.bits - 1)
        steps = signed_steps(matrix.weight, self.bits, groups)
        divisors = groups.divisors(steps, matrix.shape)

        def nearest(columns: slice, wanted: Tensor) -> Tensor:
            step = divisors[:, columns]
            return (wanted / step).round_().clamp_(-half, half - 1).mul_(step)

        kept, values = self._prune(matrix, nearest)
        codes = (values / divisors)[kept].round_().add_(half)
        return bit_planes(kept, 1) + raw(steps) + bit_planes(codes, self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        groups, fields, values = Groups(self.group), Unpacker(data), torch.zeros(shape)
        kept = fields.bit_planes(1, *shape).bool()
        if self.bits == 16:
            values[kept] = fields.raw(torch.bfloat16, int(kept.sum())).float()
        else:
            steps = fields.raw(torch.bfloat16, *groups.grid(shape))
            codes = fields.bit_planes(self.bits, int(kept.sum()))
            values[kept] = codes.float() - 2 ** (self.bits - 1)
            values = groups.multiply(values, steps)
        check_length(self, data, fields.position)
        return values

    def _prune(self, matrix: Matrix, nearest: Nearest) -> tuple[Tensor, Tensor]:
        """Return the mask of the weights that are kept, and their values."""
        if not self.uses_inputs or (inputs := matrix.require_inputs()).is_empty:
            kept = self._keep(matrix.weight.abs(), "tensor")
        elif self.using == "variances":
            kept = self._keep(matrix.weight.abs() * inputs.covariance.diagonal().sqrt(), "row")
        else:
            return self._with_feedback(matrix.weight, inputs, nearest)
        return kept, nearest(slice(None), matrix.weight)

    def _keep(self, scores: Tensor, among: str) -> Tensor:
        """Mark the best scores in each group of the pattern, or `among` a row or the tensor."""
        groups = Groups(self._pattern[1] if self._pattern else among)
        # Above the zeros that fill a short last group, even where a score is zero.
        split = groups.split(scores + torch.finfo(scores.dtype).tiny)
        width = split.shape[-1]
        count = self._pattern[0] if self._pattern else width - round(float(self.sparsity) * width)
        best = split.topk(min(count, width), sorted=False).indices
        kept = torch.zeros(split.shape, dtype=torch.bool).scatter_(-1, best, True)
        return groups.join(kept, scores.shape)

    def _with_feedback(
        self, weight: Tensor, inputs: InputStats, nearest: Nearest
    ) -> tuple[Tensor, Tensor]:
        """Prune as SparseGPT: choose each block's mask after correcting for earlier errors."""
        order = np.arange(weight.shape[1])
        blocks = even_blocks(len(order), self._pattern[1] if self._pattern else _MASKED_AT_ONCE)
        feedback = Feedback.of(
            inputs, blocks, own=0, mean=DAMPING, order=order, dtype=torch.float64
        )
        kept = torch.empty(weight.T.shape, dtype=torch.bool)
        values = torch.empty(weight.T.shape)

        def prune_block(block: slice, wanted: Floats) -> Floats:
            assert feedback.weights is not None
            own = feedback.weights[block, block]
            pivots = own.diagonal()[:, None]
            kept[block] = self._keep(torch.from_numpy(np.abs(wanted) * pivots).T, "tensor").T

            def prune_column(column: slice, moved: Floats) -> Floats:
                at = slice(block.start + column.start, block.start + column.stop)
                values[at] = nearest(at, torch.from_numpy(moved).T).T * kept[at]
                return values[at].numpy()

            within = Feedback(order[block], even_blocks(len(own), 1), pivots**2, own / pivots)
            within.quantize(wanted, prune_column)
            return values[block].numpy()

        feedback.quantize(weight.numpy().T.copy(), prune_block)
        return kept.T, values.T
