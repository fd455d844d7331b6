"""How well a model predicts a text, and how far it has moved from a reference."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pandas as pd
import torch

from workbench.checkpoints.tensors import check_device
from workbench.core import display
from workbench.core.errors import check_count
from workbench.models.load import ModelSource, load_within
from workbench.models.scorer import Protocol, Scorer, check_same_tokens
from workbench.models.texts import Texts, as_texts
from workbench.models.windows import window_length

PROMPTS = ("The sun rises in the east and", "def is_even(number):\n")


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
    memory: int | None = None,
    device: str | torch.device = "cpu",
) -> Evaluation:
    """Perplexity on each text; with a reference, also KL(reference || model) and top-1 agreement.

    Scores `windows` evenly spaced windows of each text, or all of it with `windows=None`.
    A window is 512 tokens unless `window` or the model's context says otherwise.
    Models that are not loaded yet are read as they run on `device`, within `memory` bytes.
    """
    texts = as_texts(text, "evaluation")
    if window is not None:
        check_count("window", window, 2)
    sources = [model] if reference is None else [model, reference]
    model, *others = load_within(sources, memory, check_device(device), window)
    reference = others[0] if others else None
    runners = {"model": model} if reference is None else {"reference": reference, "model": model}
    length = min(window_length(runner, window) for runner in runners.values())
    scorers = [Scorer.on(model, [item], length, windows, stride) for item in texts]
    if reference is not None:
        check_same_tokens(model, reference, texts)
    samples = [
        {"prompt": prompt} | {key: m.generate(prompt, sample_tokens) for key, m in runners.items()}
        for prompt in ([prompts] if isinstance(prompts, str) else prompts)
    ]
    scores = [
        {"text": item.name, **scorer.against(reference).score(model)}
        for item, scorer in zip(texts, scorers, strict=True)
    ]
    protocols = tuple(scorer.protocols[0] for scorer in scorers)
    reference_name = None if reference is None else reference.name
    return Evaluation(
        model.name, reference_name, pd.DataFrame(scores), protocols, pd.DataFrame(samples)
    )
