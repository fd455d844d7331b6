"""Walk along a text, and see which tokens compression sent to other experts."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from workbench import inside
from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.inside import Drift
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import open_paged
from workbench.inside.routes import listed
from workbench.models.load import ModelSource
from workbench.plots import style
from workbench.plots.scene import Axis, Field, Panel, Pick, Scale, Scene, layer_rows, token_bars
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption
from workbench.widgets.what_if import PASSAGE, PassageBox, token_table


class DriftExplorer(Explorer):
    """Shows which tokens changed expert. `drifts` maps names to results of `inside.drift`.

    Given the original as `reference`, they are the compressed models themselves, and the reader
    types the `passage`.
    """

    @checked
    def __init__(
        self,
        drifts: Mapping[str, Drift] | Mapping[str, ModelSource],
        *,
        start: int = 0,
        reference: ModelSource | None = None,
        passage: str = PASSAGE,
    ) -> None:
        given: dict[str, Any] = dict(drifts)
        if any(isinstance(each, Drift) != (reference is None) for each in given.values()):
            raise InputError("need results of inside.drift, or models and their reference=")
        if not given or (reference is None and not all(each.flips for each in given.values())):
            raise InputError("need at least one drift, of a model with experts")
        self._box, controls, beside = None, {}, {}
        self._drifts_on: Callable[[str | None], Mapping[str, Drift]] = lambda _: given
        if reference is None:
            layers = list(next(iter(given.values())).flips)
        else:
            original, *opened = open_paged(reference, *given.values())
            layers = list(chosen_layers(None, original.layout.moe_layers, "experts"))
            models = dict(zip(given, opened, strict=True))
            self._drifts_on = lru_cache(1)(
                lambda text: {
                    name: inside.drift(models[name], original, passage=text)
                    for name in progress(models, "comparing")
                }
            )
            self._box = beside["passage"] = PassageBox(original, passage)
            controls["passage"] = self._box.control
        picks = {
            "model": ipywidgets.Dropdown(options=list(given)),
            "layer": ipywidgets.Dropdown(options=layers, value=layers[-1]),
            "start": ipywidgets.IntSlider(start, max=max(start, 0)),
        }
        super().__init__(controls | picks, picks=picks, beside=beside)

    def table(self) -> pd.DataFrame:
        """A row per token from `start` on: its KL, and by layer its flips and moves."""
        values = self._values()
        drift = self._drift(values)
        columns = {f"flips_{layer}": flips for layer, flips in drift.flips.items()}
        columns |= {f"moves_{layer}": _arrows(drift, layer) for layer in drift.choices}
        tokens = drift.tokens.assign(**token_table(drift.tokens["token"]).to_dict("series"))  # type: ignore[arg-type]
        return tokens.join(pd.DataFrame(columns)).iloc[values["start"] :]

    def _drifts(self, values: Values) -> Mapping[str, Drift]:
        return self._drifts_on(values.get("passage"))

    def _drift(self, values: Values) -> Drift:
        return self._drifts(values)[values["model"]]

    def _fit_controls(self, values: Values) -> None:
        if self._box:
            self._box.recount()
        count = self._box.count if self._box else self._count(values)
        self.controls["start"].max = max(count - style.MOST_NAMED_TOKENS, 0)

    def _count(self, values: Values) -> int:
        return min(len(drift.tokens) for drift in self._drifts(values).values())

    def _caption(self, values: Values) -> Caption:
        drift = self._drift(values)
        row, share = drift.row(), drift.routing_share
        words = f"go to another expert at {values['model']}, over {len(drift.tokens):,} tokens. "
        words += f"The KL from the original is {row['kl']:.3g} nats per token"
        if np.isfinite(share):
            verb = "removes" if share >= 0 else "adds"
            words += f"; replaying the original routes {verb} {abs(share):.0%} of it"
        return Caption(f"{row['route_flips']:.1%} of picks", f"{words}.")

    def _view(self, values: Values) -> Scene:
        drifts, first, count = self._drifts(values), self._drift(values), self._count(values)

        def each(read: Callable[[Drift], Any]) -> dict[tuple[Any, ...], Any]:
            return {(name,): np.asarray(read(d))[..., :count] for name, d in drifts.items()}

        def experts(side: int) -> dict[tuple[Any, ...], Any]:
            return each(lambda d: [listed(pair[side]) for pair in d.choices.values()])

        flips = each(lambda d: [*d.flips.values()])
        arrows = each(lambda d: [_arrows(d, layer) for layer in d.choices])
        fields = [Field("experts changed", flips, 0)]
        fields += [Field("moved", arrows, written=True, unit="from which expert to which")]
        fields += [Field("experts before", experts(0)), Field("experts after", experts(1))]
        scale = Scale.ink(max(2, *(int(grid.max()) for grid in flips.values())))
        hint, rows = "Click a row to write its moves in the text", layer_rows(first.flips)
        routes = Panel("Experts changed", rows, Axis(), fields, scale, by=["model"], hint=hint)
        replayed = each(lambda d: d.tokens["kl_weights_only"])
        kls = [
            Field("KL", each(lambda d: d.tokens["kl"]), 4, unit="nats"),
            Field("with the original routes", replayed, 4, ticked=True),
            Field("with the original weights", each(lambda d: d.tokens["kl_routes_only"]), 4),
        ]
        captions = {(name,): self._caption({**values, "model": name}) for name in drifts}
        return Scene(
            [routes, token_bars("KL from the original after each token (nats)", kls, ["model"])],
            [Pick("model", [*drifts]), Pick("layer", [*first.flips])],
            list(first.tokens["token"][:count]),
            by=["model"],
            captions=captions,
        )


def _arrows(drift: Drift, layer: int) -> Any:
    """Return each token's moves in one layer, like "3→9"."""
    arrows = np.full(len(drift.tokens), "", object)
    for position, old, new in drift.moves(layer)[["position", "from_expert", "to_expert"]].values:
        arrows[position] = f"{arrows[position]} {old}→{new}".lstrip()
    return arrows
