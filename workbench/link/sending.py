"""From a payload to packets."""

from collections.abc import Sequence
from typing import overload

import numpy as np

from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.link import packet, planning
from workbench.link.codes import CODES
from workbench.link.planning import Plan


class Transfer(Sequence[bytes]):
    """The packets of one payload, in the order to send them. `id` is in each, `plan` sizes them."""

    def __init__(self, payload: bytes, plan: Plan) -> None:
        digest, code = packet.digest(payload), CODES[plan.code]
        self.plan, self.id = plan, digest[: packet.ID_BYTES].hex()
        self._bodies = np.zeros((plan.total, plan.body_size), np.uint8)
        stream = self._bodies[: plan.data].reshape(-1).data
        stream[: len(payload)], stream[len(payload)] = payload, packet.END_MARK[0]
        stream[-len(digest) :] = digest
        for block in progress(range(plan.blocks), "coding"):
            rows, data = self._bodies[block :: plan.blocks], plan.data_in(block)
            if len(rows) > data:
                rows[data:] = code.parity(np.ascontiguousarray(rows[:data]), len(rows) - data)

    def __len__(self) -> int:
        return self.plan.total

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[number] for number in chosen]
        return packet.build(
            self.plan, bytes.fromhex(self.id), chosen, self._bodies[chosen].tobytes()
        )

    def __repr__(self) -> str:
        return f"Transfer {self.id}: {self.plan}"


def split(
    payload: bytes,
    *,
    code: str = "rs",
    loss: float = planning.DEFAULT_LOSS,
    target: float = planning.DEFAULT_TARGET,
    packet_size: int = planning.DEFAULT_PACKET_SIZE,
    parity: int | None = None,
) -> Transfer:
    """Cut a payload into packets, with as much parity as `plan` gives for these settings."""
    try:
        payload = payload if isinstance(payload, bytes) else memoryview(payload).tobytes()
    except TypeError:
        raise InputError(
            f"need bytes, such as a capsule's .data; got {type(payload).__name__}"
        ) from None
    plan = planning.plan(
        len(payload), code=code, loss=loss, target=target, packet_size=packet_size, parity=parity
    )
    return Transfer(payload, plan)
