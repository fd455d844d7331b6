import itertools
import struct

import constriction
import numpy as np
import pytest
import torch

from workbench.coding import ans, entropy, tables, trellis


def is_allowed(paths):
    """Whether Ungerboeck's parity check, 45 and 10 in octal, holds along each row of levels."""
    low, second = (np.pad(bits, [(0, 0), (5, 0)]).T for bits in (paths & 1, paths >> 1 & 1))
    return ~(low[5:] ^ low[3:-2] ^ low[:-5] ^ second[2:-3]).any(0)


def test_the_search_finds_what_trying_every_path_finds():
    targets = np.random.default_rng(0).normal(size=(40, 9)).astype("f4") * 3
    every = np.array(list(itertools.product(range(4), repeat=9)))
    allowed = every[is_allowed(every)]
    misses = (targets[:, None] - allowed + 2) % 4 - 2
    levels = trellis.search(targets, np.zeros(9, bool))
    assert len(allowed) == 2**9 and is_allowed(levels).all()
    least = np.square(misses).sum(2).min(1)
    np.testing.assert_allclose(np.square(levels - targets).sum(1), least, rtol=1e-4)


def test_any_levels_come_back_exactly():
    rng = np.random.default_rng(0)
    shapes = [*rng.integers(1, 70, (60, 2)).tolist(), (trellis.RUN + 77, 67), (3, 30_000)]
    for shape in map(tuple, shapes):
        spread = np.outer(*(np.exp(rng.normal(size=n)) for n in shape)) * 10 ** rng.uniform(-2, 3)
        targets = (rng.standard_t(2, shape) * spread).clip(-32763, 32763)
        resting = rng.random(shape[0]) < rng.choice([0, 0.3, 1])
        levels = trellis.search(targets.T.astype("f4", "C"), resting).T
        assert not (levels[resting] & 1).any() and np.abs(levels - targets).max() <= 2
        grid = entropy.Grid(levels, 0.5, *(rng.integers(-60, 60, n) for n in shape), resting)
        back = entropy.unpack(entropy.pack(grid), shape)
        assert np.array_equal(back.levels, levels) and torch.equal(back.values(), grid.values())


@pytest.mark.parametrize("width", [0, 60, 130, 255])
def test_tables_are_students_t(width):
    shares, lengths = tables.shares(np.array([[width, 3 << 4 | 12]], np.uint8))
    w = (1 + width % 6 / 6) * 2.0 ** (width // 6 - 10)
    for found in np.split(shares, lengths[:1]):
        curve = (w + np.arange(1 - len(found), len(found), 2.0) ** 2) ** -4
        assert found.sum() == 2**24 and found.min() >= 1
        assert np.abs(found / 2**24 - curve / curve.sum()).sum() < 2e-3


def test_the_stream_is_constrictions_ans():
    rng = np.random.default_rng(0)
    for spread in (0.4, 3, 25):
        rows = np.rint(rng.normal(size=500) * spread).astype(int)
        levels = 2 * rng.integers(-9, 9, (500, 2))
        data = entropy.pack(entropy.Grid(levels, 1.0, rows, rows[:2], np.ones(500, bool)))
        _, centre, *_, count = struct.unpack_from("<f4hH", data)
        shares, (even, _) = tables.shares(np.frombuffer(data[14:16], np.uint8)[None].copy())
        # It adds one to each share; so these are multiplied by exactly one.
        odds = constriction.stream.model.Categorical(shares[:even] - 1.0, perfect=False)
        words = np.frombuffer(data[22 + 2 * count :], "<u4").copy()
        found = constriction.stream.stack.AnsCoder(words).decode(odds, 500)
        assert np.array_equal(found - even // 2 + centre, rows)


def test_version_1_streams_are_read_out_to_their_largest_levels():
    odds = entropy._model_v1(bytes([90, 15]))
    levels = np.array([0, 32767, -32767, 5, -20000], "i4")
    coder, shares = constriction.stream.stack.AnsCoder(), np.diff(odds.starts) - 1.0
    coder.encode_reverse(
        levels + 32767, constriction.stream.model.Categorical(shares, perfect=False)
    )
    stack = ans.Stack(paired=False, data=coder.get_compressed().tobytes())
    classes = np.zeros(1, np.int32), np.zeros(5, np.int32)
    found = stack.pop(np.empty((1, 5), np.int32), *classes, np.ones(1, bool), odds)
    assert np.array_equal(found[0], 2 * levels) and stack.is_empty
