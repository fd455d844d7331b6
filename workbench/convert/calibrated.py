"""A GGUF file of a chosen size, in llama.cpp's own types, rounded as calibration advises."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any

import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.wbk import weight_count
from workbench.coding.ggml_formats import FORMATS
from workbench.convert.calibrated_prices import Parts, predicted_kl
from workbench.convert.calibrated_recipe import TensorRecipe, check_types, encode_rows
from workbench.convert.calibrated_result import CalibratedGguf, held_out_scores
from workbench.convert.converting import gguf_contents
from workbench.core.errors import InputError, check_choice, check_positive, naming, warn
from workbench.core.files import StrPath, as_path, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size, parse_size
from workbench.families.registry import file_plan
from workbench.ggufio.writer import stored_bytes
from workbench.models.corpus import default_texts
from workbench.models.texts import Texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.windows import BLEND
from workbench.weights.job import Job
from workbench.weights.lab.recipe import Lines, Recipe
from workbench.weights.quantize.ggml import encode
from workbench.weights.quantize.knapsack import cheapest
from workbench.weights.settings import Settings

# What a tensor may get, by the block that divides its rows. The other types never win.
_CHOICES = {
    256: ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"),
    32: ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0", "F16"),
}


class Encoder:
    """A checkpoint that is calibrated and priced once, and can then be written at any size."""

    def __init__(
        self,
        source: StrPath | Checkpoint,
        *,
        calibration: Texts | Calibration | None = None,
        blend: float = BLEND,
        tokens: int | None = None,
        template: StrPath | None = None,
        device: str | torch.device | None = None,
        executor: Executor | None = None,
        memory: Size | None = None,
        seed: int = 0,
    ) -> None:
        settings = Settings(calibration_tokens=tokens)
        self.job = Job(
            settings=settings,
            calibration=calibration,
            blend=blend,
            device=device,
            memory=memory,
            seed=seed,
        )
        self.checkpoint = checkpoint = self.job.open(source, None if template else file_plan)
        self._template, self._executor = template, executor
        self._contents = contents = gguf_contents(checkpoint, template=template)
        self._plain = contents.plain_types("q8_0")
        self._choices = {
            name: _CHOICES[32 if tensor.shape[-1] % 256 else 256]
            for name, tensor in contents.tensors.items()
            if self._plain[name] == "Q8_0" and contents.rows(name)
        }
        if not self._choices:
            raise InputError(f"{checkpoint.name}: no matrix has rows of a multiple of 32 weights")
        self._prices: dict[tuple[str, str], float] = {}
        matrices = {run.matrix: None for name in self._choices for run in contents.rows(name)}
        for name in progress(matrices, "checking"):
            largest = max(float(values.abs().max()) for _, values in checkpoint.runs(name))
            if largest > torch.finfo(torch.float16).max:  # every type keeps its scales in 16 bits
                raise InputError(
                    f"{checkpoint.name}: {name} holds {largest:.3g}, which is too large for "
                    "llama.cpp's quantized types; a .wbk can hold it, or a bf16 GGUF"
                )

    @property
    def smallest(self) -> int:
        """The fewest bytes that a file of this model can take."""
        least = {name: types[0] for name, types in self._choices.items()}
        return self._contents.nbytes(self._plain | least)

    @property
    def calibration(self) -> Calibration:
        """The first use runs the model."""
        return self.job.calibration

    def plan(
        self,
        *,
        size: Size | None = None,
        bits: float | None = None,
        type: str | None = None,
        recipe: Lines | None = None,
    ) -> pd.DataFrame:
        """Each tensor's type, bytes and predicted KL, for a `size`, `bits`, `type` or `recipe`."""
        if [size, bits, type, recipe].count(None) != 3:
            raise InputError("give one of size, bits and type, or a recipe")
        if recipe is not None:
            chosen = TensorRecipe(Recipe(recipe), self.checkpoint, self._contents, self._choices)
            chosen.warn_if_left_out()
            self.job.start(self._contents.nbytes(self._plain | chosen.types))
            return self._table(chosen.types, chosen.predicted_kl(self.calibration))
        if type is None:
            self.job.start(budget := self._budget(size, bits))
            types = self._within(budget)
        else:
            types = self._fixed(type)
            self.job.start(self._contents.nbytes(self._plain | types))
        self._price({name: [kind] for name, kind in types.items()})
        return self._table(types, {name: self._prices[name, kind] for name, kind in types.items()})

    def _table(self, types: dict[str, str], kl: Mapping[str, float]) -> pd.DataFrame:
        table = pd.DataFrame(
            {
                "name": name,
                **dict(zip(("layer", "role"), layer_and_role(name), strict=True)),
                "type": kind,
                "weights": math.prod(self._contents.tensors[name].shape),
                "bytes": self._bytes(name, kind),
                "predicted_kl": kl.get(name, 0.0),
            }
            for name, kind in (self._plain | types).items()
        )
        return table.assign(bits_per_weight=8 * table["bytes"] / table["weights"])

    def write(
        self,
        path: StrPath,
        *,
        size: Size | None = None,
        bits: float | None = None,
        type: str | None = None,
        recipe: Lines | None = None,
        score: bool = True,
    ) -> CalibratedGguf:
        job, checkpoint, contents = self.job, self.checkpoint, self._contents
        job.check_output(path := as_path(path), self._template)
        table = self.plan(size=size, bits=bits, type=type, recipe=recipe)
        types = dict(zip(table["name"], table["type"], strict=True))
        parts = Parts(checkpoint, contents, self.calibration)
        codecs = TensorRecipe(Recipe(recipe or ()), checkpoint, contents, self._choices).codecs
        coded = {n: contents.rows(n) for n in self._choices if types[n] in FORMATS or n in codecs}
        how = {name: codecs.get(name, types[name]) for name in coded}
        keys = {n: [f"{n}, part {k} as {how[n]}" for k in range(len(coded[n]))] for n in coded}

        def arguments(name: str, run: Rows) -> tuple[Any, ...]:
            target = codecs.get(name) or FORMATS[types[name]]
            return parts.weight(run), parts.inputs(name, run), target

        jobs = {
            key: partial(arguments, name, run)
            for name in coded
            for key, run in zip(keys[name], coded[name], strict=True)
        }
        with naming(checkpoint.name):
            job.shelve(encode_rows if codecs else encode, jobs, "coding", self._executor)
            contents.write(
                path, types, lambda n: map(job.shelf.read, keys[n]) if n in keys else None
            )
        nbytes = path.stat().st_size
        if (size or bits) and nbytes < 0.99 * self._budget(size, bits):
            warn(f"{path.name}: only {nbytes:,} bytes; no better choice of types fits")
        runs = [run for n in coded if n not in codecs or codecs[n].uses_inputs for run in coded[n]]
        idle = dict.fromkeys(run.matrix for run in runs if not parts.measured(run))
        calibrated = sum(
            len(run.rows) * checkpoint.matrices[run.matrix].shape[1]
            for run in runs
            if run.matrix not in idle
        )
        texts = [text for text in default_texts() if score and not self.calibration.has_seen(text)]
        try:
            scores = held_out_scores(job, coded, path, texts)
        except InputError as error:  # such as too little memory; the long work is done
            warn(f"{path.name}: is written, but not scored: {error}")
            scores = pd.DataFrame()
        chats = "tokenizer.chat_template" in contents.keys
        weights = weight_count(checkpoint)
        return CalibratedGguf(
            path,
            nbytes,
            weights,
            table,
            scores,
            (*idle,),
            chats,
            calibrated,
            self.calibration.summary,
        )

    def _budget(self, size: Size | None, bits: float | None) -> int:
        weights = weight_count(self.checkpoint)
        if size is None:
            check_positive("bits", bits)
            size = math.floor((bits or 0) * weights / 8)
        size = parse_size(size)
        if size < (least := self.smallest):
            raise InputError(
                f"{self.checkpoint.name}: {size:,} bytes is out of reach; its smallest GGUF takes "
                f"{least:,} bytes, or {math.ceil(800 * least / weights) / 100} bits per weight. "
                "A .wbk file can be smaller"
            )
        return size

    def _within(self, budget: int) -> dict[str, str]:
        self._price(self._choices)
        options = {
            name: {kind: (self._bytes(name, kind), self._prices[name, kind]) for kind in types}
            for name, types in self._choices.items()
        }
        least = sum(self._bytes(name, types[0]) for name, types in self._choices.items())
        return cheapest(options, budget - self.smallest + least)

    def _fixed(self, type: str) -> dict[str, str]:
        check_choice("type", type := str(type).upper(), FORMATS)
        wanted, tensors = FORMATS[type], self._contents.tensors
        unfit = [name for name in self._choices if tensors[name].shape[-1] % wanted.block]
        instead = next(kind for kind in _CHOICES[32] if FORMATS[kind].bits >= wanted.bits)
        if unfit:
            warn(
                f"{type} needs rows of a multiple of {wanted.block} weights, so {len(unfit)} of "
                f"{len(self._choices)} tensors, such as {unfit[0]}, get {instead}"
            )
        return dict.fromkeys(self._choices, type) | dict.fromkeys(unfit, instead)

    def _price(self, choices: Mapping[str, Iterable[str]]) -> None:
        missing = {
            name: new
            for name, types in choices.items()
            if (new := [kind for kind in types if (name, kind) not in self._prices])
        }
        parts = Parts(self.checkpoint, self._contents, self.calibration)
        with naming(self.checkpoint.name):
            for name, prices in predicted_kl(parts, missing, self.job, self._executor).items():
                self._prices |= {(name, kind): kl for kind, kl in prices.items()}

    def _bytes(self, name: str, type: str) -> int:
        return stored_bytes(self._contents.tensors[name].shape, type)


def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    size: Size | None = None,
    bits: float | None = None,
    type: str | None = None,
    recipe: Lines | None = None,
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

    A `weights.Recipe` of llama.cpp's types may give each tensor its own instead.
    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. Beside your text, the default texts get the `blend` share of the `tokens`.
    A family that we cannot convert needs its unquantized GGUF as a `template`.
    The model runs on `device`, and matrices are coded on `executor`. `score=False` skips the KL on
    held-out text. The process stays within `memory` bytes, and resumes from PATH.work after a kill.
    """
    check_output(path)
    check_types(Recipe(recipe or ()))
    encoder = Encoder(
        source,
        calibration=calibration,
        blend=blend,
        tokens=tokens,
        template=template,
        device=device,
        executor=executor,
        memory=memory,
        seed=seed,
    )
    with encoder.job.resuming(path):
        return encoder.write(path, size=size, bits=bits, type=type, recipe=recipe, score=score)
