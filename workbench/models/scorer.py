"""Windows of text, a reference's predictions on them, and a model's scores against those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.texts import Text
from workbench.models.windows import TokenWindow, cut_windows, window_length

_ROWS_AT_ONCE = 64
_QUICK_WINDOWS, _QUICK_WINDOW = 8, 128  # enough windows for a standard error


@dataclass(frozen=True)
class Protocol:
    """How one text was scored. Scores are comparable only if their protocols are equal."""

    text: str
    origin: str
    sha256: str
    window: int
    windows: int
    placement: str
    stride: int
    bos: bool
    tokens: int
    dtype: str
    answers_only: bool = False
    chats: bool = False

    def __str__(self) -> str:
        return (
            f"{self.text} ({self.origin}; sha256 {self.sha256[:12]}): {self.tokens:,} tokens "
            f"{'of answers ' * self.answers_only}scored in {self.windows} x {self.window}, "
            f"{self.placement}, stride {self.stride}, {'with' if self.bos else 'no'} BOS, "
            f"{self.dtype}{'; standard errors over tokens' * (self.windows == 1)}"
        )


@dataclass(frozen=True, eq=False)
class Scorer:
    """`reference` gives the logits to compare with, for the window of each number."""

    windows: Sequence[TokenWindow]
    protocols: Sequence[Protocol] = ()
    reference: Callable[[int], Tensor] | None = None

    @classmethod
    def on(
        cls,
        model: Model,
        texts: Sequence[Text],
        window: int | None,
        count: int | None,
        stride: int | None = None,
    ) -> "Scorer":
        """`count` evenly spaced windows of each text, or with None all of it."""
        length, bos, windows, protocols = (
            window_length(model, window),
            len(model.start_tokens),
            [],
            [],
        )
        for text in texts:
            cut = cut_windows(model, text, length, count, stride)
            windows += cut
            is_plain = bool(text.conversations) and not model.tokenizer.chat_template
            protocols.append(
                Protocol(
                    text.name,
                    text.origin + ", with no chat template" * is_plain,
                    text.sha256,
                    window=length,
                    windows=len(cut),
                    placement="whole text" if count is None else "evenly spaced",
                    stride=stride or length - bos,
                    bos=bool(bos),
                    tokens=sum(len(part.targets) for part in cut),
                    dtype=str(model.module.dtype).removeprefix("torch."),
                    answers_only=text.answers_only,
                    chats=bool(text.conversations),
                )
            )
        return cls(windows, protocols)

    @classmethod
    def quick(cls, model: Model, text: Text) -> "Scorer":
        """On 1,024 tokens in short windows: the check that ends a command."""
        return cls.on(model, [text], min(_QUICK_WINDOW, window_length(model, None)), _QUICK_WINDOWS)

    def against(self, reference: Model | None, *, keep: bool = False) -> "Scorer":
        """To score several models, `keep` the reference's logits: 4·vocabulary bytes a token."""
        if reference is None:
            return self

        def logits(number: int) -> Tensor:
            return reference.logits(self.windows[number].tokens)

        return replace(self, reference=cache(logits) if keep else logits)

    def score(self, model: Model) -> dict[str, float]:
        return summarize(self.per_token(model))

    def per_token(self, model: Model) -> pd.DataFrame:
        """`score_tokens`, with each token's id and the number of its window."""
        parts = []
        for number, window in enumerate(progress(self.windows, "scoring")):
            original = window.predictions(self.reference(number)) if self.reference else None
            logits = window.predictions(model.logits(window.tokens))
            places = pd.DataFrame({"window": number, "token": window.targets.numpy()})
            parts.append(places.join(score_tokens(window.targets, logits, original)))
        return pd.concat(parts, ignore_index=True)

    @property
    def uniform_kl(self) -> float:
        """The KL of a model that guesses every token alike: the chance level."""
        assert self.reference is not None
        gaps = []
        for number, window in enumerate(self.windows):
            odds = window.predictions(self.reference(number)).softmax(-1)
            gaps.append(math.log(odds.shape[1]) - torch.special.entr(odds).sum(-1))
        return float(torch.cat(gaps).mean())


def score_passage(tokens: Tensor, after: Tensor, before: Tensor) -> tuple[pd.DataFrame, Tensor]:
    """From a passage's logits: `score_tokens`, and the next token's odds as [before, after]."""
    odds = torch.stack([before[-1], after[-1]]).softmax(-1)
    return score_tokens(tokens[1:], after[:-1], before[:-1]), odds


def score_tokens(targets: Tensor, logits: Tensor, reference: Tensor | None) -> pd.DataFrame:
    """Per token: the loss in nats and, given reference logits, their loss, KL and agreement."""
    parts = []
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        target, log_q = targets[rows, None], logits[rows].log_softmax(-1)
        columns = {"loss": -log_q.gather(1, target)[:, 0]}
        if reference is not None:
            log_p = reference[rows].log_softmax(-1)
            columns["reference_loss"] = -log_p.gather(1, target)[:, 0]
            if log_p.shape != log_q.shape:  # one vocabulary is padded
                shared = min(log_p.shape[1], log_q.shape[1])
                log_p, log_q = (each[:, :shared].log_softmax(-1) for each in (log_p, log_q))
            columns["kl"] = (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0)
            columns["agrees"] = log_p.argmax(-1) == log_q.argmax(-1)
        parts.append(pd.DataFrame({key: value.double().numpy() for key, value in columns.items()}))
    return pd.concat(parts, ignore_index=True)


def summarize(per_token: pd.DataFrame) -> dict[str, float]:
    with np.errstate(over="ignore"):  # a ruined model's perplexity may be infinite
        perplexity = np.exp(per_token.filter(like="loss").mean())
    windows = per_token["window"]
    summary = {
        "perplexity": perplexity["loss"],
        "perplexity_se": perplexity["loss"] * standard_error(per_token["loss"], windows),
    }
    if "kl" in per_token:
        kl = per_token["kl"]
        summary |= {
            "reference_perplexity": perplexity["reference_loss"],
            "kl": kl.mean(),
            "kl_se": standard_error(kl, windows),
            **{f"kl_p{percent}": kl.quantile(percent / 100) for percent in (50, 90, 99)},
            "top1_agreement": per_token["agrees"].mean(),
        }
    return summary


def standard_error(values: "pd.Series[float]", windows: "pd.Series[int]") -> float:
    """Of the mean, with windows as the independent draws, however long each is.

    Tokens of one window rise and fall together. A lone window has only its tokens to go by.
    """
    centred = values - values.mean()
    sums = centred.groupby(windows).sum() if windows.nunique() > 1 else centred
    return float(sums.std()) * math.sqrt(len(sums)) / len(values)


def paired(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """A row for each score of two `per_token` tables of the same tokens: first minus second.

    What is hard for one model is hard for the other, so the difference has a smaller error than
    their own errors suggest.
    """
    rows = []
    for column, score in {"loss": "loss", "kl": "kl", "agrees": "top1_agreement"}.items():
        if column in first and column in second:
            gap = first[column] - second[column]
            rows.append(
                {
                    "score": score,
                    "first": first[column].mean(),
                    "second": second[column].mean(),
                    "difference": gap.mean(),
                    "difference_se": standard_error(gap, first["window"]),
                    "windows": first["window"].nunique(),
                }
            )
    return pd.DataFrame(rows)
