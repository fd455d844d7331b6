"""Draw the diagrams of notebooks 03 and 04, which follow workbench/graph/step35.py.

Each is stored in the Markdown cell that shows `attachment:NAME`, where its alt text is too.
"""

import base64
import io
from itertools import pairwise

import matplotlib.pyplot as plt
import nbformat
from matplotlib.patches import FancyBboxPatch

from workbench.core.files import atomic_file
from workbench.reports import find_notebooks
from workbench.reports.running import read_notebook

BLUE, ORANGE, GREEN, GREY = "#D3E8F5", "#FBDDC3", "#D2EEE2", "#EEEEEE"


def canvas(width, height):
    """Return axes whose unit is an inch."""
    ax = plt.figure(figsize=(width, height)).add_axes((0, 0, 1, 1))
    ax.set(xlim=(0, width), ylim=(0, height))
    ax.set_axis_off()
    return ax


def label(ax, x, y, text, **style):
    ax.text(x, y, text, **{"ha": "center", "va": "center", "size": 10.5} | style)


def box(ax, x, y, text, color, width=1.4, height=0.62, ink="black"):
    """Draw a box around (x, y), and return the middle of each side."""
    corner, rounded = (x - width / 2, y - height / 2), "round,pad=0,rounding_size=0.08"
    ax.add_patch(FancyBboxPatch(corner, width, height, rounded, fc=color, ec=ink, lw=0.8))
    label(ax, x, y, text, color=ink)
    return {
        "left": (x - width / 2, y),
        "right": (x + width / 2, y),
        "top": (x, y + height / 2),
        "bottom": (x, y - height / 2),
    }


