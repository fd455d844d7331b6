"""Reed-Solomon's speed beside zfec, its growth with size, and the planner beside simulation."""

import argparse
import random

import numpy as np
import pandas as pd
import zfec
from record import race, save

from workbench import link
from workbench.link import reed_solomon


def against_zfec(payload: bytes) -> list[dict[str, object]]:
    """Both get the same blocks, as planned for 10 % loss, and lose the same packets."""
    transfer, rng = link.split(payload), np.random.default_rng(0)
    plan, blocks = transfer.plan, []
    for block in range(plan.blocks):
        k, n = plan.data_in(block), plan.total_in(block)
        rows = rng.integers(256, size=(k, plan.body_size), dtype=np.uint8)
        rows = np.vstack([rows, reed_solomon.interpolate(np.arange(k), rows, np.arange(k, n))])
        known = np.sort(rng.permutation(n)[n // 10 :])[:k]
        blocks.append((k, n, rows, [*map(bytes, rows)], known, np.setdiff1d(np.arange(k), known)))
    # zfec may reuse its matrices, which favours it.
    coders = {(k, n): (zfec.Encoder(k, n), zfec.Decoder(k, n)) for k, n, *_ in blocks}

    def encode():
        return [
            reed_solomon.interpolate(np.arange(k), r[:k], np.arange(k, n)) for k, n, r, *_ in blocks
        ]

    def decode():
        return [
            reed_solomon.interpolate(known, r[known], lost) for _, _, r, _, known, lost in blocks
        ]

    def zfec_encode():
        return [coders[k, n][0].encode(listed[:k]) for k, n, _, listed, *_ in blocks]

    def zfec_decode():
        return [
            coders[k, n][1].decode([listed[at] for at in known], known.tolist())
            for k, n, _, listed, known, _ in blocks
        ]

    arrived = link.transmit(transfer, link.Loss(0.1))
    assert link.join(arrived) == payload
    tasks = {
        "encode 1 MB": (encode, zfec_encode),
        "decode 1 MB": (decode, zfec_decode),
        "split 1 MB: planning, hash and headers too": (lambda: [*link.split(payload)], zfec_encode),
        "join 1 MB: checksums and hash too": (lambda: link.join(arrived), zfec_decode),
    }
    return [{"task": task, "target": 3.0} | race(*pair) for task, pair in tasks.items()]


def send(payload: bytes, **options: object) -> None:
    assert link.join(link.transmit(link.split(payload, **options), link.Loss(0.1))) == payload


def planned(code: str, trials: int = 2000) -> dict[str, object]:
    transfer = link.split(PAYLOAD[:140_000], code=code)
    plan, result = transfer.plan, link.simulate(transfer, link.Loss(0.1), trials=trials)
    row = {
        "code": code,
        "packets": plan.total,
        "expansion": plan.expansion,
        "theory": plan.probability,
    }
    return (
        row
        | {"simulated": result.rate, "trials": trials}
        | dict(zip(("low", "high"), result.interval, strict=True))
    )


argparse.ArgumentParser(description=__doc__).parse_args()
PAYLOAD = random.Random(0).randbytes(100_000_000)
growth = race(lambda: send(PAYLOAD[:60_000_000]), lambda: send(PAYLOAD[:6_000_000]), rounds=3)
rows = [
    *against_zfec(PAYLOAD[:1_000_000]),
    {"task": "send 60 MB, over 6 MB", "target": 10} | growth,
]
save(pd.DataFrame(rows), "packet-speed")
save(pd.DataFrame(map(planned, ["rs", "raptorq"])), "packet-plans")
send(PAYLOAD, packet_size=51)
print("100 MB arrived in packets of 51 bytes, at 10 % loss")
