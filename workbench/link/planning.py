"""The chance that a transfer arrives under independent loss, and the fewest packets that do."""

import math
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from workbench.core.errors import InputError, check_choice, check_count, warn
from workbench.link.codes import CODES
from workbench.link.packet import BASES, MAX_PACKETS, TRAILER_BYTES, Layout, overhead
from workbench.link.reed_solomon import MOST_PACKETS

DEFAULT_PACKET_SIZE, DEFAULT_LOSS, DEFAULT_TARGET = 255, 0.1, 0.99
MOST_LOSS = 0.95


def check_share(what: str, value: float, most: float = 1.0) -> None:
    if not 0 <= value <= most:
        raise InputError(f"{what} must be from 0 to {most:g}, such as 0.1 for 10 %; got {value}")


def recovery_probability(data: int, total: int, loss: float, code: str = "rs") -> float:
    """Return the chance of rebuilding all `data` packets, if each of `total` is lost at random.

    Exact for xor and rs; for raptorq, the lower bound that its standard gives.

    >>> round(recovery_probability(27, 28, 0.05, "xor"), 3)
    0.588
    """
    check_choice("code", code, CODES)
    check_count("data", data)
    check_count("total", total, data)
    check_share("loss", loss)
    if total > (most := min(CODES[code].most_packets(data), MAX_PACKETS)):
        raise InputError(
            f"{code} can send {data:,} data packets as at most {most:,}, not {total:,}"
        )
    if loss in (0, 1):
        return 1.0 - loss
    blocks = CODES[code].blocks(data, total)
    # Dealing packets out in turn leaves at most three sizes of block.
    sizes: Counter[tuple[int, int]] = Counter()
    for first, stop in pairwise(sorted({0, data % blocks, total % blocks, blocks})):
        sizes[len(range(first, data, blocks)), len(range(first, total, blocks))] += stop - first
    failures = ((_block_failure(k, n, loss, code), count) for (k, n), count in sizes.items())
    return math.prod((1 - failure) ** count for failure, count in failures)


def _block_failure(data: int, total: int, loss: float, code: str) -> float:
    arrived = np.arange(total + 1)
    log_ways = np.insert(np.log((total - arrived[:-1]) / arrived[1:]).cumsum(), 0, 0)
    chance = np.exp(log_ways + arrived * math.log1p(-loss) + (total - arrived) * math.log(loss))
    unlucky = chance[data:] @ (1 - CODES[code].success(arrived[data:] - data))
    return min(float(chance[:data].sum() + unlucky), 1.0)


@dataclass(frozen=True, repr=False)
class Plan(Layout):
    """How `payload_bytes` will be sent, and its `probability` of arriving at this `loss`."""

    payload_bytes: int
    loss: float

    @property
    def probability(self) -> float:
        return recovery_probability(self.data, self.total, self.loss, self.code)

    @property
    def expansion(self) -> float:
        """Bytes sent for each byte of payload."""
        return self.nbytes / self.payload_bytes if self.payload_bytes else math.inf

    def __repr__(self) -> str:
        return (
            f"{self.payload_bytes:,} bytes as {self.total:,} packets of {self.packet_size:,} "
            f"({self.data:,} data, {self.total - self.data:,} {self.code} parity): "
            f"{self.nbytes:,} bytes sent; at {100 * self.loss:g} % loss it arrives "
            f"{math.floor(10_000 * self.probability) / 100:g} % of the time"
        )


def plan(
    nbytes: int,
    *,
    code: str = "rs",
    loss: float = DEFAULT_LOSS,
    target: float = DEFAULT_TARGET,
    packet_size: int = DEFAULT_PACKET_SIZE,
    parity: int | None = None,
) -> Plan:
    """Find the fewest packets that deliver `nbytes` with chance `target`, or add `parity` ones.

    If the code cannot reach the target, this warns and gives the best that it can do.
    """
    check_count("nbytes", nbytes, 0)
    check_choice("code", code, CODES)
    check_share("loss", loss, MOST_LOSS)
    if not 0 < target < 1:
        raise InputError(f"target must be between 0 and 1, such as 0.99; got {target}")
    check_count("packet_size", packet_size, overhead(1) + 1)
    if parity is not None:
        check_count("parity", parity, 0)
    # More packets need longer counters, which leave less room in each.
    for counter_bytes, base in BASES.items():
        body = packet_size - overhead(counter_bytes)
        if body < 1 or (data := -(-(nbytes + TRAILER_BYTES) // body)) > base:
            continue
        total = _fewest(data, loss, target, code) if parity is None else data + parity
        if total <= base:
            found = Plan(code, data, total, packet_size, counter_bytes, nbytes, loss)
            if parity is None and found.probability < target:
                advice = "; use the rs code" if code == "xor" else ""
                warn(f"{code} cannot reach {100 * target:g} %. At best, {found}{advice}")
            return found
    raise InputError(
        f"{nbytes:,} bytes need more packets than one of {packet_size} bytes can number "
        f"(never over {MAX_PACKETS:,}); use larger packets"
    )


def _fewest(data: int, loss: float, target: float, code: str) -> int:
    def first_enough(totals: range) -> int:
        at = bisect_left(
            totals, True, key=lambda n: recovery_probability(data, n, loss, code) >= target
        )
        return totals[min(at, len(totals) - 1)]

    most = min(CODES[code].most_packets(data), MAX_PACKETS)
    if code == "raptorq":  # far more than enough, and quicker to search than its limit
        most = min(most, math.ceil((2 * data + 50) / (1 - loss)))
    if code != "rs":
        return first_enough(range(data, most + 1))
    # The chance dips each time a block is added, so find the number of blocks first.
    full = first_enough(range(data + -data % MOST_PACKETS, most + 1, MOST_PACKETS))
    return first_enough(range(max(data, full - MOST_PACKETS + 1), full + 1))
