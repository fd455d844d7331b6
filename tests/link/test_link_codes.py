"""Codes, theory, channels and airtime, against zfec, enumeration and published values."""

import itertools
import math

import numpy as np
import pytest
import zfec
from builders import needs_raptorq

from workbench import InputError, WorkbenchWarning, link
from workbench.link import reed_solomon

NUMBERED = [index.to_bytes(4) for index in range(100_000)]


def numbers(packets):
    return np.array([int.from_bytes(data) for data in packets])


@pytest.mark.parametrize(("data", "total"), [(1, 256), (2, 3), (27, 40), (216, 256), (255, 256)])
def test_reed_solomon_writes_zfecs_bytes_and_reads_them(data, total):
    rng = np.random.default_rng(data)
    rows = rng.integers(256, size=(data, 601), dtype=np.uint8)
    theirs = np.array([list(row) for row in zfec.Encoder(data, total).encode([*map(bytes, rows)])])
    ours = reed_solomon.interpolate(np.arange(data), rows, np.arange(data, total))
    assert np.array_equal(ours, theirs[data:])
    known, lost = np.split(rng.permutation(total), [data])
    assert np.array_equal(
        reed_solomon.interpolate(known, theirs[known].astype("u1"), lost), theirs[lost]
    )


@needs_raptorq
def test_raptorq_parity_is_what_the_library_sends():
    import raptorq

    transfer = link.split(bytes(range(250)) * 8, code="raptorq", packet_size=72, parity=5)
    bodies = [data[5:-3] for data in transfer]
    encoder = raptorq.Encoder.with_defaults(b"".join(bodies[:-5]), 64)
    assert bodies == [data[4:] for data in encoder.get_encoded_packets(5)]


@pytest.mark.parametrize(("code", "parity"), [("xor", 0), ("xor", 1), ("xor", 3), ("rs", 3)])
def test_theory_equals_decoding_every_pattern_of_loss(code, parity):
    transfer, loss, chance = link.split(bytes(60), code=code, packet_size=19, parity=parity), 0.2, 0
    for fates in itertools.product([False, True], repeat=len(transfer)):
        receiver = link.Receiver()
        if 0 in [receiver.add(data) for data in itertools.compress(transfer, fates)]:
            assert receiver.payload() == bytes(60)
            chance += math.prod(1 - loss if arrived else loss for arrived in fates)
    plan = transfer.plan
    assert link.recovery_probability(plan.data, plan.total, loss, code) == pytest.approx(chance)


def test_the_published_figures_for_27_packets():
    losses = (0.01, 0.05, 0.1, 0.2)
    chances = [round(100 * link.recovery_probability(27, 28, loss, "xor"), 1) for loss in losses]
    assert chances == [96.8, 58.8, 21.5, 1.5]  # the last is 6.4 · 0.8²⁷
    assert [link.plan(6600, loss=loss).total for loss in losses] == [29, 32, 35, 42]


@pytest.mark.parametrize(
    ("code", "loss"), [("xor", 0.001), ("rs", 0), ("rs", 0.1), ("rs", 0.6), ("raptorq", 0.3)]
)
@pytest.mark.parametrize("nbytes", [0, 5000, 53_000, 140_000])
def test_no_smaller_plan_reaches_the_target(nbytes, code, loss):
    plan = link.plan(nbytes, code=code, loss=loss)
    fewer = [
        link.recovery_probability(plan.data, n, loss, code) for n in range(plan.data, plan.total)
    ]
    assert max(fewer, default=0) < 0.99 <= plan.probability


def test_140_kb_at_10_percent_loss_costs_under_1_3_times_its_size():
    transfer = link.split(bytes(140_000))
    assert sum(map(len, transfer)) == transfer.plan.nbytes <= 1.3 * 140_000


def test_xor_says_when_it_cannot_reach_the_target():
    with pytest.warns(WorkbenchWarning, match="xor cannot reach 99 %.*use the rs code"):
        assert link.plan(5000, code="xor").probability < 0.99


