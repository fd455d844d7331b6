"""`.wbk`: a whole model in a chosen size, for storing and sending."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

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
from workbench.core.errors import InputError, naming, warn
from workbench.core.files import StrPath, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size, parse_size
from workbench.models.texts import Text, Texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.windows import BLEND
from workbench.weights.job import Job, is_coded
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder
from workbench.weights.rounders import Rounders
from workbench.weights.settings import DEFAULTS, Settings

__all__ = ["Encoder", "Settings", "WbkFile", "compress", "read", "restore"]

DEFAULT_BITS, MOST_BITS = 4.0, 12.0

_SETTINGS = ("config.json", "generation_config.json")


class Shelved(NamedTuple):
    """A coded matrix on the job's shelf."""

    key: str
    listing: Listing


class Encoder:
    """A checkpoint that is calibrated once, and can then be written at any size."""

    def __init__(
        self,
        source: StrPath | Checkpoint,
        *,
        calibration: Texts | Calibration | None = None,
        blend: float = BLEND,
        data_free: bool = False,
        device: str | torch.device | None = None,
        settings: Settings = DEFAULTS,
        memory: Size | None = None,
        seed: int = 0,
    ) -> None:
        self.job = Job(
            calibration=calibration,
            blend=blend,
            data_free=data_free,
            device=device,
            memory=memory,
            seed=seed,
            settings=settings,
        )
        self.checkpoint = checkpoint = self.job.open(source)
        self._coded = {name: i for name, i in checkpoint.matrices.items() if is_coded(i)}
        if not self._coded:
            raise InputError(f"{checkpoint.name}: holds no matrix to compress")
        self._contents = _contents(checkpoint, self._coded, self.job.texts)
        self._exact = {
            entry.name: _exact_piece(checkpoint, entry.name)
            for entry in progress(self._contents.entries, "packing")
            if entry.coding == "exact"
        }
        self._rounders = Rounders(self.job, self._coded)

    def write(
        self,
        path: StrPath,
        *,
        size: Size | None = None,
        bits: float | None = None,
        executor: Executor | None = None,
    ) -> WbkFile:
        self.job.check_output(path)
        self.job.start(budget := self._budget(size, bits))
        self._contents = replace(self._contents, calibrated=self._rounders.calibrated_weights)
        coded = self.fit(list(self._coded), budget, self._size, executor)
        written = write(path, self._chunks(coded))
        if self._contents.calibrated:
            written.calibrated_on = self.job.calibration.summary
        if written.nbytes < 0.99 * parse_size(size or budget):
            warn(f"{written.path.name}: only {written.nbytes:,} bytes; more would buy nothing")
        return written

    def fit(
        self,
        names: Sequence[str],
        budget: int,
        size: Callable[[Mapping[str, Shelved]], int],
        executor: Executor | None = None,
    ) -> dict[str, Shelved]:
        """Code these matrices so that their `size` fills the budget."""
        rounders = {name: self._rounders.outlines[name] for name in names}
        with naming(self.checkpoint.name):
            return fit(rounders, partial(self._code, executor), budget, size)

    def _code(self, executor: Executor | None, coarseness: Mapping[str, float]) -> list[Shelved]:
        def arguments(name: str) -> tuple[Rounder, Tensor, float]:
            return self._rounders.whole(name), self._rounders.weight(name), coarseness[name]

        # The search is deterministic, so a run that was killed asks for the same keys again.
        jobs = {f"{name} at {c!r}": partial(arguments, name) for name, c in coarseness.items()}
        self.job.shelve(Rounder.encode, jobs, "coding", executor)
        pairs = zip(coarseness, jobs, strict=True)
        return [Shelved(key, self._piece(name, key).listing) for name, key in pairs]

    def _piece(self, name: str, key: str | None) -> Piece:
        piece = self._rounders.factors.get(name, Piece((b"",)))
        return replace(piece, parts=(self.job.shelf.read(key), *piece.parts[1:])) if key else piece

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

    def _listings(self, coded: Mapping[str, Shelved]) -> dict[str, list[Listing]]:
        listings = {name: [piece.listing] for name, piece in self._exact.items()}
        for name, info in self._coded.items():
            listings.setdefault(info.tensor, []).append(
                coded[name].listing if name in coded else self._piece(name, None).listing
            )
        return listings

    def _size(self, coded: Mapping[str, Shelved]) -> int:
        listings = self._listings(coded)
        pieces = sum(sum(piece.sizes) for listed in listings.values() for piece in listed)
        return pieces + sum(map(len, wbk_layout.head(self._contents, listings)))

    def _chunks(self, coded: Mapping[str, Shelved]) -> Iterator[bytes]:
        yield from wbk_layout.head(self._contents, self._listings(coded))
        names: dict[str, list[str]] = {}
        for name, info in self._coded.items():
            names.setdefault(info.tensor, []).append(name)
        for entry in self._contents.entries:
            if entry.name in self._exact:
                yield from self._exact[entry.name].parts
            for name in names.get(entry.name, ()):
                yield from self._piece(name, coded[name].key).parts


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
    encoder = Encoder(
        source,
        calibration=calibration,
        blend=blend,
        data_free=data_free,
        device=device,
        settings=settings,
        memory=memory,
        seed=seed,
    )
    with encoder.job.resuming(path):
        return encoder.write(path, size=size, bits=bits, executor=executor)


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
    """The side files but the user's `texts`: some for the manifest, and a capsule of the rest."""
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
