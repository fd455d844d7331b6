"""What changed inside a model whose weights were changed: routes, gates and attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.core import display
from workbench.core.errors import InputError, check_choice
from workbench.core.progress import progress
from workbench.graph.trace import Editor, Trace
from workbench.inside.changes import chosen_layers
from workbench.inside.heads import head_points
from workbench.inside.passages import TextOrTokens, open_paged, runs_of
from workbench.models.layout import ATTENTION, CHOICE, GATE
from workbench.models.load import ModelSource
from workbench.models.scorer import score_tokens
from workbench.models.texts import Texts

_STARVED_SHARE = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Drift(display.Result):
    """How two models differ inside: tables of `layers` and `tokens`, and each layer's `flips`.

    `choices` holds each layer's experts as [before and after, tokens, top_k].
    docs/inside.md defines the columns.
    """

    layers: pd.DataFrame
    tokens: pd.DataFrame
    flips: Mapping[int, NDArray[Any]]
    choices: Mapping[int, NDArray[Any]]

    @property
    def routing_share(self) -> float:
        """The share of the KL that goes away when the original routes are replayed."""
        row = self.row()
        return 1 - row.get("kl_weights_only", math.nan) / row["kl"] if row["kl"] else math.nan

    def moves(self, layer: int | None = None) -> pd.DataFrame:
        """Return a row for each pick that went to another expert, in one layer or in all.

        Where a token changed several, they are paired in the order of their scores.
        """
        names, frames = np.array(display.whole_tokens(self.tokens["token"]), object), []
        for number in chosen_layers(layer, list(self.choices), "experts"):
            old, new = self.choices[number]
            same = old[..., None] == new[:, None]
            left, came = ~same.any(2), ~same.any(1)
            position = left.nonzero()[0]
            columns = {"layer": number, "position": position, "token": names[position]}
            frames.append(
                pd.DataFrame(columns | {"from_expert": old[left], "to_expert": new[came]})
            )
        return pd.concat(frames, ignore_index=True)

    def row(self) -> dict[str, float]:
        """Return the means over tokens and layers, and the count of starved experts."""
        means = self.tokens.filter(like="kl").mean().to_dict()
        means |= self.layers.drop(columns="layer").mean().to_dict()
        starved = self.layers["starved_experts"].sum(min_count=1)
        return {**{str(key): value for key, value in means.items()}, "starved_experts": starved}

    def colored(self, layer: int, count: int = 200) -> display.Html:
        """Show the first `count` tokens, each tinted and marked by how many experts it changed."""
        check_choice("a layer with experts", layer, self.flips)
        flips = [number or None for number in self.flips[layer][:count].tolist()]
        return display.tinted(self.tokens["token"][:count], flips)

    def _parts(self) -> list[display.Part]:
        return [self.row()]


def drift(
    model: ModelSource,
    reference: ModelSource,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
    passage: TextOrTokens | None = None,
) -> Drift:
    """Run both on the same text and compare their insides; then run each on the other's routes.

    They read windows of `text`, or all of one `passage`. Files stay on disk, but for half of each.
    """
    changed, original = open_paged(model, reference)
    layout = original.layout
    built = [
        (m.vocabulary, x.width, x.heads, x.gated_layers, x.moe_layers, x.experts, x.top_k)
        for m, x in ((changed, changed.layout), (original, layout))
    ]
    if built[0] != built[1]:
        raise InputError(f"{changed.name} and {original.name} are not built alike")
    runs, spell = runs_of(original, text, window, windows, passage)
    points = head_points(layout, max(len(ids) for _, ids in runs))
    points += [CHOICE] * bool(layout.moe_layers)
    tokens, distances = [], []
    choices: dict[int, list[Tensor]] = {layer: [] for layer in layout.moe_layers}
    for name, ids in progress(runs, "comparing"):
        logits = original.logits(ids, trace=(before := Trace(*points)))
        outputs = {"kl": changed.logits(ids, trace=(after := Trace(*points)))}
        if choices:
            outputs["kl_weights_only"] = changed.logits(ids, edits=_replay(before))
            outputs["kl_routes_only"] = original.logits(ids, edits=_replay(after))
        kls = {key: score_tokens(ids, value, logits)["kl"] for key, value in outputs.items()}
        tokens.append(pd.DataFrame({"text": name, "token": spell(ids), **kls}))
        distances += [_distances(before, after, layer) for layer in range(len(layout.heads))]
        for layer, kept in choices.items():
            kept.append(torch.cat([trace[f"{CHOICE}-{layer}"].cpu() for trace in (before, after)]))
    picks = {layer: torch.cat(kept, 1).numpy() for layer, kept in choices.items()}
    flips = {n: (old[..., None] != new[:, None]).all(2).sum(1) for n, (old, new) in picks.items()}
    routing = pd.DataFrame(
        [_routing(picks[layer], flips[layer], layout.experts) for layer in picks],
        list(picks),
        ["route_flips", "route_flips_chance", "starved_experts"],
    )
    layers = pd.DataFrame(distances).groupby("layer").mean().join(routing).reset_index()
    return Drift(layers, pd.concat(tokens, ignore_index=True), flips, picks)


def _replay(trace: Trace) -> dict[str, Editor]:
    """Return edits that force the traced choice of experts, but not their weights."""
    choices = trace.layers(CHOICE)
    return {f"{CHOICE}-{n}": partial(lambda ids, _: ids, ids) for n, ids in choices.items()}


def _distances(before: Trace, after: Trace, layer: int) -> dict[str, float]:
    row = {"layer": layer, "gate_drift": math.nan, "attention_change": math.nan}
    if (name := f"{GATE}-{layer}") in before:
        row["gate_drift"] = float((before[name] - after[name].to(before[name])).abs().mean())
    if (name := f"{ATTENTION}-{layer}") in before:
        moved = before[name] - after[name].to(before[name])
        # What the tokens lose in all, a learnt sink gains.
        row["attention_change"] = float((moved.abs().sum(-1) + moved.sum(-1).abs()).mean()) / 2
    return row


def _routing(picks: NDArray[Any], flips: NDArray[Any], experts: int) -> tuple[float, float, int]:
    _, tokens, top_k = picks.shape
    old, new = (np.bincount(side.ravel(), minlength=experts) / tokens for side in picks)
    return flips.mean() / top_k, 1 - old @ new / top_k, int((new < _STARVED_SHARE * old).sum())
