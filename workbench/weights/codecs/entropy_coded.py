"""`.wbk`'s coding as a codec, and the bound that no codec beats on Gaussian weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.coding import entropy
from workbench.core.arguments import checked
from workbench.core.errors import InputError, naming
from workbench.weights.codecs.codec import Codec, Shape
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder, feedback_for
from workbench.weights.settings import DEFAULTS, Settings


@dataclass(frozen=True)
class EntropyCoded(Codec):
    """The coding of `.wbk` files, in at most `bits` per weight; that need not be a whole number.

    It uses the inputs' statistics, and their sensitivities if they have any, unless `data_free`.
    """

    bits: float = 4.0
    data_free: bool = False
    settings: Settings = field(default=DEFAULTS, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.bits <= 12:
            raise InputError(f"bits must be above 0 and at most 12; got {self.bits}")

    @property
    def method(self) -> str:
        changed = [f"{k} {v}" for k, v in vars(self.settings).items() if v != getattr(DEFAULTS, k)]
        return ", ".join(["entropy-coded", *["data-free"] * self.data_free, *changed])

    @property
    def setting(self) -> str:
        return f"{self.bits:g} bits"

    @property
    def uses_inputs(self) -> bool:
        return not self.data_free

    def encode(self, matrix: Matrix) -> bytes:
        if self.data_free or (inputs := matrix.require_inputs()).is_empty:
            rounder = Rounder.data_free(matrix.weight, settings=self.settings)
        else:
            feedback = feedback_for(inputs, self.settings)
            rounder = Rounder.calibrated(matrix.weight, inputs.sensitivity, feedback, self.settings)
        budget = math.floor(self.bits * matrix.weight.numel() / 8)

        def code(coarseness: Mapping[str, float]) -> list[bytes]:
            return [rounder.encode(matrix.weight, coarseness[""])]

        with naming(matrix.name):
            return fit({"": rounder}, code, budget, lambda coded: len(coded.get("", b"")))[""]

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return entropy.unpack(data, shape).values()


@checked
def rate_distortion(matrix: Matrix) -> pd.DataFrame:
    """Return the least output error at each rate, for Gaussian weights of the same variance.

    Reverse water-filling over the eigenvalues of the inputs' covariance. Trained weights have
    structure, so a codec may beat this, but seldom by much.
    """
    matrix.require_inputs()
    if matrix.scoring_covariance is None or not matrix.output_energy:
        raise InputError(f"{matrix.name}: its outputs were all zero")
    spectrum = torch.linalg.eigvalsh(matrix.scoring_covariance.double()).numpy().clip(1e-300)
    levels = spectrum.max() * np.geomspace(1, 1e-15, 400)
    kept = np.minimum(spectrum, levels[:, None])
    scale = matrix.weight_energy / len(spectrum) / matrix.output_energy
    return pd.DataFrame(
        {
            "bits_per_weight": np.log2(spectrum / kept).mean(1) / 2,
            "output_error": np.sqrt(scale * kept.sum(1)),
        }
    )
