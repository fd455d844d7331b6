"""What the explorers compute. test_browser.py checks what a reader then sees."""

import asyncio
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from builders import STEP35, TINY_LLAMA
from matplotlib.figure import Figure
from PIL import Image

from workbench import InputError, convert, models, plots, step35, tokenizer, weights, widgets
from workbench.core.progress import progress
from workbench.plots import style
from workbench.widgets import gates

UNUSUAL = "Café naïve 東京 😀 “so”"


def pick(explorer, **picks):
    explorer._live._handle_custom_msg({"picks": picks, "at": 1}, [])


@pytest.mark.filterwarnings("error")  # as for a glyph that the font lacks
def test_the_gate_table_holds_the_gates_and_reads_as_text(bundled, tmp_path):
    explorer = widgets.GateExplorer(bundled, UNUSUAL, layer=5, head=2)
    assert not explorer.changes and "unchanged model" in explorer.caption.words
    explorer.save(tmp_path / "a.csv")
    table, heads = pd.read_csv(tmp_path / "a.csv"), step35.read_heads(bundled, UNUSUAL)
    assert "".join(token for token in table.token if token[0] != "…") == UNUSUAL
    assert np.allclose(table.filter(like="gate_7_"), heads.gates[7])
    assert np.allclose(table.filter(like="attention_on_"), heads.attention[5][2])


def test_looking_at_another_head_runs_no_model_and_sends_no_arrays(bundled, monkeypatch):
    explorer, sent = widgets.GateExplorer(bundled, "We the people"), []
    explorer._live.observe(sent.append, "scene")
    monkeypatch.setattr(step35.Step35, "forward", None)
    pick(explorer, layer=1, head=5)
    assert (explorer.status.value, sent) == ("", [])
    assert explorer.figure().axes[0].get_title().startswith("Attention of layer 1, head 5")


def test_a_live_view_draws_its_still_only_for_display_and_from_the_same_numbers(
    bundled, monkeypatch
):
    with monkeypatch.context() as patched:
        patched.setattr(Figure, "draw", None)
        explorer = widgets.GateExplorer(bundled, "We the people", layer=1, head=2)
        explorer.controls["gate"].value = "shut"
        assert explorer.status.value == ""
    assert explorer._repr_mimebundle_()["image/png"]
    change = step35.ForceGate(0, layer=1, head=2)
    before, after = (
        step35.read_heads(m, "We the people") for m in (bundled, change.apply(bundled))
    )
    attention, gates, loss, *_ = explorer.figure().axes
    assert np.allclose(attention.images[0].get_array().filled(0), after.attention[1][2])
    old, new = (np.hstack([*heads.gates.values()]).T for heads in (before, after))
    assert np.allclose(gates.images[0].get_array(), new)
    corners = gates.lines[-1].get_xydata()[:, ::-1] + 0.5
    assert corners.tolist() == np.argwhere(abs(new - old) >= 0.02).tolist()
    assert gates.patches[0].get_y() == 4 + 2 - 0.5  # layer 0 has four heads
    table = explorer.table()
    bars = sum(part.get_data().values for part in loss.patches)
    assert np.allclose(bars, table.loss_after - table.loss_before, equal_nan=True)
    assert all(ax.get_xlabel() and ax.get_ylabel() for ax in (attention, gates, loss))


def test_a_model_with_no_gates_and_too_many_heads_sends_those_near_the_pick(monkeypatch):
    monkeypatch.setattr(gates, "_MOST_ATTENTION_VALUES", 30)
    explorer = widgets.GateExplorer(TINY_LLAMA, "Return the sum of")

    def sent():
        return json.loads(explorer._live.scene)["panels"][1]["fields"][0]["values"]

    assert explorer.controls["gate"].options == ("as learnt", "shut")
    assert "0/0" in sent() and "3/1" not in sent()
    pick(explorer, layer=3, head=1)
    assert "3/1" in sent() and "0/0" not in sent()


def test_a_long_passage_is_trimmed_between_characters(bundled):
    explorer = widgets.RouteExplorer(bundled)
    explorer.controls["passage"].value = "東" * 200
    assert "got 600" in explorer.status.value and explorer._box.trim.layout.display is None
    explorer._box.trim.click()
    assert (explorer.controls["passage"].value, explorer.status.value) == ("東" * 170, "")


