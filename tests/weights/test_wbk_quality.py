"""The bundled model's `.wbk` quality, pinned so that no change loses any unseen."""

import statistics

import pytest
from builders import FIXTURES

from workbench import models, weights
from workbench.weights import wbk

TEXTS = FIXTURES / "sampled"
# KL by bits per weight: the mean over six sizes within 0.004 bits of each.
# Each size rounds differently, as another processor would, which moves one file's KL by 2 or 3 %.
# So the test takes a mean too.
NEARBY = (-0.002, 0, 0.002)
PINNED_KL = {3: 0.0447, 4: 0.0157}


@pytest.fixture(scope="module")
def encoder():
    source, text = models.sample_model(), TEXTS / "calibration.txt"
    calibration = weights.calibrate(
        source, "*", text=text, blend=0, window=256, windows=16, sensitivity=True
    )
    return wbk.Encoder(source, calibration=calibration)


@pytest.mark.parametrize("bits", PINNED_KL)
def test_the_bundled_models_kl_is_as_pinned(bits, encoder, bundled, tmp_path):
    protocol = {"text": TEXTS / "evaluation.txt", "window": 256, "windows": 20, "prompts": ()}
    files = (encoder.write(tmp_path / "a.wbk", bits=bits + shift) for shift in NEARBY)
    scores = [models.evaluate(file, bundled, **protocol).scores.kl.item() for file in files]
    assert statistics.mean(scores) == pytest.approx(PINNED_KL[bits], rel=0.05)
