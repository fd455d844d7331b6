"""What the studies of quality share."""

from dataclasses import dataclass
from pathlib import Path

from workbench import models, weights
from workbench.models import evaluation
from workbench.models.texts import as_texts
from workbench.models.windows import cut_windows
from workbench.weights import LowRank
from workbench.weights.lab.what_if import uniform_kl


class Scorer:
    """KL from `model` on 8 windows of WikiText-2's test set and 4 of Python source."""

    def __init__(self, model: models.Model, wikitext: Path) -> None:
        (wiki,), code = (
            as_texts(wikitext / "wiki.test.raw", "evaluation"),
            models.default_texts()[1],
        )
        self.parts = []
        for text, count in ((wiki, 8), (code, 4)):
            cut = cut_windows(model, text, 512, count)
            original = [evaluation.predictions(model, window) for window in cut]
            protocol = str(evaluation.protocol_of(model, text, cut, whole=False))
            about = {"uniform_kl": uniform_kl(original), "protocol": protocol}
            self.parts.append((text.name, cut, original, about))

    def __call__(self, changed: models.Model) -> list[dict[str, object]]:
        rows = []
        for name, cut, original, about in self.parts:
            scores = evaluation.score(changed, cut, original)
            kept = {key: scores[key] for key in ("kl", "kl_se", "top1_agreement")}
            rows.append({"text": name, **kept, **about})
        return rows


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
