"""With no text given, is it better to calibrate on the default texts or on the model's own?"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import torch
from record import save
from scoring import Scorer

from workbench import models, step35, weights

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
arguments = parser.parse_args()
model, graph = models.load_model(arguments.model), step35.load(arguments.model)
ids = graph.generate(torch.full((32, 1), model.tokenizer.eos_token_id), 260, temperature=1.0)
sampled = models.Text("sampled", "\n".join(model.tokenizer.batch_decode(ids)))
scorer, rows = Scorer(model, arguments.wikitext), []
for label, options in {
    "default texts": {"calibration": None},
    "sampled by the model": {"calibration": sampled},
    "data-free": {"data_free": True},
}.items():
    if "calibration" in options:
        text = options["calibration"]
        options["calibration"] = weights.calibrate(
            model, "*", text=text, windows=16 if text else 8, sensitivity=True
        )
    with tempfile.TemporaryDirectory() as scratch:
        file = weights.wbk.compress(arguments.model, Path(scratch, "a.wbk"), bits=3.5, **options)
        head = {"calibration": label, "bytes": file.nbytes}
        rows += [head | row for row in scorer(models.load_model(file))]
save(pd.DataFrame(rows), "calibration-text")
