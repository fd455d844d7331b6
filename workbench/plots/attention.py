"""Gates and attention, by token, head and layer."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_choice
from workbench.inside import Effect, Heads
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Axis, Field, Panel, Scale, token_bars


def _gated_layers(heads: Heads, layer: int | None) -> list[int]:
    if not heads.gates:
        raise InputError("this model has no attention gates")
    if layer is not None:
        check_choice("a layer with gates", layer, heads.gates)
    return list(heads.gates) if layer is None else [layer]


@checked
def gate_map(heads: Heads, layer: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw every gate on every token: a row per head, of one layer or of all."""
    layers = _gated_layers(heads, layer)
    numbers = [str(number) for number in layers for _ in heads.attention[number]]
    rows = Axis("layer (a row for each head)", numbers, groups=numbers)
    if layer is not None:
        rows = Axis(f"head of layer {layer}", [str(head) for head in range(len(numbers))])
    gates = np.vstack([heads.gates[number].T for number in layers])
    field = Field("gate", gates, unit="0 shut, 1 open")
    panel = Panel("", rows, Axis(), [field], Scale.of("cividis", 0, 1))
    return draw_panel(style.axes(ax, (9.0, 5.5 if layer is None else 3.0)), panel, heads.tokens)


@checked
def gate_distribution(heads: Heads, *, ax: Axes | None = None) -> Axes:
    """Draw all of each layer's gate values, with each head's mean."""
    layers = _gated_layers(heads, None)
    ax = style.layer_axes(ax, (8.0, 4.0), "gate (0 shut, 1 open)")
    edges = np.linspace(0, 1, 26)
    for layer in layers:
        counts = np.histogram(heads.gates[layer], edges)[0]
        widths = 0.85 * counts / counts.max()
        ax.barh(edges[:-1], widths, edges[1], layer - widths / 2, align="edge", color="#A6CEE8")
    means = np.array([(n, mean) for n in layers for mean in heads.gates[n].mean(0)])
    ax.plot(*means.T, **style.series(0), linestyle="", label="one head's mean")
    ax.axhline(0.5, **style.BOUND, label="a gate that learnt nothing")
    ax.set_ylim(0, 1)
    ax.set_title("Width shows how often a value occurs", fontsize="medium")
    style.legend(ax, **style.BESIDE)
    return ax


@checked
def attention_map(heads: Heads, layer: int, head: int, *, ax: Axes | None = None) -> Axes:
    """Draw where each token looks. Grey is hidden: the future, and what is beyond the window."""
    window, count = heads.window(layer), len(heads.tokens)
    check_choice("head", head, range(len(heads.attention[layer])))
    title = f"layer {layer}{' (sliding)' * bool(window)}, head {head}"
    shown = np.where(heads.hidden(layer), np.nan, heads.attention[layer][head])
    ax = draw_panel(style.axes(ax, (6.4, 5.4)), attention_panel(title, shown), heads.tokens)
    if window:
        edge = ([-0.5, count - window - 0.5], [window - 0.5, count - 0.5])
        ax.plot(*edge, "--", color=style.COLORS[1], label=f"edge of the {window}-token window")
        style.legend(ax, loc="lower left")
    return ax


def attention_panel(title: str, shares: Any) -> Panel:
    field = Field("attention", shares, 4, unit="share of the row")
    return Panel(title, Axis("token"), Axis("looking at"), [field], Scale.ink(1, power=0.5))


@checked
def first_token(heads: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw each head's attention on the first token, against what even attention would give.

    It takes `Heads`, or `Activations.heads`.
    """
    style.check_columns(table := heads, ["layer", "first_token_chance"], "first_token")
    ax = style.layer_axes(ax, (8.0, 3.8), "attention on the first token (share)")
    style.curve(ax, table, "layer", "first_token", **style.series(0), ls="", label="one head")
    if "learnt_sink" in table:
        style.curve(
            ax, table, "layer", "learnt_sink", **style.series(1), ls="", label="its own sink"
        )
    chance = table.groupby("layer")["first_token_chance"].first()
    ax.plot(chance, **style.BOUND, drawstyle="steps-mid", label="even attention")
    ax.set_ylim(-0.02, 1)
    style.legend(ax, **style.BESIDE)
    return ax


@checked
def loss_change(effect: Effect, *, ax: Axes | None = None) -> Axes:
    """Draw how much harder a change made each token to predict."""
    change = (effect.tokens["loss_after"] - effect.tokens["loss_before"]).to_numpy()
    panel = token_bars("", [Field("loss change", [np.nan, *change], unit="nats")])
    tokens = [effect.first_token, *effect.tokens["token"]]
    ax = draw_panel(style.axes(ax, (9.0, 3.2)), panel, tokens)
    limit = 1.1 * max(float(np.abs(change).max()), 0.1)
    ax.set_ylim(-limit, limit)
    ax.set_title(style.literal(effect.summary().replace(", ", "\n", 1)), fontsize="medium")
    return ax
