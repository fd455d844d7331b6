"""A model's compressed files: their scores on each token, and their answers."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.core.progress import progress
from workbench.explain.harm import CODE
from workbench.models.comparable import check_comparable
from workbench.models.evaluation import opening
from workbench.models.load import load_within
from workbench.models.model import Model
from workbench.models.paging import reading_bytes
from workbench.models.scorer import Scorer, score_window
from workbench.models.texts import Text, default_texts
from workbench.models.windows import TokenWindow, window_length
from workbench.study.study import Study

ANSWER_TOKENS, _PROMPTS = 32, 3


def file_bytes(file: Checkpoint) -> int:
    return sum(path.stat().st_size for path in file.files)


class Loaded:
    """The study's model and some files of it, ready to run. Loading is slow, so they are shared."""

    def __init__(self, study: Study, files: Mapping[str, Checkpoint]) -> None:
        self.study, self.files, sources = study, files, [study.source, *files.values()]
        self._all_fit = study.allowance.room(0) > 2 * sum(4 * each.parameters for each in sources)
        self._reading = max(map(reading_bytes, sources))
        device = study.device or torch.device("cpu")
        self.reference, *models = load_within(sources, study.allowance.limit, device, study.window)
        self.models = dict(zip(files, models, strict=True))

    def favour(self, chosen: Model | None) -> None:
        """Unless the memory holds all their weights, give it to one model, or free it."""
        if not self._all_fit:
            for model in (self.reference, *self.models.values()):
                model.keep(0)
            if chosen:
                chosen.keep(self.study.allowance.room(self._reading, chosen.device))

    def answers(self, model: Model, prompts: Sequence[tuple[str, Any]]) -> list[str]:
        self.favour(model)  # each token reads every weight again
        return [model.generate(prompt, ANSWER_TOKENS) for _, prompt in prompts]


def score_files(loaded: Loaded) -> list[pd.DataFrame]:
    """Return a table for each file, given by its hash, with a row for each token of each text.

    Its `attrs` hold the `protocols`, `differences` and `answers`. The study keeps the tables.
    """
    study, reference, models = loaded.study, loaded.reference, [*loaded.models.values()]
    length = min(window_length(each, study.window) for each in (reference, *models))
    scorers = [Scorer.on(reference, [text], length, study.windows) for text in study.text]
    differences = [check_comparable(model, reference, study.text) for model in models]
    prompts = list(_prompts(study.text, [reference, *models]))
    protocols = [asdict(scorer.protocols[0]) for scorer in scorers]
    keys = [study.key("costs", CODE, each, protocols, prompts) for each in loaded.files]
    stored = [study.cache.read(key) for key in keys]
    parts: dict[int, list[pd.DataFrame]] = {n: [] for n, data in enumerate(stored) if not data}
    windows = [(t, n, w) for t, scorer in enumerate(scorers) for n, w in enumerate(scorer.windows)]
    for text, number, window in progress(windows if parts else [], "scoring"):
        before = reference.logits(window.tokens)
        places = window.predictions(torch.arange(1, len(window.tokens) + 1)).numpy()
        about = {"text": text, "position": places, "reference_guess": _guesses(window, before)}
        for n, listed in parts.items():
            after = models[n].logits(window.tokens)
            scores = score_window(number, window, after, before)
            listed.append(scores.assign(**about, guess=_guesses(window, after)))
            del after  # or two would be held
    said = loaded.answers(reference, prompts) if parts else []
    for n in progress(parts, "answering"):
        table = pd.concat(parts[n], ignore_index=True)
        own = loaded.answers(models[n], prompts)
        answers = [
            [words, theirs, ours, not isinstance(prompt, str)]
            for (words, prompt), theirs, ours in zip(prompts, said, own, strict=True)
        ]
        table.attrs = {"protocols": protocols, "differences": differences[n], "answers": answers}
        study.cache.write(keys[n], data := table.to_parquet())
        stored[n] = data
    loaded.favour(None)
    return [pd.read_parquet(io.BytesIO(data or b"")) for data in stored]


def _guesses(window: TokenWindow, logits: torch.Tensor) -> Any:
    return window.predictions(logits).numpy().argmax(-1)


def _prompts(texts: Sequence[Text], models: Sequence[Model]) -> Iterator[tuple[str, Any]]:
    """Yield questions from the texts' chats, or ours; with no chat template, opening words."""
    chosen = list(texts)
    if all(model.tokenizer.chat_template for model in models):
        chat = next(text for text in (*texts, *default_texts()) if text.conversations)
        starts = sorted({len(chat.conversations) * n // _PROMPTS for n in range(_PROMPTS)})
        chosen = [replace(chat, conversations=chat.conversations[n:]) for n in starts]
    yield from dict(opening(text, models, ANSWER_TOKENS) for text in chosen[:_PROMPTS]).items()
