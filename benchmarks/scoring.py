"""What the studies of quality share."""

from dataclasses import dataclass
from pathlib import Path

from workbench import models, weights
from workbench.models import scorer
from workbench.models.texts import as_texts
from workbench.weights import LowRank


class Scorer:
    """KL from `model` on 8 windows of WikiText-2's test set and 4 of Python source."""

    def __init__(self, model: models.Model, wikitext: Path) -> None:
        (wiki,), code = (
            as_texts(wikitext / "wiki.test.raw", "evaluation"),
            models.default_texts()[1],
        )
        self.scorers = [
            scorer.Scorer.on(model, [text], 512, count).against(model, keep=True)
            for text, count in ((wiki, 8), (code, 4))
        ]

    def __call__(self, changed: models.Model) -> list[dict[str, object]]:
        rows = []
        for each in self.scorers:
            scores, (protocol,) = each.score(changed), each.protocols
            kept = {key: scores[key] for key in ("kl", "kl_se", "top1_agreement")}
            about = {"uniform_kl": each.uniform_kl, "protocol": str(protocol)}
            rows.append({"text": protocol.text, **kept, **about})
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
