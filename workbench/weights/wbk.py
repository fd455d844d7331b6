"""`.wbk`: a whole model in a chosen size, for storing and sending."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import tokenizer
from workbench.checkpoints import wbk_layout
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tensors import MatrixInfo, check_finite
from workbench.checkpoints.tokenizers import has_tokenizer
from workbench.checkpoints.wbk import WbkFile, read, restore, weight_count, write
from workbench.checkpoints.wbk_layout import Entry, Listing, Manifest, Piece
from workbench.core.arguments import checked
from workbench.core.cache import resuming
from workbench.core.errors import InputError, naming, warn
from workbench.core.files import StrPath, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size, parse_size
from workbench.models.texts import Text, Texts
from workbench.models.transformers_loading import NotCausalError
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.windows import BLEND
from workbench.weights.engine import Engine, Task
from workbench.weights.needs import (
    Needs,
    announce,
    check_needs,
    coding_bytes,
    engine_for_writing,
    is_coded,
    load_for_writing,
)
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder
from workbench.weights.rounders import Rounders
from workbench.weights.settings import DEFAULTS, Settings

__all__ = ["Encoder", "Settings", "WbkFile", "compress", "read", "restore"]

DEFAULT_BITS, MOST_BITS = 4.0, 12.0

_SETTINGS = ("config.json", "generation_config.json")


class _Cached(NamedTuple):
    """A coded matrix: the task that gives its bytes, and its line in the file's manifest."""

    task: Task
    listing: Listing


class Encoder:
    """A checkpoint or a `Study` that is calibrated once, and can then be written at any size.

    With a checkpoint, the `options` are `compress`'s: `blend`, `device`, `memory` and `seed`.
    """

    def __init__(
        self,
        source: StrPath | Checkpoint | Engine,
        *,
        calibration: Texts | Calibration | None = None,
        data_free: bool = False,
        settings: Settings = DEFAULTS,
        **options: Any,
    ) -> None:
        if calibration is not None:
            if data_free:
                raise InputError("data-free coding uses no calibration")
            options["calibration"] = calibration
        if not isinstance(source, Engine) or settings.calibration_tokens:
            options |= {
                "tokens": settings.calibration_tokens,
                "weighted_share": settings.weighted_share,
            }
        self.engine = engine = engine_for_writing(source, calibrated=not data_free, **options)
        self.checkpoint = checkpoint = engine.source
        self._coded = {name: i for name, i in checkpoint.matrices.items() if is_coded(i)}
        if not self._coded:
            raise InputError(f"{checkpoint.name}: holds no matrix to compress")
        self._contents = _contents(checkpoint, self._coded, engine.texts)
        self._exact = {
            entry.name: _exact_piece(checkpoint, entry.name)
            for entry in progress(self._contents.entries, "packing")
            if entry.coding == "exact"
        }
        self._fitted = not data_free and _can_run(engine)
        self._rounders = Rounders(engine, self._coded, settings, self._fitted)

    def needs(self, path: StrPath, *, size: Size | None = None, bits: float | None = None) -> Needs:
        """Make every refusal that `write` would before it starts, and return what it will take."""
        self.engine.check_output(path)
        return check_needs(self.engine, self._budget(size, bits), calibrated=self._fitted)

    def write(
        self,
        path: StrPath,
        *,
        size: Size | None = None,
        bits: float | None = None,
        executor: Executor | None = None,
    ) -> WbkFile:
        announce(self.engine, self.needs(path, size=size, bits=bits))
        self._contents = replace(self._contents, calibrated=self._rounders.calibrated_weights)
        budget, rounders = self._budget(size, bits), self._rounders.outlines
        with naming(self.checkpoint.name):
            outlines = {name: rounders[name] for name in self._coded}
            coded = fit(outlines, partial(self._code, executor), budget, self._size)
        written = write(path, self._chunks(coded))
        if self._contents.calibrated:
            written.calibrated_on = self.engine.calibration.summary
        if written.nbytes < 0.99 * parse_size(size or budget):
            warn(f"{written.path.name}: only {written.nbytes:,} bytes; more would buy nothing")
        return written

    def _code(self, executor: Executor | None, coarseness: Mapping[str, float]) -> list[_Cached]:
        def load(name: str) -> tuple[Rounder, Tensor]:
            return self._rounders.whole(name), self._rounders.weight(name)

        # The search is deterministic, so a run that was killed asks for the same keys again.
        tasks = {
            name: Task(self._rounders.key(name, step), partial(load, name), partial(_encode, step))
            for name, step in coarseness.items()
        }
        each = coding_bytes(self._coded.values(), calibrated=self._fitted)
        self.engine.run(tasks.values(), "coding", each, compiled=True, executor=executor)
        return [_Cached(task, self._piece(name, task).listing) for name, task in tasks.items()]

    def _piece(self, name: str, task: Task | None) -> Piece:
        piece = self._rounders.factors.get(name, Piece((b"",)))
        return replace(piece, parts=(self.engine.result(task), *piece.parts[1:])) if task else piece

    def _budget(self, size: Size | None, bits: float | None) -> int:
        weights = weight_count(self.checkpoint)
        if size is None:
            bits = DEFAULT_BITS if bits is None else bits
            if not 0 < bits <= MOST_BITS:
                raise InputError(f"bits must be above 0 and at most {MOST_BITS:g}; got {bits}")
            size = math.floor(bits * weights / 8)
        elif bits is not None:
            raise InputError("give one of bits and size, not both")
        size = parse_size(size)
        if size <= (fixed := self._size({})):
            raise InputError(
                f"{self.checkpoint.name}: {size:,} bytes is too small: its tokenizer, config and "
                f"small tensors alone take {fixed:,}"
            )
        return min(size, fixed + math.floor(MOST_BITS * weights / 8))

    def _listings(self, coded: Mapping[str, _Cached]) -> dict[str, list[Listing]]:
        listings = {name: [piece.listing] for name, piece in self._exact.items()}
        for name, info in self._coded.items():
            listings.setdefault(info.tensor, []).append(
                coded[name].listing if name in coded else self._piece(name, None).listing
            )
        return listings

    def _size(self, coded: Mapping[str, _Cached]) -> int:
        listings = self._listings(coded)
        pieces = sum(sum(piece.sizes) for listed in listings.values() for piece in listed)
        return pieces + sum(map(len, wbk_layout.head(self._contents, listings)))

    def _chunks(self, coded: Mapping[str, _Cached]) -> Iterator[bytes]:
        yield from wbk_layout.head(self._contents, self._listings(coded))
        names: dict[str, list[str]] = {}
        for name, info in self._coded.items():
            names.setdefault(info.tensor, []).append(name)
        for entry in self._contents.entries:
            if entry.name in self._exact:
                yield from self._exact[entry.name].parts
            for name in names.get(entry.name, ()):
                yield from self._piece(name, coded[name].task).parts


