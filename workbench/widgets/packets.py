"""Click packets to lose them, and watch the repair."""

import math
from collections.abc import Iterable
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
import traitlets
from matplotlib.figure import Figure

from workbench import link
from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_choice
from workbench.link import packet
from workbench.link.transfer import Repair
from workbench.plots.link import draw_repair
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption

_DATA, _MOST_PARITY, _PACKET_SIZE, _MOST_DATA = 27, 12, 64, 120
_COLUMNS = 14


class _PacketGrid(ipywidgets.Box):  # type: ignore[misc]
    """A button for each packet, in a row for each block. `value` holds the lost ones' numbers."""

    value = traitlets.Tuple()

    def __init__(self, data: int, lost: Iterable[int]) -> None:
        self._buttons = [
            ipywidgets.ToggleButton(layout={"width": "auto", "padding": "0"})
            for _ in range(data + _MOST_PARITY)
        ]
        self._labels = [ipywidgets.Label(f"block {block}") for block in range(_MOST_PARITY)]
        layout = {"display": "grid", "width": "100%", "max_width": "940px"}
        layout["grid_template_columns"] = f"64px repeat({_COLUMNS}, 1fr)"
        super().__init__([*self._buttons, *self._labels], layout=layout)
        for button in self._buttons:
            button.observe(self._clicked, "value")
        self.value = tuple(sorted(lost))

    def arrange(self, plan: link.Plan) -> None:
        rows = math.ceil(math.ceil(plan.total / plan.blocks) / _COLUMNS)
        for block, label in enumerate(self._labels):
            label.layout.grid_area = f"{block * rows + 1} / 1"
            label.layout.display = None if block < plan.blocks else "none"
        for index, button in enumerate(self._buttons):
            place, block = divmod(index, plan.blocks)
            row, column = divmod(place, _COLUMNS)
            button.description = f"{'P' * (index >= plan.data)}{index}"
            button.layout.grid_area = f"{block * rows + row + 1} / {column + 2}"
            button.layout.display = None if index < plan.total else "none"

    def _clicked(self, change: Any) -> None:
        index = {self.children.index(change.owner)}
        self.value = tuple(sorted({*self.value} | index if change.new else {*self.value} - index))

    @traitlets.observe("value")
    def _show(self, _change: Any) -> None:
        for index, button in enumerate(self._buttons):
            lost = index in self.value
            button.value, button.button_style = lost, "warning" * lost
            button.style.text_decoration = "line-through" if lost else "none"


def _rings(rows: int, columns: int) -> bytes:
    """Return a picture of rings with a row for each packet, so that a wrong repair would show."""
    y, x = np.mgrid[-1 : 1 : rows * 1j, -1 : 1 : columns * 1j]
    return bytes((127.5 + 127 * np.cos(11 * np.hypot(x, y))).astype(np.uint8).tobytes())


class PacketExplorer(Explorer):
    """Shows what a code repairs of a small `payload`, by default a picture, with packets `lost`."""

    @checked
    def __init__(
        self,
        payload: bytes | None = None,
        *,
        code: str = "rs",
        parity: int = 4,
        lost: Iterable[int] = (5, 13, 14),
    ) -> None:
        if payload is None:
            body = _PACKET_SIZE - packet.overhead(2)
            payload = _rings(_DATA, body)[: -packet.TRAILER_BYTES]
        self._payload = payload
        data = link.plan(len(payload), packet_size=_PACKET_SIZE, parity=_MOST_PARITY).data
        if data > _MOST_DATA:
            raise InputError(
                f"the grid shows {_MOST_DATA} packets, and this payload needs {data:,}"
            )
        check_choice("code", code, ("xor", "rs"))
        check_choice("parity", parity, range(_MOST_PARITY + 1))
        controls = {
            "code": ipywidgets.Dropdown(options=["xor", "rs"], value=code),
            "parity": ipywidgets.IntSlider(parity, max=_MOST_PARITY),
            "lost": _PacketGrid(data, lost),
        }
        super().__init__(
            controls, beside={"parity": ipywidgets.Label("Click a packet to lose it.")}
        )

    def _transfer(self, values: Values) -> link.Transfer:
        options = {"code": values["code"], "parity": values["parity"]}
        return link.split(self._payload, packet_size=_PACKET_SIZE, **options)

    def _repair(self, values: Values) -> Repair:
        return Repair(self._transfer(values), values["lost"])

    def _fit_controls(self, values: Values) -> None:
        self.controls["lost"].arrange(self._transfer(values).plan)

    def _caption(self, values: Values) -> Caption:
        repair = self._repair(values)
        plan = repair.plan
        lost, missing = (~repair.arrived[: plan.data]).sum(), (~repair.known).sum()
        blocks = "All packets share one block, which" if plan.blocks == 1 else "Each block"
        return Caption(
            f"{lost - missing} of {lost}",
            f"lost data packets are repaired. {blocks} can lose as many as it has parity packets "
            "(P).",
        )

    def table(self) -> pd.DataFrame:
        repair = self._repair(self._values())
        plan, index = repair.plan, np.arange(repair.plan.total)
        repaired = np.isin(index, np.flatnonzero(repair.known)) & ~repair.arrived
        columns = {"packet": index, "block": index % plan.blocks, "parity": index >= plan.data}
        return pd.DataFrame(columns | {"arrived": repair.arrived, "repaired": repaired})

    def _plot(self, figure: Figure, values: Values) -> None:
        draw_repair(figure, self._repair(values))
