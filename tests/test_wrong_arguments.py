"""A newcomer's natural mistakes get a message, and no error from deep inside."""

import pytest
import torch
from builders import TINY_LLAMA

from workbench import InputError, convert, link, step35, weights
from workbench.weights import Gptq, Rounding, genesis, wbk

W = torch.ones(32, 64)
CALLS = {
    "a tensor for a Matrix": lambda m: weights.round_trip(W, Rounding(4)),
    "the same in a sweep": lambda m: weights.sweep(W, Rounding(4)),
    "the same for a spectrum": lambda m: weights.spectrum(W),
    "the same for ranks": lambda m: weights.rank_sweep(W),
    "the same for a bound": lambda m: weights.rate_distortion(W),
    "a Matrix for a tensor": lambda m: weights.factorize(weights.Matrix(W), 4),
    "a model for matrices": lambda m: weights.sweep(m, Rounding(4)),
    "a name for weights": lambda m: weights.Matrix("layers.0"),
    "a number for a name": lambda m: m.matrix(0),
    "a codec for a selection": lambda m: weights.what_if(m, Gptq(4), Rounding(4)),
    "a path for a calibration": lambda m: weights.what_if(m, Gptq(4), "mlp", "a.calibration"),
    "the same for a matrix": lambda m: weights.load_matrix(m, "0.mlp.up_proj", "a.calibration"),
    "codecs for a recipe": lambda m: weights.Recipe([Rounding(4)]),
    "text for bits": lambda m: wbk.compress(TINY_LLAMA, "a.wbk", bits="4"),
    "the same for GGUF": lambda m: convert.compress(TINY_LLAMA, "a.gguf", bits="8"),
    "the same for factors": lambda m: genesis.compress(TINY_LLAMA, "a.genesis", bits="4"),
    "a dtype for a type": lambda m: convert.to_gguf(TINY_LLAMA, "a.gguf", torch.float16),
    "a model for a file": lambda m: weights.heal(m, "a.wbk"),
    "text for bytes": lambda m: link.split("words"),
    "passages for one": lambda m: step35.read_heads(TINY_LLAMA, ["one", "two"]),
}


@pytest.mark.parametrize("mistake", CALLS)
def test_it_is_refused_with_a_message(mistake, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        CALLS[mistake](model)
    assert not list(tmp_path.iterdir())
