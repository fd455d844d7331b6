"""Codecs that round with error feedback, and the bound that no codec beats on Gaussian weights."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.coding import entropy
from workbench.core.errors import InputError, naming
from workbench.weights.codecs.codec import Codec, Shape
from workbench.weights.codecs.rounding import Rounding
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Columns, Rounder

_GPTQ_BLOCK, _GPTQ_DAMPING = 128, 0.01


@dataclass(frozen=True)
class Gptq(Rounding):
    """`Rounding`'s grid and bytes, but each column's error is passed on to the columns after it.

    This is GPTQ (arXiv 2210.17323) with static groups, strongest inputs first.
    """

    @property
    def method(self) -> str:
        return super().method.replace("rounding", "GPTQ")

    @property
    def uses_inputs(self) -> bool:
        return True

    def encode(self, matrix: Matrix) -> bytes:
        inputs, half = matrix.require_inputs(), 2 ** (self.bits - 1)
        if inputs.is_empty:
            return super().encode(matrix)
        variances = inputs.covariance.diagonal()
        rising = variances.argsort(stable=True)
        damped = inputs.covariance[rising][:, rising].double() / variances.mean()
        damped.diagonal().add_(_GPTQ_DAMPING)
        lower, order = torch.linalg.cholesky(damped), rising.flip(0)
        feedback = (lower / lower.diagonal()).flip(0, 1).T.float()  # [column, earlier column]
        steps = self._steps(matrix.weight)
        divisors = self._divisors(steps, matrix.shape).T[order]
        errors = matrix.weight.T[order]
        levels = torch.empty_like(errors)
        for start in range(0, len(errors), _GPTQ_BLOCK):
            block = slice(start, start + _GPTQ_BLOCK)
            targets = errors[block] + feedback[block, :start] @ errors[:start]
            for k, target in enumerate(targets, start):
                target += feedback[k, start:k] @ errors[start:k]
                levels[k] = (target / divisors[k]).round_().clamp_(-half, half - 1)
                errors[k] -= levels[k] * divisors[k]
        return self._bytes(steps, levels[order.argsort()].T)


@dataclass(frozen=True)
class EntropyCoded(Codec):
    """The coding of `.wbk` files, in at most `bits` per weight; that need not be a whole number.

    It uses the inputs' statistics, and their sensitivities if they have any, unless `data_free`.
    """

    bits: float = 4.0
    data_free: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.bits <= 12:
            raise InputError(f"bits must be above 0 and at most 12; got {self.bits}")

    @property
    def method(self) -> str:
        return "entropy-coded" + ", data-free" * self.data_free

    @property
    def setting(self) -> str:
        return f"{self.bits:g} bits"

    @property
    def uses_inputs(self) -> bool:
        return not self.data_free

    def encode(self, matrix: Matrix) -> bytes:
        if self.data_free or (inputs := matrix.require_inputs()).is_empty:
            rounder = Rounder.data_free(matrix.weight)
        else:
            rounder = Rounder.calibrated(matrix.weight, inputs.sensitivity, Columns.of(inputs))
        budget = math.floor(self.bits * matrix.weight.numel() / 8)
        with naming(matrix.name):
            return fit({"": rounder}, lambda _: matrix.weight, budget, lambda c: len(c[""]))[""]

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return entropy.unpack(data, shape).values()


def rate_distortion(matrix: Matrix) -> pd.DataFrame:
    """The least output error at each rate, were the weights Gaussian noise of the same size.

    Reverse water-filling over the eigenvalues of the inputs' covariance. Trained weights have
    structure, so a codec may beat this, but seldom by much.
    """
    matrix.require_inputs()
    if matrix._covariance is None or not matrix._output_energy:
        raise InputError(f"{matrix.name}: its outputs were all zero")
    spectrum = torch.linalg.eigvalsh(matrix._covariance.double()).numpy().clip(1e-300)
    levels = spectrum.max() * np.geomspace(1, 1e-15, 400)
    kept = np.minimum(spectrum, levels[:, None])
    scale = matrix._weight_energy / len(spectrum) / matrix._output_energy
    return pd.DataFrame(
        {
            "bits_per_weight": np.log2(spectrum / kept).mean(1) / 2,
            "output_error": np.sqrt(scale * kept.sum(1)),
        }
    )
