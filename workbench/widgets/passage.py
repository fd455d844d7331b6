"""The box in which a reader types a passage, and the table of its tokens."""

from bisect import bisect_right
from collections.abc import Iterable

import ipywidgets
import pandas as pd

from workbench.core import display
from workbench.graph.step35 import Step35
from workbench.inside.passages import token_ids

PASSAGE = "The people of the United States have a right to know what their Government is doing."
_COMFORTABLE_TOKENS = 512


class PassageBox(ipywidgets.VBox):  # type: ignore[misc]
    """Counts the tokens in its `control`, and offers to trim a long passage."""

    def __init__(self, model: Step35, passage: str) -> None:
        self._model, self._most = model, min(model.config.context, _COMFORTABLE_TOKENS)
        layout = {"flex": "1 1 calc(100% - 170px)", "max_width": "840px"}
        self.control = ipywidgets.Textarea(passage, rows=3, layout=layout)
        self.count, self._label = 0, ipywidgets.Label()
        self.trim = ipywidgets.Button(description=f"Trim to {self._most}", layout={"width": "auto"})
        self.trim.on_click(self._trim)
        super().__init__([self._label, self.trim], layout={"width": "150px"})

    def recount(self) -> None:
        self.count, context = self._count(self.control.value), self._model.config.context
        self._label.value = f"{self.count:,} of {context:,} tokens"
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
