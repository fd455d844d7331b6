"""How a matrix's energy is spread over its singular values, against a random matrix's."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from workbench.checkpoints.names import Patterns, layer_and_role, without_expert
from workbench.core import display
from workbench.core.arguments import checked
from workbench.core.progress import progress
from workbench.weights import svd
from workbench.weights.matrix import Matrix, Source, load_matrix, open_source

Array = NDArray[np.float64]


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(display.Result):
    """A matrix's singular `values`, largest first."""

    name: str
    shape: tuple[int, int]
    values: Array

    @property
    def stable_rank(self) -> float:
        """Total energy over the strongest component's: 1 for rank one, and 0 for all zeros."""
        return float(np.sum((self.values / self.values[0]) ** 2)) if self.values[0] else 0.0

    @property
    def break_even_rank(self) -> float:
        """The rank at which two factors hold as many numbers as the matrix."""
        return svd.break_even_rank(self.shape)

    @property
    def floor(self) -> Array:
        """Entry r is the least relative error that any matrix of rank r can have."""
        return svd.error_floor(torch.tensor(self.values)).numpy()

    def rank_for(self, energy: float) -> int:
        """Return the least rank that keeps this share of the squared singular values."""
        return svd.rank_for_energy(torch.tensor(self.values), energy)

    def random(self) -> "Spectrum":
        """Return the Marchenko-Pastur spectrum: independent noise of the same shape and energy."""
        squares = _marchenko_pastur(*sorted(self.shape))
        energy = np.sum(self.values**2)
        return Spectrum("random matrix", self.shape, np.sqrt(squares * energy / squares.sum()))

    def row(self) -> dict[str, object]:
        break_even = math.floor(self.break_even_rank)
        return {
            "matrix": self.name,
            "outputs": self.shape[0],
            "inputs": self.shape[1],
            "stable_rank": self.stable_rank,
            "rank_for_90_percent": self.rank_for(0.9),
            "break_even_rank": self.break_even_rank,
            "error_at_break_even": self.floor[break_even],
            "random_error_at_break_even": self.random().floor[break_even],
        }

    def _parts(self) -> list[display.Part]:
        return [self.row()]


def _marchenko_pastur(short: int, long: int) -> Array:
    """Return `short` even quantiles of the law of squared singular values, largest first."""
    ratio = short / long
    # Stepping by angle cancels the density's square-root edges, and its pole at zero when square.
    angle = (np.arange(16384) + 0.5) * np.pi / 16384
    squares = 1 + ratio + 2 * np.sqrt(ratio) * np.cos(angle)
    mass = np.sin(angle) ** 2 / squares
    share_above = (np.cumsum(mass) - mass / 2) / mass.sum()
    quantiles: Array = np.interp((np.arange(short) + 0.5) / short, share_above, squares)
    return quantiles


@checked
def spectrum(matrix: Matrix) -> Spectrum:
    return Spectrum(matrix.name, matrix.shape, matrix.singular_values.numpy().copy())


def spectrum_table(source: Source, select: Patterns | None = None) -> pd.DataFrame:
    """Summarize the spectrum of each selected matrix in a row, with its layer and role."""
    opened = open_source(source)
    rows = []
    for name in progress(opened.select(select), "spectra"):
        layer, role = layer_and_role(without_expert(name))
        place = {"matrix": name, "layer": layer, "role": role}
        rows.append(place | spectrum(load_matrix(opened, name)).row())
    return pd.DataFrame(rows).astype({"layer": "Int64"})
