"""How well a model predicts a text, and how far it has moved from a reference."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import repeat

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.windows import Window, cut_windows, window_length

PROMPTS = ("The sun rises in the east and", "def is_even(number):\n")
_ROWS_AT_ONCE = 64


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

    def __str__(self) -> str:
        return (
            f"{self.text} ({self.origin}; sha256 {self.sha256[:12]}): {self.tokens:,} tokens "
            f"scored in {self.windows} x {self.window}, {self.placement}, stride {self.stride}, "
            f"{'with' if self.bos else 'no'} BOS, {self.dtype}"
        )


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """`scores` has one row per text, `protocols` says how each was made, `samples` is prose."""

    model: str
    reference: str | None
    scores: pd.DataFrame
    protocols: tuple[Protocol, ...]
    samples: pd.DataFrame

    def to_json(self) -> str:
        scores = json.loads(self.scores.to_json(orient="records", double_precision=15))
        record = {
            "model": self.model,
            "reference": self.reference,
            "scores": [
                {**score, "protocol": asdict(protocol)}
                for score, protocol in zip(scores, self.protocols, strict=True)
            ],
            "samples": self.samples.to_dict("records"),
        }
        return json.dumps(record, indent=2)

    @property
    def _title(self) -> str:
        return self.model + (f" against {self.reference}; KL in nats" if self.reference else "")

    def __repr__(self) -> str:
        scores = self.scores.set_index("text").T.to_string(float_format=display.number)
        samples = [
            f"{column:>9}: {cell!r}"
            for row in self.samples.to_dict("records")
            for column, cell in row.items()
        ]
        blocks = [self._title, scores, "\n".join(map(str, self.protocols)), "\n".join(samples)]
        return "\n\n".join(filter(None, blocks))

    def _repr_html_(self) -> str:
        return "".join(
            [
                display.paragraph(self._title),
                display.table(self.scores),
                display.text_table(self.samples) if len(self.samples) else "",
                *(f"<small>{display.paragraph(str(p))}</small>" for p in self.protocols),
            ]
        )


def evaluate(
    model: ModelSource,
    reference: ModelSource | None = None,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 4,
    stride: int | None = None,
    prompts: Sequence[str] = PROMPTS,
    sample_tokens: int = 24,
) -> Evaluation:
    """Perplexity on each text; with a reference, also KL(reference || model) and top-1 agreement.

    Scores `windows` evenly spaced windows of each text, or all of it with `windows=None`.
    A window is 512 tokens unless `window` or the model's context says otherwise.
    """
    texts = as_texts(text, "evaluation")
    model = load_model(model)
    reference = None if reference is None else load_model(reference)
    runners = {"model": model} if reference is None else {"reference": reference, "model": model}
    length = min(window_length(runner, window) for runner in runners.values())
    cuts = [cut_windows(model, item, length, windows, stride) for item in texts]
    if reference is not None:
        check_same_tokens(model, reference, texts)
    samples = [
        {"prompt": prompt} | {key: m.generate(prompt, sample_tokens) for key, m in runners.items()}
        for prompt in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    scores, protocols = [], []
    for item, cut in zip(texts, cuts, strict=True):
        original = None if reference is None else (predictions(reference, part) for part in cut)
        scores.append({"text": item.name, **score(model, cut, original)})
        protocols.append(protocol_of(model, item, cut, whole=windows is None, stride=stride))
    reference_name = None if reference is None else reference.name
    return Evaluation(
        model.name, reference_name, pd.DataFrame(scores), tuple(protocols), pd.DataFrame(samples)
    )


def protocol_of(
    model: Model, text: Text, cut: Sequence[Window], *, whole: bool, stride: int | None = None
) -> Protocol:
    length, bos = len(cut[0].tokens), len(model.start_tokens)
    return Protocol(
        text.name,
        text.origin,
        text.sha256,
        window=length,
        windows=len(cut),
        placement="whole text" if whole else "evenly spaced",
        stride=stride or length - bos,
        bos=bool(bos),
        tokens=sum(len(part.tokens) - part.first_scored for part in cut),
        dtype=str(model.module.dtype).removeprefix("torch."),
    )


def check_same_tokens(model: Model, reference: Model, texts: Sequence[Text]) -> None:
    if model.vocabulary != reference.vocabulary or not all(
        torch.equal(model.tokenize(text.content), reference.tokenize(text.content))
        for text in texts
    ):
        raise InputError(
            f"{model.name} and {reference.name} have different tokenizers or vocabularies, "
            "so their predictions cannot be compared"
        )


def predictions(model: Model, window: Window) -> Tensor:
    """The logits that predict each scored token of the window."""
    return model.logits(window.tokens)[window.first_scored - 1 : -1]


def score(
    model: Model, cut: Sequence[Window], reference: Iterable[Tensor] | None
) -> dict[str, float]:
    """The model's scores on these windows, given the reference's predictions for each."""
    pairs = zip(cut, repeat(None) if reference is None else reference, strict=False)
    per_token = [
        score_tokens(window.tokens[window.first_scored :], predictions(model, window), original)
        for window, original in progress(pairs, "scoring", len(cut))
    ]
    return summarize(pd.concat(per_token))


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
            columns["kl"] = (log_p.exp() * (log_p - log_q)).sum(-1).clamp_min(0)
            columns["agrees"] = log_p.argmax(-1) == log_q.argmax(-1)
        parts.append(pd.DataFrame({key: value.double().numpy() for key, value in columns.items()}))
    return pd.concat(parts, ignore_index=True)


def summarize(per_token: pd.DataFrame) -> dict[str, float]:
    """Standard errors treat tokens as independent, as llama.cpp's do."""
    with np.errstate(over="ignore"):  # a ruined model's perplexity may be infinite
        perplexity = np.exp(per_token.filter(like="loss").mean())
    root_count = math.sqrt(len(per_token))
    summary = {
        "perplexity": perplexity["loss"],
        "perplexity_se": perplexity["loss"] * per_token["loss"].std() / root_count,
    }
    if "kl" in per_token:
        kl = per_token["kl"]
        summary |= {
            "reference_perplexity": perplexity["reference_loss"],
            "kl": kl.mean(),
            "kl_se": kl.std() / root_count,
            **{f"kl_p{percent}": kl.quantile(percent / 100) for percent in (50, 90, 99)},
            "top1_agreement": per_token["agrees"].mean(),
        }
    return summary
