"""Accuracy on multiple-choice questions, scored as lm-evaluation-harness scores them.

A query is read as it stands: no examples, chat template or "Answer:" are added.
"""

import hashlib
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.checkpoints.tensors import check_device
from workbench.core import display, files
from workbench.core.errors import InputError, listed, naming, warn
from workbench.core.hub import public_name
from workbench.core.memory import Allowance
from workbench.core.sizes import Size
from workbench.models.comparable import check_comparable
from workbench.models.load import ModelSource, load_within
from workbench.models.model import Model
from workbench.models.tasks_scoring import Request, log_likelihoods
from workbench.models.texts import Text

_ANSWERS = {"accuracy": "answer", "accuracy_norm": "answer_norm"}
_QUESTION = ["query", "choices", "gold"]
_Z95 = 1.959964
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; no tokenizer takes it


@dataclass(frozen=True, repr=False, eq=False)
class TaskEvaluation(display.Result):
    """A model's answers: `per_question` has a row for each, and `protocol` says how they were made.

    `others` are the results of the "versus" and "reference" models, if they were given.
    """

    model: str
    protocol: Mapping[str, Any]
    per_question: pd.DataFrame
    others: Mapping[str, "TaskEvaluation"] = field(default_factory=dict)

    @property
    def scores(self) -> pd.DataFrame:
        """A row for each model: accuracy, plain and normalised by length, and that of guessing."""
        rows = []
        for result in (self, *self.others.values()):
            table, row = result.per_question, dict[str, Any](model=result.model)
            for score, answer in _ANSWERS.items():
                right = table[answer] == table["gold"]
                row |= {score: right.mean(), f"{score}_se": right.sem()}
            rows.append(row | {"chance": (1 / table["choices"].map(len)).mean()})
        return pd.DataFrame(rows)

    def minus(self, other: "TaskEvaluation") -> pd.DataFrame:
        """Paired differences from another result on the same questions: a row for each accuracy.

        `low` to `high` is the 95 % interval. `flips` is the share of answers that differ, and
        `right_to_wrong` the share that the other has right and this one wrong.
        """
        if not isinstance(other, TaskEvaluation):
            raise InputError(f"need another result of evaluate_task; got {type(other).__name__}")
        ours, theirs, rows = self.per_question, other.per_question, []
        if not ours[_QUESTION].equals(theirs[_QUESTION]):
            raise InputError(f"{self.model} and {other.model} answered different questions")
        for score, answer in _ANSWERS.items():
            first, second = (table[answer] == table["gold"] for table in (ours, theirs))
            gap, gained, lost = first.astype(int) - second, first & ~second, second & ~first
            low, high = paired_interval(gained.sum(), lost.sum(), len(gap))
            rows.append(
                {"score": score, "first": first.mean(), "second": second.mean()}
                | {"difference": gap.mean(), "difference_se": gap.sem(), "low": low, "high": high}
                | {"flips": (ours[answer] != theirs[answer]).mean()}
                | {"right_to_wrong": lost.mean(), "wrong_to_right": gained.mean()}
            )
        return pd.DataFrame(rows)

    def verdict(self, other: "TaskEvaluation") -> str:
        """Say in one sentence which model is the more accurate, if the questions can tell."""
        row = self.minus(other).iloc[0]
        how = "less accurate than" if row.high < 0 else "more accurate than" if row.low > 0 else ""
        return (
            f"{self.model} is {how or 'too close to call against'} {other.model}: "
            f"{row['first']:.1%} against {row.second:.1%}, a difference of "
            f"{100 * row.difference:+.1f} points (95% interval {100 * row.low:+.1f} to "
            f"{100 * row.high:+.1f}), and {row.flips:.1%} of the answers flip."
        )

    def to_json(self) -> str:
        def records(table: pd.DataFrame) -> Any:
            return json.loads(table.to_json(orient="records", double_precision=15))

        def public(result: TaskEvaluation) -> TaskEvaluation:
            return replace(result, model=public_name(result.model), others={})

        own, others = public(self), {role: public(each) for role, each in self.others.items()}
        comparisons = [
            {"role": role, "verdict": own.verdict(other), **records(other.scores)[0]}
            | {"protocol": other.protocol, "differences": records(own.minus(other))}
            for role, other in others.items()
        ]
        record = records(own.scores)[0] | {"protocol": self.protocol, "comparisons": comparisons}
        return json.dumps(record, indent=2)

    def _parts(self) -> list[display.Part]:
        parts: list[display.Part] = [*map(self.verdict, self.others.values()), self.scores]
        for other in self.others.values():
            table = self.minus(other).drop(columns=["first", "second"])
            parts += [f"{self.model} minus {other.model}, on the same questions", table]
        how = "{task} (sha256 {sha256:.12}): {questions:,} questions, {truncated:,} cut to fit, "
        how += f"{'with' if self.protocol['bos'] else 'no'} BOS, {{dtype}}"
        return [*parts, how.format_map(self.protocol)]


def paired_interval(gained: int, lost: int, questions: int) -> tuple[float, float]:
    """Return Bonett and Price's 95 % interval for a difference of paired proportions.

    It adds one flip each way, so that few flips, or none, do not pass for certainty.

    >>> [round(end, 3) for end in paired_interval(0, 0, 98)]
    [-0.028, 0.028]
    """
    up, down = (gained + 1) / (questions + 2), (lost + 1) / (questions + 2)
    margin = _Z95 * math.sqrt((up + down - (up - down) ** 2) / (questions + 2))
    return max(up - down - margin, -1), min(up - down + margin, 1)


