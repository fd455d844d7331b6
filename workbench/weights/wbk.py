"""`.wbk` version 1: a whole model in a chosen size, for storing and sending."""

import math
import statistics
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import cached_property
from pathlib import Path

import torch

from workbench import tokenizer
from workbench.checkpoints import wbk_layout
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import MatrixInfo, check_device, check_finite
from workbench.checkpoints.tokenizers import has_tokenizer
from workbench.checkpoints.wbk import WbkFile, read, restore, weight_count, write
from workbench.checkpoints.wbk_layout import Contents, Entry, Piece
from workbench.core.errors import InputError, check_count, naming, warn
from workbench.core.files import StrPath, read_text
from workbench.core.progress import progress
from workbench.models.load import load_model
from workbench.models.texts import Texts, as_texts
from workbench.weights.calibration.calibrate import Calibration, calibrate_whole
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Rounder, feedback_for
from workbench.weights.settings import DEFAULTS, Settings

__all__ = ["Encoder", "Settings", "WbkFile", "compress", "read", "restore"]

DEFAULT_BITS, MOST_BITS = 4.0, 12.0

_SETTINGS = ("config.json", "generation_config.json")
_THINNEST = 8  # a matrix with fewer rows or columns is kept exactly


class Encoder:
    """A checkpoint that is calibrated once, and can then be written at any size."""

    def __init__(
        self,
        source: StrPath | Checkpoint,
        *,
        calibration: Texts | Calibration | None = None,
        data_free: bool = False,
        device: str | torch.device | None = None,
        settings: Settings = DEFAULTS,
    ) -> None:
        if data_free and calibration is not None:
            raise InputError("data-free coding uses no calibration")
        if device is not None:
            check_device(device)
        if calibration is not None and not isinstance(calibration, Calibration):
            calibration = as_texts(calibration, "calibration")
        self.checkpoint = checkpoint = open_checkpoint(source)
        self._coded = _matrices_to_code(checkpoint)
        self._contents = _contents(checkpoint, self._coded)
        self._exact = {
            entry.name: [_exact_piece(checkpoint, entry.name)]
            for entry in progress(self._contents.entries, "packing")
            if entry.coding == "exact"
        }
        self._calibration, self._device = calibration, device
        self._data_free, self.settings = data_free, settings

    def write(
        self,
        path: StrPath,
        *,
        size: int | None = None,
        bits: float | None = None,
        executor: Executor | None = None,
    ) -> WbkFile:
        if Path(path).resolve() in [file.resolve() for file in self.checkpoint.files]:
            raise InputError(f"{path}: is the checkpoint being read; write somewhere else")
        budget = self._budget(size, bits)
        rounders = self.rounders
        with naming(self.checkpoint.name):
            coded = fit(rounders, self.checkpoint.matrix, budget, self._size, executor)
        written = write(path, self._contents, self._pieces(coded))
        if written.nbytes < 0.99 * (size or budget):
            warn(f"{written.path.name}: only {written.nbytes:,} bytes; more would buy nothing")
        return written

    def _budget(self, size: int | None, bits: float | None) -> int:
        weights = weight_count(self.checkpoint)
        if size is None:
            bits = DEFAULT_BITS if bits is None else bits
            if not 0 < bits <= MOST_BITS:
                raise InputError(f"bits must be above 0 and at most {MOST_BITS:g}; got {bits}")
            size = math.floor(bits * weights / 8)
        elif bits is not None:
            raise InputError("give one of bits and size, not both")
        check_count("size", size, 0)
        fixed = self._size(dict.fromkeys(self._coded, b""))
        if size <= fixed:
            raise InputError(
                f"{self.checkpoint.name}: {size:,} bytes is too small: its tokenizer, config and "
                f"small tensors alone take {fixed:,}"
            )
        return min(size, fixed + math.floor(MOST_BITS * weights / 8))

    def _pieces(self, coded: Mapping[str, bytes]) -> dict[str, list[Piece]]:
        pieces = dict(self._exact)
        for name, info in self._coded.items():
            pieces.setdefault(info.tensor, []).append(Piece((coded[name],)))
        return pieces

    def _size(self, coded: Mapping[str, bytes]) -> int:
        return sum(map(len, wbk_layout.assemble(self._contents, self._pieces(coded))))

    @cached_property
    def rounders(self) -> dict[str, Rounder]:
        """How each matrix is rounded. The first use calibrates."""
        rounders = {} if self._data_free else self._calibrated()
        # A matrix with no statistics gets the precision, for its size, that is usual for the rest.
        usual = statistics.median([-rounder.typical for rounder in rounders.values()] or [0])
        for name in progress([name for name in self._coded if name not in rounders], "reading"):
            step = self.settings.data_free_token_step if self._coded[name].is_of_tokens else 1.0
            weight = self.checkpoint.matrix(name)
            rounders[name] = Rounder.data_free(weight, step * 2**usual, self.settings)
        return {name: rounders[name] for name in self._coded}

    def _calibrated(self) -> dict[str, Rounder]:
        given, settings = self._calibration, self.settings
        try:
            model = load_model(self.checkpoint)
        except InputError as error:
            if given is not None:
                raise
            for name in self._coded:  # damage is an error, not a reason to go on without data
                self.checkpoint.matrix(name)
            warn(f"{error}; coding it data-free, which costs one or two bits per weight")
            return {}
        if not isinstance(given, Calibration):
            given = calibrate_whole(model, given, self._device, settings)
        inputs = {
            name: given.stats_for(model, name) for name in self._coded if name in model.names.parts
        }
        del model, given  # the model's memory is needed for the factorings
        rounders, covariance = {}, None
        for name in progress(list(inputs), "preparing"):
            stats = inputs.pop(name)
            if stats.sensitivity is None and not stats.is_empty:
                raise InputError("this calibration was made without sensitivity=True")
            if stats.sensitivity is None or stats.is_empty or not stats.sensitivity.any():
                continue
            if stats.covariance is not covariance:
                covariance, feedback = stats.covariance, feedback_for(stats, settings)
            weight, of_tokens = self.checkpoint.matrix(name), self._coded[name].is_of_tokens
            rounders[name] = Rounder.calibrated(
                weight, stats.sensitivity, feedback, settings, of_tokens=of_tokens
            )
        warn_if_idle([name for name in self._coded if name not in rounders])
        return rounders


