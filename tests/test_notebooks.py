import json
import os
import re

import nbformat
import pytest
from builders import ROOT, TINY_LLAMA
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
DOWNLOADING = NOTEBOOKS[1:3]
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

MOVE_EVERY_CONTROL = """
import gc, pandas
from pathlib import Path
from workbench.widgets.explorer import Explorer

def shown(explorer):
    still = explorer._repr_mimebundle_()["image/png"]
    return still, (explorer.image.value, explorer._live.scene, explorer._live.picks)

explorers = [found for found in gc.get_objects() if issubclass(type(found), Explorer)]
assert explorers
for explorer in explorers:
    if method := explorer.controls.get("method"):
        method.value = "SVD"  # it uses both sliders
    moves = []
    if passage := explorer.controls.get("passage"):  # long enough for every slider to have room
        moves.append((passage, "value", "Costs of $5 and <b>$6</b> in 東京, or more. " * 4))
    sliders = [control for control in explorer.controls.values() if hasattr(control, "min")]
    moves += [(slider, "value", slider.min + (slider.value == slider.min)) for slider in sliders]
    moves += [
        (control, "index", None)
        for control in explorer.controls.values() if hasattr(control, "options")
        for _ in range(1, min(len(control.options), 4 if control is method else 2))
    ]
    if lost := explorer.controls.get("lost"):
        moves.append((lost, "value", (0, 1)))
    movable = {c for c in explorer.controls.values() if len(getattr(c, "options", "..")) > 1}
    assert {control for control, _, _ in moves} == movable
    for control, trait, value in moves:
        still, live = shown(explorer)
        if trait == "index":  # from where it is by now: `at` follows the pick
            value = (control.index + 1) % len(control.options)
        setattr(control, trait, value)
        explorer.refresh()
        assert explorer.status.value == "", explorer.status.value
        new_still, new_live = shown(explorer)
        assert new_still != still and new_live != live, (control.description, value)
        assert explorer.caption and any(map(str.isdigit, explorer.caption.figure))
    explorer.save("figure.svg"), explorer.save("numbers.csv")
    assert "<svg" in Path("figure.svg").read_text() and len(pandas.read_csv("numbers.csv"))
"""


def run(notebook, tmp_path, **environment):
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path, env=os.environ | environment)
    return json.dumps([cell.get("outputs") for cell in notebook.cells])


def run_and_move(path, tmp_path, **environment):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(MOVE_EVERY_CONTROL))
    return run(notebook, tmp_path, **environment)


@each_notebook
def test_it_runs_offline_and_every_control_works(path, tmp_path):
    outputs = run_and_move(path, tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert ("the hub cannot be reached" in outputs) == (path in DOWNLOADING)
    assert '"stderr"' not in outputs


@pytest.mark.hub
@pytest.mark.parametrize("path", DOWNLOADING, ids=lambda path: path.stem)
def test_online_it_runs_on_smollm2_and_every_control_works(path, tmp_path):
    assert "the hub cannot be reached" not in run_and_move(path, tmp_path)


@each_notebook
def test_it_has_a_model_variable_folded_answers_and_live_links(path):
    text = "\n".join(cell.source for cell in nbformat.read(path, as_version=4).cells)
    assert len(re.findall("^MODEL = ", text, re.M)) == 1 and text.count("<details>") >= 2
    links = re.findall(r"\]\((?!attachment:)(\S+?)\)", text)
    assert links and all((path.parent / link).exists() for link in links)


@each_notebook
def test_it_is_committed_executed_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum(bool(output.get("data", {}).pop("image/png", "")) for output in outputs) >= 3
    unwanted = r"widget-view|cannot be reached|site-packages|/tmp/|/home/|stderr|%\||Download"
    assert not re.search(unwanted, json.dumps(outputs))


def test_what_notebook_09_stores_is_what_a_run_gives(tmp_path):
    """Its explorer reads 18 tokens, on which any difference in the weights shows."""

    def sentences(notebook):
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        texts = (output.get("data", {}).get("text/plain", "") for output in outputs)
        return [text for text in texts if "of picks go" in text or "share of the harm" in text]

    stored = sentences(notebook := nbformat.read(NOTEBOOKS[9], as_version=4))
    run(notebook, tmp_path)
    assert stored and sentences(notebook) == stored


def test_a_cell_waits_for_the_file_of_a_slider_that_has_just_moved(tmp_path):
    cells = [
        "from workbench import weights, widgets\n"
        f"encoder = weights.wbk.Encoder({str(TINY_LLAMA)!r}, data_free=True)\n"
        "explorer = widgets.BudgetExplorer(encoder, bits=4, path='a.wbk')",
        # Longer than any pause between two cells.
        "widgets.explorer._SETTLE_SECONDS = 3600\nexplorer.controls['size'].value = 6",
        "assert weights.wbk.read('a.wbk').bits_per_weight > 5",
    ]
    run(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), tmp_path)


def test_rerunning_a_cell_closes_its_earlier_explorers():
    from jupyter_client.manager import start_new_kernel

    cell = (
        "import gc, torch, ipywidgets\nfrom workbench import weights, widgets\n"
        "widgets.MatrixExplorer(weights.Matrix(torch.eye(8)));gc.collect()\n"
        "alive.append(sum(issubclass(type(o), ipywidgets.Widget) for o in gc.get_objects()))"
    )
    manager, client = start_new_kernel()
    try:
        for code in ["alive = []", *[cell] * 5, "assert len(set(alive[1:])) == 1, alive"]:
            message = client.session.msg("execute_request", {"code": code, "silent": False})
            client.shell_channel.send(message | {"metadata": {"cellId": "the same cell"}})
            reply = client.get_shell_msg(timeout=120)["content"]
            assert reply["status"] == "ok", reply["evalue"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
