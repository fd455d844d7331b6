"""What each attention head looked at, and how much of it its gate let through."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.core import display
from workbench.core.errors import InputError
from workbench.graph.trace import Trace
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import TextOrTokens, encode, open_model
from workbench.models.layout import ATTENTION, GATE, Layout
from workbench.models.load import ModelSource

NEARLY_SHUT, NEARLY_OPEN = 0.1, 0.9
MAX_ATTENTION_BYTES = 4_000_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Heads(display.Result):
    """By layer: `gates` as [tokens, heads], and `attention` as [heads, tokens, tokens read].

    Layers without attention are in neither. A gate for each channel is given as its head's mean.
    """

    layout: Layout
    tokens: list[str]
    gates: Mapping[int, NDArray[np.float32]]
    attention: Mapping[int, NDArray[np.float32]]

    def window(self, layer: int) -> int | None:
        """Return the sliding window, if it hides anything in this passage."""
        chosen_layers(layer, list(self.attention), "attention")
        hides = layer in self.layout.sliding and self.layout.window < len(self.tokens)
        return self.layout.window if hides else None

    def hidden(self, layer: int) -> NDArray[np.bool_]:
        """Return the mask as [tokens, tokens read]: the future, and what lies beyond the window."""
        count = len(self.tokens)
        distance = np.subtract.outer(np.arange(count), np.arange(count))
        return np.asarray((distance < 0) | (distance >= (self.window(layer) or count)))

    def table(self) -> pd.DataFrame:
        """Return a row for each head.

        `first_token` is the mean attention on the first token, from the later tokens that can
        see it. `first_token_chance` is what even attention would give. `learnt_sink` is the
        attention that goes to no token, in a model that has such sinks.
        """
        frames = []
        for layer, attention in self.attention.items():
            reach = self.window(layer) or len(self.tokens)
            gates = self.gates.get(layer, np.full((1, len(attention)), math.nan))
            columns = {
                "layer": layer,
                "head": range(len(attention)),
                "sliding": layer in self.layout.sliding,
                "gate_mean": gates.mean(0),
                "gate_std": gates.std(0),
                "nearly_shut": (gates < NEARLY_SHUT).mean(0) if layer in self.gates else math.nan,
                "nearly_open": (gates > NEARLY_OPEN).mean(0) if layer in self.gates else math.nan,
                "first_token": pd.DataFrame(attention[:, 1:reach, 0]).mean(axis=1),
                "first_token_chance": pd.Series(1 / np.arange(2, reach + 1)).mean(),
            }
            if layer in self.layout.sinks:
                columns["learnt_sink"] = 1 - attention.sum(-1).mean(-1)
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)

    def _parts(self) -> list[display.Part]:
        title = f"Attention in {len(self.attention)} layers on {len(self.tokens)} tokens"
        means = self.table().drop(columns="head").groupby(["layer", "sliding"]).mean()
        shown = means.dropna(axis=1, how="all").reset_index()
        others = ", ".join(str(n) for n, heads in enumerate(self.layout.heads) if not heads)
        title += "; means over each layer's heads" + f". Layers with none: {others}" * bool(others)
        return [title, shown]


def read_heads(model: ModelSource, passage: TextOrTokens) -> Heads:
    """Run the passage once, keeping every gate and attention map."""
    opened = open_model(model)
    ids, spell = encode(opened, passage)
    chosen_layers(None, opened.layout.attention_layers, "attention")
    trace = opened.trace(ids, *head_points(opened.layout, len(ids)))
    return heads_in(trace, opened.layout, spell(ids))


def head_points(layout: Layout, tokens: int) -> list[str]:
    """Return the points that `heads_in` reads. Refuse more tokens than their maps have room for."""
    if (nbytes := 4 * sum(layout.heads) * tokens**2) > MAX_ATTENTION_BYTES:
        raise InputError(
            f"attention maps of {tokens:,} tokens take {nbytes / 1e9:,.1f} GB, past the limit "
            f"of {MAX_ATTENTION_BYTES / 1e9:g}; shorten the passage, or trace one kq_soft_max-N"
        )
    return [point for point in (ATTENTION, GATE) if layout.having(point)]


def heads_in(trace: Trace, layout: Layout, tokens: list[str]) -> Heads:
    gates, attention = (
        {layer: value[0].float().cpu().numpy() for layer, value in trace.layers(point).items()}
        for point in (GATE, ATTENTION)
    )
    return Heads(
        layout, tokens, {n: np.atleast_3d(g).mean(-1) for n, g in gates.items()}, attention
    )
