"""Singular value decomposition, plain and weighted by a matrix's inputs.

It goes through the smaller Gram matrix, in float64. That squares the condition number, so
singular values below about 1e-7 of the largest are noise, as they are in a float32 SVD.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.checkpoints.tensors import check_finite
from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_count
from workbench.weights.calibration.stats import InputStats

_GRAM_ROWS, _GRAM_PANEL = 2048, 128
_KRYLOV_BLOCKS, _KRYLOV_LEAST_WIDTH = 7, 24


@dataclass(frozen=True, eq=False)
class Factors:
    """`left.T @ right`, one component per row and the strongest first.

    A component's two rows have equal length, so a plain SVD's are u·√σ and v·√σ.
    """

    left: Tensor
    right: Tensor
    singular_values: Tensor

    def product(self, rank: int | None = None) -> Tensor:
        return self.left[:rank].T @ self.right[:rank]


@checked
def factorize(
    weight: Tensor, rank: int | None = None, *, inputs: InputStats | None = None, fast: bool = False
) -> Factors:
    """Factor [outputs, inputs] `weight`, so that the first r rows are the best of rank r.

    Best in weight error or, given `inputs`, in output error. `fast` finds only about the best
    `rank` components, by a seeded block Krylov search, when that is less work.

    >>> factorize(torch.tensor([[3.0, 0.0], [0.0, 4.0]])).product(1).abs().tolist()
    [[0.0, 0.0], [0.0, 4.0]]
    """
    if weight.ndim != 2 or not weight.numel():
        raise InputError(f"need a matrix, got shape {tuple(weight.shape)}")
    check_finite(weight, "the matrix")
    if rank is not None:
        check_count("rank", rank)
    weight, rank = weight.detach().float(), rank or min(weight.shape)
    # With L·Lᵀ the input covariance, the output error of a change D is the size of D·L.
    root = None if inputs is None or inputs.is_empty else inputs.root().to(weight.device)
    target = weight if root is None else (weight.double() @ root)
    wide = target.shape[0] < target.shape[1]
    tall = target.T if wide else target
    width = max(-(-3 * rank // 8), _KRYLOV_LEAST_WIDTH)
    if fast and 2 * _KRYLOV_BLOCKS * width <= tall.shape[1]:
        space, images, gram = _krylov(tall.float(), width)
        values, mix = _strongest(gram.double(), rank)
        basis, image = mix.float() @ space.T, mix.float() @ images.T
    else:
        values, basis = _strongest(_lower_gram(tall), rank)
        image = basis.to(tall) @ tall.T
    # No branch divides by a singular value, so zeros among them do no harm.
    if root is None:
        left, right = (basis, image) if wide else (image, basis)
    elif wide:
        left, right = basis, basis.float() @ weight
    else:
        left = image
        right = torch.linalg.solve_triangular(root, basis.double(), upper=False, left=False)
    return _balanced(left.float(), right.float(), values)


def singular_values(weight: Tensor) -> Tensor:
    """Return all singular values, largest first, in float64."""
    tall = weight.T if weight.shape[0] < weight.shape[1] else weight
    squares: Tensor = torch.linalg.eigvalsh(_lower_gram(tall))
    return squares.flip(0).clamp_min(0).sqrt()


def error_floor(values: Tensor) -> Tensor:
    """Return the least relative error of a rank-r matrix (Eckart-Young), for each r from 0.

    >>> error_floor(torch.tensor([4.0, 3.0])).tolist()
    [1.0, 0.6, 0.0]
    """
    tail = torch.cat([values.double().square().flip(0).cumsum(0).flip(0), values.new_zeros(1)])
    return (tail / tail[0]).sqrt().nan_to_num(0)


def rank_for_energy(values: Tensor, energy: float) -> int:
    """Return the least rank that keeps this share of the squared singular values.

    >>> [rank_for_energy(torch.tensor([4.0, 3.0]), share) for share in (0.6, 0.7, 1.0)]
    [1, 2, 2]
    """
    if not 0 < energy <= 1:
        raise InputError(f"energy must be above 0 and at most 1; got {energy}")
    return max(1, int((error_floor(values).square() > 1 - energy + 1e-12).sum()))


def break_even_rank(shape: tuple[int, int]) -> float:
    """Return the rank at which two factors hold as many numbers as the matrix."""
    return shape[0] * shape[1] / sum(shape)


def _strongest(gram: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the first singular values of A, and their right vectors as rows, from AᵀA."""
    squares, vectors = torch.linalg.eigh(gram)
    return squares[-rank:].flip(0).clamp_min(0).sqrt(), vectors.T[-rank:].flip(0)


def _lower_gram(tall: Tensor) -> Tensor:
    """Return the lower triangle of AᵀA, all that `eigh` reads, with no float64 copy of A."""
    size = tall.shape[1]
    gram = tall.new_zeros(size, size, dtype=torch.float64)
    for rows in tall.split(_GRAM_ROWS):
        rows = rows.double()
        for start in range(0, size, _GRAM_PANEL):
            panel = slice(start, start + _GRAM_PANEL)
            gram[start:, panel].addmm_(rows[:, start:].T, rows[:, panel])
    return gram


def _krylov(tall: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a basis Q that nearly spans A's strongest right vectors, A·Q and its Gram matrix.

    Narrow blocks reach further than wide ones for the same work. Q is built in float64, where it
    stays orthonormal even when a block is almost all known already.
    """
    seeded, size = torch.Generator().manual_seed(0), _KRYLOV_BLOCKS * width
    space = tall.new_empty(size, tall.shape[1], dtype=torch.float64).T
    images, gram = tall.new_empty(len(tall), size), tall.new_zeros(size, size)
    noise = torch.randn(size, tall.shape[1], generator=seeded).to(tall).T
    image = torch.randn(len(tall), width, generator=seeded).to(tall)
    for start in range(0, size, width):
        stop, known, block = start + width, space[:, :start], (tall.T @ image).double()
        # A trace of noise gives a low-rank matrix new directions once its own are used up.
        block.add_(noise[:, start:stop], alpha=1e-8 * float(block.abs().max()) or 1.0)
        for _ in range(2):  # once leaves rounding errors that grow
            block.addmm_(known, known.T @ block, alpha=-1)
        space[:, start:stop] = torch.linalg.qr(block).Q
        images[:, start:stop] = image = tall @ space[:, start:stop].to(tall)
        gram[start:stop, :stop] = (images[:, :stop].T @ image).T
    return space.to(tall), images, gram


def _balanced(left: Tensor, right: Tensor, values: Tensor) -> Factors:
    left_length, right_length = (side.norm(dim=1, keepdim=True) for side in (left, right))
    length = left_length.sqrt() * right_length.sqrt()
    # A component's sign is arbitrary; fixing it gives the same factors for the same problem.
    sign = right.gather(1, right.abs().argmax(1, keepdim=True)).sign()
    return Factors(
        left * (sign * length / left_length).nan_to_num(0),
        right * (sign * length / right_length).nan_to_num(0),
        values,
    )
