"""Recorded routing, and what it says about the experts. Each figure comes with its chance level."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.core import display
from workbench.core.errors import InputError, check_choice

Array = NDArray[Any]
_SHUFFLES = 20


@dataclass(frozen=True, eq=False)
class LayerRoutes:
    """One layer. The first three are [tokens, experts], the last three [tokens, top_k]."""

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
class Routes:
    """`tokens` has a row per token, `stages` an entry per MoE layer, `clamps` a row per clamp."""

    tokens: pd.DataFrame
    stages: Mapping[int, LayerRoutes]
    clamps: pd.DataFrame

    def at(self, layer: int) -> LayerRoutes:
        check_choice("a layer with experts", layer, self.stages)
        return self.stages[layer]

    def decision(self, layer: int, token: int = -1) -> pd.DataFrame:
        """One token's routing, stage by stage, with a row per expert."""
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
        """One row per expert: its `share` of the layer's picks, and its output's mean norm."""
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
        """Texts by experts: each expert's share of that text's picks."""
        picks = _picks_by(self.tokens["text"].to_numpy(), self.at(layer).used)
        return picks.div(picks.sum(axis=1), axis=0).rename_axis(index="text", columns="expert")

    def coactivation(self, layer: int) -> pd.DataFrame:
        """Experts by experts: tokens that use both, over what their loads alone would give."""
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
        """One row per layer. docs/step35.md defines the columns."""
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
        """The text, each token tinted by its first expert and marked with that expert's number."""
        choice = self.at(layer).choice
        return display.tinted(self.tokens["token"], choice[:, 0].tolist())

    def __repr__(self) -> str:
        texts = ", ".join(self.tokens["text"].unique())
        return f"Routes of {len(self.tokens):,} tokens ({texts}) in {len(self.stages)} layers"

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self)) + display.table(self.table())


def listed(choice: Array) -> Array:
    """Each token's experts as one text, from [tokens, top_k]."""
    return np.array([" ".join(map(str, experts)) for experts in choice.tolist()], object)


def _picks_by(labels: Array, used: Array) -> pd.DataFrame:
    return pd.DataFrame(used).groupby(labels, sort=False).sum()


def _bits(counts: Array) -> float:
    """Entropy, averaged over all axes but the last.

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
