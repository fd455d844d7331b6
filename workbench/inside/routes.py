"""Record a model's routing, and summarise its experts. Each figure comes with its chance level."""

import json
import math
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from workbench.core import display
from workbench.core.errors import InputError, check_choice
from workbench.core.progress import progress
from workbench.graph.step35 import Step35
from workbench.graph.trace import Trace
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import Runs, TextOrTokens, open_model, runs_of, token_rows
from workbench.models.load import ModelSource
from workbench.models.model import Model
from workbench.models.spelling import Speller
from workbench.models.texts import Text, Texts, as_texts, default_texts

Array = NDArray[Any]
_SHUFFLES = 20
_STAGES = {
    "logits": "ffn_moe_logits",
    "scores": "ffn_moe_probs",
    "biased": "ffn_moe_probs_biased",
    "choice": "ffn_moe_topk",
    "weights": "ffn_moe_weights_scaled",
    "output_norms": "ffn_moe_down",
}


@dataclass(frozen=True, eq=False)
class LayerRoutes:
    """One layer's routing. The first three are [tokens, experts], the rest [tokens, top_k]."""

    logits: Array
    scores: Array
    biased: Array
    choice: Array
    weights: Array
    output_norms: Array

    @property
    def used(self) -> Array:
        """[tokens, experts]: whether the token went to the expert."""
        used = np.zeros(self.scores.shape, bool)
        np.put_along_axis(used, self.choice, True, 1)
        return used

    @property
    def moved_by_bias(self) -> Array:
        """[tokens, top_k]: picks that the scores alone would not have made."""
        last_in = np.sort(self.scores, 1)[:, -self.choice.shape[1], None]
        moved: Array = np.take_along_axis(self.scores, self.choice, 1) < last_in
        return moved


