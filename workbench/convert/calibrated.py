"""A GGUF file of a chosen size: a recipe of llama.cpp's types is allocated, and then written."""

import math
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.wbk import weight_count
from workbench.convert.block_types import BlockTypes, Typed, check_types, codec_of
from workbench.convert.converting import gguf_contents
from workbench.core import display
from workbench.core.cache import resuming
from workbench.core.errors import InputError, listed, naming, warn
from workbench.core.files import StrPath, as_path, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size
from workbench.families.registry import file_plan
from workbench.models.scorer import QUICK_WINDOWS, quick_length
from workbench.models.texts import Texts, default_texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.windows import BLEND
from workbench.weights.codecs.ggml import GgmlBlocks
from workbench.weights.engine import Engine
from workbench.weights.lab.allocate import Candidates, budget_of
from workbench.weights.lab.coded import Assignment, MatrixCoder
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.plan import Plan
from workbench.weights.lab.predict import prediction
from workbench.weights.lab.recipe import Lines, Recipe
from workbench.weights.matrix import Matrix
from workbench.weights.needs import (
    Needs,
    announce,
    check_needs,
    engine_for_writing,
    load_for_writing,
)


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedGguf(display.Result):
    """`tensors` and `scores` have a row for each tensor and text. No token reached the `idle`."""

    path: Path
    nbytes: int
    weights: int
    tensors: pd.DataFrame
    scores: pd.DataFrame
    idle: tuple[str, ...]
    chats: bool
    calibrated: int
    calibrated_on: str

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def predicted_kl(self) -> float:
        return float(self.tensors["predicted_kl"].sum())

    @property
    def command(self) -> str:
        """The line that runs it in llama.cpp."""
        if self.chats:
            return shlex.join(["llama-cli", "-m", str(self.path)])
        return shlex.join(["llama-completion", "-m", str(self.path), "-n", "64", "-p", "Once"])

    def types(self) -> pd.DataFrame:
        """Return how many tensors, weights and bytes each type holds."""
        by_type = self.tensors.sort_values("bits_per_weight").groupby("type", sort=False)
        sums = {"weights": ("weights", "sum"), "bytes": ("bytes", "sum")}
        return by_type.agg(tensors=("name", "size"), **sums).reset_index()

    def _parts(self) -> list[display.Part]:
        title = (
            f"{self.path.name}: {self.weights:,} weights in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight"
        ) + display.calibrated_share(self.calibrated, self.weights, self.calibrated_on)
        types = self.types().map(lambda cell: cell if isinstance(cell, str) else f"{cell:,}")
        lines = [
            f"KL on held-out {row['text']}: {row['kl']:.3g} ± {row['kl_se']:.1g} nats; the same "
            f"top token at {row['top1_agreement']:.0%} of {row['tokens']:,} places"
            for row in self.scores.to_dict("records")
        ]
        if self.idle:
            lines.append(f"No calibration token reached {listed(self.idle)}")
        return [title, types, *lines, f"Run it: {self.command}"]


