"""Type a passage, and see which of its tokens each model gets wrong."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from workbench import inside
from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.inside.passages import open_paged
from workbench.models.load import ModelSource
from workbench.plots.scene import Axis, Field, Panel, Pick, Scale, Scene, token_bars
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption
from workbench.widgets.what_if import PASSAGE, PassageBox, token_table


class TokenExplorer(Explorer):
    """Tints a text by each model's KL from the `reference`. The pointer reads their guesses."""

    @checked
    def __init__(
        self, models: Mapping[str, ModelSource], reference: ModelSource, passage: str = PASSAGE
    ) -> None:
        if not models:
            raise InputError('need at least one model, by name: {"4 bits": model}')
        original, *opened = open_paged(reference, *models.values())
        named = dict(zip(models, opened, strict=True))
        self._on = lru_cache(1)(
            lambda text: {
                name: inside.token_kl(named[name], original, text)
                for name in progress(named, "comparing")
            }
        )
        self._box = PassageBox(original, passage)
        controls = {"passage": self._box.control, "model": ipywidgets.Dropdown(options=[*named])}
        super().__init__(controls, picks=["model"], beside={"passage": self._box})

    def table(self) -> pd.DataFrame:
        """A row per token: the picked model's KL, and its and the reference's guesses."""
        values = self._values()
        tokens: pd.DataFrame = self._on(values["passage"])[values["model"]].tokens
        return token_table(tokens["token"]).join(tokens.drop(columns="token"))

    def _fit_controls(self, values: Values) -> None:
        self._box.recount()

    def _caption(self, values: Values) -> Caption:
        found = self._on(values["passage"])[values["model"]]
        kl = f"{found.tokens['kl'].mean():.3g} nats per token"
        return Caption(kl, f"is the mean KL of “{values['model']}”: {found.summary()}.")

    def _view(self, values: Values) -> Scene:
        tables = {name: found.tokens for name, found in self._on(values["passage"]).items()}

        def rows(column: str, empty: Any = "") -> Any:
            return np.array([table[column].fillna(empty) for table in tables.values()])

        kl = rows("kl", np.nan)
        fields = [
            Field("KL", kl, 4, unit="nats"),
            Field("the reference", rows("reference_guesses")),
        ]
        fields += [Field("this model", rows("guesses"))]
        fields += [Field("top guess", np.where(rows("agrees", 1), "", "changed"), mark=0)]
        grid = Panel(
            "KL of the guesses at each token",
            Axis("", [*tables], picks=[{"model": name} for name in tables]),
            Axis(),
            fields,
            Scale.ink(max(float(np.nanmax(kl)), 1e-3), power=0.5),
            marks="another top guess",
            hint="Click a row to tint the text by it",
        )
        each = Field(
            "KL", {(name,): row for name, row in zip(tables, kl, strict=True)}, 4, unit="nats"
        )
        captions = {(name,): self._caption({**values, "model": name}) for name in tables}
        return Scene(
            [grid, token_bars("KL of “{model}” (nats)", [each], ["model"])],
            [Pick("model", [*tables])],
            list(tables[values["model"]]["token"]),
            by=["model"],
            captions=captions,
        )
