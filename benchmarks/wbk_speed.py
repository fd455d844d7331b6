"""The time that .wbk takes, over that of a checkout of a release, taking turns on every core.

Each side calibrates on one window of each of its default texts, and decodes its own file.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from record import save

from workbench import models
from workbench.core.files import bundled

IN_ONE_PROCESS = """
import json, sys, time
from workbench import weights
from workbench.weights import wbk
source, path = sys.argv[1:]
calibration = weights.calibrate(source, "*", windows=1, sensitivity=True)
def timed(work):
    clock, used = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - used
def decode():
    file = wbk.read(path)
    for name in file.tensors:
        file.tensor(name)
encoder = wbk.Encoder(source, calibration=calibration)
encoding = timed(lambda: encoder.write(path, bits=3.5))
print(json.dumps({"encoding": encoding, "decoding": timed(decode)}))
"""


def python(code: Path, *options: object) -> tuple[str, tuple[float, float]]:
    clock, used = time.perf_counter(), sum(os.times()[2:4])
    command, environment = [sys.executable, *map(str, options)], os.environ | {"PYTHONPATH": "."}
    output = subprocess.check_output(command, cwd=code, env=environment, text=True)
    return output, (time.perf_counter() - clock, sum(os.times()[2:4]) - used)


def measure(code: Path, source: object, scratch: Path) -> dict:
    file, folder = scratch / "a.wbk", scratch / "restored"
    found = json.loads(python(code, "-c", IN_ONE_PROCESS, source, file)[0])
    found["restore"] = python(code, "-m", "workbench", "restore", file, folder)[1]
    shutil.rmtree(folder)
    return found


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("release", type=Path, help="a checkout of release 0.1.0")
arguments, rows = parser.parse_args(), []
for name, source in (
    ("bundled", models.sample_model()),
    ("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M"),
):
    with tempfile.TemporaryDirectory() as temporary:
        ours, theirs = (measure(c, source, Path(temporary)) for c in (bundled(), arguments.release))
    for work, (seconds, cpu) in ours.items():
        head = {"model": name, "work": work, "ours_s": seconds, "release_s": theirs[work][0]}
        rows.append(head | {"ratio": seconds / theirs[work][0], "cpu_ratio": cpu / theirs[work][1]})
save(pd.DataFrame(rows), "wbk-speed")