def compress(
    source: StrPath | Checkpoint,
    path: StrPath,
    *,
    size: int | None = None,
    bits: float | None = None,
    calibration: Texts | Calibration | None = None,
    data_free: bool = False,
    device: str | torch.device | None = None,
    executor: Executor | None = None,
    settings: Settings = DEFAULTS,
) -> WbkFile:
    """Store a whole model in `size` bytes or `bits` per weight, 4 by default, and never more.

    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. The model is calibrated on `device`, and matrices are coded on `executor`.
    """
    encoder = Encoder(
        source, calibration=calibration, data_free=data_free, device=device, settings=settings
    )
    return encoder.write(path, size=size, bits=bits, executor=executor)


def _matrices_to_code(checkpoint: Checkpoint) -> dict[str, MatrixInfo]:
    """Routers stay exact: they are small, and the gradient is blind to a change of expert."""
    if checkpoint.is_gguf:
        raise InputError(f"{checkpoint.name}: is GGUF; compress the checkpoint it was made from")
    infos = checkpoint.matrices.values()
    coded = {i.name: i for i in infos if i.kind != "router" and min(i.shape) >= _THINNEST}
    if not coded:
        raise InputError(f"{checkpoint.name}: holds no matrix to compress")
    return coded


def _contents(checkpoint: Checkpoint, coded: Mapping[str, MatrixInfo]) -> Contents:
    codings = {i.tensor: "transposed" if i.transposed else "matrix" for i in coded.values()}
    entries = [
        Entry(name, info.shape, info.dtype, codings.get(name, "exact"))
        for name, info in checkpoint.tensors.items()
    ]
    for entry in entries:
        wbk_layout.check_size(entry)
    folder = checkpoint.folder
    settings = {name: read_text(folder / name) for name in _SETTINGS if (folder / name).exists()}
    capsule = tokenizer.pack(folder).data if has_tokenizer(checkpoint) else b""
    return Contents(entries, checkpoint.aliases, settings, capsule)


def _exact_piece(checkpoint: Checkpoint, name: str) -> Piece:
    tensor = checkpoint.tensor(name)
    if name.endswith("weight"):  # other tensors may be masks that hold infinity
        check_finite(tensor, f"{checkpoint.name}: {name}")
    return Piece((wbk_layout.pack_exact(tensor),))
