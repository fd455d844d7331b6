"""What the studies of quality share."""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench import models, weights
from workbench.models import scorer
from workbench.weights import LowRank


def python_source(*modules: str) -> models.Text:
    """Code that people wrote, from the standard library: by default, the code to score on."""
    modules = modules or ("argparse", "fractions", "statistics")
    sources = (inspect.getsource(importlib.import_module(name)) for name in modules)
    return models.Text("code", "\n".join(sources), f"Python's {', '.join(modules)}")


def wiki(folder: Path, part: str = "test") -> models.Text:
    content = (folder / f"wiki.{part}.raw").read_text(encoding="utf-8")
    return models.Text("wiki", content, f"WikiText-2, {part}")


def mgsm(folder: Path, language: str) -> models.Text:
    lines = (folder / f"mgsm_{language}.tsv").read_text(encoding="utf-8").splitlines()
    return models.Text(language, "\n".join(line.split("\t")[0] for line in lines), "MGSM")


class Scorer:
    """KL from `model` on 8 windows of WikiText-2's test set, and 4 of Python and any `others`."""

    def __init__(
        self, model: models.Model, wikitext: Path, others: Sequence[models.Text] = ()
    ) -> None:
        self.scorers = [
            scorer.Scorer.on(model, [text], 512, 4 if n else 8).against(model, keep=True)
            for n, text in enumerate((wiki(wikitext), python_source(), *others))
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
