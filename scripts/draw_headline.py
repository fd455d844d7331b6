"""Draw the README's picture from the stored results: python scripts/draw_headline.py"""

from matplotlib.figure import Figure

from workbench import plots, results
from workbench.core.files import bundled

blocks = results.load("frontier-gpt2").query("scope == 'blocks'")
figure = Figure(figsize=(12, 5.4), layout="constrained")
titles = {"wiki.test.raw": "WikiText, like the calibration text", "code": "Python source"}
for ax, (text, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
    rows = blocks[blocks.text == text]
    plots.frontier(rows, "kl", ax=ax).set(title=title, xlim=(2.2, 5.6), ylim=(3e-4, 15))
figure.suptitle("GPT-2's attention and feed-forward matrices")
figure.savefig(bundled("docs", "frontier.png"), dpi=110)