def evaluate_task(
    model: ModelSource,
    task: files.StrPath,
    reference: ModelSource | None = None,
    *,
    versus: ModelSource | None = None,
    delimiter: str = " ",
    memory: Size | None = None,
    device: str | torch.device = "cpu",
) -> TaskEvaluation:
    """Answer the questions of a JSONL file, whose rows have `query`, `choices` and `gold`.

    The answer is the choice with the highest log-likelihood after the query and the `delimiter`;
    for `accuracy_norm`, the highest per character. `gold` is the right one's index, from 0.
    A `reference` and a `versus` model answer too, and all are given the reference's tokens.
    Models that are not loaded yet are read as they run on `device`, within `memory` bytes.
    """
    data = files.read_bytes(path := files.as_path(task), files.MAX_TEXT_BYTES)
    with naming(path):
        questions = _questions(files.clean_text(data, path))
    named = {"model": model, "versus": versus, "reference": reference}
    sources = {role: source for role, source in named.items() if source is not None}
    loaded = load_within([*sources.values()], memory, check_device(device))
    models, results = dict(zip(sources, loaded, strict=True)), {}
    readers = {role: models.get("reference", each) for role, each in models.items()}
    words = "\n".join(questions["query"] + " " + questions["choices"].str.join(" "))
    for runner in loaded[:-1] if "reference" in models else ():
        check_comparable(runner, models["reference"], [Text(path.name, words)])
    context = min(runner.context or sys.maxsize for runner in loaded)
    with naming(path):
        unique = {id(reader): reader for reader in readers.values()}
        asked = {
            key: _requests(each, questions, delimiter, context) for key, each in unique.items()
        }
    for role, runner in models.items():
        requests, truncated = asked[id(readers[role])]
        was_loaded = isinstance(sources[role], Model | torch.nn.Module)
        found = log_likelihoods(runner, chain(*requests), None if was_loaded else Allowance(memory))
        sums = [[found[request] for request in row] for row in requests]
        lengths = [[*map(len, choices)] for choices in questions["choices"]]
        table = questions.assign(log_likelihoods=pd.Series(sums), answer=[*map(np.argmax, sums)])
        table["answer_norm"] = [*map(np.argmax, map(np.divide, sums, lengths))]
        protocol = {
            **{"task": path.name, "sha256": hashlib.sha256(data).hexdigest()},
            **{"questions": len(table), "truncated": truncated, "delimiter": delimiter},
            "bos": bool(len(readers[role].start_tokens)),
            "dtype": str(runner.module.dtype).removeprefix("torch."),
        }
        results[role] = TaskEvaluation(runner.name, protocol, table)
    return replace(results.pop("model"), others=results)


def _questions(text: str) -> pd.DataFrame:
    """Return the checked rows. Each is numbered as its line is, so that an editor finds it."""
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        with naming(f"row {number:,}"):
            row = files.json_object(line, f"row {number:,}")
            if absent := [key for key in _QUESTION if key not in row]:
                raise InputError(f"has no {absent[0]!r}; a row needs query, choices and gold")
            query, choices, gold = map(row.get, _QUESTION)
            if not isinstance(choices, list) or len(choices) < 2:
                raise InputError(f"choices must be a list of two or more; got {choices!r:.60}")
            for n, words in enumerate([query, *choices], -1):
                if not (isinstance(words, str) and words.strip()) or _SURROGATE.search(words):
                    what = "query" if n < 0 else f"choice {n}"
                    raise InputError(f"{what} must be text, and not empty; got {words!r:.60}")
            if type(gold) is not int or not 0 <= gold < len(choices):
                raise InputError(f"gold must be from 0 to {len(choices) - 1}; got {gold!r:.60}")
        rows.append((number, query, choices, gold))
    if not rows:
        raise InputError("holds no question")
    return pd.DataFrame(rows, columns=["row", *_QUESTION])


def _requests(
    model: Model, questions: pd.DataFrame, delimiter: str, context: int
) -> tuple[list[list[Request]], int]:
    """Tokenize each question's choices as the harness does, and count the questions cut to fit."""
    start, requests, merged, cut = tuple(model.start_tokens.tolist()), [], [], []
    for row, query, choices, _ in questions.itertuples(index=False):
        # Spaces that end a query go with the choice, as they would in running text.
        prefix = tuple(model.tokenize(query.rstrip()).tolist())
        wholes = [tuple(model.tokenize(query + delimiter + each).tolist()) for each in choices]
        endings = [whole[len(prefix) :] for whole in wholes]
        merged += [f"{row:,}"] * any(whole[: len(prefix)] != prefix for whole in wholes)
        for n, ending in enumerate(endings):
            if not 0 < len(ending) <= context:
                why = "is longer than the context" if ending else "merges with the query entirely"
                raise InputError(f"row {row:,}: choice {n} {why}")
        prefix = prefix if prefix[:1] == start else start + prefix
        requests.append([Request(prefix[len(e) - context - 1 :], e) for e in endings])
        cut += [f"{row:,}"] * any(request.prefix != prefix for request in requests[-1])
    if merged:
        warn(f"a token spans query and choice, and is not scored, in rows {listed(merged)}")
    if cut:
        warn(f"the query loses its start, to fit {context:,} tokens, in rows {listed(cut)}")
    return requests, len(cut)