@dataclass(frozen=True, eq=False, repr=False)
class Routes(display.Result):
    """Recorded routing: tables of `tokens` and `clamps`, and the `stages` of each MoE layer."""

    tokens: pd.DataFrame
    stages: Mapping[int, LayerRoutes]
    clamps: pd.DataFrame

    def at(self, layer: int) -> LayerRoutes:
        check_choice("a layer with experts", layer, self.stages)
        return self.stages[layer]

    def decision(self, layer: int, token: int = -1) -> pd.DataFrame:
        """Return one token's routing, stage by stage, with a row per expert."""
        stages, count = self.at(layer), len(self.tokens)
        if not -count <= token < count:
            raise InputError(f"there is no token {token}; they are 0 to {count - 1}")
        choice = stages.choice[token]
        return pd.DataFrame(
            {
                "expert": range(stages.scores.shape[1]),
                "logit": stages.logits[token],
                "score": stages.scores[token],
                "biased_score": stages.biased[token],
            }
        ).assign(
            choice=pd.Series(range(1, len(choice) + 1), choice, "Int64"),
            weight=pd.Series(stages.weights[token], choice),
        )

    def experts(self) -> pd.DataFrame:
        """Return each expert's `share` of its layer's picks, and its output's mean norm."""
        frames = []
        for layer, stages in self.stages.items():
            count, choice = stages.scores.shape[1], stages.choice.ravel()
            picks = np.bincount(choice, minlength=count)
            columns = {"layer": layer, "expert": range(count), "picks": picks}
            frames.append(
                pd.DataFrame(columns).assign(
                    share=picks / picks.sum(),
                    share_chance=1 / count,
                    output_norm=pd.Series(stages.output_norms.ravel()).groupby(choice).mean(),
                )
            )
        return pd.concat(frames, ignore_index=True)

    def by_text(self, layer: int) -> pd.DataFrame:
        """Return texts by experts: each expert's share of that text's picks."""
        picks = _picks_by(self.tokens["text"].to_numpy(), self.at(layer).used)
        return picks.div(picks.sum(axis=1), axis=0).rename_axis(index="text", columns="expert")

    def coactivation(self, layer: int) -> pd.DataFrame:
        """Return how often each two experts are chosen together, over what their loads predict."""
        used = self.at(layer).used.astype(float)
        together = used.T @ used
        np.fill_diagonal(together, 0)
        # No expert pairs with itself, so the expected table is fitted to the same row sums.
        partners = together.sum(0)
        pull = np.sqrt(partners)
        for _ in range(200):
            pull = np.sqrt(pull * partners / np.maximum(pull.sum() - pull, 1e-12))
        expected = np.outer(pull, pull)
        np.fill_diagonal(expected, 0)
        return pd.DataFrame(together / np.where(expected > 0, expected, math.nan))

    def table(self) -> pd.DataFrame:
        """Return a row for each layer. docs/inside.md defines the columns."""
        experts = self.experts()
        return pd.DataFrame(
            {
                "layer": layer,
                **_balance(experts[experts["layer"] == layer]),
                **_certainty(stages),
                **self._repeats(stages.used),
                **self._specialisation(stages.used),
                "moved_by_bias": stages.moved_by_bias.mean(),
            }
            for layer, stages in self.stages.items()
        )

    def _repeats(self, used: Array) -> dict[str, float]:
        later = np.flatnonzero(self.tokens["position"] > 0)
        if not len(later):
            return {"repeat_rate": math.nan, "repeat_rate_chance": math.nan}
        # Chance pairs each token with any other of its text, so uneven load alone scores nothing.
        by_text = pd.DataFrame(used).groupby(self.tokens["text"].to_numpy())
        others = (by_text.transform("sum") - used) / (by_text.transform("count") - 1)
        picks = used[later].sum()
        return {
            "repeat_rate": (used[later] & used[later - 1]).sum() / picks,
            "repeat_rate_chance": (used * others.to_numpy())[later].sum() / picks,
        }

    def _specialisation(self, used: Array) -> dict[str, float]:
        labels, seeded = pd.factorize(self.tokens["text"])[0], np.random.default_rng(0)

        def information(labels: Array) -> float:
            joint = _picks_by(labels, used).to_numpy()
            return _bits(joint.sum(0)) + _bits(joint.sum(1)) - _bits(joint.ravel())

        shuffled = [information(seeded.permutation(labels)) for _ in range(_SHUFFLES)]
        return {"text_bits": information(labels), "text_bits_chance": float(np.mean(shuffled))}

    def colored(self, layer: int) -> display.Html:
        """Show the text, with each token tinted and numbered by its first expert."""
        choice = self.at(layer).choice
        return display.tinted(self.tokens["token"], choice[:, 0].tolist())

    def _parts(self) -> list[display.Part]:
        texts = ", ".join(self.tokens["text"].unique())
        title = f"Routes of {len(self.tokens):,} tokens ({texts}) in {len(self.stages)} layers"
        return [title, self.table()]


def domain_texts() -> tuple[Text, Text, Text]:
    """Return the default prose and code, and JSON records: text new to the bundled model."""
    letters = (chr(code) for code in range(0x21, 0x2C00, 5) if unicodedata.name(chr(code), ""))
    records = (
        {"name": unicodedata.name(c).title(), "code": ord(c), "kind": unicodedata.category(c)}
        for c in letters
    )
    content = "\n".join(map(json.dumps, records))
    prose, code, *_ = default_texts()
    return prose, code, Text("records", content, f"Unicode {unicodedata.unidata_version}")


def read_routes(model: ModelSource, passage: TextOrTokens) -> Routes:
    """Record the routing of one passage."""
    opened = open_model(model)
    return _record(opened, *runs_of(opened, None, None, None, passage))


def survey_routes(
    model: ModelSource,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 4,
) -> Routes:
    """Record the routing of evenly spaced windows of each text; by default, of `domain_texts()`."""
    texts = domain_texts() if text is None else as_texts(text, "evaluation")
    opened = open_model(model)
    return _record(opened, *runs_of(opened, texts, window, windows))


