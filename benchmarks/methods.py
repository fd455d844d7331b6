"""Score each codec on all block matrices of SmolLM2-135M at once, at about equal sizes."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from record import save

from workbench import models, weights
from workbench.weights import Corrected, Ggml, LowRank, Rounding


@dataclass(frozen=True)
class LowRankWithin(weights.Codec):
    """The highest rank that fits a budget, which differs from shape to shape."""

    budget: float
    bits: int
    whiten: bool

    @property
    def method(self) -> str:
        return LowRank(1, self.bits, whiten=self.whiten).method

    @property
    def setting(self) -> str:
        return f"within {self.budget} bits per weight"

    def codec(self, shape: tuple[int, int]) -> LowRank:
        rank = int(self.budget * shape[0] * shape[1] / 8 / LowRank(1, self.bits).size(shape))
        return LowRank(rank, self.bits, whiten=self.whiten)

    def encode(self, matrix):
        return self.codec(matrix.shape).encode(matrix)

    def decode(self, data, shape):
        return self.codec(shape).decode(data, shape)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
wikitext = parser.parse_args().wikitext / "wiki.test.raw"

budgets = (2.5, 3.5, 4.5, 6.0)
codecs = [
    *(Rounding(bits) for bits in (2, 3, 4, 5, 6, 8)),
    *(LowRankWithin(budget, 4, whiten) for whiten in (False, True) for budget in budgets),
    *(Corrected(Rounding(3), LowRank(rank, 4, whiten=True)) for rank in (8, 32, 64)),
    *(Ggml(name) for name in ("MXFP4", "Q4_0", "Q8_0")),
]
model = models.load_model("HuggingFaceTB/SmolLM2-135M")
calibration = weights.calibrate(model, windows=8)
texts = [*models.default_texts(), wikitext]
save(weights.compare(model, codecs, calibration=calibration, text=texts, windows=4), "methods")