@pytest.mark.parametrize(
    ("code", "parity"), [("xor", 280), ("rs", 40), pytest.param("raptorq", 35, marks=needs_raptorq)]
)
def test_simulation_agrees_with_theory(code, parity):
    transfer = link.split(bytes(3000), code=code, packet_size=20, parity=parity)
    row = link.recovery_table(transfer, [0.05 if code == "xor" else 0.1], trials=300).iloc[0]
    assert 0.2 < row.theory < 0.9 and row.low < row.simulated < row.high
    assert abs(row.simulated - row.theory) < 3 * math.sqrt(0.25 / 300)


def test_interleaving_beats_bursts():
    transfer, bursts = link.split(bytes(20_000), packet_size=24, loss=0.15), link.Bursts(0.1, 20)
    spread, in_turn = (
        link.simulate(transfer, bursts, trials=60, interleave=i) for i in (True, False)
    )
    assert spread.interval[0] > in_turn.interval[1]


def test_channels_have_the_statistics_they_are_given():
    assert len(link.transmit(NUMBERED, link.Loss(0.1))) == pytest.approx(90_000, abs=400)
    assert len(link.transmit(NUMBERED, link.Duplicates(0.1))) == pytest.approx(110_000, abs=400)
    gaps = np.diff(numbers(link.transmit(NUMBERED, link.Bursts(0.1, 8)))) - 1
    assert (gaps.sum(), gaps[gaps > 0].mean()) == pytest.approx((10_000, 8), rel=0.1)
    leaky = link.Bursts(0.2, 8, good_loss=0.1, bad_loss=0.6)
    assert len(link.transmit(NUMBERED, leaky)) == pytest.approx(80_000, abs=1000)
    flipped = numbers(link.transmit(NUMBERED, link.BitFlips(0.001))) ^ np.arange(100_000)
    assert np.bitwise_count(flipped).sum() == pytest.approx(3200, abs=200)
    order = numbers(link.transmit(NUMBERED, link.Reorder(3)))
    assert abs(order - np.arange(100_000)).max() == 3 and len(set(order)) == 100_000


def test_a_seed_fixes_every_channel():
    channels = (
        link.Loss(0.1),
        link.Bursts(0.1),
        link.BitFlips(0.01),
        link.Duplicates(0.1),
        link.Reorder(),
    )
    first, again, other = (link.transmit(NUMBERED[:500], *channels, seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert link.transmit([], *channels) == []


def test_time_on_air_matches_the_published_values():
    cases = [(38, 7), (38, 9), (38, 12), (255, 7), (255, 12)]
    times = [1000 * link.time_on_air(*case) for case in cases]
    assert times == pytest.approx([82.176, 267.264, 1974.272, 399.616, 9019.392])


def test_regional_limits_and_the_duty_cycle():
    assert [link.payload_limit("EU868", sf) for sf in range(7, 13)] == [242, 242, 115, 51, 51, 51]
    assert link.payload_limit("EU868", 8, repeater=True) == 222
    for sf in range(7, 11):  # each limit is the most that fits in 400 ms
        frame = link.payload_limit("US915", sf) + 13
        assert link.time_on_air(frame, sf) <= 0.4
        assert frame == 255 or link.time_on_air(frame + 1, sf) > 0.4
    time = link.airtime(10_000, "EU868", 7)
    assert (time.on_air, time.elapsed) == pytest.approx(
        np.array([0.399616, 39.9616]) * time.plan.total
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: link.plan(10, loss=10), "such as 0.1 for 10 %"),
        (lambda: link.plan(10, loss=math.nan), "loss must be"),
        (lambda: link.plan(10, target=1), "target must be"),
        (lambda: link.plan(10, packet_size=7), "at least 8"),
        (lambda: link.plan(10, packet_size=70_000), "65,535"),
        (lambda: link.plan(10**12), "use larger packets"),
        (lambda: link.plan(10, code="xor", parity=2), "1 to 2 packets, not 3"),
        (lambda: link.airtime(140_000, "US915", 10), "use larger packets"),
        (lambda: link.payload_limit("US915", 12), "sf in US915 must be one of 7, 8, 9, 10"),
        (lambda: link.Bursts(0.9, 2), "length must be at least 9"),
        (lambda: link.transmit([], 0.1), "need a Channel"),
    ],
)
def test_impossible_settings_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
