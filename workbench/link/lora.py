"""Time on air over LoRa, by Semtech's formula, and what LoRaWAN's regions allow. Uplink only."""

import math
from dataclasses import dataclass

from workbench.core.errors import InputError, check_choice, check_count
from workbench.link import planning
from workbench.link.planning import Plan

SPREADING_FACTORS = range(7, 13)
RADIO_BYTES, LORAWAN_FRAMING = 255, 13

_DWELL_LIMITED = {7: 242, 8: 125, 9: 53, 10: 11}
# By spreading factor, at 125 kHz. "bare" is the radio with no LoRaWAN around it.
_LIMITS = {
    "EU868": {7: 242, 8: 242, 9: 115, 10: 51, 11: 51, 12: 51},
    "US915": _DWELL_LIMITED,
    "AS923": _DWELL_LIMITED,
    "AS923-no-dwell": {7: 242, 8: 242, 9: 115, 10: 115, 11: 51, 12: 51},
    "bare": dict.fromkeys(SPREADING_FACTORS, RADIO_BYTES),
}
_DUTY_CYCLES = {"EU868": 0.01}
_THROUGH_REPEATER = 222


def time_on_air(
    nbytes: int,
    sf: int = 7,
    *,
    bandwidth: int = 125_000,
    coding_rate: int = 1,
    preamble: int = 8,
    crc: bool = True,
    header: bool = True,
) -> float:
    """Return the seconds that one radio payload takes. `coding_rate` 1 to 4 means 4/5 to 4/8.

    >>> round(time_on_air(38, sf=12), 6)
    1.974272
    """
    check_count("nbytes", nbytes, 0)
    if nbytes > RADIO_BYTES:
        raise InputError(f"a LoRa packet holds at most {RADIO_BYTES} bytes, not {nbytes:,}")
    check_choice("sf", sf, SPREADING_FACTORS)
    check_choice("bandwidth", bandwidth, (125_000, 250_000, 500_000))
    check_choice("coding_rate", coding_rate, range(1, 5))
    check_count("preamble", preamble, 0)
    symbol = 2.0**sf / bandwidth
    low_rate = symbol > 0.016  # such long symbols drift, so each carries two bits fewer
    bits = 8 * nbytes - 4 * sf + 28 + 16 * crc - 20 * (not header)
    groups = max(0, math.ceil(bits / (4 * (sf - 2 * low_rate))))
    return symbol * (preamble + 4.25 + 8 + groups * (coding_rate + 4))


def payload_limit(region: str = "EU868", sf: int = 7, *, repeater: bool = False) -> int:
    """Return the largest packet of ours that one transmission can carry."""
    check_choice("region", region, _LIMITS)
    check_choice(f"sf in {region}", sf, _LIMITS[region])
    if repeater and region != "EU868":
        raise InputError("the limit with a repeater is known only for EU868")
    return min(_LIMITS[region][sf], _THROUGH_REPEATER if repeater else RADIO_BYTES)


@dataclass(frozen=True, repr=False)
class Airtime:
    """Seconds `on_air`, and seconds `elapsed` once the duty cycle's silences are added."""

    plan: Plan
    on_air: float
    elapsed: float

    def __repr__(self) -> str:
        return f"{duration(self.on_air)} on air, {duration(self.elapsed)} in all: {self.plan}"


def airtime(
    nbytes: int,
    region: str = "EU868",
    sf: int = 7,
    *,
    code: str = "rs",
    loss: float = planning.DEFAULT_LOSS,
    target: float = planning.DEFAULT_TARGET,
    duty_cycle: float | None = None,
    repeater: bool = False,
) -> Airtime:
    """Time a whole transfer in the region's largest packets, with headers, parity and framing.

    `duty_cycle` is by default 1 % in EU868, and no limit elsewhere.
    """
    size = payload_limit(region, sf, repeater=repeater)
    duty_cycle = _DUTY_CYCLES.get(region, 1.0) if duty_cycle is None else duty_cycle
    if not 0 < duty_cycle <= 1:
        raise InputError(f"duty_cycle must be above 0 and at most 1; got {duty_cycle}")
    plan = planning.plan(nbytes, code=code, loss=loss, target=target, packet_size=size)
    on_air = plan.total * time_on_air(size + LORAWAN_FRAMING * (region != "bare"), sf)
    return Airtime(plan, on_air, on_air / duty_cycle)


def duration(seconds: float) -> str:
    """Format seconds in a suitable unit.

    >>> duration(0.4), duration(5400), duration(4e8)
    ('0.4 seconds', '90 minutes', '12.7 years')
    """
    units = {"years": 31_557_600, "days": 86_400, "hours": 3600, "minutes": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    return f"{seconds / units.get(unit, 1):.3g} {unit}"
