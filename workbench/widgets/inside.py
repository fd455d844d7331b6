"""Type a passage, look inside the model, intervene, and see the loss move."""

from typing import Any

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import plots, step35
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import encode
from workbench.models.load import ModelSource, as_graph
from workbench.plots import style
from workbench.plots.attention import draw_effect
from workbench.plots.routing import circle_route
from workbench.widgets.explorer import Explorer, Values

PASSAGE = "The people of the United States have a right to know what their Government is doing."
_GATE_SETTINGS = {"as learnt": None, "shut": 0.0, "open": 1.0}
_MOST_WINDOW = 512


class _WhatIfExplorer(Explorer):
    def __init__(self, model: step35.Step35, passage: str, controls: dict[str, Any]) -> None:
        self._model = model
        box = ipywidgets.Textarea(passage, continuous_update=False, layout={"width": "900px"})
        super().__init__({"passage": box, **controls})

    def _changes(self, values: Values) -> list[step35.Change]:
        raise NotImplementedError

    @property
    def changes(self) -> list[step35.Change]:
        """What the controls describe, ready for `step35.what_if`."""
        return self._changes(self._values())

    def _effect(self, values: Values) -> step35.Effect:
        return step35.what_if(self._model, values["passage"], *self._changes(values))

    def table(self) -> pd.DataFrame:
        return self._effect(self._values()).tokens


class GateExplorer(_WhatIfExplorer):
    """One layer's gates and one head's attention; force that head's gate, or move the window."""

    def __init__(
        self,
        model: ModelSource,
        passage: str = PASSAGE,
        *,
        layer: int | None = None,
        head: int = 0,
        gate: str = "shut",
    ) -> None:
        graph = as_graph(model)
        config = graph.config
        gated = [number for number, part in enumerate(config.layers) if part.gated]
        layer = chosen_layers(layer, gated, "gates")[0]
        step35.ForceGate(0, layer=layer, head=head).apply(graph)
        widest = max(config.window, min(config.context, _MOST_WINDOW))
        controls = {
            "layer": ipywidgets.Dropdown(options=gated, value=layer),
            "head": ipywidgets.IntSlider(head, max=config.layers[layer].heads - 1),
            "gate": ipywidgets.Dropdown(options=list(_GATE_SETTINGS), value=gate),
            "window": ipywidgets.IntSlider(config.window, min=1, max=widest),
        }
        super().__init__(graph, passage, controls)

    def _fit_controls(self, values: Values) -> None:
        self.controls["head"].max = self._model.config.layers[values["layer"]].heads - 1

    def _changes(self, values: Values) -> list[step35.Change]:
        changes: list[step35.Change] = []
        if (gate := _GATE_SETTINGS[values["gate"]]) is not None:
            changes.append(step35.ForceGate(gate, layer=values["layer"], head=values["head"]))
        if values["window"] != self._model.config.window:
            changes.append(step35.Window(values["window"]))
        return changes

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        effect = self._effect(values)
        heads = step35.read_heads(effect.model, values["passage"])
        attention, gates, loss = style.panels(figure, (11, 6.2), "ag;al", width_ratios=(1, 1.25))
        plots.attention_map(heads, values["layer"], values["head"], ax=attention)
        plots.gate_map(heads, values["layer"], ax=gates).set_title("Gates", fontsize="medium")
        draw_effect(loss, effect)


class RouteExplorer(_WhatIfExplorer):
    """A passage's routes and one token's decision; drop an expert, the bias, or change top-k."""

    def __init__(
        self,
        model: ModelSource,
        passage: str = PASSAGE,
        *,
        layer: int | None = None,
        token: int = 1,
        drop: int | None = None,
    ) -> None:
        graph = as_graph(model)
        config = graph.config
        layer = chosen_layers(layer, config.moe_layers, "experts")[0]
        experts = [("no expert", -1), *((f"expert {n}", n) for n in range(config.experts))]
        controls = {
            "layer": ipywidgets.Dropdown(options=config.moe_layers, value=layer),
            "token": ipywidgets.IntSlider(token, max=encode(graph, passage)[0].numel() - 1),
            "drop": ipywidgets.Dropdown(options=experts, value=-1 if drop is None else drop),
            "top_k": ipywidgets.IntSlider(config.top_k, min=1, max=config.experts),
        }
        if any(part.moe and part.router_bias for part in config.layers):
            controls["bias"] = ipywidgets.Dropdown(options=["as learnt", "zero"])
        super().__init__(graph, passage, controls)

    def _fit_controls(self, values: Values) -> None:
        self.controls["token"].max = encode(self._model, values["passage"])[0].numel() - 1

    def _changes(self, values: Values) -> list[step35.Change]:
        changes: list[step35.Change] = []
        if values["drop"] >= 0:
            changes.append(step35.DropExpert(values["drop"], layer=values["layer"]))
        if values["top_k"] != self._model.config.top_k:
            changes.append(step35.TopK(values["top_k"]))
        if values.get("bias") == "zero":
            changes.append(step35.ZeroRouterBias())
        return changes

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        effect = self._effect(values)
        routes = step35.read_routes(effect.model, values["passage"])
        top, decision, loss = style.panels(figure, (11, 6.6), "tt;dl", width_ratios=(1, 1.5))
        circle_route(plots.route_map(routes, ax=top), routes, values["layer"], values["token"])
        plots.decision(routes, values["layer"], values["token"], ax=decision)
        draw_effect(loss, effect)
