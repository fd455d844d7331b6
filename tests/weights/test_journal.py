import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

from workbench import InputError, weights


@pytest.mark.parametrize("workers", [0, 2])
def test_a_journal_keeps_every_finished_row(workers, tmp_path):
    encoded, last_began, failing = [], threading.Event(), [True]

    class Counted(weights.Rounding):
        def encode(self, matrix):
            encoded.append(self.bits)
            if self.bits == 8:
                last_began.set()
            if failing and self.bits in (4, 8):
                # The other worker meanwhile finishes the rows that come after this one.
                assert not workers or last_began.wait(60)
                raise KeyboardInterrupt
            return super().encode(matrix)

    matrix, codecs = weights.Matrix(torch.randn(8, 32)), [Counted(bits) for bits in range(2, 9)]
    with ThreadPoolExecutor(2) as pool, pytest.raises(KeyboardInterrupt):
        weights.sweep(matrix, codecs, journal=tmp_path, executor=pool if workers else None)
    encoded.clear()
    failing.clear()
    resumed = weights.sweep(matrix, codecs, journal=tmp_path)
    assert encoded == ([4, 8] if workers else [4, 5, 6, 7, 8])
    pd.testing.assert_frame_equal(resumed, weights.sweep(matrix, codecs))
    (page,) = tmp_path.iterdir()
    page.write_text('{"label": 7}')
    with pytest.raises(InputError, match=f"{page.name}: is not a page of a journal"):
        weights.sweep(matrix, codecs, journal=tmp_path)
