"""What flows into a matrix, kept as the mean of x·xᵀ: all that its output error depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workbench.checkpoints.tensors import check_finite
from workbench.core.errors import InputError, warn


@dataclass(frozen=True, eq=False)
class InputStats:
    """The uncentred `covariance` of `tokens` input vectors.

    With a `sensitivity`, a change δ to row i adds about ½·sensitivity[i]·δ·covariance·δ to the
    model's KL, and the covariance leans towards the tokens that matter most.
    """

    covariance: Tensor = field(repr=False)
    tokens: int
    sensitivity: Tensor | None = field(default=None, repr=False)

    @classmethod
    def of(cls, rows: Tensor | ArrayLike) -> "InputStats":
        """Return the statistics of input vectors, given as [..., inputs]."""
        values = torch.atleast_2d(torch.as_tensor(rows)).detach().cpu().flatten(0, -2).double()
        check_finite(values, "the input rows")
        return cls(values.T @ values / max(len(values), 1), len(values))

    @classmethod
    def none(cls, inputs: int) -> "InputStats":
        """Return the statistics of a matrix that no token reached."""
        return cls(torch.zeros(()).expand(inputs, inputs), 0)

    @property
    def is_empty(self) -> bool:
        """True for an expert that no token reached, and for inputs that were all zero."""
        return not self.covariance.diagonal().any()

    def reordered(self, order: Tensor) -> "InputStats":
        """Return the statistics of the inputs in this order."""
        rows = self.covariance[order].numpy(force=True)
        # Four times as fast as torch, once "clip" spares it the check of each index.
        return replace(self, covariance=torch.from_numpy(rows.take(order.tolist(), 1, mode="clip")))

    def root(
        self,
        own: float = 1e-3,
        mean: float = 1e-6,
        order: Tensor | None = None,
        dtype: torch.dtype = torch.float64,
        device: torch.device | None = None,
    ) -> Tensor:
        """Return the Cholesky factor of the damped covariance in `order`, over its mean variance.

        A share of each channel's `own` variance makes collinear channels invertible without
        drowning weak ones beside an outlier; a share of the `mean` covers those that are all zero.
        """
        covariance = self.covariance.clone() if order is None else self.reordered(order).covariance
        variance = float(covariance.diagonal().double().mean())
        covariance = covariance.to(device, dtype).div_(variance)
        covariance.diagonal().mul_(1 + own).add_(mean)
        root: Tensor
        root, failed = torch.linalg.cholesky_ex(covariance)
        if failed:
            raise InputError("the input covariance is not positive semi-definite")
        return root


def importance_sample(weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return at most `count` indices, evenly spaced by weight, and how many each stands for."""
    if len(weights) <= count or not weights.any():
        return weights.nonzero()[:, 0], torch.ones(int(weights.count_nonzero()))
    shares = weights.double() / weights.double().sum()
    marks = (torch.arange(count).double() + 0.5) / count
    chosen, times = torch.searchsorted(shares.cumsum(0), marks).unique(return_counts=True)
    return chosen, times / (count * shares[chosen])


def warn_if_idle(names: Sequence[str]) -> None:
    if names:
        warn(f"{len(names)} matrices, such as {names[0]}, saw no token and were fitted data-free")
