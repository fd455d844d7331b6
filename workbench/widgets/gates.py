"""Every head's gate, and one head's attention."""

from collections.abc import Hashable, Mapping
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
from workbench.models.load import ModelSource
from workbench.plots.attention import attention_panel
from workbench.plots.scene import Axis, Field, Panel, Pick, Scale, Scene
from workbench.widgets.explorer import Values
from workbench.widgets.what_if import PASSAGE, Run, WhatIfExplorer, add_place

_GATE_SETTINGS = {"as learnt": None, "shut": 0.0, "open": 1.0}
_MOST_WINDOW, _MOVED = 512, 0.02
_MARKS = f"moved by {_MOVED} or more"
# About 3 MB. Past this, only the heads nearest to the picked one go to the browser.
_MOST_ATTENTION_VALUES = 2_000_000


class GateExplorer(WhatIfExplorer[inside.Heads]):
    """Shows gates and attention, and the effect of forcing a gate or changing the window.

    `gate` is "as learnt", "shut" or "open". A forced gate stays `at` its head while others are
    picked. A model with no gates shows its attention, and its heads can be shut all the same.
    """

    @checked
    def __init__(
        self,
        model: ModelSource,
        passage: str = PASSAGE,
        *,
        layer: int | None = None,
        head: int = 0,
        gate: str = "as learnt",
    ) -> None:
        layout = (opened := open_model(model)).layout
        gated, attending = layout.gated_layers, layout.attention_layers
        self._heads = {
            n: layout.heads[n] for n in gated or chosen_layers(None, attending, "attention")
        }
        layer = next(iter(self._heads)) if layer is None else layer
        check_choice(f"a layer with {'gates' if gated else 'attention'}", layer, self._heads)
        check_choice("head", head, range(self._heads[layer]))
        settings = [name for name in _GATE_SETTINGS if gated or name != "open"]
        check_choice("gate", gate, settings)
        controls = {
            "layer": ipywidgets.Dropdown(options=list(self._heads), value=layer),
            "head": ipywidgets.IntSlider(head, max=self._heads[layer] - 1),
            "gate": ipywidgets.Dropdown(options=settings, value=gate),
        }
        self._places = {
            f"layer {n}, head {h}": {"layer": n, "head": h}
            for n, most in self._heads.items()
            for h in range(most)
        }
        add_place(controls, "gate", "as learnt", self._places)
        if layout.sliding:
            widest = max(layout.window, min(opened.context or _MOST_WINDOW, _MOST_WINDOW))
            controls["window"] = ipywidgets.IntSlider(layout.window, min=1, max=widest)
        super().__init__(opened, passage, controls, ("layer", "head"))

    def table(self) -> pd.DataFrame:
        """A row per token: its loss, each `gate_LAYER_HEAD`, and the picked head's attention."""
        values = self._values()
        effect, _, heads = self._run(values)
        columns = {
            f"gate_{layer}_{head}": gate
            for layer, gates in heads.gates.items()
            for head, gate in enumerate(gates.T)
        }
        attention = heads.attention[values["layer"]][values["head"]]
        columns |= {f"attention_on_{token}": share for token, share in enumerate(attention.T)}
        return self._token_table(effect, heads.tokens).join(pd.DataFrame(columns))

    def _read(self, model: ModelSource, passage: str) -> inside.Heads:
        return inside.read_heads(model, passage)

    def _fit_controls(self, values: Values) -> None:
        super()._fit_controls(values)
        self.controls["head"].max = self._heads[values["layer"]] - 1

    def _changes(self, values: Values) -> dict[str, inside.Change]:
        changes: dict[str, inside.Change] = {}
        window = self._model.layout.window
        if (gate := _GATE_SETTINGS[values["gate"]]) is not None:
            layer, head = self._places[values["at"]].values()
            words = f"holding head {head} of layer {layer} {values['gate']}"
            if self._model.layout.gated_layers:
                changes[words] = inside.ForceGate(gate, layer=layer, head=head)
            else:
                changes[words] = inside.ShutHead(head, layer=layer)
        if values.get("window", window) != window:
            changes[f"a window of {values['window']}"] = inside.Window(values["window"])
        return changes

    def _maps_sent(self, values: Values) -> tuple[tuple[int, int], ...]:
        sliding, count = self._model.layout.sliding, self._box.count
        heads = [(layer, head) for layer, most in self._heads.items() for head in range(most)]
        heads.sort(key=lambda at: (abs(at[0] - values["layer"]), abs(at[1] - values["head"])))
        window = min(values.get("window", count), count / 2)
        reach = [window if layer in sliding else count / 2 for layer, _ in heads]
        fitting = int((count * np.cumsum(reach) <= _MOST_ATTENTION_VALUES).sum())
        return tuple(sorted(heads[: max(fitting, 1)]))

    def _view_key(self, values: Values) -> Hashable:
        return super()._view_key(values), self._maps_sent(values)

    def _view(self, values: Values) -> Scene:
        run = self._run(values)
        panels = [self._head_panel(run), self._attention_panel(run, values), self._loss_panel(run)]
        heads = Pick("head", range(max(self._heads.values())), counts={"layer": self._heads})
        picks, layout = [Pick("layer", [*self._heads]), heads], [[1, 0], [1, 2]]
        return Scene(panels, picks, run.after.tokens, self._notes(run), layout)

    def _head_panel(self, run: Run[inside.Heads]) -> Panel:
        gated = bool(run.after.gates)
        before, after = (
            np.vstack([h.gates[n].T if gated else h.attention[n][..., 0] for n in self._heads])
            for h in (run.before, run.after)
        )
        picks = [{"layer": n, "head": h} for n, most in self._heads.items() for h in range(most)]
        labels = ["{layer}, head {head}".format(**pick) for pick in picks]
        rows = Axis("layer", labels, picks=picks, groups=[str(pick["layer"]) for pick in picks])
        fields = [Field("gate" if gated else "attention on the first token", after)]
        if changed := run.before is not run.after:
            fields.append(Field("moved by", after - before, mark=_MOVED))
        what = "Gates, from 0 (shut) to 1 (open)" if gated else "Attention on the first token"
        scale, hint = Scale.of("cividis", 0, 1), "Click a row to pick its head"
        return Panel(what, rows, Axis(), fields, scale, marks=_MARKS * changed, hint=hint)

    def _attention_panel(self, run: Run[inside.Heads], values: Values) -> Panel:
        sent, heads = self._maps_sent(values), run.after
        hidden = {layer: heads.hidden(layer) for layer in {layer for layer, _ in sent}}

        def maps(layers: Mapping[int, NDArray[Any]]) -> dict[tuple[int, ...], NDArray[Any]]:
            return {(n, h): np.where(hidden[n], np.nan, layers[n][h]) for n, h in sent}

        title = "Attention of layer {layer}, head {head}: where each row's token looks"
        panel = replace(attention_panel(title, maps(heads.attention)), by=("layer", "head"))
        if run.before is heads:
            return panel
        moves = {n: heads.attention[n] - run.before.attention[n] for n in hidden}
        moved = Field("moved by", maps(moves), mark=_MOVED)
        return replace(panel, fields=[*panel.fields, moved], marks=_MARKS)
