"""The bundled model's `.wbk` quality, pinned so that no change loses any unseen."""

import pytest
from builders import FIXTURES

from workbench import models, weights
from workbench.weights import wbk

TEXTS = FIXTURES / "sampled"
# KL by bits per weight in release 0.1.0: the mean over four sizes within 0.004 bits of each.
# Those round differently, as another processor would, and lie up to 3.2 % from their mean.
RELEASED_KL = {3: 0.0630, 4: 0.01685}


@pytest.fixture(scope="module")
def encoder():
    source, text = models.sample_model(), TEXTS / "calibration.txt"
    calibration = weights.calibrate(
        source, "*", text=text, window=256, windows=16, sensitivity=True
    )
    return wbk.Encoder(source, calibration=calibration)


def test_the_bundled_models_kl_is_as_released(encoder, bundled, tmp_path):
    protocol = {"text": TEXTS / "evaluation.txt", "window": 256, "windows": 20, "prompts": ()}
    for bits, released in RELEASED_KL.items():
        written = encoder.write(tmp_path / "a.wbk", bits=bits)
        kl = models.evaluate(written, bundled, **protocol).scores.kl.item()
        assert kl == pytest.approx(released, rel=0.05), f"{bits} bits"
