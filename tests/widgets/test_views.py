import asyncio
import base64
import io
from xml.etree import ElementTree

import pandas as pd
import pytest
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from miniatures import miniature
from PIL import Image, ImageChops

from workbench import InputError, models, plots, weights, widgets
from workbench.core.alt_text import describe
from workbench.weights import LowRank, Matrix, Rounding

NASTY = r"=$\frac$<b>_x"


def svg_of(ax):
    svg = io.StringIO()
    ax.figure.savefig(svg, format="svg")
    return svg.getvalue()


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def matrix():
    return Matrix(torch.randn(64, 96), NASTY)


def test_frontier_draws_the_tables_numbers_and_keeps_names_as_text(matrix, ax):
    table = weights.sweep(matrix, [Rounding(5), Rounding(3)]).assign(method="_" + NASTY)
    plots.frontier(table, ax=ax)
    assert (
        ax.lines[0].get_xydata().tolist()
        == table[["bits_per_weight", "weight_error"]][::-1].to_numpy().tolist()
    )
    assert ax.get_legend().texts[0].get_text().startswith("_=")
    assert "frac" in svg_of(ax)  # as a formula, this name would not parse


SCORES = pd.DataFrame(
    {"method": "rounding", "setting": ["3", "4", "5"], "text": "prose", "layer": [0, 1, 2]}
    | {"bits_per_weight": [3.5, 4.5, 5.5], "kl": [0.4, 0.1, 0.02], "kl_se": [0.1, 0.02, 0.005]}
)


@pytest.mark.parametrize(
    ("draw", "side"),
    [
        (lambda table, ax: plots.frontier(table, "kl", ax=ax), 1),
        (lambda table, ax: plots.file_frontier(table.assign(method=".wbk", bytes=9), ax=ax), 1),
        (lambda table, ax: plots.drift_by_layer(table, "kl", ax=ax), 1),
        (lambda table, ax: plots.by_layer(table, "kl", ax=ax), 1),
        (plots.damage, 1),
        (plots.recipe_scores, 0),
        (lambda table, ax: plots.prediction_check(table.assign(predicted_kl=0.1), ax=ax), 0),
    ],
)
def test_plots_draw_and_name_the_errors_that_their_table_holds(draw, side):
    def drawn(table):
        ax = draw(table, ax=Figure().subplots())
        sets = [each for each in ax.collections if isinstance(each, LineCollection)]
        ends = [end for each in sets for bar in each.get_segments() for end in bar[:, side]]
        return ends, describe(ax.figure).count("± 1 standard error")

    assert drawn(SCORES) == (pytest.approx([0.3, 0.5, 0.08, 0.12, 0.015, 0.025]), 1)
    assert drawn(SCORES.drop(columns="kl_se")) == drawn(SCORES.assign(kl_se=None)) == ([], 0)


@pytest.mark.filterwarnings("error")
def test_a_frontier_fits_its_data_even_if_a_bar_reaches_zero(ax):
    plots.frontier(SCORES.assign(kl_se=[0.5, 0.1, 0.02 - 1e-12], uniform_kl=30), "kl", ax=ax)
    (left, right), (low, high) = ax.get_xlim(), ax.get_ylim()
    assert 3 < left < 3.5 and 5.5 < right < 6 and 0.01 < low < 0.02 and 0.9 < high < 2
    assert "guessing uniformly: 30" in describe(ax.figure) and svg_of(ax)


def test_differences_keep_their_sign_and_long_names_leave_the_plot_its_room():
    table = SCORES.assign(kl_difference=[0.3, 0, -0.08], method="a long name, " * 6)
    ax = plots.frontier(table, "kl_difference")
    svg_of(ax)
    assert ax.get_ylim()[0] < -0.08 and ax.get_position().width > 0.6


def test_two_methods_with_one_setting_get_a_row_each(ax):
    plots.recipe_scores(SCORES[:2].assign(method=["rounding", "GPTQ"], setting="4 bits"), ax=ax)
    assert [each.get_text() for each in ax.get_yticklabels()] == [
        "rounding, 4 bits",
        "GPTQ, 4 bits",
    ]


def test_rank_error_and_spectrum_draw_their_bounds(matrix):
    found, (left, right) = weights.spectrum(matrix), Figure().subplots(1, 2)
    plots.rank_error(weights.rank_sweep(matrix), found, ax=left)
    plots.spectrum(found, ax=right)
    assert left.lines[1].get_ydata().tolist() == found.floor.tolist()
    assert right.lines[1].get_ydata().tolist() == found.random().values.tolist()
    assert "frac" in svg_of(left)


def test_layer_map_puts_each_value_at_its_layer(model, ax):
    table = weights.spectrum_table(model, ["layers.1.mlp", "layers.3.mlp"])
    grid = plots.layer_map(table, "stable_rank", ax=ax).images[0].get_array()
    assert grid.shape == (3, 3) and grid.mask[:, 1].all()
    assert grid[:, 2].tolist() == table.stable_rank[3:].tolist()


def test_experts_stored_apart_share_a_role_so_a_menu_of_roles_stays_short(tmp_path):
    miniature("mixtral", tmp_path)
    table = weights.spectrum_table(models.open_checkpoint(tmp_path), "experts")
    assert set(table.role) == {f"block_sparse_moe.experts.*.w{n}" for n in (1, 2, 3)}


