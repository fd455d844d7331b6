"""Give codecs to parts of a model, and see its size and predicted KL move."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from workbench.checkpoints.names import Patterns
from workbench.core.arguments import checked
from workbench.core.digest import digest
from workbench.core.display import plus_minus
from workbench.core.errors import InputError, WorkbenchError
from workbench.core.files import StrPath
from workbench.core.sizes import Size
from workbench.models.load import ModelSource
from workbench.models.scorer import summarize
from workbench.models.texts import Texts, as_texts
from workbench.plots import style
from workbench.plots.recipes import LEAST_KL, MOST_BITS, draw_tried, recipe_map
from workbench.plots.scene import LayerGrid
from workbench.weights.calibration.calibrate import Calibration, check_unseen
from workbench.weights.codecs.codec import Codec
from workbench.weights.codecs.rounding import Rounding
from workbench.weights.engine import Engine
from workbench.weights.lab.allocate import Candidates, budget_of
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.plan import Plan
from workbench.weights.lab.predict import HARSH_KL, Prediction, prediction
from workbench.weights.lab.recipe import ORIGINAL, Lines, Recipe, label_of, weights_only
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.saving import SaveRow
from workbench.widgets.view import Caption, View, static

_CODECS = tuple(Rounding(bits) for bits in (2, 3, 4, 5, 6, 8))


class _RecipeView(View):
    script, style_sheet = static("grid.js", "recipes.js"), static("view.css", "recipes.css")
    _esm, _css = script + static("keys.js", "widget.js"), style_sheet


@dataclass(eq=False)
class _Trial:
    recipe: Recipe
    codecs: dict[str, Codec]
    key: str
    predicted: Prediction
    to_measure: bool = False
    scores: dict[str, float] | None = None


class RecipeExplorer(Explorer):
    """Layers by roles as a grid: choose cells, and give them one of the `codecs`.

    The `model` may be a `Study`, which has its own calibration and keeps what is measured here.
    Every codec is costed on every matrix first, so that each change is then a sum. It opens on the
    unchanged model, or on `recipe`; allocation keeps the `fixed` lines. Measuring scores `windows`
    windows of each `text`. `give`, `allocate`, `measure` and `save` do what the buttons do, and
    return when that is done. A recipe's name starts with its number in the order tried.
    """

    _View = _RecipeView

    @checked
    def __init__(
        self,
        model: ModelSource | Engine,
        calibration: Calibration | None = None,
        codecs: Codec | Iterable[Codec] = _CODECS,
        *,
        recipe: Lines = (),
        fixed: Lines = (),
        text: Texts | None = None,
        windows: int | None = 2,
    ) -> None:
        self._texts, self._windows = as_texts(text, "evaluation"), windows
        weights_only(recipe, "this explorer predicts, and so covers the weights")
        if isinstance(model, Engine) and calibration:
            raise InputError("a study has its own calibration; give the codecs as `codecs=`")
        engine = model if isinstance(model, Engine) else Engine(model, calibration=calibration)
        check_unseen(engine.seen, self._texts)
        self._model, self._costs = engine.source, Costs(engine)
        self._candidates = Candidates.of(self._costs, codecs, Recipe(fixed))
        self._trials: list[_Trial] = []
        self._current = self._before = self._trial(Recipe())
        self._current = self._trial(recipe if isinstance(recipe, Recipe) else Recipe(recipe))
        self.frontier = self._candidates.frontier()
        table = self._current.predicted.table
        self._on_grid = table["matrix"].isin(list(engine.calibration.inputs))
        self._cells = [[*rows["matrix"]] for _, rows in LayerGrid(table[self._on_grid]).cells]

        least, most = self._candidates.smallest / 1e6, self._before.predicted.nbytes / 1e6
        digits = max(3 - math.floor(math.log10(most)), 0)
        least = math.ceil(least * 10**digits) / 10**digits
        size = ipywidgets.FloatSlider(
            round(4.5 * self._current.predicted.weights / 8e6, digits),
            min=least,
            max=max(least, most),
            step=10**-digits,
            readout_format=f".{digits}f",
            continuous_update=False,
        )
        self._saving = SaveRow(
            "Save recipe", "recipe.json", lambda name: self._attempt(self._save_recipe, name)
        )
        buttons = [
            self._button("Allocate", lambda: self._show(self._allocated(None))),
            self._button("Measure KL", self._ask_to_measure),
        ]
        beside = ipywidgets.HBox([*buttons, self._saving], layout={"display": "contents"})
        super().__init__({"MB": size}, beside={"MB": beside})

    @property
    def recipe(self) -> Recipe:
        """The recipe on show."""
        return self._current.recipe

    @property
    def recipes(self) -> list[Recipe]:
        """The recipes tried so far, in the order of `table`."""
        return [trial.recipe for trial in self._trials]

    def table(self) -> pd.DataFrame:
        """The size and predicted KL of each recipe tried, and its `kl` if that was measured."""
        return pd.DataFrame(
            {
                "recipe": trial.recipe.label,
                "bytes": trial.predicted.nbytes,
                "bits_per_weight": trial.predicted.bits_per_weight,
                "predicted_kl": trial.predicted.kl,
                **{key: (trial.scores or {}).get(key, math.nan) for key in ("kl", "kl_se")},
            }
            for trial in self._trials
        )

    def give(self, select: Patterns, codec: Codec | None) -> None:
        """Change the recipe on show by one more line."""
        what = select if isinstance(select, str) else "a selection"
        self._show_now(self._given(Recipe([(select, codec)]), what))

    def allocate(self, size: Size | None = None) -> None:
        """Show the best recipe within `size` bytes; by default, the slider's."""
        self._show_now(self._allocated(size))

    def measure(self) -> None:
        """Apply the recipe on show, and score the model."""
        with self._lock:
            self._score(trial := self._current)
            trial.to_measure = True
            self._show_now(trial)

    def save(self, path: StrPath) -> None:
        """Save the recipe on show as .json; or the figure or the table, as any explorer does."""
        if Path(path).suffix.lower() == ".json":
            self.recipe.save(path)
        else:
            super().save(path)

    def _save_recipe(self, name: str) -> None:
        self.recipe.save(path := self._saving.target(name))
        self._saving.wrote(path)
        self._saving.say(f"{path.name} holds {self.recipe.name}.")

    def _button(self, title: str, action: Callable[[], None]) -> Any:
        button = ipywidgets.Button(description=title, layout={"width": "100px"})
        button.on_click(lambda _: self._attempt(action))
        return button

    def _attempt(self, action: Callable[..., None], *arguments: object) -> None:
        self._saving.say("")
        try:
            action(*arguments)
        except WorkbenchError as error:  # raised from a callback, it would vanish into a log
            self._saving.say(f"Not done: {error}.")

    def _picked(self, message: Mapping[str, Any]) -> None:
        if "trial" in message:
            self._attempt(self._show, self._trials[message["trial"]])
            return
        names = [name for cell in message["cells"] for name in self._cells[cell]]
        roles = self._current.predicted.table.set_index("matrix")["role"][names].unique()
        what = f"{len(names)} matrices{f' of {roles[0]}' * (len(roles) == 1)}"
        line = Recipe([(names, self._candidates.codecs[message["codec"]])])
        self._attempt(lambda: self._show(self._given(line, what)))

    def _given(self, line: Recipe, what: str) -> _Trial:
        earlier = self._trials.index(self._current)
        words = f"{what} as {label_of(*line.values())}, the rest as in recipe {earlier}"
        return self._trial(Recipe.of((self.recipe | line).codecs(self._model), words))

    def _allocated(self, size: Size | None) -> _Trial:
        size = round(self.controls["MB"].value * 1e6) if size is None else size
        return self._trial(self._candidates.within(budget_of(self._model, size, None)))

    def _ask_to_measure(self) -> None:
        self._current.to_measure = True
        self._show(self._current)

    def _trial(self, recipe: Recipe) -> _Trial:
        codecs = recipe.codecs(self._model)
        key = digest(codecs)
        if not (known := [trial for trial in self._trials if trial.key == key]):
            named = Recipe(recipe, f"recipe {len(self._trials)}: {recipe.label}")
            known = [_Trial(named, codecs, key, prediction(self._costs, codecs, named.name))]
            self._trials += known
        return known[0]

    def _choose(self, trial: _Trial) -> None:
        if trial is not self._current:
            self._before, self._current = self._current, trial

    def _show(self, trial: _Trial) -> None:
        self._choose(trial)
        if self._values() != self._shown:
            self._live.shown = None
            self._work.start(0)

    def _show_now(self, trial: _Trial) -> None:
        self._choose(trial)
        self.refresh()

    def _values(self) -> Values:
        trial = self._current
        return {**super()._values(), "trial": trial, "measure": trial.to_measure}

    def _view_key(self, values: Values) -> Hashable:
        return (*values.values(), len(self._trials))

    def _score(self, trial: _Trial) -> None:
        if trial.scores is None:
            plans = [Plan(trial.recipe, trial.codecs)]
            (found,) = self._costs.runner.measure(plans, self._texts, None, self._windows)
            tables = pd.concat({n: each.per_token for n, each in enumerate(found)}, names=["text"])
            windows = tables.groupby(["text", "window"]).ngroup()
            trial.scores = summarize(tables.assign(window=windows))

    def _draw(self, values: Values) -> None:
        if values["measure"]:
            self._score(values["trial"])
        super()._draw(values)

    def _caption(self, values: Values) -> Caption:
        trial: _Trial = values["trial"]
        found, scores = trial.predicted, trial.scores
        words = f"at {found.bits_per_weight:.2f} bits per weight"
        if not trial.codecs:
            words += ": the unchanged model"
        if scores:
            names = " and ".join(text.name for text in self._texts)
            kl = plus_minus(scores["kl"], scores["kl_se"])
            words += f". Measured on {names}, the KL is {kl}"
        words += "".join(f". {caveat[0].upper()}{caveat[1:]}" for caveat in found.caveats)
        return Caption(f"{found.nbytes / 1e6:,.4g} MB, predicted KL {found.kl:.3g}", f"{words}.")

    def _view_json(self, values: Values) -> str:
        trial: _Trial = values["trial"]
        tried = self.table().astype(object).where(lambda table: table.notna(), None)
        parts = {
            "cells": self._cell_parts(trial),
            "codecs": [_palette_entry(codec) for codec in self._candidates.codecs],
            "frontier": self.frontier[["bytes", "kl"]].to_numpy().tolist(),
            "tried": tried.to_dict("records"),
            "current": self._trials.index(trial),
            "size": values["MB"] * 1e6,
            "colors": colormaps["viridis"](np.linspace(0, 1, 17)).round(3).tolist(),
            "limits": {"leastKl": LEAST_KL, "harshKl": HARSH_KL, "mostBits": MOST_BITS},
        }
        return json.dumps(parts, separators=(",", ":"), allow_nan=False)

    def _cell_parts(self, trial: _Trial) -> list[Any]:
        table = trial.predicted.table
        table = table.assign(
            changed=table["codec"] != ORIGINAL,
            moved=table["codec"] != self._before.predicted.table["codec"],
        )
        groups = LayerGrid(table[self._on_grid]).cells
        cells = groups[["weights", "bytes", "kl"]].sum().join(groups[["changed", "moved"]].any())
        cells["name"], cells["count"] = groups["matrix"].first(), groups.size()
        cells["codecs"] = groups["codec"].unique().map(list)
        cells["router"] = [self._model.matrices[name].kind == "router" for name in cells["name"]]
        cells["bits"] = 8 * cells["bytes"] / cells["weights"]
        return cells.reset_index().to_dict("records")

    def _plot(self, figure: Figure, values: Values) -> None:
        grid, curve = style.mosaic_axes(figure, (11, 5), "gc", width_ratios=[6, 5])
        recipe_map(values["trial"].predicted.table, ax=grid)
        current = self._trials.index(values["trial"])
        draw_tried(curve, self.frontier, self.table(), current, values["MB"] * 1e6)
        style.headline(figure, self._caption(values))


def _palette_entry(codec: Codec | None) -> dict[str, str]:
    if codec is None:
        return {"method": "", "setting": ORIGINAL}
    if not codec.setting:
        return {"method": "", "setting": codec.method}
    return {"method": codec.method, "setting": codec.setting}
