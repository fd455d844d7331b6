"""Score each codec on all block matrices of SmolLM2-135M at once, at about equal sizes."""

import argparse
from pathlib import Path

from record import save
from scoring import LowRankWithin

from workbench import models, weights
from workbench.weights import Corrected, Ggml, Gptq, LowRank, Rounding

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
wikitext = parser.parse_args().wikitext / "wiki.test.raw"

codecs = [
    *(LowRankWithin(budget, 4, whiten) for whiten in (False, True) for budget in (3, 4.5, 6)),
    *(Rounding(bits) for bits in (2, 3, 4, 6)),
    *(Gptq(bits) for bits in (2, 3, 4)),
    *(Corrected(Rounding(3), LowRank(rank, 4, whiten=True)) for rank in (16, 64)),
    *(Ggml(name) for name in ("MXFP4", "Q4_0")),
]
model = models.load_model("HuggingFaceTB/SmolLM2-135M")
calibration = weights.calibrate(model, windows=8)
texts = [*models.default_texts(), wikitext]
save(weights.compare(model, codecs, calibration=calibration, text=texts, windows=2), "methods")
