"""How well a model predicts a text, and how far it has moved from a reference."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import pandas as pd
import torch

from workbench.checkpoints.tensors import check_device
from workbench.core import display
from workbench.core.errors import InputError, check_count, warn
from workbench.core.hub import public_name
from workbench.core.sizes import Size
from workbench.models.comparable import check_comparable, reader
from workbench.models.load import ModelSource, load_within
from workbench.models.messages import apply_template, from_json
from workbench.models.model import Model
from workbench.models.scorer import Protocol, Scorer, paired, summarize
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.verdict import distinct_names, verdict
from workbench.models.windows import window_length

_SAME_LOSS = 1e-3  # nats; one model's loss differs a little from one device to another
# Whole words, or a few characters of a script that has no spaces.
_OPENING = re.compile(r".{15,59}\S(?=\s)|.{0,20}", re.DOTALL)
_LONGEST_QUESTION, _CHATS_SEARCHED = 200, 100


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation(display.Result):
    """`scores` has one row per text, `protocols` says how each was made, `samples` is prose.

    `per_token` has a table for each text, with a row for each scored token. `differences` are
    those between the two models that the scores do not show, such as their start tokens.
    """

    model: str
    reference: str | None
    scores: pd.DataFrame
    protocols: tuple[Protocol, ...]
    samples: pd.DataFrame
    per_token: tuple[pd.DataFrame, ...] = field(default=(), kw_only=True)
    differences: tuple[str, ...] = field(default=(), kw_only=True)

    def minus(self, other: "Evaluation") -> pd.DataFrame:
        """Paired differences from another result on the same tokens, with their standard errors.

        There is a row for each text and score. `loss` is the logarithm of the perplexity.
        A text is left out only if chat templates made its tokens differ.
        """
        tables = [paired(a, b).assign(text=text) for text, a, b in self._pairs(other)]
        return pd.concat(tables).set_index("text").reset_index()

    def verdict(self, other: "Evaluation") -> list[str]:
        """Say for each text which of two results is better, or that it is too close to call."""
        pairs = list(self._pairs(other))  # first, since it checks `other`
        names = distinct_names([self.model, other.model])
        return [verdict(text, dict(zip(names, both, strict=True))) for text, *both in pairs]

    def _pairs(self, other: "Evaluation") -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """Yield each text's name and both `per_token` tables, once they are known to pair."""
        if not isinstance(other, Evaluation):
            raise InputError(f"need another result of evaluate; got {type(other).__name__}")
        refusal, places = f"{self.model} and {other.model} cannot be paired", ["window", "token"]
        if [p.sha256 for p in self.protocols] != [p.sha256 for p in other.protocols]:
            raise InputError(f"{refusal}: they were scored on different texts")
        pairs = list(zip(self.per_token, other.per_token, strict=True))
        alike = [a[places].equals(b[places]) for a, b in pairs]
        for n, (first, second) in enumerate(pairs):
            if not alike[n] and any(alike) and self.protocols[n].chats:
                warn(f"{self.protocols[n].text}: is left out, since the chat templates differ")
                continue
            if not alike[n]:
                raise InputError(
                    f"{refusal}: their tokenizers or their windows differ (one reference for "
                    "both gives them its tokens): "
                    f"{self.protocols[n]}, against {other.protocols[n]}"
                )
            losses = [table["reference_loss"] for table in (first, second) if "kl" in table]
            if len(losses) == 2 and not np.allclose(losses[0], losses[1], atol=_SAME_LOSS):
                raise InputError(f"{refusal}: they were scored against different references")
            yield self.protocols[n].text, first, second

    def to_json(self) -> str:
        scores = json.loads(self.scores.to_json(orient="records", double_precision=15))
        record = {
            "model": public_name(self.model),
            "reference": self.reference and public_name(self.reference),
            "differs_in": self.differences,
            "scores": [
                {**score, "protocol": asdict(protocol)}
                for score, protocol in zip(scores, self.protocols, strict=True)
            ],
            "samples": self.samples.to_dict("records"),
        }
        return json.dumps(record, indent=2)

    def _parts(self) -> list[display.Part]:
        against = f" against {self.reference}; KL in nats" if self.reference else ""
        title = self.model + against + "".join(f". They differ in {d}" for d in self.differences)
        # Side by side, the scores and the samples are too wide for a terminal.
        by_score = self.scores.set_index("text").T.to_string(float_format=display.number)
        rows = self.samples.to_dict("records")
        lines = "\n".join(f"{column:>9}: {cell!r}" for row in rows for column, cell in row.items())
        scores = display.Html(display.table(self.scores), f"\n{by_score}\n")
        samples = display.Html(display.text_table(self.samples), f"\n{lines}") if rows else ""
        return [title, scores, *map(str, self.protocols), samples]


