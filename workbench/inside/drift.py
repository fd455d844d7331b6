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
from workbench.graph.language_model import untied_shapes
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor, Trace
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import TextOrTokens, encode
from workbench.models.load import ModelSource, as_graph, on_graph
from workbench.models.scorer import score_tokens
from workbench.models.spelling import Speller
from workbench.models.texts import Texts, as_texts
from workbench.models.windows import cut_windows, window_length

_CHOICE, _GATE, _ATTENTION = "ffn_moe_topk", "attn_gate_sigmoid", "kq_soft_max"
_STARVED_SHARE = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Drift(display.Result):
    """How two models differ inside: tables of `layers` and `tokens`, and each layer's `flips`.

    `choices` holds each layer's experts as [before and after, tokens, top_k].
    docs/step35.md defines the columns.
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


@torch.no_grad()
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

    They read windows of `text`, or all of one `passage`.
    """
    if passage is not None and text is not None:
        raise InputError("give one of text and passage, not both")
    texts = as_texts(text, "evaluation") if passage is None else ()
    changed, original = as_graph(model), on_graph(reference)
    graph, config = original.module, original.module.config
    same_shapes = untied_shapes(changed.config) == untied_shapes(config)
    if not same_shapes or changed.config.top_k != config.top_k:
        raise InputError(f"{changed.origin.name} and {original.name} are not built alike")
    length, spell = window_length(original, window), Speller(original.tokenizer)
    runs = [(t.name, w.tokens) for t in texts for w in cut_windows(original, t, length, windows)]
    if passage is not None:
        batch, spell = encode(graph, passage)
        runs = [("passage", batch[0])]
    tokens, distances = [], []
    choices: dict[int, list[Tensor]] = {layer: [] for layer in config.moe_layers}
    for name, ids in progress(runs, "comparing"):
        (logits, before), (new_logits, after) = _traced(graph, ids), _traced(changed, ids)
        outputs = {"kl": new_logits}
        if choices:
            outputs["kl_weights_only"] = changed(ids[None], edits=_replay(before))[0]
            outputs["kl_routes_only"] = graph(ids[None], edits=_replay(after))[0]
        kls = {
            key: score_tokens(ids, value.float().cpu(), logits.float().cpu())["kl"]
            for key, value in outputs.items()
        }
        tokens.append(pd.DataFrame({"text": name, "token": spell(ids), **kls}))
        distances += [_distances(before, after, layer) for layer in range(len(config.layers))]
        for layer, kept in choices.items():
            kept.append(torch.cat([trace[f"{_CHOICE}-{layer}"].cpu() for trace in (before, after)]))
    picks = {layer: torch.cat(kept, 1).numpy() for layer, kept in choices.items()}
    flips = {n: (old[..., None] != new[:, None]).all(2).sum(1) for n, (old, new) in picks.items()}
    routing = pd.DataFrame(
        [_routing(picks[layer], flips[layer], config.experts) for layer in picks],
        list(picks),
        ["route_flips", "route_flips_chance", "starved_experts"],
    )
    layers = pd.DataFrame(distances).groupby("layer").mean().join(routing).reset_index()
    return Drift(layers, pd.concat(tokens, ignore_index=True), flips, picks)


def _traced(graph: Step35, ids: Tensor) -> tuple[Tensor, Trace]:
    config = graph.config
    gated = any(layer.gated for layer in config.layers)
    trace = Trace(_ATTENTION, *[_GATE] * gated, *[_CHOICE] * bool(config.moe_layers))
    return graph(ids[None], trace=trace)[0], trace


def _replay(trace: Trace) -> dict[str, Editor]:
    """Return edits that force the traced choice of experts, but not their weights."""
    choices = trace.layers(_CHOICE)
    return {f"{_CHOICE}-{n}": partial(lambda ids, _: ids, ids) for n, ids in choices.items()}


def _distances(before: Trace, after: Trace, layer: int) -> dict[str, float]:
    def gap(point: str) -> Tensor:
        old = before[f"{point}-{layer}"]
        return (old - after[f"{point}-{layer}"].to(old)).abs()

    return {
        "layer": layer,
        "gate_drift": float(gap(_GATE).mean()) if f"{_GATE}-{layer}" in before else math.nan,
        "attention_change": float(gap(_ATTENTION).sum(-1).mean()) / 2,
    }


def _routing(picks: NDArray[Any], flips: NDArray[Any], experts: int) -> tuple[float, float, int]:
    _, tokens, top_k = picks.shape
    old, new = (np.bincount(side.ravel(), minlength=experts) / tokens for side in picks)
    return flips.mean() / top_k, 1 - old @ new / top_k, int((new < _STARVED_SHARE * old).sum())
