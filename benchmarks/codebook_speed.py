"""The time to code one layer of GPT-2 in each IQ type, beside llama-quantize's own routine.

Ours includes the factoring of H. Both run on one thread; llama.cpp must be on PATH.
"""

import ctypes
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from record import race, save

from workbench import weights
from workbench.coding.ggml import FORMATS

MODEL = "openai-community/gpt2"
torch.set_num_threads(1)
ggml = ctypes.CDLL(Path(shutil.which("llama-quantize")).parents[1] / "lib/libggml-base.so")
calibration = weights.calibrate(MODEL, "h.6.*", windows=1)
matrices = [weights.load_matrix(MODEL, name, calibration) for name in calibration.inputs]


def ours(kind: str) -> None:
    for each in matrices:
        weights.SearchedGgml(kind).encode(weights.Matrix(each.weight, inputs=each.inputs))


def peer(kind: str) -> None:
    for each in matrices:
        imatrix = each.inputs.covariance.diagonal().float().contiguous().numpy()
        source, blocks = each.weight.numpy(), np.empty(each.shape, np.uint8)
        sizes = map(ctypes.c_int64, (0, *each.shape))
        number = FORMATS[kind].kind.value
        ggml.ggml_quantize_chunk(number, source.ctypes, blocks.ctypes, *sizes, imatrix.ctypes)


rows = []
for kind in (name for name, format in FORMATS.items() if format.step):
    ggml.ggml_quantize_init(FORMATS[kind].kind.value)
    weights.SearchedGgml(kind, "weights").encode(weights.Matrix(torch.ones(2, 256)))  # compiles
    rows.append(
        {"type": kind} | race(partial(ours, kind), partial(peer, kind), 5, time.process_time)
    )
save(pd.DataFrame(rows), "codebook-speed")