class Encoder:
    """A checkpoint or a `Study` that is calibrated once, and can then be written at any size.

    With a checkpoint, the `options` are `compress`'s: `calibration`, `blend`, `tokens`, `device`,
    `executor`, `memory` and `seed`.
    """

    def __init__(
        self,
        source: StrPath | Checkpoint | Engine,
        *,
        template: StrPath | None = None,
        **options: Any,
    ) -> None:
        self.engine = engine_for_writing(source, None if template else file_plan, **options)
        self.checkpoint = checkpoint = self.engine.source
        # Among llama.cpp's few types, corrections take minutes and give a file that is no better.
        self._template, self._costs = template, Costs(self.engine, corrected=0)
        self._contents = gguf_contents(checkpoint, template=template)
        self._types = BlockTypes(checkpoint, self._contents)
        for name in progress(self._types.matrices, "checking"):
            largest = max(float(values.abs().max()) for _, values in checkpoint.runs(name))
            if largest > torch.finfo(torch.float16).max:  # every type keeps its scales in 16 bits
                raise InputError(
                    f"{checkpoint.name}: {name} holds {largest:.3g}, which is too large for "
                    "llama.cpp's quantized types; a .wbk can hold it, or a bf16 GGUF"
                )

    @property
    def smallest(self) -> int:
        """The fewest bytes that a file of this model can take."""
        return self._types.smallest

    @property
    def weights(self) -> int:
        """The model's weights, without those that the file leaves out, such as a vision tower."""
        in_file = sum(math.prod(tensor.shape) for tensor in self._contents.tensors.values())
        return min(weight_count(self.checkpoint), in_file)

    @property
    def calibration(self) -> Calibration:
        """The first use runs the model."""
        return self.engine.calibration

    def needs(self, path: StrPath, **target: Any) -> Needs:
        """Make every refusal that `write` would before it starts, and return what it will take."""
        self.engine.check_output(path, self._template, target.get("like"))
        return self._needs(self._target(**target))

    def _target(
        self,
        size: Size | None = None,
        bits: float | None = None,
        type: str | None = None,
        recipe: Lines | None = None,
        like: StrPath | None = None,
    ) -> int | Typed:
        """Return a budget in bytes, or else each matrix's codec and each tensor's type."""
        if [size, bits, type, recipe, like].count(None) != 4:
            raise InputError("give one of size, bits and type, or a recipe, or a file to be like")
        if like is not None:
            return self._types.like(like)
        if recipe is not None:
            return self._types.of_recipe(Recipe(recipe))
        if type is not None:
            return self._types.of_type(type)
        if (budget := budget_of(self.checkpoint, size, bits, self.weights)) < (
            least := self.smallest
        ):
            bits = math.ceil(800 * least / self.weights) / 100
            raise InputError(
                f"{self.checkpoint.name}: {budget:,} bytes is out of reach; its smallest GGUF "
                f"takes {least:,} bytes, or {bits} bits per weight. A .wbk file can be smaller"
            )
        return budget

    def _needs(self, target: int | Typed) -> Needs:
        load_for_writing(self.engine)
        nbytes = target if isinstance(target, int) else self._contents.nbytes(target[1])
        length = quick_length(self.engine.model)
        scoring = self._costs.runner.least_bytes(self._types.matrices, length)
        return check_needs(self.engine, nbytes, calibrated=True, scoring=scoring)

    @cached_property
    def candidates(self) -> Candidates:
        return self._types.candidates(self._costs)

    def plan(
        self,
        *,
        size: Size | None = None,
        bits: float | None = None,
        type: str | None = None,
        recipe: Lines | None = None,
        like: StrPath | None = None,
    ) -> pd.DataFrame:
        """Return each tensor's type, bytes and predicted KL, for one of these targets."""
        self._needs(target := self._target(size, bits, type, recipe, like))
        return self._planned(target)[1]

    def _planned(self, target: int | Typed) -> tuple[Assignment, pd.DataFrame]:
        with naming(self.checkpoint.name):
            if isinstance(target, int):
                target = self._types.within(self.candidates, target)
            codecs, types = target
            known = {name: codecs[name] for name in codecs if name in self.calibration.inputs}
            kl = prediction(self._costs, known, "").table.set_index("matrix")["kl"].to_dict()
        held = Counter[str]()  # a matrix's KL is shared among the tensors that hold its rows
        for run in (run for runs in self._types.runs.values() for run in runs):
            held[run.matrix] += len(run.rows)
        table = pd.DataFrame(
            {
                "name": name,
                **dict(zip(("layer", "role"), layer_and_role(name), strict=True)),
                "type": kind,
                "weights": math.prod(self._contents.tensors[name].shape),
                "bytes": self._types.nbytes(name, kind),
                "predicted_kl": sum(
                    (
                        kl.get(r.matrix, 0.0) * len(r.rows) / held[r.matrix]
                        for r in self._types.runs.get(name, ())
                    ),
                    0.0,
                ),
            }
            for name, kind in types.items()
        )
        return codecs, table.assign(bits_per_weight=8 * table["bytes"] / table["weights"])

    def write(
        self,
        path: StrPath,
        *,
        size: Size | None = None,
        bits: float | None = None,
        type: str | None = None,
        recipe: Lines | None = None,
        like: StrPath | None = None,
        score: bool = True,
    ) -> CalibratedGguf:
        self.engine.check_output(path := as_path(path), self._template, like)
        announce(self.engine, self._needs(target := self._target(size, bits, type, recipe, like)))
        (codecs, table), coder = self._planned(target), MatrixCoder(self.engine)

        types = dict(zip(table["name"], table["type"], strict=True))

        def blocks(run: Rows) -> bytes:
            codec, shape = codecs[run.matrix], self.checkpoint.matrices[run.matrix].shape
            assert isinstance(codec, GgmlBlocks)
            return codec.rows_of(coder.coded(run.matrix, codec).data, shape, run.rows)

        def packed(name: str) -> Iterator[bytes] | None:
            if not (plain := codec_of(types[name], "weights")):
                return None
            if name in self._types.runs:
                return map(blocks, self._types.runs[name])
            pieces = self._contents.tensors[name].pieces()  # whose inputs are not a matrix's
            return (plain.encode(Matrix(piece.flatten(0, -2), name)) for piece in pieces)

        with naming(self.checkpoint.name):
            coder.encode([codecs])
            self._contents.write(path, types, packed)
        nbytes = path.stat().st_size
        if isinstance(target, int) and nbytes < 0.99 * target:
            warn(f"{path.name}: only {nbytes:,} bytes; no better choice of types fits")
        reached = {name for name, each in self._costs.importances.items() if each.tokens}
        fitted = [name for name, codec in codecs.items() if codec.uses_inputs]
        return CalibratedGguf(
            path,
            nbytes,
            self.weights,
            table,
            self._scores(Recipe.of(codecs, path.name), codecs) if score else pd.DataFrame(),
            tuple(name for name in fitted if name not in reached),
            "tokenizer.chat_template" in self._contents.keys,
            sum(math.prod(self.checkpoint.matrices[n].shape) for n in fitted if n in reached),
            self.calibration.summary,
        )

    def _scores(self, recipe: Recipe, codecs: Assignment) -> pd.DataFrame:
        """Score the original with the file's matrices in their place, which serves any family."""
        seen = self.engine.seen
        texts = [text for text in default_texts() if text.sha256 not in seen]
        length = quick_length(self.engine.model)
        try:
            with warnings.catch_warnings(action="ignore"):  # the result names the idle matrices
                (found,) = self._costs.runner.measure(
                    [Plan(recipe, codecs)], texts, length, QUICK_WINDOWS
                )
        except InputError as error:  # the long work is done, so it is no reason to fail
            warn(f"{recipe.name}: is written, but not scored: {error}")
            found = []
        table = pd.DataFrame({**each.row, "tokens": each.protocol["tokens"]} for each in found)
        return table.loc[:, "text":] if found else table


