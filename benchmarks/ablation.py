"""What each idea of .wbk buys: KL at equal bytes with each one off in turn.

One default calibration serves every file. They are scored on WikiText-2 and Python source.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from record import save
from scoring import Scorer

from workbench import models, weights
from workbench.weights import wbk

IDEAS = ("feedback", "column_steps", "sensitivity", "trellis", "low_rank")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder of WikiText-2")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--bits", type=float, default=3.5)
parser.add_argument("--calibration", type=Path, help="the default one, if it is saved already")
arguments = parser.parse_args()
source, rows = models.open_checkpoint(arguments.model), []
if arguments.calibration:
    calibration = weights.Calibration.load(arguments.calibration)
else:
    calibration = wbk.Encoder(source).engine.calibration
scorer = Scorer(models.load_model(source), arguments.wikitext)
with tempfile.TemporaryDirectory() as scratch:
    for idea in ("nothing", *IDEAS):
        settings = wbk.Settings(**{idea: False} if idea in IDEAS else {})
        options = {"bits": arguments.bits, "calibration": calibration, "settings": settings}
        file = wbk.compress(source, Path(scratch, "a.wbk"), **options)
        head = {"without": idea, "bytes": file.nbytes}
        rows += [head | row for row in scorer(models.load_model(file))]
save(pd.DataFrame(rows), f"ablation-{arguments.model.rpartition('/')[2].lower()}")
