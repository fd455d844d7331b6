"""Send a transfer many times, and decode what arrives with the real receiver."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from workbench.core.errors import check_count
from workbench.core.progress import progress
from workbench.link.channels import Channel, Loss, transmit
from workbench.link.planning import recovery_probability
from workbench.link.receiving import Receiver
from workbench.link.sending import Transfer

if TYPE_CHECKING:
    import pandas as pd

_Z95 = 1.959964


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