def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    size: Size | None = None,
    bits: float | None = None,
    type: str | None = None,
    recipe: Lines | None = None,
    like: StrPath | None = None,
    calibration: Texts | Calibration | None = None,
    blend: float = BLEND,
    tokens: int | None = None,
    template: StrPath | None = None,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    memory: Size | None = None,
    seed: int = 0,
    score: bool = True,
) -> CalibratedGguf:
    """Write a GGUF that llama.cpp runs: within `size` bytes or `bits` per weight, or of a `type`.

    A `weights.Recipe` of llama.cpp's types may give each tensor its own instead, or they may be
    `like` those of another GGUF, here or on the hub, of which only the header is read.
    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. Beside your text, the default texts get the `blend` share of the `tokens`.
    A family that we cannot convert needs its unquantized GGUF as a `template`.
    The model runs on `device`, and matrices are coded on `executor`. `score=False` skips the KL on
    held-out text. The process stays within `memory` bytes, and resumes from PATH.work after a kill.
    """
    check_output(path)
    check_types(Recipe(recipe or ()))
    reading = {"calibration": calibration, "blend": blend, "tokens": tokens, "seed": seed}
    running = {"device": device, "executor": executor, "memory": memory}
    with resuming(path) as cache:
        encoder = Encoder(source, template=template, cache=cache, **reading, **running)
        types: dict[str, Any] = {"type": type, "recipe": recipe, "like": like}
        return encoder.write(path, size=size, bits=bits, score=score, **types)
