"""A GGUF file of a chosen size, in llama.cpp's own types, rounded as calibration advises."""

import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from functools import cached_property
from itertools import islice
from pathlib import Path

import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import check_device
from workbench.checkpoints.wbk import weight_count
from workbench.coding.ggml_formats import FORMATS
from workbench.convert.calibrated_prices import Parts, predicted_kl
from workbench.convert.calibrated_result import CalibratedGguf, held_out_scores
from workbench.convert.converting import gguf_contents
from workbench.core.errors import InputError, check_choice, check_count, naming, warn
from workbench.core.files import StrPath, check_output
from workbench.core.jobs import run_jobs
from workbench.ggufio.writer import stored_bytes
from workbench.models.load import load_model
from workbench.models.texts import Texts, as_texts, default_texts
from workbench.weights.calibration.calibrate import Calibration, calibrate_whole
from workbench.weights.quantize.ggml import encode
from workbench.weights.quantize.knapsack import cheapest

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
        template: StrPath | None = None,
        device: str | torch.device | None = None,
        executor: Executor | None = None,
    ) -> None:
        if device is not None:
            check_device(device)
        if calibration is not None and not isinstance(calibration, Calibration):
            calibration = as_texts(calibration, "calibration")
        self.checkpoint = checkpoint = open_checkpoint(source)
        if checkpoint.is_gguf:
            raise InputError(f"{checkpoint.name}: is GGUF; compress the checkpoint it came from")
        self._given, self._template = calibration, template
        self._device, self._executor = device, executor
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

    @property
    def smallest(self) -> int:
        """The fewest bytes that a file of this model can take."""
        least = {name: types[0] for name, types in self._choices.items()}
        return self._contents.nbytes(self._plain | least)

    @cached_property
    def calibration(self) -> Calibration:
        """The first use runs the model."""
        if isinstance(self._given, Calibration):
            return self._given
        return calibrate_whole(load_model(self.checkpoint), self._given, self._device)

    def plan(
        self, *, size: int | None = None, bits: float | None = None, type: str | None = None
    ) -> pd.DataFrame:
        """Each tensor's type, bytes and predicted KL, for one of `size`, `bits` and `type`."""
        if [size, bits, type].count(None) != 2:
            raise InputError("give one of size, bits and type")
        types = self._within(self._budget(size, bits)) if type is None else self._fixed(type)
        self._price({name: [kind] for name, kind in types.items()})
        table = pd.DataFrame(
            {
                "name": name,
                **dict(zip(("layer", "role"), layer_and_role(name), strict=True)),
                "type": kind,
                "weights": math.prod(self._contents.tensors[name].shape),
                "bytes": self._bytes(name, kind),
                "predicted_kl": self._prices.get((name, kind), 0.0),
            }
            for name, kind in (self._plain | types).items()
        )
        return table.assign(bits_per_weight=8 * table["bytes"] / table["weights"])

    def write(
        self,
        path: StrPath,
        *,
        size: int | None = None,
        bits: float | None = None,
        type: str | None = None,
        score: bool = True,
    ) -> CalibratedGguf:
        given = self._given.texts if isinstance(self._given, Calibration) else self._given or ()
        checkpoint, contents = self.checkpoint, self._contents
        sources = *checkpoint.files, checkpoint.folder, self._template
        check_output(path, *sources, *(text.path for text in given))
        table = self.plan(size=size, bits=bits, type=type)
        types = dict(zip(table["name"], table["type"], strict=True))
        parts = Parts(checkpoint, contents, self.calibration)
        coded = {name: contents.rows(name) for name in self._choices if types[name] in FORMATS}
        jobs = (
            (parts.weight(run), parts.inputs(name, run), FORMATS[types[name]])
            for name, runs in coded.items()
            for run in runs
        )
        blocks = iter(
            run_jobs(encode, jobs, sum(map(len, coded.values())), "coding", self._executor)
        )

        def packed(name: str) -> Iterable[bytes] | None:
            return islice(blocks, len(coded[name])) if name in coded else None

        with naming(checkpoint.name):
            contents.write(path, types, packed)
        nbytes = Path(path).stat().st_size
        if type is None and nbytes < 0.99 * self._budget(size, bits):
            warn(f"{Path(path).name}: only {nbytes:,} bytes; no better choice of types fits")
        idle = [run.matrix for runs in coded.values() for run in runs if not parts.measured(run)]
        seen = {text.content for text in given}
        texts = [text for text in default_texts() if score and text.content not in seen]
        scores = held_out_scores(checkpoint, coded, Path(path), texts, self._device)
        chats = "tokenizer.chat_template" in contents.keys
        weights, unique = weight_count(checkpoint), tuple(dict.fromkeys(idle))
        return CalibratedGguf(Path(path), nbytes, weights, table, scores, unique, chats)

    def _budget(self, size: int | None, bits: float | None) -> int:
        weights = weight_count(self.checkpoint)
        if size is None:
            if bits is None or not 0 < bits < math.inf:
                raise InputError(f"bits must be above 0; got {bits}")
            size = math.floor(bits * weights / 8)
        check_count("size", size, 0)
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
        check_choice("type", type := type.upper(), FORMATS)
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
            for name, prices in predicted_kl(parts, missing, self._executor).items():
                self._prices |= {(name, kind): kl for kind, kl in prices.items()}

    def _bytes(self, name: str, type: str) -> int:
        return stored_bytes(self._contents.tensors[name].shape, type)


def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    size: int | None = None,
    bits: float | None = None,
    type: str | None = None,
    calibration: Texts | Calibration | None = None,
    template: StrPath | None = None,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    score: bool = True,
) -> CalibratedGguf:
    """Write a GGUF that llama.cpp runs: within `size` bytes or `bits` per weight, or of a `type`.

    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. A family that we cannot convert needs its unquantized GGUF as a `template`.
    The model runs on `device`, and matrices are coded on `executor`. `score=False` skips the KL on
    held-out text.
    """
    encoder = Encoder(
        source, calibration=calibration, template=template, device=device, executor=executor
    )
    return encoder.write(path, size=size, bits=bits, type=type, score=score)
