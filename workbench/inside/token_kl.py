"""Which tokens of a passage one model predicts otherwise than another."""

from dataclasses import dataclass

import pandas as pd
from torch import Tensor

from workbench.core import display
from workbench.core.errors import check_count
from workbench.inside.passages import TextOrTokens, encode, open_paged
from workbench.models.comparable import check_comparable
from workbench.models.load import ModelSource
from workbench.models.scorer import score_tokens
from workbench.models.spelling import Speller
from workbench.models.texts import Text

_GUESSES = 3


@dataclass(frozen=True, eq=False, repr=False)
class TokenKl(display.Result):
    """A row of `tokens` for each: the KL of the guesses at it, and each model's likeliest.

    Nothing predicts the first token, so its row is empty.
    """

    model: str
    reference: str
    tokens: pd.DataFrame

    def worst(self, count: int = 5) -> pd.DataFrame:
        """Return the tokens with the highest KL, each after the words that lead up to it."""
        check_count("count", count)
        rows, pieces = self.tokens.nlargest(count, "kl"), self.tokens["token"]
        before = [repr("".join(pieces[max(at - 6, 0) : at])) for at in rows.index]
        names = display.whole_tokens(pieces)
        rows = rows.assign(after=before, token=[repr(names[at]) for at in rows.index])
        return rows[["after", "token", "kl", "reference_guesses", "guesses"]]

    def summary(self) -> str:
        kl = self.tokens["kl"].dropna().sort_values(ascending=False)
        words = f"the top guess is the same for {self.tokens['agrees'].mean():.0%} of {len(kl):,}"
        if kl.sum() < 1e-6 * len(kl):
            return f"{words} tokens"
        half = int((kl.cumsum() < kl.sum() / 2).sum()) + 1
        return f"{words} tokens, and half of the KL comes from {half} of them"

    def _parts(self) -> list[display.Part]:
        kl = f"KL {self.tokens['kl'].mean():.3g} nats per token"
        return [f"{self.model} against {self.reference}: {kl}; {self.summary()}", self.worst()]


def token_kl(model: ModelSource, reference: ModelSource, passage: TextOrTokens) -> TokenKl:
    """Compare any two models that share a tokenizer, token by token."""
    changed, original = open_paged(model, reference)
    ids, spell = encode(original, passage, least=2)
    if isinstance(passage, str | Text) and changed.tokenizer not in (None, original.tokenizer):
        text = Text("passage", passage) if isinstance(passage, str) else passage
        check_comparable(changed, original, [text])
    after, before = (each.logits(encode(each, ids)[0])[:-1] for each in (changed, original))
    scores = score_tokens(ids[1:], after, before).drop(columns="reference_entropy")
    scores = scores.assign(
        reference_guesses=_guesses(before, spell), guesses=_guesses(after, spell)
    )
    tokens = pd.DataFrame({"token": spell(ids)}).join(scores.set_axis(range(1, len(ids))))
    return TokenKl(changed.name, original.name, tokens)


def _guesses(logits: Tensor, spell: Speller) -> list[str]:
    odds, likeliest = logits.softmax(-1).topk(min(_GUESSES, logits.shape[1]))
    return [
        ", ".join(f"{token!r} {p:.0%}" for token, p in zip(spell.each(ids), row, strict=True))
        for ids, row in zip(likeliest, odds.tolist(), strict=True)
    ]
