"""From a payload to packets; and from those, in any order and state, to the payload or an error."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from typing import overload

import numpy as np

from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.link import packet, planning
from workbench.link.codes import CODES
from workbench.link.packet import Layout
from workbench.link.planning import Plan
from workbench.link.reed_solomon import Bodies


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


class IncompleteTransfer(InputError):
    """At least `needed` more packets must arrive; None if not one good packet has."""

    def __init__(self, message: str, needed: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed


class Assembly:
    """One transfer's packets. It holds only what has arrived, whatever size a header claims."""

    def __init__(self, layout: Layout, transfer: bytes) -> None:
        self.layout, self.id, self.needed = layout, transfer.hex(), layout.data
        self.seen: set[int] = set()
        self.solved: dict[int, Bodies] = {}
        self._waiting: dict[int, dict[int, bytes]] = {}

    def add(self, index: int, body: bytes) -> None:
        position, block = divmod(index, self.layout.blocks)
        if block not in self.solved:
            bodies, data = self._waiting.setdefault(block, {}), self.layout.data_in(block)
            bodies[position] = body
            # RaptorQ can fail with just enough packets; the block then still needs one.
            if len(bodies) < data or self._solve(block, bodies, data):
                self.needed -= 1
        self.seen.add(index)

    def _solve(self, block: int, bodies: dict[int, bytes], data: int) -> bool:
        known = np.fromiter(bodies, np.int64)
        rows = np.frombuffer(b"".join(bodies.values()), np.uint8).reshape(len(known), -1)
        solved = np.empty((data, self.layout.body_size), np.uint8)
        solved[known[known < data]] = rows[known < data]
        if lost := [position for position in range(data) if position not in bodies]:
            repaired = CODES[self.layout.code].repair(known, rows, np.array(lost), data)
            if repaired is None:
                return False
            solved[lost] = repaired
        self.solved[block] = solved
        del self._waiting[block]
        return True

    def payload(self) -> bytes:
        layout = self.layout
        rows = np.empty((layout.data, layout.body_size), np.uint8)
        for block, solved in self.solved.items():
            rows[block :: layout.blocks] = solved
        stream = rows.reshape(-1)
        marked, digest = stream[: -packet.HASH_BYTES], stream[-packet.HASH_BYTES :].tobytes()
        tail = marked[-layout.body_size :].tobytes()
        padding = len(tail) - tail.rfind(packet.END_MARK)
        payload = marked[:-padding].tobytes()
        if packet.digest(payload) != digest:
            raise InputError(
                f"transfer {self.id} fails its hash: a bad packet passed its checksum, or two "
                "transfers share an id; send it again"
            )
        return payload

    def __str__(self) -> str:
        state = f"needs at least {self.needed:,} more" if self.needed else "is complete"
        held = f"{len(self.seen):,} of {self.layout.total:,} packets"
        return f"transfer {self.id} has {held} and {state}"


class Receiver:
    """Takes packets one at a time. `ignored` counts the useless ones by reason.

    It follows the transfer with this hexadecimal id or, with none given, the one with most packets.
    """

    def __init__(self, transfer: str | None = None) -> None:
        self.ignored: Counter[str] = Counter()
        self._wanted = transfer and transfer.lower()
        self._assemblies: dict[tuple[Layout, bytes], Assembly] = {}
        self._leader: Assembly | None = None
        # One payload may be sent again in another layout: the sending nearest its end counts.
        self._counts: Counter[str] = Counter()
        self._nearest: dict[str, Assembly] = {}

    def add(self, data: bytes) -> int | None:
        """Take one packet, and return `needed`. A bad packet is counted, and raises nothing."""
        try:
            layout, transfer, index, body = packet.parse(bytes(data))
        except InputError as reason:
            self.ignored[str(reason)] += 1
            return self.needed
        if self._wanted and transfer.hex() != self._wanted:
            self.ignored["of another transfer"] += 1
            return self.needed
        assembly = self._assemblies.get((layout, transfer))
        if assembly is None:
            assembly = self._assemblies[layout, transfer] = Assembly(layout, transfer)
        if index in assembly.seen:
            self.ignored["repeated"] += 1
            return self.needed
        assembly.add(index, body)
        name = assembly.id
        self._counts[name] += 1
        if assembly.needed < self._nearest.setdefault(name, assembly).needed:
            self._nearest[name] = assembly
        leading = name if self._leader is None else self._leader.id
        self._leader = self._nearest[max(leading, name, key=self._counts.__getitem__)]
        return self.needed

    @property
    def needed(self) -> int | None:
        """The fewest further packets that could complete it; None before the first good one."""
        return None if self._leader is None else self._leader.needed

    @property
    def packets(self) -> int:
        """How many different packets of the transfer have arrived."""
        return 0 if self._leader is None else len(self._leader.seen)

    def payload(self) -> bytes:
        """Return the payload, checked against its hash."""
        leader = self._leader
        if leader is None:
            raise IncompleteTransfer(repr(self))
        # A complete stranger is never passed off as the transfer that was meant.
        rivals = [a for a in self._assemblies.values() if not a.needed and a.id != leader.id]
        if rivals:
            message = f"{self!r}; but {rivals[0]}: name the transfer you want"
            raise (
                IncompleteTransfer(message, leader.needed) if leader.needed else InputError(message)
            )
        if leader.needed:
            raise IncompleteTransfer(repr(self), leader.needed)
        return leader.payload()

    def __repr__(self) -> str:
        own = self._counts[self._leader.id] if self._leader else 0
        others = {"of another transfer": self._counts.total() - own}
        ignored = self.ignored + Counter(others | {"of another sending": own - self.packets})
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in ignored.items())
        state = str(self._leader or "no good packet has arrived")
        return f"{state} (ignored: {reasons})" if reasons else state


def join(packets: Iterable[bytes], transfer: str | None = None) -> bytes:
    """Rebuild the payload of these packets, or raise an error that says how many are needed."""
    receiver = Receiver(transfer)
    for data in progress(packets, "receiving"):
        receiver.add(data)
    return receiver.payload()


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
