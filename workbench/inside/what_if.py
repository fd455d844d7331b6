"""What a change does to a model's predictions on a passage."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.core import display
from workbench.core.errors import InputError
from workbench.graph.step35 import Step35
from workbench.inside.changes import Change
from workbench.inside.passages import TextOrTokens, encode, open_model
from workbench.models.load import ModelSource
from workbench.models.model import Model
from workbench.models.scorer import score_passage

_TOP_TOKENS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Effect(display.Result):
    """The changed `model`; a row of `tokens` per predicted token; the likeliest `next_tokens`.

    The model is a `Step35` graph if it runs on one, unless its activations are rounded.
    """

    label: str
    model: Step35 | Model
    tokens: pd.DataFrame
    next_tokens: pd.DataFrame
    first_token: str

    def row(self) -> dict[str, Any]:
        """Return the means per token, in nats."""
        tokens = self.tokens
        return {
            "change": self.label,
            **{key: float(tokens[key].mean()) for key in ("loss_before", "loss_after", "kl")},
            "loss_change": float((tokens["loss_after"] - tokens["loss_before"]).mean()),
            "top1_agreement": float(tokens["agrees"].mean()),
        }

    def summary(self) -> str:
        return (
            "loss {loss_before:.3f} to {loss_after:.3f} nats per token ({loss_change:+.3f}), KL "
            "{kl:.3f}, same top token {top1_agreement:.0%} of the time".format(**self.row())
        )

    def likeliest(self, when: str) -> str:
        """List the three likeliest next tokens, "before" or "after" the change."""
        rows = self.next_tokens.nlargest(3, when)[["next_token", when]].to_numpy()
        return ", ".join(f"{token!r} {odds:.0%}" for token, odds in rows)

    def _parts(self) -> list[display.Part]:
        quoted = self.next_tokens.assign(next_token=self.next_tokens["next_token"].map(repr))
        return [f"{self.label}, on {len(self.tokens)} tokens: {self.summary()}", quoted]


def what_if(model: ModelSource, passage: TextOrTokens, *changes: Change) -> Effect:
    """Make the changes, in order, to a copy of the model, and score both on the passage."""
    original = changed = open_model(model)
    for change in changes:
        if not isinstance(change, Change):
            raise InputError(
                f"need a Change, such as TopK(1); got a {type(change).__name__}. "
                "A codec or recipe goes to weights.what_if"
            )
        if isinstance(changed.module, Step35):
            changed = changed.with_backend(changed.backend.of(change.apply(changed.module)))
        else:
            changed = change.apply(changed)
    ids, spell = encode(original, passage, least=2)
    before = original.logits(ids)
    after = changed.logits(ids) if changes else before
    scores, odds = score_passage(ids, after, before)
    first, *predicted = spell(ids)
    tokens = pd.DataFrame(
        {
            "token": predicted,
            "loss_before": scores["reference_loss"],
            "loss_after": scores["loss"],
            "kl": scores["kl"],
            "top_before": spell.each(before[:-1].argmax(-1)),
            "top_after": spell.each(after[:-1].argmax(-1)),
            "agrees": scores["agrees"].astype(bool),
        }
    )
    top = odds.topk(min(_TOP_TOKENS, odds.shape[1])).indices.unique()
    top = top[odds[0, top].argsort(descending=True)]
    next_tokens = pd.DataFrame(
        {
            "next_token": spell.each(top),
            "before": odds[0, top].numpy(),
            "after": odds[1, top].numpy(),
        }
    )
    label = " + ".join(map(repr, changes)) or "no change"
    is_graph = isinstance(changed.module, Step35) and not changed.backend.inputs
    return Effect(label, changed.module if is_graph else changed, tokens, next_tokens, first)
