"""What rounding its block matrices does inside Granite 3.1 1B, a production mixture of experts."""

import argparse

import pandas as pd
from record import save

from workbench import models, step35, weights

argparse.ArgumentParser(description=__doc__).parse_args()
original = models.load_model(step35.load("ibm-granite/granite-3.1-1b-a400m-instruct"))
rows, layers = [], []
for bits in (3, 4, 6):
    rounded = weights.what_if(original, weights.Rounding(bits))
    drift = step35.drift(
        rounded.model, original, text=models.default_texts()[:2], window=256, windows=2
    )
    rows.append({"bits_per_weight": rounded.bits_per_weight, **drift.row()})
    layers.append(drift.layers.assign(bits_per_weight=rounded.bits_per_weight))
    del rounded
protocol = "rounding in groups of 32; 2 x 256 tokens each of the default prose and code"
save(pd.DataFrame(rows).assign(protocol=protocol), "granite-drift")
save(pd.concat(layers), "granite-drift-layers")
