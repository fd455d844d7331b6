"""The codec interface: a matrix to real bytes, and back."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.checkpoints.tensors import check_finite
from workbench.core import display
from workbench.core.errors import InputError, warn
from workbench.weights.matrix import Matrix, check_matrix

Shape = tuple[int, int]


class Codec(ABC):
    """Subclass this with `encode` and `decode`, and every table and plot takes it.

    The decoder gets the bytes, the shape and the codec's settings, so all that depends on the
    weights must be in the bytes. They are for measuring; they are not a file format.
    `method`, `setting` and `uses_inputs` may be overridden by class attributes or by properties.
    """

    @abstractmethod
    def encode(self, matrix: Matrix) -> bytes:
        """Read `matrix.weight`, [outputs, inputs], and if need be `matrix.inputs`.

        The matrix is a copy, which may be changed. Its `inputs` are None without a calibration.
        """

    @abstractmethod
    def decode(self, data: bytes, shape: Shape) -> Tensor | NDArray[Any]:
        """Return the approximate weights, of this shape."""

    @property
    def method(self) -> str:
        """The name of the curve that this codec's results lie on."""
        return type(self).__name__

    @property
    def setting(self) -> str:
        """The settings that distinguish this codec from others of its method."""
        return ", ".join(f"{key} {value}" for key, value in vars(self).items() if key[0] != "_")

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.method, self.setting]))

    @property
    def uses_inputs(self) -> bool:
        """Whether it needs a calibration. If so, a missing one is refused before any work."""
        return False

    def floor(self, matrix: Matrix) -> float:
        """Return a proven lower bound on this codec's weight error, or NaN if none is known."""
        return math.nan

    def size_by_rows(self, shape: Shape) -> int | None:
        """Return the whole matrix's bytes if each row is coded apart from the others, else None.

        A sample of rows then tells the error. A user's subclass may do anything, so it gets None.
        """
        return self._size_by_rows(shape) if _is_built_in(self) else None

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None


def _is_built_in(codec: Codec) -> bool:
    return type(codec).__module__.startswith("workbench.")


@dataclass(frozen=True, eq=False, repr=False)
class RoundTrip(display.Result):
    """A matrix after a codec: the bytes `data`, and the weights `decoded` from them.

    It is `calibrated` if the codec read the statistics of the inputs.
    """

    matrix: Matrix
    codec: Codec
    data: bytes
    decoded: Tensor
    calibrated: bool = False

    def row(self) -> dict[str, Any]:
        difference = self.matrix.weight - self.decoded
        return measure(self.matrix, self.codec, len(self.data), difference, self.calibrated)

    def _parts(self) -> list[display.Part]:
        return [self.row()]


def round_trip(matrix: Matrix, codec: Codec) -> RoundTrip:
    """Encode and decode one matrix. Warns if the bytes are no fewer than the original's."""
    trip = run_codec(matrix, codec)
    warn_if_no_saving(f"{matrix.name} as {codec.label}", len(trip.data), matrix.nbytes)
    return trip


def warn_if_no_saving(what: str, nbytes: int, original: int) -> None:
    if nbytes >= original:
        warn(f"{what} saves nothing: {nbytes:,} bytes against the original {original:,}")


def check_codec(codec: object) -> None:
    if not isinstance(codec, Codec):
        raise InputError(f"need an instance of a Codec, such as Rounding(4); got {codec!r}")


class _Copy(Matrix):
    """A copy of a matrix for a user's codec, whose edits then spoil no later measurement."""

    def __init__(self, original: Matrix) -> None:
        super().__init__(original.weight, original.name, nbytes=original.nbytes)
        self._original, self.beside = original, original.beside
        del self.inputs, self.held_out

    def __getattr__(self, name: str) -> Any:
        """Copy the statistics on first use, since they are large."""
        if name not in ("inputs", "held_out"):
            raise AttributeError(name)
        setattr(self, name, stats := copy.deepcopy(getattr(self._original, name)))
        return stats


def run_codec(matrix: Matrix, codec: Codec) -> RoundTrip:
    check_codec(codec)
    check_matrix(matrix)
    is_ours = _is_built_in(codec)
    given = matrix if is_ours else _Copy(matrix)
    try:
        data = codec.encode(given)
    except AttributeError as error:
        if error.obj is None and not is_ours and vars(given).get("inputs", True) is None:
            raise InputError(
                f"{codec.method}.encode reads the inputs of {matrix.name}, and it has none; pass "
                "a calibration, and set uses_inputs = True in the class"
            ) from error
        raise
    if not isinstance(data, bytes):
        raise InputError(f"{codec.method}.encode must return bytes, not {type(data).__name__}")
    decoded = decode_checked(codec, data, matrix.shape)
    check_finite(decoded, f"{matrix.name} as {codec.label}")
    read = not is_ours and vars(given).get("inputs") is not None
    return RoundTrip(matrix, codec, data, decoded, codec.uses_inputs or read)


def decode_checked(codec: Codec, data: bytes, shape: Shape) -> Tensor:
    values = codec.decode(data, shape)
    decoded = values.float() if isinstance(values, Tensor) else torch.tensor(values).float()
    if decoded.shape != shape:
        raise InputError(f"{codec.method}.decode gave shape {tuple(decoded.shape)}, not {shape}")
    return decoded


def check_length(codec: Codec, data: bytes, expected: int) -> None:
    if len(data) != expected:
        raise InputError(f"{codec.label}: this shape takes {expected:,} bytes, not {len(data):,}")


def measure(
    matrix: Matrix, codec: Codec, nbytes: int, difference: Tensor, calibrated: bool = False
) -> dict[str, Any]:
    """Return a codec's size and errors on one matrix, as a row of a table."""
    idle = (calibrated or codec.uses_inputs) and matrix.require_inputs().is_empty
    rank = getattr(codec, "rank", None)
    return {
        "matrix": matrix.name,
        "method": codec.method,
        "setting": codec.setting,
        "rank": math.nan if rank is None else min(rank, *matrix.shape),
        "bits": getattr(codec, "bits", math.nan),
        "bytes": nbytes,
        "bits_per_weight": matrix.bits_per_weight(nbytes),
        "compression": matrix.nbytes / nbytes if nbytes else math.inf,
        "weight_error": matrix.weight_error(difference),
        "output_error": matrix.output_error(difference),
        "scored_on": matrix.scored_on,
        "note": "no calibration tokens: fitted data-free" if idle else "",
    }


@dataclass(frozen=True)
class Wrapper(Codec):
    """A step before a `base` codec. It has the base's setting, rank and bits, for plots."""

    base: Codec

    def __post_init__(self) -> None:
        check_codec(self.base)

    @property
    @abstractmethod
    def _step(self) -> str:
        """The name of the step, with every setting that matters."""

    @property
    def method(self) -> str:
        return f"{self._step} + {self.base.method}"

    @property
    def setting(self) -> str:
        return self.base.setting

    @property
    def rank(self) -> int | None:
        return getattr(self.base, "rank", None)

    @property
    def bits(self) -> float:
        return getattr(self.base, "bits", math.nan)

    @property
    def uses_inputs(self) -> bool:
        return self.base.uses_inputs