def evaluate(
    model: ModelSource,
    reference: ModelSource | None = None,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 4,
    stride: int | None = None,
    prompts: Sequence[str] | None = None,
    sample_tokens: int = 24,
    memory: Size | None = None,
    device: str | torch.device = "cpu",
    answers_only: bool = False,
) -> Evaluation:
    """Perplexity on each text; with a reference, also KL(reference || model) and top-1 agreement.

    Scores `windows` evenly spaced windows of each text, or all of it with `windows=None`.
    Each model also continues the `prompts`: by default, the opening words of each text.
    Both models are given the reference's tokens.
    A window is 512 tokens unless `window` or the model's context says otherwise.
    Models that are not loaded yet are read as they run on `device`, within `memory` bytes.
    With `answers_only`, the texts are chats: `windows` counts conversations, each is read from its
    start, and only what the assistant says is scored.
    """
    texts = as_texts(text, "evaluation")
    if answers_only:
        texts = tuple(item for item in texts if text is not None or item.conversations)
        texts = tuple(replace(item, answers_only=True) for item in texts)
    if window is not None:
        check_count("window", window, 2)
    sources = [model] if reference is None else [model, reference]
    model, *others = load_within(sources, memory, check_device(device), window)
    reference = others[0] if others else None
    runners = {"model": model} if reference is None else {"reference": reference, "model": model}
    length = min(window_length(runner, window) for runner in runners.values())
    scorers = [Scorer.on(reader(model, reference, t), [t], length, windows, stride) for t in texts]
    differences = () if reference is None else check_comparable(model, reference, texts)
    asked = (
        [opening(item, runners.values(), sample_tokens) for item in texts]
        if prompts is None
        else [(each, each) for each in ([prompts] if isinstance(prompts, str) else prompts)]
    )
    samples = [
        {"prompt": words} | {key: m.generate(prompt, sample_tokens) for key, m in runners.items()}
        for words, prompt in asked
    ]
    per_token = tuple(scorer.against(reference).per_token(model) for scorer in scorers)
    scores = [
        {"text": item.name, **summarize(table)}
        for item, table in zip(texts, per_token, strict=True)
    ]
    dtype = str(model.module.dtype).removeprefix("torch.")
    protocols = tuple(replace(scorer.protocols[0], dtype=dtype) for scorer in scorers)
    return Evaluation(
        model.name,
        None if reference is None else reference.name,
        pd.DataFrame(scores),
        protocols,
        pd.DataFrame(samples),
        per_token=per_token,
        differences=differences,
    )


def opening(
    text: Text, models: Collection[Model], tokens: int
) -> tuple[str, str | list[dict[str, str]]]:
    """Return a text's first words or short question, to show and for `Model.generate`.

    They leave each model room for `tokens` more.
    """

    def fits(model: Model, prompt: str) -> bool:
        needed = len(model.start_tokens) + len(model.tokenize(prompt)) + tokens
        return needed <= (model.context or needed)

    if all(model.tokenizer.chat_template for model in models):
        for chat in map(from_json, text.conversations[:_CHATS_SEARCHED]):
            words = next((m["content"] for m in chat["messages"] if m["role"] == "user"), "")
            asked = {"messages": [{"role": "user", "content": words}]}
            if 0 < len(words) <= _LONGEST_QUESTION and all(
                fits(model, apply_template(model.tokenizer, asked, open_ended=True))
                for model in models
            ):
                return words, asked["messages"]
    words = _OPENING.findall(text.content.lstrip()[:100])[0] or "\n"
    while len(words) > 1 and not all(fits(model, words) for model in models):
        words = words[:-1]
    return words, words
