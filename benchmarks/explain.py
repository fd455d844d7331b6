"""The time and memory of `workbench explain`: a first run, and then a second in its folder."""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd
from record import add, peak

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("files", nargs="*", type=Path, help="made from the model")
parser.add_argument("--memory")
parser.add_argument("--out", type=Path, help="a new folder to keep the page in")
arguments = parser.parse_args()


def timed(work: str, *words: object) -> dict:
    started = time.perf_counter()
    held = peak(*words, *["--memory", arguments.memory] * bool(arguments.memory))
    about = {"model": arguments.model, "files": len(arguments.files), "work": work}
    seconds = time.perf_counter() - started
    return about | {"memory": arguments.memory or "default", "seconds": seconds} | held


with tempfile.TemporaryDirectory() as scratch:
    words = "explain", arguments.model, *arguments.files, "--out", arguments.out or scratch
    rows = [timed("explain", *words), timed("explain again", *words)]
add(pd.DataFrame(rows), "explain", ["model", "files", "work", "memory"])