def test_routes_mark_the_tokens_that_lost_their_expert(bundled):
    used = step35.read_routes(bundled, UNUSUAL).at(7).used
    expert = int(used.sum(0).argmax())
    table = widgets.RouteExplorer(bundled, UNUSUAL, layer=7, drop=expert).table()
    assert table.moved_7.tolist() == used[:, expert].tolist() and not table.moved_6.any()
    assert table[f"weight_of_{expert}"].isna().all()


def test_drift_follows_the_passage_and_says_where_each_token_went(bundled):
    used = step35.read_routes(bundled, UNUSUAL).at(7).used
    expert = int(used.sum(0).argmax())
    bias = bundled.get_parameter("blk.7.exp_probs_b.bias").detach().clone()
    bias[expert] = -1e9
    changed = bundled.replace(tensors={"blk.7.exp_probs_b.bias": bias})
    explorer = widgets.DriftExplorer({"mine": changed}, reference=bundled)
    explorer.controls["passage"].value = UNUSUAL
    new = step35.read_routes(changed, UNUSUAL).at(7).choice[:, 1]
    expected = np.where(used[:, expert], [f"{expert}→{to}" for to in new], "")
    assert explorer.table().moves_7.tolist() == expected.tolist()
    assert "removes 100% of it" in explorer.caption.words
    with pytest.raises(InputError, match="models and their reference="):
        widgets.DriftExplorer({"mine": changed})


def test_the_size_chosen_is_kept_under_the_name_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    encoder = weights.wbk.Encoder(TINY_LLAMA, data_free=True)
    explorer = widgets.BudgetExplorer(encoder, bits=4.01, path="~/a.wbk")
    slider = explorer.controls["size"]
    limit = round(1e6 * float(slider.label.removesuffix(" MB")))
    assert 0.98 * limit < (tmp_path / "a.wbk").stat().st_size <= limit
    explorer._typed_size.value = (limit + 12_345) / 1e6
    explorer.keep(tmp_path / "b.wbk")
    assert limit < (tmp_path / "b.wbk").stat().st_size <= limit + 12_345
    assert (tmp_path / "a.wbk").read_bytes() == (tmp_path / "b.wbk").read_bytes()
    assert explorer.table()["bytes"].nunique() == 2
    with pytest.raises(InputError):
        explorer.keep(TINY_LLAMA / "model.safetensors")


@pytest.fixture(scope="module", params=[".wbk", ".gguf"])
def sizes(request):
    """Opens an explorer of files, whose `path` is the name given and that format's ending."""
    if request.param == ".wbk":
        encoder = weights.wbk.Encoder(TINY_LLAMA, data_free=True)
        return lambda name: widgets.BudgetExplorer(encoder, bits=4, path=f"{name}.wbk")
    calibration = weights.calibrate(TINY_LLAMA, "*", sensitivity=True, window=32, windows=2)
    encoder = convert.Encoder(TINY_LLAMA, calibration=calibration)
    return lambda name: widgets.TypeExplorer(encoder, path=f"{name}.gguf")


def test_the_file_follows_the_slider_and_a_second_run_keeps_it(sizes, tmp_path):
    explorer = sizes(tmp_path / "a")
    opening, slider = explorer.path.read_bytes(), explorer.controls["size"]
    slider.index += 1
    (path,) = tmp_path.iterdir()
    weights_held = models.open_checkpoint(TINY_LLAMA).parameters
    assert len(opening) < len(chosen := path.read_bytes()) <= slider.value * weights_held / 8
    for _ in range(2):  # the third run finds its file there already
        again = sizes(tmp_path / "a")
        assert (again.path.stem, again.path.read_bytes()) == ("a-2", opening)
    again.controls["size"].index += 1
    assert again.path == path and path.read_bytes() == chosen and len([*tmp_path.iterdir()]) == 2


