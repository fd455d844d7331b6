"""Send any bytes over a link that loses packets: codes, channels, planning and LoRa airtime."""

from workbench.link import chirp28
from workbench.link.lora import Airtime, airtime, payload_limit, time_on_air
from workbench.link.planning import Plan, plan, recovery_probability
from workbench.link.simulation import (
    BitFlips,
    Bursts,
    Channel,
    Duplicates,
    Loss,
    Reorder,
    Simulation,
    recovery_table,
    simulate,
    transmit,
)
from workbench.link.storage import load, receive, save, save_chirp28
from workbench.link.transfer import IncompleteTransfer, Receiver, Transfer, join, split
