import io
import json
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from builders import write_gguf
from matplotlib.figure import Figure

from workbench import ggufio, plots, weights, widgets
from workbench.plots import style
from workbench.plots.scene import Scene
from workbench.widgets.view import to_json

# Each name, and what a reader should see of it.
NAMES = {
    "a\x1b[31m\x00b\r": r"a\x1b[31m\x00b\r",
    "a\uffff": r"a\uffff",
    r"--> <b> & $\frac$": r"--> <b> & $\frac$",
}


def words_in(figure):
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return "".join(ElementTree.fromstring(svg.getvalue()).itertext())


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
def test_a_name_reaches_an_svg_as_text(name, shown):
    table = weights.sweep(weights.Matrix(torch.randn(8, 32)), weights.Rounding(4))
    for column in ("matrix", "method"):
        named = table.assign(**{column: name})
        assert shown in words_in(plots.frontier(named, ax=Figure().subplots()).figure)


def test_hebrew_names_are_set_apart_from_the_numbers_between_them():
    text, marked = "'של' 12%, 'אב גד' 8%", "'\u200eשל\u200e' 12%, '\u200eאב גד\u200e' 8%"
    assert style.literal(text) == marked
    assert json.loads(to_json(Scene([], notes={"next": text})))["notes"]["next"] == marked


def test_a_key_reaches_an_explorers_svg_and_its_page_as_text(tmp_path):
    name = "<b>\x1b$x^$"
    path = write_gguf(tmp_path / "a.gguf", {"general.architecture": "llama", name: 1}, {})
    assert "<b>" not in ggufio.open_gguf(path)._repr_html_()
    explorer = widgets.GgufExplorer(path)
    for control in explorer.controls.values():
        control.index = len(control.options) - 1
    assert r"<b>\x1b$x^$" in words_in(explorer.figure())
