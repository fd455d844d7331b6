"""One transfer with chosen packets lost, and what the real decoder makes of the rest."""

from collections.abc import Container

import numpy as np

from workbench.link import packet
from workbench.link.receiving import Assembly
from workbench.link.sending import Transfer


class Repair:
    """A decoded transfer: which packets `arrived`, which data is `known`, and their `bodies`."""

    def __init__(self, transfer: Transfer, lost: Container[int]) -> None:
        self.plan = plan = transfer.plan
        self._assembly = Assembly(plan, bytes.fromhex(transfer.id))
        self.arrived = np.array([index not in lost for index in range(plan.total)])
        self.known = self.arrived[: plan.data].copy()
        self.bodies = np.zeros((plan.total, plan.body_size), np.uint8)
        for index in np.flatnonzero(self.arrived).tolist():
            body = packet.parse(transfer[index])[3]
            self._assembly.add(index, body)
            self.bodies[index] = list(body)
        for block, solved in self._assembly.solved.items():
            self.bodies[block : plan.data : plan.blocks] = solved
            self.known[block :: plan.blocks] = True

    def __str__(self) -> str:
        plan, assembly = self.plan, self._assembly
        outcome = f"needs at least {assembly.needed} more"
        if not assembly.needed:
            outcome = f"all {len(assembly.payload()):,} bytes are back, and match their hash"
        return (
            f"{plan.code}, {plan.data} data + {plan.total - plan.data} parity in {plan.blocks} "
            f"block{'s' * (plan.blocks > 1)}, {(~self.arrived).sum()} lost: {outcome}"
        )
