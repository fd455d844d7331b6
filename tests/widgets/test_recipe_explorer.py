"""The recipe explorer, against `predict`, `allocate` and `compare`."""

import asyncio
import json

import pandas as pd
import pytest

from workbench import InputError, plots, weights, widgets
from workbench.core.display import plus_minus
from workbench.weights import Recipe, Rounding, SearchedGgml

CODECS = [Rounding(3), Rounding(5)]


@pytest.fixture(scope="module")
def calibration(model):
    return weights.calibrate(model, "*", window=128, sensitivity=True)


@pytest.fixture
def explorer(model, calibration):
    return widgets.RecipeExplorer(model, calibration, CODECS, fixed={"layers.3": None}, windows=1)


def send(explorer, **message):
    explorer._live._handle_custom_msg(message | {"at": 1}, [])


def press(explorer, title):
    (beside,) = [part for part in explorer.children[0].children if hasattr(part, "children")]
    buttons = [*beside.children[:-1], explorer._saving.button]
    next(button for button in buttons if button.description == title).click()


def test_cells_get_a_codec_and_an_earlier_recipe_comes_back(explorer, model, calibration):
    assert "unchanged model" in explorer.caption.words and not explorer.recipe
    cells = json.loads(explorer._live.scene)["cells"]
    chosen = [n for n, cell in enumerate(cells) if cell["role"] == "mlp.up_proj"]
    send(explorer, cells=chosen, codec=0)
    explorer.give("layers.1", None)
    recipe = Recipe({"up_proj": Rounding(3), "layers.1": None})
    assert explorer.recipe.codecs(model) == recipe.codecs(model)
    expected, cells = (
        weights.predict(model, recipe, calibration),
        json.loads(explorer._live.scene)["cells"],
    )
    assert explorer.caption.figure.endswith(f"KL {expected.kl:.3g}")
    assert sum(cell["kl"] for cell in cells) == pytest.approx(expected.kl)
    assert [cell["name"] for cell in cells if cell["moved"]] == model.select("layers.1.mlp.up_proj")
    send(explorer, trial=1)
    explorer.give("up_proj", Rounding(3))  # no change, so no new point
    assert explorer.table().bytes.tolist() == [
        weights.predict(model, each, calibration).nbytes
        for each in ({}, {"up_proj": CODECS[0]}, recipe)
    ]


def test_the_buttons_allocate_measure_and_save(explorer, model, calibration, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer.controls["MB"].value = 0.45
    for title in ("Allocate", "Measure KL", "Save recipe"):
        press(explorer, title)
    best = weights.allocate(model, CODECS, calibration, size=450_000, fixed={"layers.3": None})
    assert Recipe.load("recipe.json") == best
    real = weights.compare(model, best, windows=1).kl.mean()
    assert explorer.table().kl.iloc[-1] == pytest.approx(real)
    error = explorer.table().kl_se.iloc[-1]
    assert f"the KL is {plus_minus(real, error)}" in explorer.caption.words


def test_the_save_button_replaces_only_its_own_unchanged_file(explorer, tmp_path):
    def save(name):
        explorer._saving.name.value = str(tmp_path / name)
        press(explorer, "Save recipe")
        return explorer._saving.note.value

    for name, answer in {"a.ipynb": "must end in .json", "config.json": "already exists"}.items():
        (tmp_path / name).write_text("mine")
        assert answer in save(name) and (tmp_path / name).read_text() == "mine"
    save("a.json")
    explorer.give("mlp", CODECS[0])
    note, saved = save("a.json"), Recipe.load(tmp_path / "a.json")
    assert saved == explorer.recipe and saved.name.startswith("recipe 1: mlp as ")
    assert saved.name == explorer.table().recipe[1] and saved.name in note
    (tmp_path / "a.json").write_text("edited")
    assert "a-2.json is free" in save("a.json") and (tmp_path / "a.json").read_text() == "edited"


def test_methods_return_when_their_work_is_done(explorer, model, tmp_path):
    async def cell():  # in a kernel there is an event loop, which waits for the cell
        explorer.allocate(450_000)
        assert json.loads(explorer._live.scene)["current"] == 1
        explorer.measure()
        explorer.save(tmp_path / "a.csv")
        assert json.loads(explorer._live.scene)["tried"][1]["kl"]

    asyncio.run(cell())
    real = weights.compare(model, explorer.recipe, windows=1).kl.mean()
    assert pd.read_csv(tmp_path / "a.csv").kl[1] == pytest.approx(real)


def test_a_refusal_is_shown_and_changes_nothing(model, calibration):
    explorer = widgets.RecipeExplorer(
        model, calibration, [*CODECS, SearchedGgml("Q4_K", "weights")]
    )
    send(explorer, cells=[0], codec=2)
    assert "multiple of 256" in explorer._saving.note.value and len(explorer.table()) == 1
    with pytest.raises(InputError, match="near names"):
        explorer.give("mpl", None)


def test_the_map_draws_the_bits_of_each_changed_cell(model, calibration):
    found = weights.predict(model, {"layers.2.mlp.up_proj": Rounding(3)}, calibration)
    ax = plots.recipe_map(found.table)
    grid = ax.images[1].get_array()
    ((row,), (column,)) = (~grid.mask).nonzero()
    assert grid[row, column] == 3.5
    assert ax.get_yticklabels()[row].get_text() == "mlp.up_proj"
    assert ax.get_xticklabels()[column].get_text() == "2"
