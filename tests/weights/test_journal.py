import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

from workbench import weights
from workbench.weights import Awq, Corrected, LowRank, Rounding


@pytest.mark.parametrize("workers", [0, 2])
def test_a_journal_keeps_every_finished_row(workers, tmp_path, monkeypatch):
    encoded, last_began, failing = [], threading.Event(), [True]
    encode = weights.Rounding.encode

    def counted(codec, matrix):
        encoded.append(codec.bits)
        if codec.bits == 8:
            last_began.set()
        if failing and codec.bits in (4, 8):
            # The other worker meanwhile finishes the rows that come after this one.
            assert not workers or last_began.wait(60)
            raise KeyboardInterrupt
        return encode(codec, matrix)

    monkeypatch.setattr(weights.Rounding, "encode", counted)
    matrix, codecs = weights.Matrix(torch.randn(8, 32)), [*map(weights.Rounding, range(2, 9))]
    with ThreadPoolExecutor(2) as pool, pytest.raises(KeyboardInterrupt):
        weights.sweep(matrix, codecs, journal=tmp_path, executor=pool if workers else None)
    encoded.clear()
    failing.clear()
    resumed = weights.sweep(matrix, codecs, journal=tmp_path)
    assert encoded == ([4, 8] if workers else [4, 5, 6, 7, 8])
    pd.testing.assert_frame_equal(resumed, weights.sweep(matrix, codecs))
    encoded.clear()
    next(tmp_path.glob("*/*")).write_text('{"label": 7}')
    pd.testing.assert_frame_equal(resumed, weights.sweep(matrix, codecs, journal=tmp_path))
    assert len(encoded) == 1


class Halved(Rounding):
    def encode(self, matrix):
        return super().encode(weights.Matrix(matrix.weight / 2))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Rounding(4), Halved(4)),
        (Awq(Corrected(Rounding(4), LowRank(8))), Corrected(Awq(Rounding(4)), LowRank(8))),
    ],
)
def test_codecs_with_one_label_share_no_row(first, second, tmp_path):
    inputs = weights.InputStats.of(torch.randn(500, 64) * torch.randn(64).exp())
    matrix = weights.Matrix(torch.randn(64, 64), inputs=inputs)
    before = weights.sweep(matrix, first, journal=tmp_path).weight_error[0]
    after = weights.sweep(matrix, second, journal=tmp_path).weight_error[0]
    assert first.label == second.label
    assert after == weights.sweep(matrix, second).weight_error[0] != before