def test_a_missing_column_says_what_it_needs(matrix, ax):
    with pytest.raises(InputError, match="needs a calibration"):
        plots.frontier(weights.sweep(matrix, Rounding()), "output_error", ax=ax)


def click(row, name):
    row.name.value = str(name)
    row.button.click()
    return row.note.value


def test_a_save_button_replaces_only_its_own_file_and_is_no_control(matrix, tmp_path):
    explorer, path = widgets.MatrixExplorer(matrix), tmp_path / "a.csv"
    figure, numbers = explorer._exports.values()
    for rank in (3, 9):
        explorer.controls["rank"].value = rank
        assert "Saved a.csv" in click(numbers, path) and pd.read_csv(path)["rank"][0] == rank
    path.write_text("mine")
    assert "already exists" in click(numbers, path) and path.read_text() == "mine"
    assert "must end in .png or .svg or .pdf" in click(figure, tmp_path / "b.csv")
    assert "Not saved" in click(figure, path / "b.png")
    assert "Saved b.svg" in click(figure, tmp_path / "b.svg") and ElementTree.parse(
        tmp_path / "b.svg"
    )
    assert len(explorer._live.shown["controls"]) == len(explorer.controls)
    assert "Save figure" not in explorer._repr_mimebundle_()["text/html"]


def test_a_save_button_saves_the_setting_at_the_click_or_nothing(matrix, tmp_path, monkeypatch):
    armed = []
    explorer = widgets.MatrixExplorer(
        matrix, methods={"broken": lambda: Rounding(99 if armed else 4)}
    )
    numbers, rank = explorer._exports["numbers"], explorer.controls["rank"]

    async def move_and_click():  # the picture has had no time to follow
        rank.value = 7
        click(numbers, tmp_path / "a.csv")

    asyncio.run(move_and_click())
    assert pd.read_csv(tmp_path / "a.csv")["rank"][0] == 7
    with monkeypatch.context() as busy:
        busy.setattr(explorer._work, "queue", (waiting := []).append)
        click(numbers, tmp_path / "b.csv")
    rank.value = 8
    waiting[0]()
    assert "a control has moved" in numbers.note.value
    armed.append(True)
    explorer.controls["method"].value = "broken"
    assert "does not match" in click(numbers, tmp_path / "b.csv")
    assert not (tmp_path / "b.csv").exists()


def test_fifty_quick_moves_cost_one_factoring_and_end_on_the_right_frame(matrix, monkeypatch):
    explorer = widgets.MatrixExplorer(matrix, rank=60)
    factorings, frames = [], []
    monkeypatch.setattr(torch.linalg, "eigh", factorings.append)
    explorer.image.observe(frames.append, "value")

    async def drag():
        for rank in range(1, 51):
            explorer.controls["rank"].value = rank
        await asyncio.sleep(0.1)

    asyncio.run(drag())
    assert (len(factorings), len(frames), explorer.status.value) == (0, 1, "")
    assert explorer.image.value == widgets.MatrixExplorer(matrix, rank=50).image.value
    assert explorer.codec == LowRank(50, 4)


def test_the_shown_frame_is_the_saved_figure(matrix, tmp_path):
    explorer = widgets.MatrixExplorer(matrix)
    explorer.controls["bits"].value = 7
    for suffix in ("png", "svg", "csv"):
        explorer.save(tmp_path / f"a.{suffix}")
    shown = Image.open(io.BytesIO(base64.b64decode(explorer._repr_mimebundle_()["image/png"])))
    difference = ImageChops.difference(shown, Image.open(tmp_path / "a.png").convert("RGB"))
    assert difference.convert("L").histogram()[0] > 0.995 * shown.width * shown.height
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    row = pd.read_csv(tmp_path / "a.csv").iloc[0]
    assert (row.matrix, row.bits, row["bytes"]) == (
        "'" + NASTY,
        7,
        len(explorer.codec.encode(matrix)),
    )


def test_an_error_in_a_move_is_shown_and_then_cleared(matrix):
    def fragile(rank):
        if rank == 13:
            raise ZeroDivisionError("<unlucky>")
        return LowRank(rank)

    explorer = widgets.MatrixExplorer(matrix, methods={"mine": fragile}, method="mine")
    assert explorer.controls["bits"].disabled
    explorer.controls["rank"].value = 13
    assert "ZeroDivisionError: &lt;unlucky&gt;" in explorer.status.value
    explorer.controls["rank"].value = 14
    assert explorer.status.value == ""


def test_the_effect_on_the_model_equals_evaluate(model):
    passage = "Return the sum of the two numbers, or raise an error if one is missing."
    matrices = list(weights.load_matrices(model, ["layers.1.mlp.up_proj", "layers.1.*.k_proj"]))
    explorer = widgets.MatrixExplorer(matrices, model, rank=90, bits=2, passage=passage)
    explorer.controls["matrix"].value = 1
    changed = weights.what_if(model, LowRank(32, 2), matrices[1].name).model
    text, window = models.Text("passage", passage), len(model.tokenize(passage))
    expected = models.evaluate(changed, model, text=text, window=window, prompts=())
    assert explorer.table().kl[0] == pytest.approx(expected.scores.kl[0])
    assert explorer.controls["rank"].max == 32
