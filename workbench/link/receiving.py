"""From packets, in any order and any state, to the exact payload or an error."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.link import packet
from workbench.link.codes import CODES
from workbench.link.packet import Layout
from workbench.link.reed_solomon import Bodies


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
