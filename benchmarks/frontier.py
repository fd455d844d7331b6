"""KL against bytes for a whole model as .wbk, beside the same from a checkout of a release.

Both calibrate on 32 windows of wiki.valid.raw, and are scored on 8 of wiki.test.raw and 4 of Python
source. Files that the cache folder already holds are not made again.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from record import save
from scoring import Scorer

from workbench import models
from workbench.core.files import bundled

WRITE = """
import sys
from workbench.weights import wbk
model, text, *wanted = sys.argv[1:]
encoder = wbk.Encoder(model, calibration=text)
for bits, path in zip(wanted[::2], wanted[1::2]):
    encoder.write(path, bits=float(bits))
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder of WikiText-2")
parser.add_argument("cache", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--bits", type=float, nargs="+", default=[2.75, 3.5])
parser.add_argument("--release", type=Path, help="a checkout of release 0.1.0")
arguments = parser.parse_args()
label, files = arguments.model.rpartition("/")[2].lower(), {}
arguments.cache.mkdir(parents=True, exist_ok=True)
for method, name, code in (".wbk", "this", bundled()), (".wbk 1", "release", arguments.release):
    if code:
        paths = {b: arguments.cache.resolve() / f"{label}-{name}-{b:g}.wbk" for b in arguments.bits}
        if missing := [
            str(item) for pair in paths.items() if not pair[1].exists() for item in pair
        ]:
            text = (arguments.wikitext / "wiki.valid.raw").resolve()
            command = [sys.executable, "-c", WRITE, arguments.model, text, *missing]
            subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": "."}, check=True)
        files |= {(method, bits): path for bits, path in paths.items()}

model = models.load_model(arguments.model)
scorer, rows = Scorer(model, arguments.wikitext), []
for (method, bits), path in files.items():
    nbytes = path.stat().st_size
    head = {"scope": "whole", "method": method, "setting": f"{bits:g} bits", "bytes": nbytes}
    head["bits_per_weight"] = 8 * nbytes / model.parameters
    rows += [head | row for row in scorer(models.load_model(path))]
save(pd.DataFrame(rows), f"frontier-{label}")
