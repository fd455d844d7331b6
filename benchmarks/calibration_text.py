"""With no text given, is it better to calibrate on the default texts, the model's own, or both?"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from record import save
from scoring import Scorer

from workbench import models, weights
from workbench.models.sampling import sampled_text
from workbench.weights.settings import DEFAULTS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
arguments = parser.parse_args()
model = models.load_model(arguments.model)
scorer, rows = Scorer(model, arguments.wikitext), []
for label, options in {
    "both (the default)": dict,
    "default texts": lambda: {"calibration": models.default_texts("calibration")},
    "sampled by the model": lambda: {
        "calibration": sampled_text(model, DEFAULTS.calibration_tokens)
    },
    "data-free": lambda: {"data_free": True},
}.items():
    with tempfile.TemporaryDirectory() as scratch:
        file = weights.wbk.compress(arguments.model, Path(scratch, "a.wbk"), bits=3.5, **options())
        head = {"calibration": label, "bytes": file.nbytes}
        rows += [head | row for row in scorer(models.load_model(file))]
    print(label, [row["kl"] for row in rows[-2:]], flush=True)
save(pd.DataFrame(rows), "calibration-text")
