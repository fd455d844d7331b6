"""The matrix lab: spectra, codecs, sweeps, what-ifs on a live model, and `.genesis` files."""

from workbench.weights import genesis
from workbench.weights.calibration import Calibration, calibrate
from workbench.weights.codec import Codec, RoundTrip, round_trip
from workbench.weights.factoring import Factors, factorize
from workbench.weights.inputs import InputStats
from workbench.weights.lowrank import Corrected, LowRank
from workbench.weights.matrix import Matrix, load_matrices, load_matrix
from workbench.weights.rounding import Ggml, Rounding
from workbench.weights.spectra import Spectrum, spectrum, spectrum_table
from workbench.weights.sweeps import rank_sweep, sweep
from workbench.weights.whatif import WhatIf, compare, what_if

__all__ = [
    "Calibration",
    "Codec",
    "Corrected",
    "Factors",
    "Ggml",
    "InputStats",
    "LowRank",
    "Matrix",
    "RoundTrip",
    "Rounding",
    "Spectrum",
    "WhatIf",
    "calibrate",
    "compare",
    "factorize",
    "genesis",
    "load_matrices",
    "load_matrix",
    "rank_sweep",
    "round_trip",
    "spectrum",
    "spectrum_table",
    "sweep",
    "what_if",
]
