"""What a link does to packets, and how often a transfer survives it. A seed fixes every run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from workbench.core.errors import InputError, check_count
from workbench.core.progress import progress
from workbench.link.planning import check_share, recovery_probability
from workbench.link.transfer import Receiver, Transfer

if TYPE_CHECKING:
    import pandas as pd

_Z95 = 1.959964


class Channel(ABC):
    """Subclass this with `carry`, and `transmit` and `simulate` take it."""

    @abstractmethod
    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        """Return the packets that arrive."""


@dataclass(frozen=True)
class _AtRate(Channel):
    rate: float

    def __post_init__(self) -> None:
        check_share("rate", self.rate)


class Loss(_AtRate):
    """Each packet is lost on its own, at this rate."""

    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        return list(compress(packets, random.random(len(packets)) >= self.rate))


@dataclass(frozen=True)
class Bursts(_AtRate):
    """Gilbert-Elliott: bad spells that last `length` packets on average, and a mean loss `rate`.

    A packet is lost at `bad_loss` during a spell, and at `good_loss` between spells.
    """

    length: float = 10.0
    _: KW_ONLY
    good_loss: float = 0.0
    bad_loss: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.good_loss <= self.rate < self.bad_loss <= 1:
            raise InputError("need 0 <= good_loss <= rate < bad_loss <= 1")
        least = max(1, self._bad_share / (1 - self._bad_share))
        if not self.length >= least:
            raise InputError(f"at this rate, length must be at least {least:g}; got {self.length}")

    @property
    def _bad_share(self) -> float:
        return (self.rate - self.good_loss) / (self.bad_loss - self.good_loss)

    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        recover = 1 / self.length
        fail = recover * self._bad_share / (1 - self._bad_share)
        bad, arrived = random.random() < self._bad_share, []
        for data, (fate, turn) in zip(
            packets, random.random((len(packets), 2)).tolist(), strict=True
        ):
            if fate >= (self.bad_loss if bad else self.good_loss):
                arrived.append(data)
            bad ^= turn < (recover if bad else fail)
        return arrived


class BitFlips(_AtRate):
    """Each bit is flipped on its own, at this rate."""

    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        flips = random.binomial([8 * len(data) for data in packets], self.rate)
        arrived = list(packets)
        for index in np.flatnonzero(flips):
            bits = np.unpackbits(np.frombuffer(packets[index], np.uint8))
            bits[random.choice(len(bits), flips[index], replace=False)] ^= 1
            arrived[index] = np.packbits(bits).tobytes()
        return arrived


class Duplicates(_AtRate):
    """Each packet comes twice, at this rate."""

    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        copies = 1 + (random.random(len(packets)) < self.rate)
        return [packets[index] for index in np.repeat(np.arange(len(packets)), copies)]


@dataclass(frozen=True)
class Reorder(Channel):
    """Each packet moves by up to `distance` places; with None, anywhere."""

    distance: int | None = None

    def __post_init__(self) -> None:
        if self.distance is not None:
            check_count("distance", self.distance, 0)

    def carry(self, packets: list[bytes], random: Generator) -> list[bytes]:
        times = random.random(len(packets))
        if self.distance is not None:
            times = np.arange(len(packets)) + times * (self.distance + 1)
        return [packets[index] for index in times.argsort()]


def transmit(
    packets: Iterable[bytes], *channels: Channel, seed: int | Generator = 0
) -> list[bytes]:
    """Send packets through each of the channels in turn, and return those that arrive."""
    arrived, random = list(packets), np.random.default_rng(seed)
    for channel in channels:
        if not isinstance(channel, Channel):
            raise InputError(f"need a Channel, such as Loss(0.1); got {channel!r}")
        arrived = channel.carry(arrived, random)
    return arrived


@dataclass(frozen=True, repr=False)
class Simulation:
    successes: int
    trials: int

    @property
    def rate(self) -> float:
        return self.successes / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95 % confidence interval for the true rate.

        >>> [round(end, 4) for end in Simulation(81, 263).interval]
        [0.2553, 0.3662]
        """
        wins, trials, pull = self.successes, self.trials, _Z95**2
        spread = _Z95 * math.sqrt(wins * (trials - wins) / trials + pull / 4)
        low, high = ((wins + pull / 2 + side) / (trials + pull) for side in (-spread, spread))
        return max(low, 0.0) if wins else 0.0, min(high, 1.0) if wins < trials else 1.0

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"arrived {self.successes:,} times in {self.trials:,}: {100 * self.rate:.1f} % "
            f"(95 % interval {100 * low:.1f} to {100 * high:.1f})"
        )


def simulate(
    transfer: Transfer,
    *channels: Channel,
    trials: int = 200,
    seed: int = 0,
    interleave: bool = True,
) -> Simulation:
    """Count how often the payload arrives whole. Without `interleave`, blocks go in turn."""
    check_count("trials", trials)
    packets, blocks, random = list(transfer), transfer.plan.blocks, np.random.default_rng(seed)
    if not interleave:
        packets = [data for block in range(blocks) for data in packets[block::blocks]]
    successes = 0
    for _ in progress(range(trials), "simulating"):
        receiver = Receiver()
        if any(receiver.add(data) == 0 for data in transmit(packets, *channels, seed=random)):
            receiver.payload()
            successes += 1
    return Simulation(successes, trials)


def recovery_table(
    transfers: Transfer | Iterable[Transfer],
    losses: Iterable[float],
    *,
    trials: int = 200,
    seed: int = 0,
) -> "pd.DataFrame":
    """Tabulate theory beside simulation, for each transfer and independent loss rate."""
    import pandas as pd  # only here, so that sending and receiving need numpy alone

    rows: list[dict[str, object]] = []
    losses = list(losses)
    for transfer in [transfers] if isinstance(transfers, Transfer) else transfers:
        plan = transfer.plan
        for loss in losses:
            result = simulate(transfer, Loss(loss), trials=trials, seed=seed + len(rows))
            rows.append(
                {"code": plan.code, "data": plan.data, "total": plan.total, "loss": loss}
                | {"theory": recovery_probability(plan.data, plan.total, loss, plan.code)}
                | {"simulated": result.rate, "trials": trials}
                | dict(zip(("low", "high"), result.interval, strict=True))
            )
    return pd.DataFrame(rows)