def test_the_keep_button_replaces_no_other_file_and_a_kept_one_stays(sizes, tmp_path):
    explorer = sizes(tmp_path / "a")
    row, first = explorer._saving, explorer.path
    row.button.click()
    kept = first.read_bytes()
    explorer.controls["size"].index += 1
    assert first.read_bytes() == kept != explorer.path.read_bytes()
    for name, answer in {"b.ipynb": "must end in", f"b{first.suffix}": "already exists"}.items():
        (other := tmp_path / name).write_text("mine")
        row.name.value = str(other)
        row.button.click()
        assert answer in row.note.value and other.read_text() == "mine"
    with pytest.raises(InputError, match="must end in"):
        explorer.keep(tmp_path / "b.ipynb")


def test_what_code_reads_is_of_the_setting_that_it_has_just_made():
    explorer = widgets.BudgetExplorer(weights.wbk.Encoder(TINY_LLAMA, data_free=True), bits=4)

    async def cell():  # in a kernel there is an event loop, which waits for the cell
        explorer.controls["size"].value = 5
        assert explorer.table()["bits_per_weight"].max() == pytest.approx(5, abs=0.1)
        explorer.controls["size"].value = 6
        assert explorer.caption.figure == f"{explorer.table()['bytes'].max():,} bytes"

    asyncio.run(cell())


def test_a_forced_gate_stays_at_its_head_while_others_are_read(bundled):
    explorer = widgets.GateExplorer(bundled, "We the people")
    pick(explorer, layer=2, head=3)
    explorer.controls["gate"].value = "shut"
    pick(explorer, layer=6, head=1)
    table = explorer.table()
    assert not table.gate_2_3.any() and table.gate_6_1.all()
    explorer.controls["at"].value = "layer 6, head 1"
    assert not explorer.table().gate_6_1.any()


def test_stop_ends_work_at_its_next_step_and_leaves_a_dim_picture_and_a_way_on():
    clicks, steps = [], []

    def slow(bits):
        for step in progress(range(3), "dawdling"):
            steps.append(step)
            if clicks:
                clicks.pop()()
        return weights.Rounding(bits)

    matrix = weights.Matrix(np.eye(32, dtype="f4"))
    explorer = widgets.MatrixExplorer(matrix, methods={"slow": slow}, method="slow")
    clicks.append(explorer._work.button.click)
    steps.clear()
    with pytest.raises(KeyboardInterrupt):
        explorer.controls["bits"].value = 7
    assert steps == [0] and "Stopped" in explorer.status.value and explorer._live.shown is None
    explorer._work.button.click()
    assert "7 bits" in explorer._heading.value and explorer._live.shown


def test_packets_of_one_block_share_a_row():
    explorer = widgets.PacketExplorer(code="xor", parity=4, lost=[0, 1, 2, 3, 4])
    table = explorer.table()
    rows = [explorer.controls["lost"].children[n].layout.grid_area.split()[0] for n in table.packet]
    assert rows == [str(block + 1) for block in table.block]
    assert explorer.caption.figure == "3 of 5"


def test_a_gguf_that_is_cut_short_and_has_no_tokens_opens(tmp_path):
    path = shutil.copy(STEP35 / "flash-like.gguf", tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes()[:50_000])
    assert widgets.GgufExplorer(path, "output.weight").table()["bytes"].sum() == 50_000
    with pytest.raises(InputError, match=r"near names: output\.weight"):
        widgets.GgufExplorer(path, "output.wieght")


def test_the_waterfall_has_every_level():
    ax = plots.waterfall(tokenizer.level_table(TINY_LLAMA), ax=Figure().subplots())
    names = {label.get_text().split()[0] for label in ax.get_yticklabels()}
    assert names == {"new", *(f"L{n}" for n in range(1, 8))}


def test_a_still_of_491_tokens_has_labels_and_skips_no_column():
    def drawn(token):
        figure, png = Figure((3, 0.5)), io.BytesIO()
        style.token_image(
            figure.add_axes((0, 0, 1, 1)), np.eye(491)[[token]], cmap="gray"
        ).axes.axis("off")
        figure.savefig(png)
        return np.asarray(Image.open(png).convert("L")).max()

    assert min(map(drawn, range(240, 250))) > 30
    ax = Figure().subplots()
    style.token_axis(ax.xaxis, [f"t{n}" for n in range(491)])
    assert ax.get_xticklabels()[2].get_text() == "32 t32"
