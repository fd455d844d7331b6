"""The seconds that .wbk takes at 3.5 bits on every core, after a calibration on a few windows."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from record import save

from workbench import models, weights


def seconds(work, *arguments, **options) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def decode(path: Path) -> None:
    file = weights.wbk.read(path)
    for name in file.tensors:
        file.tensor(name)


rows = []
for model, source in (
    ("bundled", models.sample_model()),
    ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
):
    calibration = weights.calibrate(source, "*", windows=1, sensitivity=True)
    encoder = weights.wbk.Encoder(source, calibration=calibration)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "a.wbk")
        restore = [sys.executable, "-m", "workbench", "restore", file, Path(scratch, "restored")]
        rows.append((model, "encoding", seconds(encoder.write, file, bits=3.5)))
        rows.append((model, "decoding", seconds(decode, file)))
        rows.append((model, "restore", seconds(subprocess.check_call, restore)))
save(pd.DataFrame(rows, columns=["model", "work", "seconds"]), "wbk-speed")
