"""A changed model's scores, found a stage at a time from the first layer that changes."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from itertools import groupby, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench import __version__
from workbench.checkpoints.wbk import is_mask
from workbench.core.digest import source_digest
from workbench.core.progress import progress
from workbench.models.paging import LazyMatrices, reading_bytes
from workbench.models.scorer import Scorer, paired, score_window, scoring_bytes, summarize
from workbench.models.stages import States
from workbench.models.texts import DEFAULT_WINDOW, Text
from workbench.models.windows import TokenWindow, window_length
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.codecs.codec import Codec
from workbench.weights.engine import Engine
from workbench.weights.lab.coded import Assignment, MatrixCoder
from workbench.weights.lab.plan import Plan, Written
from workbench.weights.lab.recipe import Recipe

_CODE = source_digest("weights/lab/measure.py")
_BATCHES_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Measurement:
    """One recipe on one text: its `row` of a table, and the scores of each token.

    It is stored as Parquet: `per_token`, with the other fields as the table's `attrs`.
    """

    row: dict[str, Any]
    protocol: dict[str, Any]
    origin: dict[str, Any]
    per_token: pd.DataFrame

    def to_bytes(self) -> bytes:
        table = self.per_token.copy()
        table.attrs = {"row": self.row, "protocol": self.protocol, "origin": self.origin}
        return table.to_parquet()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Measurement":
        table = pd.read_parquet(io.BytesIO(data))
        about, table.attrs = table.attrs, {}
        return cls(about["row"], about["protocol"], about["origin"], table)


def tabulate(
    found: Sequence[Sequence[Measurement]], baseline: Codec | Recipe | None
) -> pd.DataFrame:
    """Return a row for each measurement. The last recipe's are those of the `baseline`, if given.

    Each other row then gains its paired differences from the baseline on the same text.
    """
    if baseline is None:
        return pd.DataFrame(each.row for by_text in found for each in by_text)
    rows = []
    for by_text in found[:-1]:
        for each, base in zip(by_text, found[-1], strict=True):
            gaps = paired(each.per_token, base.per_token).set_index("score")
            pairs = product(("kl", "loss"), ("difference", "difference_se"))
            added = {f"{score}_{column}": gaps.loc[score, column] for score, column in pairs}
            rows.append(each.row | added | {"baseline": baseline.label})
    return pd.DataFrame(rows)


def versions() -> dict[str, str]:
    return {"workbench": __version__} | {n: version(n) for n in ("torch", "transformers", "numpy")}


def model_bytes(engine: Engine) -> int:
    """Return what the model takes as it is stored, without any attention masks."""
    return sum(info.nbytes for info in engine.source.tensors.values() if not is_mask(info))


def _batch_size(length: int) -> int:
    return max(1, DEFAULT_WINDOW // length)


class Runner:
    """Scores changed models against the original, whose states and logits are kept."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._window_bytes = cache(lambda length: scoring_bytes(engine.model, length))

    def least_bytes(self, changed: Iterable[str], length: int) -> int:
        """Return the memory for a window, and for a changed matrix decoded beside the embedding."""
        source = self._engine.source
        largest = max((math.prod(source.matrices[name].shape) for name in changed), default=0)
        running = self._window_bytes(length) * _batch_size(length)
        return running + reading_bytes(source) + 12 * largest

    def require(self, pairs: Sequence[tuple[str, Codec]], length: int, calibrates: bool) -> None:
        """Refuse at once, for the most that any step with these matrices and codecs needs."""
        engine, running = self._engine, self.least_bytes((name for name, _ in pairs), length)
        least = max(
            running, MatrixCoder(engine).memory(pairs), calibrates and engine.calibrating_bytes
        )
        engine.allowance.require(engine.source.name, least)

    def per_token(
        self,
        changed: LazyMatrices,
        windows: Sequence[TokenWindow],
        plan: Plan | None = None,
        written: Written | None = None,
    ) -> pd.DataFrame:
        """Return `score_window`'s rows with these matrices, and any rounding of activations."""
        plan = plan or Plan(Recipe(), {})
        engine, names = self._engine, self._engine.model.names
        changed = {name: make for name, make in changed.items() if name in names.matrices}
        lives = names.live_matrices([*changed, *plan.inputs]).values()
        places = [engine.stages.places(live)[0] for live in lives]
        start = 0 if plan.cache else min([*places, engine.stages.starts[-1]])
        least = self.least_bytes(changed, max(len(window.tokens) for window in windows))
        engine.allowance.require(engine.model.name, least)
        room = engine.allowance.room(least, engine.model.device) // 2  # the other half for states
        original = States(
            engine.stages.on(engine.model.with_lazy({})), engine.cache, engine.key("activations")
        )
        stages = engine.stages.on(plan.rounding(engine.model.with_lazy(changed), written))
        parts = list[pd.DataFrame]()
        # In a batch, windows would share their scales.
        for batches in self._grouped(windows, room, alone=plan.rounds_activations):
            original.fill([*stages.starts, stages.end], batches, room)
            states = [original.at(start, tokens) for tokens in batches]
            for span in progress(stages.spans(start), "measuring"):
                stages.model.keep(room)
                for n, tokens in enumerate(progress(batches, "windows")):
                    with stages.model.running():
                        states[n] = stages.run(span, tokens, states[n])
                    if span[1] == stages.end:
                        logits = states[n].pop("0"), original.at(stages.end, tokens)["0"]
                        for after, before in zip(*map(stages.model.checked, logits), strict=True):
                            parts.append(
                                score_window(len(parts), windows[len(parts)], after, before)
                            )
        return pd.concat(parts, ignore_index=True)

    def _grouped(
        self, windows: Sequence[TokenWindow], room: int, alone: bool
    ) -> list[list[Tensor]]:
        """Stack short windows into batches, and group those that share one reading of a stage."""
        batches: list[Tensor] = []
        for length, alike in groupby((window.tokens for window in windows), len):
            batches += torch.stack([*alike]).split(1 if alone else _batch_size(length))
        width = self._engine.model.size("hidden_size", "n_embd", "d_model") or 1
        count = max(1, min(_BATCHES_AT_ONCE, room // (4 * width * batches[0].numel())))
        return [batches[first : first + count] for first in range(0, len(batches), count)]

    def measure(
        self,
        plans: Sequence[Plan],
        texts: Sequence[Text],
        window: int | None,
        windows: int | None,
    ) -> list[list[Measurement]]:
        """Return each plan's measurement on each text: from the cache, or else made and kept."""
        engine, coder = self._engine, MatrixCoder(self._engine)
        protocols = [(text.name, text.sha256, text.answers_only, window, windows) for text in texts]
        keys = []
        for plan in plans:
            codecs = [(name, coder.digest(codec)) for name, codec in plan.weights.items()]
            keys.append([engine.key("results", _CODE, codecs, plan.digest, p) for p in protocols])
        stored = {key: engine.cache.read(key) for row in keys for key in row}
        missing = [n for n, row in enumerate(keys) if not all(stored[key] for key in row)]
        scorers = [Scorer.on(engine.model, [t], window, windows) for t in texts] if missing else []
        if missing:
            pairs = [pair for number in missing for pair in plans[number].weights.items()]
            length = window_length(engine.model, window)
            self.require(pairs, length, any(codec.uses_inputs for _, codec in pairs))
        coder.encode([plans[number].weights for number in missing])
        for number in progress(missing, "comparing"):
            todo = {k: s for k, s in zip(keys[number], scorers, strict=True) if not stored[k]}
            for key, made in zip(
                todo, self._made(coder, plans[number], [*todo.values()]), strict=False
            ):
                stored[key] = made.to_bytes()
                engine.cache.write(key, stored[key] or b"")
        found = [[Measurement.from_bytes(stored[key] or b"") for key in row] for row in keys]
        for plan, measurements in zip(plans, found, strict=True):
            for each in measurements:  # the same codecs may have been measured under another name
                each.row.update(method=plan.recipe.method, setting=plan.recipe.setting)
        return found

    def _made(self, coder: MatrixCoder, plan: Plan, scorers: list[Scorer]) -> Iterator[Measurement]:
        head, written = self._sizes(coder, plan.recipe, plan.weights), Written()
        windows = [window for scorer in scorers for window in scorer.windows]
        table, first = self.per_token(coder.lazily(plan.weights), windows, plan, written), 0
        origin = {"time": datetime.now(UTC).isoformat(), "seed": self._engine.seed, **versions()}
        for scorer in scorers:
            rows = table[table["window"].between(first, first + len(scorer.windows) - 1)]
            rows = rows.assign(window=rows["window"] - first).reset_index(drop=True)
            if plan.cache:
                own = slice(first, first + len(scorer.windows))
                tokens = sum(len(window.tokens) for window in scorer.windows)
                head["cache_bytes"] = sum(sum(each[own]) for each in written.values()) / tokens
            protocol, first = scorer.protocols[0], first + len(scorer.windows)
            chance = math.log(self._engine.model.vocabulary) - rows["reference_entropy"].mean()
            scores = {key: float(value) for key, value in summarize(rows).items()}
            row = {**head, "text": protocol.text, **scores, "uniform_kl": float(chance)}
            yield Measurement(row | {"protocol": str(protocol)}, asdict(protocol), origin, rows)

    def _sizes(
        self, coder: MatrixCoder, recipe: Codec | Recipe, assignment: Assignment
    ) -> dict[str, Any]:
        infos = [self._engine.source.matrices[name] for name in assignment]
        nbytes, errors, idle = 0, [], []
        for name, codec in assignment.items():
            coded = coder.coded(name, codec)
            nbytes += len(coded.data)
            errors.append(coded.weight_error)
            idle += [name] * coded.idle
        warn_if_idle(idle)
        weights, rank = sum(math.prod(i.shape) for i in infos), getattr(recipe, "rank", None)
        return {
            "method": recipe.method,
            "setting": recipe.setting,
            "rank": math.nan if rank is None else int(min(rank, max(min(i.shape) for i in infos))),
            "bits": np.asarray(getattr(recipe, "bits", math.nan)).item(),
            "bytes": nbytes,
            "bits_per_weight": 8 * nbytes / weights if weights else math.nan,
            "model_bytes": model_bytes(self._engine) - sum(i.nbytes for i in infos) + nbytes,
            "weight_error": sum(errors) / len(errors) if errors else math.nan,
        }
