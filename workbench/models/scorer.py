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
from workbench.models.probe import for_probing, peak_bytes
from workbench.models.texts import Text
from workbench.models.windows import TokenWindow, cut_windows, window_length

_VALUES_AT_ONCE = 2**18  # of logits, so that they stay in the processor's cache
QUICK_WINDOWS, QUICK_LENGTH = 8, 128  # enough windows for a standard error


def quick_length(model: Model) -> int:
    return min(QUICK_LENGTH, window_length(model, None))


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
        """Cut `count` evenly spaced windows of each text, or with None all of it."""
        length, bos = window_length(model, window), len(model.start_tokens)
        windows, protocols = [], []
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
        """Cut 1,024 tokens in short windows: the check that ends a command."""
        return cls.on(model, [text], quick_length(model), QUICK_WINDOWS)

    def against(self, reference: Model | None, *, keep: bool = False) -> "Scorer":
        """Add a reference. To score several models, `keep` its logits: 4·vocabulary bytes each."""
        if reference is None:
            return self

        def logits(number: int) -> Tensor:
            return reference.logits(self.windows[number].tokens)

        return replace(self, reference=cache(logits) if keep else logits)

    def score(self, model: Model) -> dict[str, float]:
        return summarize(self.per_token(model))

    def per_token(self, model: Model) -> pd.DataFrame:
        """Return a row for each scored token, as `score_window` gives."""
        parts = []
        for number, window in enumerate(progress(self.windows, "scoring")):
            original = self.reference(number) if self.reference else None
            parts.append(score_window(number, window, model.logits(window.tokens), original))
        return pd.concat(parts, ignore_index=True)


def score_window(
    number: int, window: TokenWindow, logits: Tensor, reference: Tensor | None
) -> pd.DataFrame:
    """Return `score_tokens` for a window, with each token's id and the window's number."""
    places = pd.DataFrame({"window": number, "token": window.targets.numpy()})
    original = None if reference is None else window.predictions(reference)
    return places.join(score_tokens(window.targets, window.predictions(logits), original))


def scoring_bytes(model: Model, length: int) -> int:
    """Return the memory that scoring one window against a reference takes, beside the weights."""
    tokens, copy = torch.zeros(length, dtype=torch.long), for_probing(model)
    return peak_bytes(lambda: copy.logits(tokens)) + 8 * length * model.vocabulary


def score_passage(tokens: Tensor, after: Tensor, before: Tensor) -> tuple[pd.DataFrame, Tensor]:
    """Return `score_tokens` for a passage, and the next token's odds as [before, after]."""
    odds = torch.stack([before[-1], after[-1]]).softmax(-1)
    return score_tokens(tokens[1:], after[:-1], before[:-1]), odds


def score_tokens(targets: Tensor, logits: Tensor, reference: Tensor | None) -> pd.DataFrame:
    """Return each token's loss in nats and, given reference logits, their loss, KL and top-1."""
    parts, height = [], max(1, _VALUES_AT_ONCE // logits.shape[1])
    for start in range(0, len(targets), height):
        rows = slice(start, start + height)
        target, log_q = targets[rows, None], logits[rows].log_softmax(-1)
        columns = {"loss": -log_q.gather(1, target)[:, 0]}
        if reference is not None:
            log_p = reference[rows].log_softmax(-1)
            columns["reference_loss"] = -log_p.gather(1, target)[:, 0]
            if log_p.shape != log_q.shape:  # one vocabulary is padded
                shared = min(log_p.shape[1], log_q.shape[1])
                log_p, log_q = (each[:, :shared].log_softmax(-1) for each in (log_p, log_q))
            # numpy finds a maximum's place many times faster than torch.
            agrees = log_p.numpy().argmax(-1) == log_q.numpy().argmax(-1)
            odds = log_p.exp()
            columns["kl"] = (log_p - log_q).mul_(odds).sum(-1).clamp_min(0)
            columns["agrees"] = torch.from_numpy(agrees)
            columns["reference_entropy"] = -odds.mul_(log_p).sum(-1)
        parts.append(columns)
    return pd.DataFrame(
        {key: torch.cat([part[key] for part in parts]).double().numpy() for key in parts[0]}
    )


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
    """Return the standard error of the mean, with windows as the independent draws.

    Tokens of one window rise and fall together. A lone window has only its tokens to go by.
    """
    centred = values - values.mean()
    sums = centred.groupby(windows).sum() if windows.nunique() > 1 else centred
    return float(sums.std()) * math.sqrt(len(sums)) / len(values)


def paired(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each score of two `per_token` tables of the same tokens: first minus second.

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
