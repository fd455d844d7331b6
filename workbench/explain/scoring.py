"""A model's compressed files: their scores, their answers, and their matrices by its names."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import gguf
import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.wbk import WbkFile
from workbench.core.digest import digest
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.explain.harm import CODE
from workbench.families.registry import unpacked
from workbench.models.comparable import check_comparable
from workbench.models.evaluation import opening
from workbench.models.load import load_within
from workbench.models.model import Model
from workbench.models.paging import LazyMatrices
from workbench.models.scorer import Scorer, score_window
from workbench.models.texts import Text, default_texts
from workbench.models.windows import TokenWindow, window_length
from workbench.study.study import Study

ANSWER_TOKENS, _PROMPTS = 40, 3
_CPU = torch.device("cpu")


def file_digest(file: Checkpoint) -> str:
    hashes = []
    for path in file.files:
        with path.open("rb") as stream:
            hashes.append(hashlib.file_digest(stream, "sha256").digest())
    return digest(hashes)


def score_files(study: Study, files: Mapping[str, Checkpoint]) -> list[pd.DataFrame]:
    """Return a table for each file, given by its hash, with a row for each token of each text.

    Its `attrs` hold the `protocols`, `differences` and `answers`. The study keeps the tables.
    """
    device, memory = study.device or _CPU, study.allowance.limit
    reference, *models = load_within([study.source, *files.values()], memory, device, study.window)
    length = min(window_length(each, study.window) for each in (reference, *models))
    scorers = [Scorer.on(reference, [text], length, study.windows) for text in study.text]
    differences = [check_comparable(model, reference, study.text) for model in models]
    prompts = list(_prompts(study.text, [reference, *models]))
    protocols = [asdict(scorer.protocols[0]) for scorer in scorers]
    keys = [study.key("costs", CODE, each, protocols, prompts) for each in files]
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
    said = [reference.generate(prompt, ANSWER_TOKENS) for _, prompt in prompts if parts]
    for n in progress(parts, "answering"):
        table = pd.concat(parts[n], ignore_index=True)
        answers = [
            [words, theirs, models[n].generate(prompt, ANSWER_TOKENS), not isinstance(prompt, str)]
            for (words, prompt), theirs in zip(prompts, said, strict=True)
        ]
        table.attrs = {"protocols": protocols, "differences": differences[n], "answers": answers}
        study.cache.write(keys[n], data := table.to_parquet())
        stored[n] = data
    for model in (reference, *models):
        model.keep(0)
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


def file_matrices(study: Study, file: Checkpoint) -> tuple[LazyMatrices, dict[str, float]]:
    """Return a file's matrices and their bytes, both by the names of the study's model.

    If the file stores a head that the model ties to its embedding, the head stands for both.
    """
    reference, memory = study.model, study.allowance.limit
    (model,) = load_within([file], memory, _CPU, study.window, share=0)
    shapes = ({n: p.shape for n, p in m.backend.parameters.items()} for m in (model, reference))
    if next(shapes) != next(shapes):
        raise InputError("its matrices are not laid out as the original's")
    renamed = Model(model.module, model.tokenizer, conversion=reference.conversion)
    heads = {name: alias for alias, name in reference.aliases.items() if alias in renamed.matrices}
    # The two checkpoints may cut and join the rows of the running matrices differently.
    per_row: dict[str, torch.Tensor] = {}
    for name, nbytes in _stored_bytes(file, model).items():
        for part in model.names.parts[name]:
            rows = per_row.setdefault(part.live.name, torch.zeros(part.live.shape[0]).double())
            rows[part.at] = nbytes / model.matrices[name].shape[0]
    sizes: dict[str, float] = {
        name: sum(
            float(per_row[part.live.name][part.at].sum())
            for held in {name, heads.get(name, name)}
            for part in renamed.names.parts[held]
        )
        for name in reference.matrices
    }
    return {n: partial(renamed.matrix, heads.get(n, n)) for n in reference.matrices}, sizes


def _stored_bytes(file: Checkpoint, model: Model) -> dict[str, float]:
    """Return the bytes in a file of each matrix of the model that was loaded from it."""
    sizes: dict[Any, float] = {name: info.nbytes for name, info in unpacked(file).tensors.items()}
    if isinstance(file, WbkFile):
        sizes = file.table().set_index("name")["bytes"].to_dict()
    counts = Counter(info.tensor for info in model.matrices.values())
    if missing := counts.keys() - sizes.keys():  # transformers read the file, and renamed these
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        if (kind := kinds.get(file.config.get("architecture", ""))) is not None:
            names = gguf.get_tensor_name_map(kind, file.size("num_hidden_layers"))
            for name in missing:  # a GGUF may hold a fused stack of experts as two
                parts = {name.replace("gate_up", part) for part in ("gate_up", "gate", "up")}
                stored = (names.get_name(part.removesuffix(".weight")) for part in parts)
                sizes[name] = sum(sizes.get(f"{each}.weight", 0) for each in set(stored))
    return {n: sizes.get(i.tensor, 0) / counts[i.tensor] for n, i in model.matrices.items()}