@checked
def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    size: Size | None = None,
    bits: float | None = None,
    calibration: Texts | Calibration | None = None,
    blend: float = BLEND,
    data_free: bool = False,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    settings: Settings = DEFAULTS,
    memory: Size | None = None,
    seed: int = 0,
) -> WbkFile:
    """Store a whole model in `size` bytes or `bits` per weight, 4 by default, and never more.

    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. Beside your text, the default texts get the `blend` share of the tokens.
    The model is calibrated on `device`, and matrices are coded on `executor`.
    The process stays within `memory` bytes. After a kill, the same call goes on from PATH.work.
    """
    check_output(path)
    reading: dict[str, Any] = {"calibration": calibration, "blend": blend, "seed": seed}
    coding: dict[str, Any] = {"data_free": data_free, "settings": settings}
    with resuming(path) as cache:
        encoder = Encoder(source, cache=cache, device=device, memory=memory, **reading, **coding)
        return encoder.write(path, size=size, bits=bits, executor=executor)


def _encode(coarseness: float, loaded: tuple[Rounder, Tensor]) -> bytes:
    return loaded[0].encode(loaded[1], coarseness)


def _can_run(engine: Engine) -> bool:
    try:
        load_for_writing(engine)
    except NotCausalError as error:
        if engine.given or engine.reading.text is not None:
            raise
        warn(f"{error}; coding it data-free, which costs one or two bits per weight")
        return False
    return True


def _contents(
    checkpoint: Checkpoint, coded: Mapping[str, MatrixInfo], texts: Sequence[Text]
) -> Manifest:
    codings = {i.tensor: "transposed" if i.transposed else "matrix" for i in coded.values()}
    entries = [
        Entry(name, info.shape, info.dtype, codings.get(name, "exact"))
        for name, info in checkpoint.tensors.items()
    ]
    for entry in entries:
        wbk_layout.check_size(entry)
    return Manifest(entries, checkpoint.aliases, *packed_files(checkpoint, texts))


def packed_files(checkpoint: Checkpoint, texts: Sequence[Text]) -> tuple[dict[str, str], bytes]:
    """Return the side files but the user's `texts`: some as text, and a capsule of the rest."""
    files = checkpoint.files_to_pack(text.path for text in texts)
    # A capsule must have a tokenizer at its heart. Without one, the manifest holds all the files.
    listed = [name for name in files if name in _SETTINGS or not has_tokenizer(checkpoint)]
    settings = {}
    for name in listed:
        try:
            settings[name] = files.pop(name).decode()
        except UnicodeDecodeError:
            warn(f"{checkpoint.name}: {name} is left out: it is not UTF-8")
    return settings, tokenizer.pack(files).data if files else b""


def _exact_piece(checkpoint: Checkpoint, name: str) -> Piece:
    tensor = checkpoint.tensor(name)
    if name.endswith("weight"):  # other tensors may be masks that hold infinity
        check_finite(tensor, f"{checkpoint.name}: {name}")
    return Piece((wbk_layout.pack_exact(tensor),))
