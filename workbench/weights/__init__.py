"""The matrix lab: spectra, codecs, sweeps, what-ifs on a live model, and compressed files."""

from workbench.weights import genesis, wbk
from workbench.weights.budget import error_budget
from workbench.weights.calibrated import EntropyCoded, Gptq, rate_distortion
from workbench.weights.calibration import Calibration, calibrate
from workbench.weights.codec import Codec, RoundTrip, round_trip
from workbench.weights.factoring import Factors, factorize
from workbench.weights.healing import Healed, heal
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
    "EntropyCoded",
    "Factors",
    "Ggml",
    "Gptq",
    "Healed",
    "InputStats",
    "LowRank",
    "Matrix",
    "RoundTrip",
    "Rounding",
    "Spectrum",
    "WhatIf",
    "calibrate",
    "compare",
    "error_budget",
    "factorize",
    "genesis",
    "heal",
    "load_matrices",
    "load_matrix",
    "rank_sweep",
    "rate_distortion",
    "round_trip",
    "spectrum",
    "spectrum_table",
    "sweep",
    "wbk",
    "what_if",
]
