"""How long llama.cpp takes to generate a token, so that the choice of types can weigh it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from workbench.coding.ggml import FORMATS
from workbench.convert.converting import GgufContents

# For each weight, on one x86-64 thread with AVX2, as benchmarks/type_speed.py measures them.
NANOSECONDS = {
    **{"IQ2_XXS": 0.108, "IQ2_XS": 0.117, "IQ2_S": 0.107, "IQ3_XXS": 0.136, "IQ3_S": 0.164},
    **{"Q2_K": 0.059, "Q3_K": 0.071, "Q4_K": 0.071, "Q5_K": 0.087, "Q6_K": 0.087, "F16": 0.146},
    **{"IQ4_XS": 0.080, "IQ4_NL": 0.078, "Q5_0": 0.098, "Q5_1": 0.104, "Q8_0": 0.097},
}
_UNUSUAL = ("Q2_K", "Q3_K", "Q5_1")  # llama-quantize has a better type at about their size
_BITS, _HEAD_BITS = np.arange(2, 16.01, 1 / 16), 6.5
_SLACK = 1.06  # on the time that a token usually takes at a file's size
_PRICES = np.geomspace(0.1, 5, 29)  # the share of the KL that is given for a share of the time


def weights_read(contents: GgufContents, tensor: str) -> float:
    """Return how many of a tensor's weights one token multiplies by."""
    shape = contents.tensors[tensor].shape
    if "_exps" in tensor:
        used = contents.keys.get(f"{contents.keys['general.architecture']}.expert_used_count")
        return math.prod(shape[1:]) * (used if isinstance(used, int) else shape[0])
    return math.prod(shape) if tensor == _head(contents) or "_embd" not in tensor else 0


def _head(contents: GgufContents) -> str:
    return "output.weight" if "output.weight" in contents.tensors else "token_embd.weight"


def token_time(contents: GgufContents, types: Mapping[str, str]) -> float:
    """Return the nanoseconds that a token spends in tensors of these types."""
    return sum(weights_read(contents, name) * NANOSECONDS[kind] for name, kind in types.items())


def least_price(time_at: Callable[[float], float], usual: float) -> float:
    """Return the least price on time that makes a token fast enough, or else the highest."""

    def is_fast(price: float) -> bool:
        return time_at(price) <= _SLACK * usual

    if is_fast(0):
        return 0
    return float(_PRICES[bisect_left(_PRICES, True, hi=len(_PRICES) - 1, key=is_fast)])


def usual_time(contents: GgufContents, choices: Mapping[str, Sequence[str]], nbytes: int) -> float:
    """Return a token's nanoseconds in a file of `nbytes` for these tensors, typed as is usual.

    llama-quantize gives the head Q6_K or better, and all others about the same bits.
    """
    sizes, times = np.zeros((2, len(_BITS)))
    for tensor, kinds in choices.items():
        usual = [(FORMATS[kind].bits, NANOSECONDS[kind]) for kind in kinds if kind not in _UNUSUAL]
        bits, nanoseconds = np.transpose([*usual, (16, NANOSECONDS["F16"])])
        given = _BITS.clip(bits[bits > _HEAD_BITS][0] if tensor == _head(contents) else bits[0])
        sizes += math.prod(contents.tensors[tensor].shape) * given / 8
        times += weights_read(contents, tensor) * np.interp(given, bits, nanoseconds)
    return float(np.interp(nbytes, sizes, times))
