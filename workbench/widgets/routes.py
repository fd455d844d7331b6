"""The experts that each token goes to, and the scores behind one layer's choices."""

from dataclasses import replace
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench import inside
from workbench.core.arguments import checked
from workbench.core.errors import check_choice
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import open_model
from workbench.inside.routes import LayerRoutes, listed
from workbench.models.load import ModelSource
from workbench.plots.routing import route_panel
from workbench.plots.scene import Axis, Field, Panel, Pick, Scale, Scene
from workbench.widgets.explorer import Values
from workbench.widgets.what_if import PASSAGE, Run, WhatIfExplorer, add_place


class RouteExplorer(WhatIfExplorer[inside.Routes]):
    """Shows routes and router scores, and the effect of changing the experts, bias or top-k.

    A dropped expert stays `at` its layer while others are picked.
    """

    @checked
    def __init__(
        self,
        model: ModelSource,
        passage: str = PASSAGE,
        *,
        layer: int | None = None,
        token: int = 1,
        drop: int | None = None,
    ) -> None:
        layout = (opened := open_model(model)).layout
        layer = chosen_layers(layer, layout.moe_layers, "experts")[0]
        if drop is not None:
            check_choice("drop", drop, range(layout.experts))
        experts = [("no expert", -1), *((f"expert {n}", n) for n in range(layout.experts))]
        controls = {
            "layer": ipywidgets.Dropdown(options=layout.moe_layers, value=layer),
            "token": ipywidgets.IntSlider(token, max=opened.context or token),
            "drop": ipywidgets.Dropdown(options=experts, value=-1 if drop is None else drop),
        }
        self._places = {f"layer {n}": {"layer": n} for n in layout.moe_layers}
        add_place(controls, "drop", -1, self._places)
        controls["top_k"] = ipywidgets.IntSlider(layout.top_k, min=1, max=layout.experts)
        if layout.biased:
            controls["bias"] = ipywidgets.Dropdown(options=["as learnt", "zero"])
        super().__init__(opened, passage, controls, ("layer", "token"))

    def table(self) -> pd.DataFrame:
        """A row per token: its loss, its experts in each layer, and the picked layer's scores."""
        values = self._values()
        run, columns = self._run(values), {}
        for (layer, stages), moved in zip(run.after.stages.items(), _moved(run), strict=True):
            columns[f"experts_{layer}"], columns[f"moved_{layer}"] = listed(stages.choice), moved
        stages = run.after.at(values["layer"])
        for name, grid in (("score", stages.scores.T), ("weight", _spread(stages, stages.weights))):
            columns |= {f"{name}_of_{expert}": row for expert, row in enumerate(grid)}
        tokens = self._token_table(run.effect, list(run.after.tokens["token"]))
        return tokens.join(pd.DataFrame(columns))

    def _read(self, model: ModelSource, passage: str) -> inside.Routes:
        return inside.read_routes(model, passage)

    def _fit_controls(self, values: Values) -> None:
        super()._fit_controls(values)
        self.controls["token"].max = max(self._box.count - 1, 1)

    def _changes(self, values: Values) -> dict[str, inside.Change]:
        changes: dict[str, inside.Change] = {}
        if (drop := values["drop"]) >= 0:
            layer = self._places[values["at"]]["layer"]
            words = f"dropping expert {drop} of layer {layer}"
            changes[words] = inside.DropExpert(drop, layer=layer)
        if (top_k := values["top_k"]) != self._model.layout.top_k:
            changes[f"routing to the top {top_k}"] = inside.TopK(top_k)
        if values.get("bias") == "zero":
            changes["routing with no bias"] = inside.ZeroRouterBias()
        return changes

    def _view(self, values: Values) -> Scene:
        run = self._run(values)
        panels = [_route_panel(run), _score_panel(run), self._loss_panel(run)]
        tokens = list(run.after.tokens["token"])
        return Scene(panels, [Pick("layer", [*run.after.stages])], tokens, self._notes(run))


def _moved(run: Run[inside.Routes]) -> NDArray[Any]:
    """Return [layers, tokens]: whether the token goes to another set of experts than it did."""
    pairs = zip(run.before.stages.values(), run.after.stages.values(), strict=True)
    return np.stack([(before.used != after.used).any(1) for before, after in pairs])


def _spread(stages: LayerRoutes, chosen: NDArray[Any]) -> NDArray[Any]:
    """Return the chosen experts' values as [experts, tokens], with NaN for the others."""
    grid = np.full(stages.scores.shape, np.nan)
    np.put_along_axis(grid, stages.choice, chosen, 1)
    return grid.T


def _route_panel(run: Run[inside.Routes]) -> Panel:
    before, after = (
        [s.choice for s in routes.stages.values()] for routes in (run.before, run.after)
    )
    panel = route_panel(run.after)
    fields = [
        *panel.fields,
        Field("all its experts", [*map(listed, after)]),
        Field("before", np.where(_moved(run), [*map(listed, before)], ""), mark=0),
    ]
    marks = "other experts than before" * (run.before is not run.after)
    return replace(panel, fields=fields, marks=marks, hint="Click a row to pick its layer")


def _score_panel(run: Run[inside.Routes]) -> Panel:
    layers = {(layer,): stages for layer, stages in run.after.stages.items()}
    scores = {key: stages.scores.T for key, stages in layers.items()}
    ranks = np.arange(1, next(iter(layers.values())).choice.shape[1] + 1)
    gains = {k: (s.used * 1 - run.before.at(k[0]).used).T for k, s in layers.items()}
    moves = {
        key: np.array(["no longer chosen", "", "newly chosen"])[g + 1] for key, g in gains.items()
    }
    fields = [
        Field("score", scores),
        Field("with its bias", {key: stages.biased.T for key, stages in layers.items()}),
        Field("choice", {key: _spread(s, ranks) for key, s in layers.items()}, 0, written=True),
        Field("weight", {key: _spread(s, s.weights) for key, s in layers.items()}),
        Field("change", moves, mark=0),
    ]
    everything = np.stack(list(scores.values()))
    return Panel(
        "The router's scores in layer {layer}, with its choices numbered",
        Axis("expert", [str(expert) for expert in range(everything.shape[1])]),
        Axis(),
        fields,
        Scale.ink(float(everything.max()), low=float(everything.min(initial=0))),
        by=("layer",),
        marks="choice changed" * (run.before is not run.after),
    )