def _record(model: Model, runs: Runs, spell: Speller) -> Routes:
    layers = chosen_layers(None, model.layout.moe_layers, "experts")
    if model.layout.having(_STAGES["logits"]) != layers:
        raise InputError(f"{model.name}: its routers' logits were not found")
    points = [point for point in _STAGES.values() if model.layout.having(point)]
    blocks = model.module.config.layers if isinstance(model.module, Step35) else ()
    clamped = {
        (number, part, prefix): limit
        for number, layer in enumerate(blocks)
        for part, prefix, limit in (
            ("routed experts", "ffn_moe", layer.expert_clamp * layer.moe),
            ("shared expert" if layer.moe else "dense", "ffn", layer.clamp),
        )
        if limit
    }
    watched = [f"{prefix}_{side}-{n}" for n, _, prefix in clamped for side in ("gate", "up")]
    parts: dict[tuple[int, str], list[Tensor]] = {(n, key): [] for n in layers for key in _STAGES}
    clamps = []
    for _, ids in progress(runs, "routing"):
        trace = model.trace(ids, *points, *watched)
        for (number, key), kept in parts.items():
            if (
                name := f"{_STAGES[key]}-{number}"
            ) not in trace:  # Llama 4 weighs before its experts
                kept.append(torch.full((len(ids), model.layout.top_k), math.nan))
            else:
                value = trace[name][0].cpu()
                kept.append(value.float().norm(dim=-1) if key == "output_norms" else value)
        clamps += [_clamp_hits(trace, *where, limit) for where, limit in clamped.items()]
    stages = {
        number: LayerRoutes(**{key: torch.cat(parts[number, key]).numpy() for key in _STAGES})
        for number in layers
    }
    hits = pd.DataFrame(clamps, columns=["layer", "part", "limit", "values", "hits", "largest"])
    totals = {"values": "sum", "hits": "sum", "largest": "max"}
    hits = hits.groupby(["layer", "part", "limit"], as_index=False).agg(totals)
    hits = hits.assign(hit_share=hits["hits"] / hits["values"])
    return Routes(token_rows(runs, spell), stages, hits)


def _clamp_hits(trace: Trace, layer: int, part: str, prefix: str, limit: float) -> list[object]:
    gate, up = (trace[f"{prefix}_{side}-{layer}"] for side in ("gate", "up"))
    reach = torch.maximum(functional.silu(gate), up.abs())
    return [layer, part, limit, reach.numel(), int((reach > limit).sum()), float(reach.max())]


def listed(choice: Array) -> Array:
    """Join each token's experts into one string, from [tokens, top_k]."""
    return np.array([" ".join(map(str, experts)) for experts in choice.tolist()], object)


def _picks_by(labels: Array, used: Array) -> pd.DataFrame:
    return pd.DataFrame(used).groupby(labels, sort=False).sum()


def _bits(counts: Array) -> float:
    """Return the entropy in bits, averaged over all axes but the last.

    >>> _bits(np.array([2, 2, 0]))
    1.0
    """
    shares = counts / counts.sum(-1, keepdims=True)
    return float((shares * -np.log2(np.where(shares > 0, shares, 1))).sum(-1).mean())


def _balance(experts: pd.DataFrame) -> dict[str, float]:
    norms = experts["output_norm"]
    return {
        "idle_experts": int((experts["picks"] == 0).sum()),
        "load_entropy": _bits(experts["picks"].to_numpy()),
        "load_entropy_chance": math.log2(len(experts)),
        "smallest_norm": norms.min() / norms.median(),
        "largest_norm": norms.max() / norms.median(),
    }


def _certainty(stages: LayerRoutes) -> dict[str, float]:
    scores = stages.scores.astype(float)
    if np.array_equal(stages.scores, stages.logits):  # softmax after selection
        scores = np.exp(scores - scores.max(1, keepdims=True))
    return {
        "router_entropy": _bits(scores + 1e-300),
        "router_entropy_chance": math.log2(scores.shape[1]),
    }
