"""Type a passage, change the model, and see the loss move."""

from bisect import bisect_right
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import ipywidgets
import pandas as pd

from workbench import inside
from workbench.core import display
from workbench.inside.passages import token_ids
from workbench.models.load import ModelSource
from workbench.models.model import Model
from workbench.plots.scene import Field, Panel, token_bars
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption

PASSAGE = "The people of the United States have a right to know what their Government is doing."
_COMFORTABLE_TOKENS = 512
Inside = TypeVar("Inside")


class PassageBox(ipywidgets.VBox):  # type: ignore[misc]
    """Counts the tokens in its `control`, and offers to trim a long passage."""

    def __init__(self, model: Model, passage: str) -> None:
        self._model, self._most = (
            model,
            min(model.context or _COMFORTABLE_TOKENS, _COMFORTABLE_TOKENS),
        )
        layout = {"flex": "1 1 calc(100% - 170px)", "max_width": "840px"}
        self.control = ipywidgets.Textarea(passage, rows=3, layout=layout)
        self.count, self._label = 0, ipywidgets.Label()
        self.trim = ipywidgets.Button(description=f"Trim to {self._most}", layout={"width": "auto"})
        self.trim.on_click(self._trim)
        super().__init__([self._label, self.trim], layout={"width": "150px"})

    def recount(self) -> None:
        self.count, context = self._count(self.control.value), self._model.context
        self._label.value = (
            f"{self.count:,} of {context:,} tokens" if context else f"{self.count:,} tokens"
        )
        self.trim.layout.display = None if self.count > self._most else "none"

    def _count(self, text: str) -> int:
        return len(token_ids(self._model, text))

    def _trim(self, _button: object) -> None:
        text = self.control.value
        too_long = bisect_right(
            range(len(text) + 1), self._most, key=lambda n: self._count(text[:n])
        )
        self.control.value = text[: too_long - 1]


def token_table(tokens: Iterable[str]) -> pd.DataFrame:
    named = display.whole_tokens(tokens)
    return pd.DataFrame({"position": range(len(named)), "token": named})


class Run(NamedTuple, Generic[Inside]):
    """The heads or routes `before` and `after` the changes; with none, the same object."""

    effect: inside.Effect
    before: Inside
    after: Inside


def add_place(
    controls: dict[str, Any], change: str, off: object, places: Mapping[str, Values]
) -> None:
    """Add the menu `at`, which says where the menu `change` acts. `places` are picks, by label.

    It takes the picked place as `change` leaves its value `off`, and is hidden until then. So
    later picks only look at other places, and leave the change where it is.
    """
    controls["at"] = at = ipywidgets.Dropdown(options=list(places))
    menu = controls[change]

    def follow(before: object) -> None:
        at.layout.display = None if menu.value != off else "none"
        for label, picks in places.items():
            if before == off and all(controls[name].value == picks[name] for name in picks):
                at.value = label

    follow(off)
    menu.observe(lambda moved: follow(moved.old), "value")


class WhatIfExplorer(Explorer, Generic[Inside]):
    def __init__(
        self,
        model: Model,
        passage: str,
        controls: Mapping[str, Any],
        picks: Collection[str],
    ) -> None:
        self._model, self._box = model, PassageBox(model, passage)
        self._original = lru_cache(1)(lambda passage: self._read(model, passage))
        self._cached_run = lru_cache(1)(self._new_run)
        controls = {"passage": self._box.control, **controls}
        super().__init__(controls, picks=picks, beside={"passage": self._box})

    def _changes(self, values: Values) -> dict[str, inside.Change]:
        """Return the changes that the controls ask for, keyed by their descriptions."""
        raise NotImplementedError

    def _read(self, model: ModelSource, passage: str) -> Inside:
        raise NotImplementedError

    @property
    def changes(self) -> list[inside.Change]:
        """The changes that the controls describe, ready for `inside.what_if`."""
        return list(self._changes(self._values()).values())

    def _fit_controls(self, values: Values) -> None:
        self._box.recount()

    def _view_key(self, values: Values) -> Hashable:
        return values["passage"], *self._changes(values)

    def _run(self, values: Values) -> Run[Inside]:
        return self._cached_run(values["passage"], *self._changes(values).values())

    def _new_run(self, passage: str, *changes: inside.Change) -> Run[Inside]:
        effect, before = inside.what_if(self._model, passage, *changes), self._original(passage)
        return Run(effect, before, self._read(effect.model, passage) if changes else before)

    def _caption(self, values: Values) -> Caption:
        effect, changes = self._run(values).effect, " and ".join(self._changes(values))
        row, count = effect.row(), len(effect.tokens) + 1
        if not changes:
            return Caption(
                f"{row['loss_before']:.3f} nats per token",
                f"is the unchanged model's loss on these {count} tokens. Lower is less surprised.",
            )
        return Caption(
            f"{row['loss_change']:+.3f} nats per token",
            f"from {changes}: the loss on these {count} tokens goes from {row['loss_before']:.3f} "
            f"to {row['loss_after']:.3f}, and the likeliest token stays the same "
            f"{row['top1_agreement']:.0%} of the time.",
        )

    def _token_table(self, effect: inside.Effect, tokens: list[str]) -> pd.DataFrame:
        """Return each token's scores. The first is never predicted, so it has none."""
        scores = effect.tokens.drop(columns="token").astype({"agrees": "boolean"})
        return token_table(tokens).join(scores.set_axis(range(1, len(tokens))))

    def _loss_panel(self, run: Run[Inside]) -> Panel:
        rows = run.effect.tokens.reindex(range(-1, len(run.effect.tokens)))
        top = {
            when: rows[f"top_{when}"].map(repr, "ignore").fillna("") for when in ("before", "after")
        }
        if run.before is run.after:
            fields = [Field("loss", rows["loss_before"], unit="nats")]
            fields += [Field("likeliest here", top["before"])]
            return token_bars("Loss on each token (nats)", fields)
        fields = [Field("loss change", rows["loss_after"] - rows["loss_before"], unit="nats")]
        fields += [Field(f"loss {when}", rows[f"loss_{when}"]) for when in top]
        fields += [Field(f"likeliest {when}", tokens) for when, tokens in top.items()]
        return token_bars("Change in each token's loss (nats; up is worse)", fields)

    def _notes(self, run: Run[Inside]) -> dict[str, str]:
        if run.before is run.after:
            return {"Next token": run.effect.likeliest("before")}
        return {f"Next token {when}": run.effect.likeliest(when) for when in ("before", "after")}
