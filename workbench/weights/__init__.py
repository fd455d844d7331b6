"""The matrix lab: spectra, codecs, sweeps, what-ifs on a live model, and compressed files."""

from workbench.weights import genesis, wbk
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats
from workbench.weights.codecs.by_token import ByChannel, KeptFirst
from workbench.weights.codecs.codec import Codec, RoundTrip, round_trip
from workbench.weights.codecs.entropy_coded import EntropyCoded, rate_distortion
from workbench.weights.codecs.fp8 import Fp8
from workbench.weights.codecs.ggml import Ggml, SearchedGgml
from workbench.weights.codecs.gptq import Gptq
from workbench.weights.codecs.hadamard import Hadamard
from workbench.weights.codecs.low_rank import Corrected, LowRank
from workbench.weights.codecs.nf4 import Nf4
from workbench.weights.codecs.nvfp4 import Nvfp4
from workbench.weights.codecs.outliers import KeptOutliers
from workbench.weights.codecs.pruning import Pruned
from workbench.weights.codecs.rounding import MinMax, Rounding
from workbench.weights.codecs.scaling import Awq, Smoothed
from workbench.weights.engine import calibrate
from workbench.weights.heal import Healed, heal
from workbench.weights.lab.allocate import allocate
from workbench.weights.lab.predict import Prediction, predict
from workbench.weights.lab.recipe import Recipe
from workbench.weights.lab.spectra import Spectrum, spectrum, spectrum_table
from workbench.weights.lab.sweeps import rank_sweep, sweep
from workbench.weights.lab.what_if import WhatIf, compare, error_budget, what_if
from workbench.weights.matrix import Matrix, load_matrices, load_matrix
from workbench.weights.svd import Factors, factorize
