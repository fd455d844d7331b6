"""Draw the README's picture from the stored results: python scripts/draw_headline.py"""

import pandas as pd
from matplotlib.figure import Figure

from workbench import plots, results
from workbench.core.files import bundled

stored = results.load("frontier-smollm2-135m").query("text == 'wiki.test.raw' and kl < 0.5")
tables = {
    "SmolLM2-135M": pd.concat([results.load("gguf-smollm2-135m"), stored.assign(text="wiki")]),
    "Granite 3.1 1B": results.load("gguf-granite-3.1-1b-a400m-instruct"),
}
figure = Figure(figsize=(12, 5.2), layout="constrained")
axes = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
for ax, (title, table) in zip(axes, tables.items(), strict=True):
    plots.file_frontier(table[table.text == "wiki"], ax=ax).set_title(f"{title} on WikiText-2")
axes[0].texts[0].set(text="IQ4_XS, with a\nQ5_0 embedding", ha="right", position=(-2, 5))
axes[1].set(xlim=(700, 950), ylabel="", ylim=(0.006, 0.4))
figure.supxlabel(
    "GGUF files: scored by llama-perplexity, and calibrated on no WikiText. "
    ".wbk: by our own scorer on other windows, and calibrated on WikiText, which flatters it.",
    fontsize="small",
)
figure.savefig(bundled("docs", "frontier.png"), dpi=110)
