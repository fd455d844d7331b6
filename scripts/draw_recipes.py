"""Draw docs/recipes.png from the stored results of benchmarks/recipes.py."""

import matplotlib.pyplot as plt
import pandas as pd

from workbench import plots, results
from workbench.core.files import bundled

names = {"smollm2-135m": "SmolLM2", "pythia-160m": "Pythia", "sample-model": "the bundled model"}
table = pd.concat(results.load(f"recipes-{key}").assign(model=names[key]) for key in names)
table = table[table["group"].isin(["varied", "uniform"])]
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
plots.prediction_check(table, ax=left).set_title("on text like the calibration's")
plots.prediction_check(table, "kl_wiki", ax=right).set_title("on WikiText")
figure.savefig(bundled("docs", "recipes.png"), dpi=90)
