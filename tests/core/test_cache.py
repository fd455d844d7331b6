"""The cache's checksums and limit, and the hashes that its keys are made of."""

import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from workbench import InputError
from workbench.core.cache import KINDS, DiskCache
from workbench.core.digest import digest

CELL = """
import numpy as np
from dataclasses import dataclass
from workbench import weights
from workbench.weights import factorize
import torch
from torch.nn.modules.utils import _ntuple

LEVELS, TABLE, repeated = 7, np.arange(4), _ntuple(2)  # the last is a library's closure

@torch.no_grad()
def step_of(weight):
    return abs(weight).max() / LEVELS, repeated(factorize(weight))

class Base(weights.Codec):
    spread = 1
    def decode(self, data, shape):
        return np.frombuffer(data, "f4").reshape(shape)

@dataclass
class Mine(Base):
    share: float = 0.5
    def encode(self, matrix, *, shift=0):
        steps = [step_of(row) for row in matrix.weight]
        return np.floor(matrix.weight * self.scale + TABLE[shift]).tobytes()
    @property
    def scale(self):
        return self.half(self.spread * self.share)
    @staticmethod
    def half(value):
        return value / 2

codec = Mine()
"""


def digest_of(cell):
    exec(cell, names := {"__name__": "__main__"})
    return digest(names["codec"])


@pytest.mark.parametrize(
    "edit",
    [
        ("np.floor", "np.ceil"),
        ("= 7,", "= 8,"),
        ("arange(4)", "arange(5)"),
        (".max()", ".mean()"),
        ("spread = 1", "spread = 2"),
        ('"f4"', '"f2"'),
        ("shift=0", "shift=1"),
        ("self.spread *", "self.spread +"),
        ("value / 2", "value / 3"),
        ("Mine()", "Mine(0.25)"),
        ("_ntuple(2)", "_ntuple(3)"),
    ],
    ids="→".join,
)
def test_any_edit_of_a_codecs_cell_changes_its_hash(edit):
    assert edit[0] in CELL and digest_of(CELL.replace(*edit)) != digest_of(CELL)


def test_a_comment_another_global_or_another_process_does_not():
    assert digest_of(f"# a comment\nweight = 3\n{CELL}") == digest_of(CELL)
    script = f"{CELL}\nfrom workbench.core.digest import digest\nprint(digest(codec))"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True) == f"{digest_of(CELL)}\n"
    )


def test_values_are_hashed_by_content():
    def closure(value):
        return lambda: value

    ones, locks = torch.ones(2, 3), [threading.Lock(), threading.Lock()]
    values = [1, 1.0, "1", b"1", True, None, [1], [[1]], [1, 1], {1: 1}, *locks, closure(1)]
    values += [closure(2), ones, ones.T, ones.double(), ones * 2, np.ones(2000), np.ones(2001)]
    values += [np.random.default_rng(0), np.random.default_rng(1)]
    assert len(set(map(digest, values))) == len(values)
    assert digest(ones.T, {"a", "b"}, closure(1)) == digest(
        torch.ones(3, 2), {"b", "a"}, closure(1)
    )


def test_a_damaged_cut_or_swapped_entry_is_made_again(tmp_path):
    cache, luck = DiskCache(tmp_path), random.Random(0)
    cache.write("costs/other", b"other")
    for _ in range(50):
        cache.write("costs/a", data := luck.randbytes(luck.randrange(40)))
        assert cache.once("costs/a", lambda: pytest.fail("it was whole")) == data
        flipped = bytearray(whole := (tmp_path / "costs/a").read_bytes())
        flipped[luck.randrange(len(whole))] ^= 1 << luck.randrange(8)
        for damaged in (flipped, whole[:-1], b"", (tmp_path / "costs/other").read_bytes()):
            (tmp_path / "costs/a").write_bytes(damaged)
            assert cache.once("costs/a", lambda: b"again") == b"again" == cache.read("costs/a")


def test_a_full_cache_drops_what_is_cheapest_and_longest_unused_and_nothing_foreign(tmp_path):
    cache, (a, b) = DiskCache(tmp_path, 10_500), map(digest, "ab")
    for kind in KINDS:
        for age, name in enumerate((a, b)):
            cache.write(f"{kind}/{name}", bytes(996))
            os.utime(tmp_path / kind / name, (age, age))
    (tmp_path / "activations/mine.txt").touch()
    cache.read(f"matrices/{a}")
    cache.write(f"costs/{digest('new')}", bytes(2000))
    left = {f"{path.parent.name}/{path.name}" for path in tmp_path.glob("*/*")}
    assert cache.used - left == {f"activations/{a}", f"activations/{b}", f"matrices/{b}"}
    for number in range(30):
        cache.write(f"calibration/{digest(number)}", bytes(700 * number))
        assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 10_500
    assert cache.read(f"results/{a}") == cache.read(f"results/{b}") == bytes(996)
    assert (tmp_path / "activations/mine.txt").exists()
    with pytest.raises(InputError, match="raise `disk`"):
        cache.reserve(11_000)