def arrow(ax, *points):
    for start, end in pairwise(points[:-1]):
        ax.plot(*zip(start, end, strict=True), color="0.2", lw=1.1)
    style = {"arrowstyle": "-|>", "color": "0.2", "lw": 1.1, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", points[-1], points[-2], arrowprops=style)


def elbow(ax, start, end):
    """Draw an arrow that runs level, and then straight up or down."""
    arrow(ax, start, (end[0], start[1]), end)


def branch(ax, start, x, end):
    """Draw an arrow that runs level, but for one step at `x`."""
    arrow(ax, start, (x, start[1]), (x, end[1]), end)


def gated_head():
    ax = canvas(10, 3.9)
    token = box(ax, 0.55, 2.1, "$x$: token's\nvector,\nnormalised", GREY, 1.0, 0.85)
    query = box(ax, 2.15, 3.4, "query\n$q = W_q\\,x$", BLUE)
    key = box(ax, 2.15, 2.55, "key\n$k = W_k\\,x$", BLUE)
    value = box(ax, 2.15, 1.55, "value\n$v = W_v\\,x$", BLUE)
    logit = box(ax, 2.15, 0.5, "gate's logit\n$z = w_g \\cdot x$", ORANGE)
    for each in (query, key, value, logit):
        branch(ax, token["right"], 1.18, each["left"])

    turned = box(ax, 3.75, 2.975, "normalise,\nand rotate by\nposition\n(RoPE)", BLUE, 1.2, 1.47)
    for each in (query, key):
        arrow(ax, each["right"], (turned["left"][0], each["right"][1]))
    shares = box(
        ax, 6.8, 2.975, "attention $a$:\nsoftmax of\n$q \\cdot k_j \\,/ \\sqrt{d}$", BLUE, 1.6, 1.47
    )
    for y, text in ((3.4, "this token's $q$"), (2.55, "$k_j$ of each\ntoken in view")):
        arrow(ax, (turned["right"][0], y), (shares["left"][0], y))
        label(ax, 5.15, y + 0.05, text, va="bottom", size=9.5)
    average = box(ax, 6.8, 1.55, "weighted average\nof the values", BLUE, 1.6)
    arrow(ax, shares["bottom"], average["top"])
    arrow(ax, value["right"], average["left"])
    label(ax, 4.4, 1.6, "$v_j$ of each token in view", va="bottom", size=9.5)

    gate = box(ax, 3.75, 0.5, "gate\n$g = \\sigma(z)$", ORANGE, 1.2)
    times = box(ax, 6.8, 0.5, "×", ORANGE, 0.45, 0.45)
    arrow(ax, logit["right"], gate["left"])
    arrow(ax, gate["right"], times["left"])
    label(ax, 5.45, 0.55, "one number, from 0 to 1", va="bottom", size=9.5)
    arrow(ax, average["bottom"], times["top"])
    joined = box(ax, 8.95, 1.55, "join the other heads,\nand multiply by $W_o$", GREY, 1.9)
    elbow(ax, times["right"], joined["bottom"])
    label(ax, 8.0, 0.55, "the head's output", va="bottom", size=9.5)
    arrow(
        ax, joined["top"], box(ax, 8.95, 2.975, "add to the\ntoken's vector", GREY, 1.9)["bottom"]
    )
    return ax.figure


def routed_layer():
    ax = canvas(10, 4.9)
    token = box(ax, 0.55, 2.0, "$x$: token's\nvector,\nnormalised", GREY, 1.0, 0.85)
    logits = box(ax, 2.05, 4.1, "router: a logit\nfor each expert", ORANGE)
    scores = box(ax, 3.75, 4.1, "scores:\ntheir sigmoid", ORANGE, 1.3)
    choice = box(ax, 5.6, 4.1, "pick the top 2\nof score + bias", ORANGE, 1.6)
    weights = box(ax, 7.9, 4.1, "weights: those 2 scores,\nscaled to add up to 3", ORANGE, 2.2)
    branch(ax, token["right"], 1.15, logits["left"])
    for first, second in pairwise((logits, scores, choice, weights)):
        arrow(ax, first["right"], second["left"])
    arrow(ax, scores["top"], (3.75, 4.6), (7.9, 4.6), weights["top"])
    label(ax, 5.8, 4.63, "without the bias", va="bottom", size=9.5)

    experts = box(ax, 5.6, 2.2, "", "white", 1.8, 2.4, ink="0.5")
    arrow(ax, choice["bottom"], experts["top"])
    total = box(ax, 7.9, 2.2, "weighted\nsum", BLUE, 1.1, 1.3)
    arrow(ax, weights["bottom"], total["top"])
    for y, number, picked in ((3.1, 0, False), (2.6, 2, True), (1.8, 9, True), (1.3, 15, False)):
        color, ink = (BLUE, "black") if picked else ("white", "0.45")
        expert = box(ax, 5.6, y, f"expert {number}", color, 1.4, 0.3, ink)
        if picked:
            branch(ax, token["right"], 1.15, expert["left"])
            arrow(ax, expert["right"], (total["left"][0], y))
    for y in (2.87, 2.22, 1.57):
        label(ax, 5.6, y, "…", color="0.45")
    label(ax, 2.9, 2.2, "only the 2 picked experts of 16 run", size=9.5)

    shared = box(ax, 5.6, 0.5, "shared expert", GREEN, 1.4, 0.4)
    branch(ax, token["right"], 1.15, shared["left"])
    label(ax, 2.9, 0.55, "every token, with no weight", va="bottom", size=9.5)
    added = box(ax, 9.3, 1.35, "add both to\nthe token's\nvector", GREY, 1.15, 0.85)
    elbow(ax, total["right"], added["top"])
    elbow(ax, shared["right"], added["bottom"])
    return ax.figure


def attach(number, name, figure):
    (path,) = find_notebooks([number])
    notebook = read_notebook(path)
    (cell,) = (cell for cell in notebook.cells if f"(attachment:{name})" in cell.source)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100, metadata={"Software": None})
    cell.attachments = {name: {"image/png": base64.b64encode(png.getvalue()).decode()}}
    with atomic_file(path) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())


if __name__ == "__main__":
    attach(3, "gated-head.png", gated_head())
    attach(4, "routed-layer.png", routed_layer())
