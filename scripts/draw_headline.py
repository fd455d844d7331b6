"""Draw the README's picture from the stored results: python scripts/draw_headline.py"""

from matplotlib.figure import Figure

from workbench import plots, results
from workbench.core.files import bundled

tables = {
    "SmolLM2-135M": results.load("gguf-smollm2-135m"),
    "Granite 3.1 1B": results.load("gguf-granite-3.1-1b-a400m-instruct"),
}
figure = Figure(figsize=(12, 5.2), layout="constrained")
axes = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
for ax, (title, table) in zip(axes, tables.items(), strict=True):
    plots.file_frontier(table[table.text == "wiki"], ax=ax).set_title(f"{title} on WikiText-2")
axes[0].texts[0].set(text="IQ4_XS, with a\nQ5_0 embedding")
axes[1].set(ylabel="", ylim=(0.006, 0.8))
axes[1].legend(loc="lower left", fontsize="small")
figure.supxlabel(
    "All are scored by llama-perplexity, and calibrated on no WikiText.", fontsize="small"
)
figure.savefig(bundled("docs", "frontier.png"), dpi=110)
