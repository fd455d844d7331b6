"""llama.cpp's block types, and how each lays out its bytes.

In every type a weight is scale · level + offset, with one scale and offset to a `group` of
neighbours. They are float16 numbers, or in the 256-weight types small whole multiples of one.
In the IQ2 and IQ3 types, four or eight levels at once are an entry of a codebook, with signs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from workbench.coding.trellis import Floats

Bytes = NDArray[Any]  # of uint8
Limits = tuple[int, int]
_NO_BYTES = partial(np.empty, 0, np.uint8)


@dataclass(frozen=True)
class Fields:
    """A row for each block: float16 `d` and `m` as bytes, and codes counted from their least.

    With a codebook, `q` holds the low byte of each entry's number, and `high` its other bits.
    """

    d: Bytes
    scales: Bytes
    q: Bytes
    m: Bytes = field(default_factory=_NO_BYTES)
    offsets: Bytes = field(default_factory=_NO_BYTES)
    high: Bytes = field(default_factory=_NO_BYTES)
    signs: Bytes = field(default_factory=_NO_BYTES)


@dataclass(frozen=True)
class Format:
    """A block type. `levels`, `scales` and `offsets` are the ranges of its stored integers."""

    name: str
    group: int
    levels: Limits
    layout: Callable[[Fields], list[Bytes]]
    scales: Limits | None = None  # None: a float16 of its own
    offsets: Limits | None = (0, 0)
    curved: bool = False  # sixteen uneven levels, closer together near zero
    step: float = 0  # with a codebook: what its levels are multiplied by
    even_signs: bool = False  # the eighth sign is not stored, but follows from the other seven

    @property
    def kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.name]

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def bits(self) -> float:
        return 8 * gguf.GGML_QUANT_SIZES[self.kind][1] / self.block

    @property
    def has_offset(self) -> bool:
        return self.offsets != (0, 0)

    @cached_property
    def codebook(self) -> Floats:
        """The magnitudes of a type that has a `step`, as [an entry's weights, entries]."""
        (reader := getattr(gguf.quants, self.name)).init_grid()
        return np.ascontiguousarray(reader.grid[0, 0].T * np.float32(self.step))


def bit_plane(codes: Bytes, first: int, bits: int, run: int) -> Bytes:
    """Pack `bits` bits of each code from bit `first`. A byte gathers codes `run` apart.

    >>> import numpy as np
    >>> bit_plane(np.array([[1, 2, 3, 4]], np.uint8), 0, 4, 2).tobytes().hex()
    '3142'
    """
    parts = (codes >> first & (1 << bits) - 1).reshape(len(codes), -1, 8 // bits, run)
    packed: Bytes = parts[:, :, 0].copy()
    for place in range(1, 8 // bits):
        packed |= parts[:, :, place] << place * bits
    return packed.reshape(len(codes), -1)


def _six_bit_pairs(f: Fields) -> list[Bytes]:
    """Pack eight 6-bit scales and offsets in 12 bytes; the first four hold the top bits too."""
    scales, offsets = f.scales, 63 - f.offsets
    first = [codes[:, :4] | codes[:, 4:] >> 4 << 6 for codes in (scales, offsets)]
    return [*first, scales[:, 4:] & 15 | offsets[:, 4:] << 4]


def _q4(f: Fields) -> list[Bytes]:
    return [bit_plane(f.q, 0, 4, 16)]


def _q5(f: Fields) -> list[Bytes]:
    return [bit_plane(f.q, 4, 1, 1), *_q4(f)]


def _q2_k(f: Fields) -> list[Bytes]:
    return [f.scales | 15 - f.offsets << 4, bit_plane(f.q, 0, 2, 32), f.d, f.m]


def _q3_k(f: Fields) -> list[Bytes]:
    scales = [bit_plane(f.scales, 0, 4, 8), bit_plane(f.scales, 4, 2, 4)]
    return [bit_plane(f.q, 2, 1, 32), bit_plane(f.q, 0, 2, 32), *scales, f.d]


def _q4_k(f: Fields) -> list[Bytes]:
    return [f.d, f.m, *_six_bit_pairs(f), bit_plane(f.q, 0, 4, 32)]


def _q5_k(f: Fields) -> list[Bytes]:
    return [f.d, f.m, *_six_bit_pairs(f), bit_plane(f.q, 4, 1, 32), bit_plane(f.q, 0, 4, 32)]


def _q6_k(f: Fields) -> list[Bytes]:
    return [bit_plane(f.q, 0, 4, 64), bit_plane(f.q, 4, 2, 32), f.scales ^ 128, f.d]


def _iq4_xs(f: Fields) -> list[Bytes]:
    return [f.d, bit_plane(f.scales, 4, 2, 1), bit_plane(f.scales, 0, 4, 1), *_q4(f)]


def _signs_and_scale(f: Fields) -> Bytes:
    """Pack a group's four sets of seven signs, and its scale, in 32 bits."""
    signs = (f.signs & 127).reshape(len(f.d), -1, 4) @ (1 << np.arange(0, 28, 7))
    words: Bytes = (signs | f.scales.astype(np.int64) << 28).astype("<u4").view(np.uint8)
    return words


def _iq2_xxs(f: Fields) -> list[Bytes]:
    by_group = [part.reshape(len(f.d), -1, 4) for part in (f.q, _signs_and_scale(f))]
    return [f.d, np.dstack(by_group).reshape(len(f.d), -1)]


def _iq2_xs(f: Fields) -> list[Bytes]:
    pairs = np.dstack([f.q, f.signs << 1 | f.high]).reshape(len(f.d), -1)
    return [f.d, pairs, bit_plane(f.scales, 0, 4, 1)]


def _iq2_s(f: Fields) -> list[Bytes]:
    return [f.d, f.q, f.signs, bit_plane(f.high, 0, 2, 1), bit_plane(f.scales, 0, 4, 1)]


def _iq3_xxs(f: Fields) -> list[Bytes]:
    return [f.d, f.q, _signs_and_scale(f)]


def _iq3_s(f: Fields) -> list[Bytes]:
    return [f.d, f.q, bit_plane(f.high, 0, 1, 1), f.signs, bit_plane(f.scales, 0, 4, 1)]


FORMATS = {
    format.name: format
    for format in (
        Format("IQ2_XXS", 32, (-43, 43), _iq2_xxs, scales=(1, 31), step=1 / 8, even_signs=True),
        Format("IQ2_XS", 16, (-43, 43), _iq2_xs, scales=(1, 31), step=1 / 8, even_signs=True),
        Format("IQ2_S", 16, (-43, 43), _iq2_s, scales=(1, 31), step=1 / 8),
        Format("Q2_K", 16, (0, 3), _q2_k, scales=(0, 15), offsets=(-15, 0)),
        Format("IQ3_XXS", 32, (-62, 62), _iq3_xxs, scales=(1, 31), step=1 / 4, even_signs=True),
        Format("IQ3_S", 32, (-15, 15), _iq3_s, scales=(1, 31), step=1),
        Format("Q3_K", 16, (-4, 3), _q3_k, scales=(-32, 31)),
        Format("IQ4_XS", 32, (-127, 113), _iq4_xs, scales=(-32, 31), curved=True),
        Format("Q4_K", 32, (0, 15), _q4_k, scales=(0, 63), offsets=(-63, 0)),
        Format("IQ4_NL", 32, (-127, 113), lambda f: [f.d, *_q4(f)], curved=True),
        Format("Q4_0", 32, (-8, 7), lambda f: [f.d, *_q4(f)]),
        Format("Q4_1", 32, (0, 15), lambda f: [f.d, f.m, *_q4(f)], offsets=None),
        Format("Q5_K", 32, (0, 31), _q5_k, scales=(0, 63), offsets=(-63, 0)),
        Format("Q5_0", 32, (-16, 15), lambda f: [f.d, *_q5(f)]),
        Format("Q5_1", 32, (0, 31), lambda f: [f.d, f.m, *_q5(f)], offsets=None),
        Format("Q6_K", 16, (-32, 31), _q6_k, scales=(-128, 127)),
        Format("Q8_0", 32, (-127, 127), lambda f: [f.d, f.q + 129]),
    )
}
