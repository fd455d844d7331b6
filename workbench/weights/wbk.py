"""`.wbk` version 1: a whole model in a chosen size, for storing and sending."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Executor
from pathlib import Path

import torch

from workbench import tokenizer
from workbench.checkpoints import wbk_layout as layout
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
from workbench.models.model import Model
from workbench.models.sampling import sampled_text
from workbench.models.texts import Texts, as_texts
from workbench.models.windows import window_length
from workbench.weights.calibration.calibrate import Calibration, calibrate
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.matching import live_places
from workbench.weights.quantize.rate_control import fit
from workbench.weights.quantize.steps import Columns, Rounder

__all__ = ["Encoder", "WbkFile", "compress", "read", "restore"]

DEFAULT_BITS, MOST_BITS = 4.0, 12.0
CALIBRATION_TOKENS = 16_384

_SETTINGS = ("config.json", "generation_config.json")
_THINNEST = 8  # a matrix with fewer rows or columns is kept exactly
_DATA_FREE_TOKEN_STEP = 0.5  # embeddings and heads are known to need more bits than the rest


class Encoder:
    """A checkpoint that is calibrated once, and can then be written at any size."""

    def __init__(
        self,
        source: StrPath | Checkpoint,
        *,
        calibration: Texts | Calibration | None = None,
        data_free: bool = False,
        device: str | torch.device | None = None,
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
        self._options, self._data_free = (calibration, device), data_free
        self._rounders: dict[str, Rounder] = {}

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
        self._rounders = self._rounders or self._prepare()
        with naming(self.checkpoint.name):
            coded = fit(self._rounders, self.checkpoint.matrix, budget, self._size, executor)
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
        return sum(map(len, layout.assemble(self._contents, self._pieces(coded))))

    def _prepare(self) -> dict[str, Rounder]:
        rounders = {} if self._data_free else self._calibrated()
        # A matrix with no statistics gets the precision, for its size, that is usual for the rest.
        usual = statistics.median([-rounder.typical for rounder in rounders.values()] or [0])
        for name in progress([name for name in self._coded if name not in rounders], "reading"):
            step = _DATA_FREE_TOKEN_STEP if _is_of_tokens(self._coded[name]) else 1.0
            rounders[name] = Rounder.data_free(self.checkpoint.matrix(name), step * 2**usual)
        return {name: rounders[name] for name in self._coded}

    def _calibrated(self) -> dict[str, Rounder]:
        given, device = self._options
        try:
            model = load_model(self.checkpoint)
        except InputError as error:
            if given is not None:
                raise
            for name in self._coded:  # damage is an error, not a reason to go on without data
                self.checkpoint.matrix(name)
            warn(f"{error}; coding it data-free, which costs one or two bits per weight")
            return {}
        places = live_places(self.checkpoint, self._coded, model)
        if not isinstance(given, Calibration):
            given = _calibrate(model, given, device)
        inputs = {live: given.inputs[given.key(live)] for live, _ in places.values()}
        del model, given  # the model's memory is needed for the factorings
        rounders, last = {}, (torch.zeros(0), Columns.alike(0))
        uses = Counter(live for live, _ in places.values())
        for name, (live, rows) in progress(places.items(), "preparing"):
            uses[live] -= 1
            stats = inputs[live] if uses[live] else inputs.pop(live)
            if stats.sensitivity is None and not stats.is_empty:
                raise InputError("this calibration was made without sensitivity=True")
            if stats.sensitivity is None or stats.is_empty or not stats.sensitivity[rows].any():
                continue
            if stats.covariance is not last[0]:
                last = stats.covariance, Columns.of(stats)
            weight, tokens = self.checkpoint.matrix(name), _is_of_tokens(self._coded[name])
            rounders[name] = Rounder.calibrated(
                weight, stats.sensitivity[rows], last[1], tokens=tokens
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
) -> WbkFile:
    """Store a whole model in `size` bytes or `bits` per weight, 4 by default, and never more.

    `calibration` is text like that which the model will read, or a `calibrate(model, "*",
    sensitivity=True)`. The model is calibrated on `device`, and matrices are coded on `executor`.
    """
    encoder = Encoder(source, calibration=calibration, data_free=data_free, device=device)
    return encoder.write(path, size=size, bits=bits, executor=executor)


def _calibrate(model: Model, text: Texts | None, device: str | torch.device | None) -> Calibration:
    model, texts = model.on(device), as_texts(text, "calibration")
    if text is None:
        # The default texts are all about Python; the model's own cover what else it knows.
        texts = (*texts, sampled_text(model, CALIBRATION_TOKENS // (len(texts) + 1)))
    windows = max(1, CALIBRATION_TOKENS // window_length(model, None) // len(texts))
    # Statistics can bear bfloat16 products. Allowing them selects oneDNN, which is also the
    # faster at float32 on AMD's processors with AVX-512.
    with torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16"):
        return calibrate(model, "*", text=texts, windows=windows, sensitivity=True)


def _is_of_tokens(info: MatrixInfo) -> bool:
    return info.kind in ("embedding", "head")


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
        layout.check_size(entry)
    folder = checkpoint.folder
    settings = {name: read_text(folder / name) for name in _SETTINGS if (folder / name).exists()}
    capsule = tokenizer.pack(folder).data if has_tokenizer(checkpoint) else b""
    return Contents(entries, checkpoint.aliases, settings, capsule)


def _exact_piece(checkpoint: Checkpoint, name: str) -> Piece:
    tensor = checkpoint.tensor(name)
    if name.endswith("weight"):  # other tensors may be masks that hold infinity
        check_finite(tensor, f"{checkpoint.name}: {name}")
    return Piece((layout.pack_exact(tensor),))
