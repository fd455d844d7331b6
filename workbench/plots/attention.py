"""Gates and attention, by token, head and layer."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_choice
from workbench.plots import style
from workbench.step35 import Effect, Heads


def _gated_layers(heads: Heads, layer: int | None) -> list[int]:
    if not heads.gates:
        raise InputError("this model has no attention gates")
    if layer is not None:
        check_choice("a layer with gates", layer, heads.gates)
    return list(heads.gates) if layer is None else [layer]


@checked
def gate_map(heads: Heads, layer: int | None = None, *, ax: Axes | None = None) -> Axes:
    """Every gate on every token: a row per head, of one layer or of all."""
    layers = _gated_layers(heads, layer)
    rows = [heads.gates[number].T for number in layers]
    ax = style.axes(ax, (9.0, 5.5 if layer is None else 3.0))
    image = style.token_image(ax, np.vstack(rows), cmap="cividis", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="gate (0 shut, 1 open)", ticks=[0, 0.5, 1])
    style.token_axis(ax.xaxis, heads.tokens)
    if layer is not None:
        ax.set(ylabel=f"head of layer {layer}")
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
        return ax
    edges = np.cumsum([0, *map(len, rows)]) - 0.5
    ax.set_yticks((edges[:-1] + edges[1:]) / 2, [str(number) for number in layers])
    ax.hlines(edges[1:-1], -0.5, len(heads.tokens) - 0.5, color="white", linewidth=1.5)
    ax.set(ylabel="layer (a row for each head)")
    return ax


@checked
def gate_distribution(heads: Heads, *, ax: Axes | None = None) -> Axes:
    """All of each layer's gate values, with each head's mean."""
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
    """Where each token looks. Grey is hidden: the future, and what lies beyond the window."""
    window, count = heads.window(layer), len(heads.tokens)
    check_choice("head", head, range(len(heads.attention[layer])))
    ax = style.axes(ax, (6.4, 5.4))
    shown = np.where(heads.hidden(layer), np.nan, heads.attention[layer][head])
    image = style.token_image(ax, shown, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    ax.set_facecolor("0.8")
    ax.figure.colorbar(image, ax=ax, label="attention (share of the row)")
    if window:
        edge = ([-0.5, count - window - 0.5], [window - 0.5, count - 0.5])
        ax.plot(*edge, "--", color=style.COLORS[1], label=f"edge of the {window}-token window")
        style.legend(ax, loc="upper right")
    style.token_axis(ax.xaxis, heads.tokens, "token looked at")
    style.token_axis(ax.yaxis, heads.tokens, "token looking")
    slides = heads.config.layers[layer].sliding and heads.config.window < heads.config.context
    kind = "sliding" if slides else "full"
    ax.set_title(f"layer {layer} ({kind}), head {head}", fontsize="medium")
    return ax


@checked
def first_token(heads: Heads, *, ax: Axes | None = None) -> Axes:
    """Each head's attention on the first token, against what even attention would give."""
    table = heads.table()
    ax = style.layer_axes(ax, (8.0, 3.8), "attention on the first token (share)")
    ax.plot(table["layer"], table["first_token"], **style.series(0), ls="", label="one head")
    chance = table.groupby("layer")["first_token_chance"].first()
    ax.plot(chance, **style.BOUND, drawstyle="steps-mid", label="even attention")
    ax.set_ylim(-0.02, 1)
    style.legend(ax, **style.BESIDE)
    return ax


@checked
def loss_change(effect: Effect, *, ax: Axes | None = None) -> Axes:
    """How much harder a change made each token to predict."""
    change = (effect.tokens["loss_after"] - effect.tokens["loss_before"]).to_numpy()
    ax = style.axes(ax, (9.0, 3.2))
    edges = np.arange(len(change) + 1) + 0.5
    ax.stairs(change.clip(min=0), edges, fill=True, color=style.COLORS[1])
    ax.stairs(change.clip(max=0), edges, fill=True, color=style.COLORS[0])
    ax.axhline(0, color="black", linewidth=0.8)
    limit = 1.1 * max(float(np.abs(change).max()), 0.1)
    ax.set(ylabel="loss change (nats)", ylim=(-limit, limit), xlim=(-0.5, len(change) + 0.5))
    ax.set_title(style.literal(effect.summary().replace(", ", "\n", 1)), fontsize="medium")
    _predicted_axis(ax, effect)
    return ax


def draw_effect(ax: Axes, effect: Effect, *, changed: bool) -> None:
    """Each token's loss, or its change, under the likeliest next tokens."""
    title = f"Next token: {effect.likeliest('before')}"
    if changed:
        loss_change(effect, ax=ax)
        title += f"\nafter the change: {effect.likeliest('after')}"
    else:
        loss = effect.tokens["loss_before"]
        ax.stairs(loss, np.arange(len(loss) + 1) + 0.5, fill=True, color=style.COLORS[1])
        ax.set(ylabel="loss (nats)", xlim=(-0.5, len(loss) + 0.5))
        _predicted_axis(ax, effect)
    ax.set_title(style.literal(title), fontsize="small")


def _predicted_axis(ax: Axes, effect: Effect) -> None:
    style.token_axis(ax.xaxis, [effect.first_token, *effect.tokens["token"]], "token predicted")
