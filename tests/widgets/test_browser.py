"""The wheel, installed outside the checkout, as a new user meets it in a real browser.

Each number that the pointer reads is compared with the model's own.
"""

import json
import os
import re
import subprocess
import sys
import time
import uuid

import nbformat
import numpy as np
import pytest
from builders import ROOT, STEP35, TINY_LLAMA, program
from playwright.sync_api import expect, sync_playwright

from workbench import convert, ggufio, inside, models, reports, step35, weights, widgets

pytestmark = pytest.mark.peer
expect.set_options(timeout=60_000)

PANEL = "window.jupyterapp?.shell.currentWidget"
STATUS = f"{PANEL}.sessionContext.session.kernel.status"
CONFIG = """
c.LabApp.expose_app_in_browser = True
c.LabApp.open_browser = False
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.ServerApp.ip = "127.0.0.1"
"""
UNUSUAL = "Café naïve 東京 😀 </script><b> $x$ and the people"
CELLS = {
    "set-up": """
import time
from workbench import step35, weights, widgets
from workbench.core.progress import progress
for _ in progress(range(15), "a finished bar"):
    time.sleep(0.1)
""",
    "gates": "widgets.GateExplorer(step35.load(), gate='as learnt')",
    "slow": """
import torch
def slow(bits):
    for _ in progress(range(6000 * (bits == 5 and slow.armed)), "dawdling"):
        time.sleep(0.1)
    return weights.Rounding(bits)
slow.armed = False
matrix = weights.Matrix(torch.eye(32))
explorer = widgets.MatrixExplorer(matrix, methods={"slow": slow}, method="slow")
slow.armed = True
explorer
""",
    "recipes": """
moe = step35.load()
widgets.RecipeExplorer(moe, weights.calibrate(moe, "*", sensitivity=True, windows=1), windows=1)
""",
    "routes": "widgets.RouteExplorer(moe, layer=3)",
    "gguf": f"widgets.GgufExplorer({str(STEP35 / 'flash-like.gguf')!r})",
    "packets": "widgets.PacketExplorer()",
    "types": f"""
from workbench import convert
tiny = {str(TINY_LLAMA)!r}
brief = weights.calibrate(tiny, "*", sensitivity=True, window=32, windows=2)
widgets.TypeExplorer(convert.Encoder(tiny, calibration=brief), path="chosen.gguf")
""",
    "budget": """
encoder = weights.wbk.Encoder(tiny, data_free=True)
widgets.BudgetExplorer(encoder, bits=4, path="chosen.wbk")
""",
    "busy": """
import os
while os.path.exists("busy"):
    time.sleep(0.1)
""",
}
EXPLORERS = list(CELLS)[1:-1]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def lab(browser, home):
    """JupyterLab, with CELLS run. `lab.sent` gathers the messages to the kernel's widgets."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", home],
        cwd=ROOT,
        check=True,
    )
    install = ["install", "--no-deps", "--no-index", "--target", home / "site", *home.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (home / "jupyter_lab_config.py").write_text(CONFIG)
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "HF_HUB_CACHE"]
    environment = os.environ | dict.fromkeys(folders, str(home))
    environment |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(home / "site")}
    where = [sys.executable, "-c", "import workbench; print(workbench.__file__)"]
    assert str(home).encode() in subprocess.check_output(where, cwd=home, env=environment)
    with (home / "log").open("w") as log:
        start = [home / "site/bin/workbench", "lab", "mine"]
        lab = subprocess.Popen(start, cwd=home, env=environment, stderr=log)
    try:
        while not (url := re.search(r"http://127.0.0.1:\S+token=\w+", (home / "log").read_text())):
            assert lab.poll() is None, (home / "log").read_text()
            time.sleep(0.5)
        page = browser.new_page(viewport={"width": 1024, "height": 7000})
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.set_default_timeout(120_000)
        page.sent = []
        page.on("websocket", lambda socket: socket.on("framesent", lambda m: note(page.sent, m)))
        page.goto(url[0])
        page.wait_for_function(f"{PANEL}?.context?.path === '00-tour.ipynb'")
        page.evaluate("window.jupyterapp.restored.then(() => {})")
        command(page, "docmanager:toggle-autosave")  # off, or its saves would race the tests' own
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, home / "mine/views.ipynb")
        open_notebook(page)
        command(page, "notebook:run-all-cells")
        yield page
        page.close()
    finally:
        lab.terminate()
        lab.wait()


@pytest.fixture(scope="module")
def long_passage(bundled):
    ids = models.load_model(bundled).tokenize(models.default_texts()[0].content)[:512]
    return bundled.tokenizer.decode(ids)


@pytest.fixture
def alone(browser, tmp_path):
    """Open a report of an explorer, with no kernel and no network."""
    page, errors = browser.new_page(viewport={"width": 1024, "height": 1800}, offline=True), []
    page.on("pageerror", lambda error: errors.append(error))

    def opened(explorer):
        output = nbformat.v4.new_output("display_data", explorer._repr_mimebundle_())
        cell = nbformat.v4.new_code_cell(outputs=[output])
        nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "a.ipynb")
        (path,) = reports.report(tmp_path, tmp_path / "a.ipynb", run=False)
        assert path.stat().st_size < 5_000_000
        page.goto(path.as_uri())
        expect(page.locator(".wb-saved img")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= 1024
        return page.locator(".wb-view")

    yield opened
    page.close()
    assert not errors


def note(sent, message):
    if b"comm_msg" in (message.encode() if isinstance(message, str) else message):
        sent.append(message)


def command(page, name, **arguments):
    script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
    page.evaluate(script, [name, arguments])


def open_notebook(page, name="views.ipynb"):
    command(page, "docmanager:open", path=name)
    page.wait_for_function(f"{PANEL}?.context?.path === '{name}'")
    page.wait_for_function(f"{PANEL}.sessionContext.session?.kernel?.status === 'idle'")


def cell(page, name):
    return page.locator(".jp-CodeCell:visible").nth(list(CELLS).index(name))


def sources(page):
    return page.evaluate(f"{PANEL}.content.model.toJSON().cells.map(cell => cell.source)")


def retype(box, text):
    box.click()
    box.page.keyboard.press("Control+a")
    box.page.keyboard.type(text, delay=5)


def paste(box, text):
    box.click()
    box.page.evaluate("text => navigator.clipboard.writeText(text)", text)
    box.page.keyboard.press("Control+a")
    box.page.keyboard.press("Control+v")


def choose(menu, label):
    """Go through a menu with the keyboard."""
    menu.focus()
    labels = [text.replace("\xa0", " ") for text in menu.locator("option").all_text_contents()]
    steps = labels.index(label) - menu.evaluate("menu => menu.selectedIndex")
    for _ in range(abs(steps)):
        menu.page.keyboard.press("ArrowDown" if steps > 0 else "ArrowUp")
    expect(menu.locator("option:checked")).to_have_text(label)


def expect_dim(explorer, dim=True):
    expect(explorer.locator(".wb-picture")).to_have_css("opacity", "0.35" if dim else "1")
    expect(explorer.locator(".wb-stale")).to_have_count(int(dim))


def reading(view):
    """The tooltip: its `place`, and its values by name."""
    place, *lines = view.locator(".wb-tip div").all_text_contents()
    return {"place": place, **dict(line.split(": ", 1) for line in lines)}


def read_cell(view, panel, row, column):
    """Walk there with the arrow keys, as a reader with no mouse would."""
    canvas = view.locator(".wb-panel canvas").nth(panel)
    canvas.focus()
    above = None
    while above is None or above != reading(view)["place"]:  # the grid remembers its last row
        above = "" if above is None else reading(view)["place"]
        view.page.keyboard.press("ArrowUp")
    keys = ["Home", *["ArrowRight"] * column] if column >= 0 else ["End"]
    for key in [*keys, *["ArrowDown"] * row]:
        view.page.keyboard.press(key)
    found = reading(view)
    canvas.blur()
    return found


def read_token(view, token):
    view.locator(".wb-token").nth(token).hover()
    return reading(view)


def near(value, decimals=3):
    return pytest.approx(float(value), abs=0.6 * 10**-decimals)


def test_typing_pointing_and_picking_agree_with_the_model(lab, bundled):
    gates = cell(lab, "gates").locator(".wb-explorer")
    view, box = gates.locator(".wb-view"), gates.locator("textarea")
    expect(gates.locator(".wb-caption")).to_contain_text("unchanged model")
    retype(box, UNUSUAL)
    heads = step35.read_heads(bundled, UNUSUAL)
    expect(view.locator(".wb-token")).to_have_count(len(heads.tokens))
    expect(box).to_be_focused()
    expect(gates).to_contain_text(f"{len(heads.tokens)} of 512 tokens")
    assert view.locator(".wb-text").inner_text().replace("…", "").replace("·", " ") == UNUSUAL

    lab.sent.clear()
    at = heads.tokens.index("東")
    found = read_token(view, at)
    assert found["place"] == f"layer 0, head 0 · token {at} “東”"
    assert float(found["gate"]) == near(heads.gates[0][at, 0])
    expect(view.locator(".wb-lit:visible")).to_have_count(4)  # three columns, and attention's row
    assert float(read_cell(view, 1, 9, 4)["attention"]) == near(heads.attention[0][0, 9, 4], 4)
    assert not lab.sent

    choose(view.locator("[name=layer]"), "5")
    choose(view.locator("[name=head]"), "4")
    choose(gates.get_by_label("gate", exact=True), "shut")
    effect = step35.what_if(bundled, UNUSUAL, step35.ForceGate(0, layer=5, head=4))
    expect(gates.locator(".wb-caption strong")).to_contain_text(
        f"{effect.row()['loss_change']:+.3f}"
    )
    expect(view).to_contain_text("moved by 0.02")
    found = read_token(view, at)
    assert (found["gate"], float(found["moved by"])) == ("0.000", near(-heads.gates[5][at, 4]))
    assert float(read_cell(view, 2, 0, 7)["loss after"]) == near(effect.tokens.loss_after[6])
    assert lab.sent


def test_a_passage_that_is_too_long_dims_the_picture_and_is_trimmed(lab, long_passage):
    gates = cell(lab, "gates").locator(".wb-explorer")
    paste(gates.locator("textarea"), f"{long_passage} and then some more")
    expect(gates).to_contain_text("The picture is not updated")
    expect_dim(gates)
    gates.get_by_text("Trim to 512").click()
    expect(gates.locator(".wb-token")).to_have_count(512)
    lab.keyboard.type("xb")  # the button that had the focus is gone
    assert sources(lab) == list(CELLS.values())
    expect(gates.locator(".wb-stale")).to_have_count(0)
    lab.sent.clear()
    assert "token 500" in read_token(gates.locator(".wb-view"), 500)["place"]
    gates.get_by_text("Show all 512 tokens").click()
    assert "token 511" in read_cell(gates.locator(".wb-view"), 0, 0, -1)["place"] and not lab.sent


def test_long_work_shows_and_ends_by_the_button_an_interrupt_or_another_move(lab):
    slow = cell(lab, "slow").locator(".wb-explorer")
    slider = slow.locator(".noUi-handle").last
    slider.press("ArrowRight")
    expect(slow.get_by_text("dawdling")).to_be_visible()
    expect_dim(slow)
    slow.get_by_text("Stop", exact=True).click()
    expect(slow).to_contain_text("Stopped. The picture is of an earlier setting.")
    slow.get_by_text("Go on").click()
    expect(slow.get_by_text("dawdling")).to_be_visible()
    cell(lab, "busy").locator(".cm-content").click()
    lab.keyboard.press("Control+Enter")  # the cell waits for the work
    lab.wait_for_function(f"{STATUS} === 'busy'")
    lab.wait_for_timeout(500)  # the kernel says so just before it starts to take interrupts
    command(lab, "notebook:interrupt-kernel")
    slow.get_by_text("Go on").click()
    expect(slow.get_by_text("dawdling")).to_be_visible()
    slider.press("ArrowRight")
    expect(slow.locator(".wb-caption")).to_contain_text("6 bits")
    expect(slow.locator(".wb-stale")).to_have_count(0)
    lab.wait_for_function(f"{STATUS} === 'idle'")


def test_a_recipe_is_made_measured_and_saved_by_hand(lab, home, bundled):
    explorer = cell(lab, "recipes").locator(".wb-explorer")
    view, caption = explorer.locator(".wb-view"), explorer.locator(".wb-caption")
    expect(caption).to_contain_text("unchanged model")
    first, last = (
        view.get_by_label(f"self_attn.{p}") for p in ("k_proj, layer 1", "o_proj, layer 3")
    )
    lab.sent.clear()
    first.drag_to(last)
    last.press("Shift+ArrowRight")
    view.get_by_text("lm_head", exact=True).click(modifiers=["Control"])
    expect(view.locator("[aria-pressed=true]")).to_have_count(9)
    assert not lab.sent
    view.get_by_text("3 bits", exact=True).click()
    recipe = {("layers.[1-4].*.[ko]_proj", "lm_head"): weights.Rounding(3)}
    calibration = weights.calibrate(bundled, "*", sensitivity=True, windows=1)
    expected = weights.predict(bundled, recipe, calibration)
    expect(caption).to_contain_text(f"{expected.nbytes / 1e6:.4g} MB")
    expect(view.locator(".wb-cell.wb-moved")).to_have_count(9)
    first.hover()
    row = expected.table.set_index("matrix").loc[(found := reading(view))["place"]]
    assert float(found["predicted KL"]) == pytest.approx(row.kl, rel=0.02)

    explorer.get_by_text("Allocate", exact=True).click()
    expect(caption).to_contain_text("4.50 bits")
    explorer.get_by_text("Measure KL").click()
    expect(view.locator(".wb-point .wb-measured")).to_have_count(1)
    expect(view.locator(".wb-point .wb-error")).to_have_count(1)
    expect(explorer.locator(".wb-stale")).to_have_count(0)
    view.locator(".wb-point").nth(1).click()
    expect(caption).to_contain_text(f"{expected.nbytes / 1e6:.4g} MB")
    explorer.get_by_text("Save recipe").click()
    expect(explorer).to_contain_text("recipe.json holds recipe 1: ")
    saved = weights.Recipe.load(home / "mine/recipe.json")
    expect(view.locator("[name=tried] option:checked")).to_have_text(saved.name)
    assert saved.codecs(bundled) == weights.Recipe(recipe).codecs(bundled)


@pytest.mark.parametrize("name", EXPLORERS)
def test_no_key_inside_an_explorer_reaches_the_notebook(lab, name):
    explorer = cell(lab, name).locator(".wb-explorer")
    kinds = ["select", ".noUi-handle", "[type=range]", ".wb-panel canvas", ".wb-cell", "button"]
    for kind in [".wb-caption", *kinds]:
        target = explorer.locator(f"{kind}:visible:not(:disabled, .wb-work *)").first
        if kind == ".wb-caption":  # it takes no keys itself
            target.click()
        elif target.count():
            target.focus()
        else:
            continue
        for key in ["x", "d", "d", "b", "m", "ArrowDown", "ArrowUp", "ArrowRight", "ArrowLeft"]:
            lab.keyboard.press(key)
            assert sources(lab) == list(CELLS.values()), (kind, key)
            focused = {".wb-caption": explorer, ".wb-cell": explorer.locator(".wb-cell:focus")}
            expect(focused.get(kind, target)).to_be_focused()
        assert lab.evaluate(f"{PANEL}.content.activeCellIndex") == list(CELLS).index(name)
    expect_dim(explorer, False)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("gates", "textarea"),
        ("gates", ".wb-panel canvas"),
        ("recipes", ".wb-cell"),
        ("recipes", "[type=text]"),
        ("gguf", "[type=search]"),
    ],
)
def test_ctrl_s_saves_and_keeps_the_focus(lab, home, name, part):
    (target := cell(lab, name).locator(f".wb-explorer {part}").first).focus()
    lab.evaluate(f"mark => {PANEL}.content.model.setMetadata('mark', mark)", name + part)
    # JupyterLab ignores a save until the last one has also made its checkpoint, so wait for both.
    watch = lab.evaluate_handle("""() => {
        const watch = { saved: false };
        window.jupyterapp.commands.commandExecuted.connect((_, { id, result }) => {
            if (id === "docmanager:save") result.then(() => (watch.saved = true));
        });
        return watch;
    }""")
    lab.keyboard.press("Control+s")
    lab.wait_for_function("watch => watch.saved", arg=watch)
    assert nbformat.read(home / "mine/views.ipynb", as_version=4).metadata.mark == name + part
    expect(target).to_be_focused()


@pytest.mark.parametrize("part", ["textarea", ".wb-panel canvas", ".noUi-handle"])
def test_shift_enter_runs_the_cell(lab, part):
    prompt = cell(lab, "routes").locator(".jp-InputPrompt")
    before = prompt.inner_text()
    cell(lab, "routes").locator(f".wb-explorer {part}:visible").first.focus()
    lab.keyboard.press("Shift+Enter")
    expect(prompt).not_to_have_text(before)
    expect(prompt).not_to_contain_text("*")
    assert lab.evaluate(f"{PANEL}.content.activeCellIndex") == list(CELLS).index("routes") + 1


def test_the_search_box_takes_keys(lab):
    view = cell(lab, "gguf").locator(".wb-explorer .wb-view")
    retype(view.get_by_placeholder("search"), "blk.2.attn_q.w")
    expect(view.locator("option")).to_have_count(1)
    lab.keyboard.press("Enter")
    expect(view.locator("pre")).to_contain_text("tensor blk.2.attn_q.weight")


def test_a_change_stays_where_it_was_made_and_the_keyboard_where_it_was(lab):
    routes = cell(lab, "routes").locator(".wb-explorer")
    view, caption = routes.locator(".wb-view"), routes.locator(".wb-caption")
    choose(view.locator("[name=layer]"), "3")
    choose(routes.get_by_label("drop", exact=True), "expert 2")
    expect(caption).to_contain_text("dropping expert 2 of layer 3")
    expect_dim(routes, False)
    place = read_cell(view, 0, 4, 6)["place"]
    layer = re.match(r"layer (\d+)", place)[1]
    assert int(layer) > 3
    view.locator(".wb-panel canvas").first.focus()
    lab.keyboard.press("Enter")
    expect(view).to_contain_text(f"scores in layer {layer}")
    assert reading(view)["place"] == place
    lab.keyboard.press("Home")
    assert reading(view)["place"].startswith(f"layer {layer} · token 0 ")

    # A new scene comes only after the pick has been heard.
    choose(routes.get_by_label("bias", exact=True), "zero")
    view.locator(".wb-panel canvas").first.focus()
    expect(caption).to_contain_text("dropping expert 2 of layer 3 and routing with no bias")
    expect_dim(routes, False)
    lab.keyboard.press("ArrowRight")
    assert reading(view)["place"].startswith(f"layer {layer} · token 1 ")
    choose(routes.get_by_label("at", exact=True), f"layer {layer}")
    expect(caption).to_contain_text(f"dropping expert 2 of layer {layer}")


def test_the_slider_of_types_ends_in_a_file_and_the_button_replaces_no_other(lab, home):
    types, folder = cell(lab, "types").locator(".wb-explorer"), home / "mine"
    note = types.locator(".widget-html p", has_text=re.compile("holds|Not kept"))
    expect(note).to_contain_text("chosen.gguf holds")
    first, said = (folder / "chosen.gguf").read_bytes(), note.inner_text()
    types.locator("[name=size]").press("End")
    expect(note).not_to_have_text(said)
    tensors = ggufio.open_gguf(folder / "chosen.gguf").tensor_table()["bytes"].sum()
    expect(types.locator(".wb-caption")).to_contain_text(f"with {tensors:,} bytes of tensors")
    (folder / "mine.gguf").write_bytes(first)
    for name, answer in {"views.ipynb": "must end in .gguf", "mine.gguf": "already exists"}.items():
        retype(types.get_by_label("file"), name)
        types.get_by_text("Keep this file").click()
        expect(note).to_contain_text(answer)
    assert (folder / "mine.gguf").read_bytes() == first
    retype(types.get_by_label("file"), "kept.gguf")
    types.get_by_text("Keep this file").click()
    expect(note).to_contain_text("kept.gguf holds")
    assert (folder / "kept.gguf").read_bytes() == (folder / "chosen.gguf").read_bytes() != first


def test_a_click_saves_the_numbers_and_dims_nothing(lab, home):
    routes = cell(lab, "routes").locator(".wb-explorer")
    expect_dim(routes, False)
    retype(routes.get_by_label("numbers", exact=True), "mine.csv")
    expect_dim(routes, False)
    routes.get_by_text("Save numbers").click()
    expect(routes).to_contain_text("Saved mine.csv.")
    assert (home / "mine/mine.csv").read_text().startswith("position,token,")
    (home / "mine/route.png").write_text("mine")
    routes.get_by_text("Save figure").click()
    expect(routes).to_contain_text("Not saved: route.png already exists; route-2.png is free.")


MOVES = {
    "gates": lambda explorer: retype(explorer.locator("textarea"), uuid.uuid4().hex),
    "slow": lambda explorer: explorer.locator(".noUi-handle").last.press("ArrowRight"),
    "recipes": lambda explorer: explorer.locator(".wb-point").first.click(),
    "routes": lambda explorer: explorer.get_by_label("drop", exact=True).press("ArrowDown"),
    "packets": lambda explorer: explorer.get_by_text("20", exact=True).press("Space"),
    "budget": lambda explorer: explorer.locator(".noUi-handle").press("ArrowRight"),
}


def test_a_moved_control_dims_the_picture_while_a_cell_runs(lab, home):
    explorers = {name: cell(lab, name).locator(".wb-explorer") for name in MOVES}
    for explorer in explorers.values():
        expect_dim(explorer, False)
    (home / "mine/busy").touch()
    try:
        cell(lab, "busy").locator(".cm-content").click()
        lab.keyboard.press("Control+Enter")
        lab.wait_for_function(f"{STATUS} === 'busy'")
        for name, move in MOVES.items():
            move(explorers[name])
            expect_dim(explorers[name])
        MOVES["packets"](explorers["packets"])  # and so back to what the picture shows
        expect_dim(explorers["packets"], False)
    finally:
        (home / "mine/busy").unlink()
    for explorer in explorers.values():
        expect_dim(explorer, False)


def test_after_a_restart_a_move_dims_and_run_all_keeps_the_files_chosen(lab, home):
    files = {path: path.read_bytes() for path in (home / "mine").glob("chosen.*")}
    assert len(files) == 2
    lab.evaluate(f"{PANEL}.sessionContext.restartKernel()")
    for name, move in MOVES.items():
        expect_dim(explorer := cell(lab, name).locator(".wb-explorer"), False)
        move(explorer)
        expect_dim(explorer)
        assert "kernel is gone" in explorer.evaluate("e => getComputedStyle(e, '::before').content")
    view = cell(lab, "routes").locator(".wb-explorer .wb-view")
    choose(view.locator("[name=layer]"), "6")
    expect(view).to_contain_text("scores in layer 6")
    expect(view).not_to_contain_text("could not be drawn")

    command(lab, "notebook:run-all-cells")
    expect(cell(lab, "budget")).to_contain_text("chosen.wbk is left as it was")
    assert {path: path.read_bytes() for path in files} == files


def test_it_follows_the_dark_theme(lab):
    canvas = cell(lab, "gates").locator(".wb-explorer .wb-panel canvas").first
    ink = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, 70, canvas.height);
        return data[data.findIndex((value, at) => at % 4 === 3 && value > 150) - 3];
    }"""
    assert canvas.evaluate(ink) < 60
    command(lab, "apputils:change-theme", theme="JupyterLab Dark")
    lab.wait_for_function(f"canvas => ({ink})(canvas) > 200", arg=canvas.element_handle())


def test_it_still_answers_after_a_reload_and_after_reopening(lab, home, bundled):
    gates = cell(lab, "gates")
    retype(gates.locator("textarea"), "We the people")
    choose(gates.get_by_label("gate", exact=True), "as learnt")
    choose(gates.locator(".wb-explorer [name=layer]"), "1")
    choose(gates.locator(".wb-explorer [name=head]"), "2")
    heads = step35.read_heads(bundled, "We the people")
    copy = f"{PANEL}.content.model.toJSON().cells[1].outputs[1].data['text/html']"
    last = ["unchanged model", f"these {len(heads.tokens)} tokens", '{"layer": 1, "head": 2}']
    lab.wait_for_function(f"{json.dumps(last)}.every(words => {copy}.includes(words))")
    command(lab, "docmanager:save")
    saved = nbformat.read(home / "mine/views.ipynb", as_version=4)
    assert [output.data for output in saved.cells[0].outputs] == [{"text/plain": ""}]
    assert all("image/png" in each.outputs[-1].data for each in saved.cells[1:-1])

    # JupyterLab does not always get its widgets back; then the copy must answer.
    lab.reload()
    expect(gates.locator(".wb-view:visible")).to_have_count(1)
    expect(lab.get_by_text("Loading widget")).to_have_count(0)
    found = read_cell(gates.locator(".wb-view:visible"), 0, 6, 1)
    assert float(found["gate"]) == near(heads.gates[1][1, 2])
    expect(lab.get_by_text("model not found")).to_have_count(0)

    lab.evaluate(f"{PANEL}.sessionContext.shutdown()")
    lab.evaluate(f"{PANEL}.dispose()")
    open_notebook(lab)
    view = gates.locator(".wb-saved .wb-view")
    assert float(read_token(view, 2)["gate"]) == near(heads.gates[1][2, 2])
    view.locator(".wb-token").first.click()
    lab.keyboard.type("xddb")
    assert sources(lab) == list(CELLS.values())
    expect(cell(lab, "slow").locator(".wb-saved img")).to_be_visible()
    expect(lab.get_by_text("Run this cell")).to_have_count(len(EXPLORERS))
    expect(lab.get_by_text("model not found")).to_have_count(0)

    saved.cells[0].source += "# edited elsewhere, so no script of it is trusted"
    nbformat.write(saved, home / "mine/untrusted.ipynb")
    open_notebook(lab, "untrusted.ipynb")
    expect(gates.locator(".wb-saved img")).to_be_visible()
    assert gates.locator(".wb-saved img").evaluate("image => image.naturalWidth") == 1100
    expect(lab.get_by_text("model not found")).to_have_count(0)


def test_a_report_of_512_tokens_holds_every_head_and_draws_every_column(
    alone, bundled, long_passage
):
    view = alone(widgets.GateExplorer(bundled, long_passage, layer=0, gate="open"))
    changed = step35.ForceGate(1, layer=0, head=0).apply(bundled)
    heads = step35.read_heads(changed, long_passage)
    choose(view.locator("[name=layer]"), "4")
    choose(view.locator("[name=head]"), "3")
    expect(view).to_contain_text("Attention of layer 4, head 3")
    assert float(read_token(view, 490)["gate"]) == near(heads.gates[4][490, 3])
    view.get_by_text("Show all 512 tokens").click()
    found = read_cell(view, 1, 40, 0)
    assert float(found["attention"]) == near(heads.attention[4][3, 40, 0], 4)
    # In cividis, red never falls as the gate opens.
    reds = view.locator(".wb-panel canvas").first.evaluate(
        """(canvas, left) => [...Array(512).keys()].map(token => canvas.getContext("2d")
            .getImageData(left + (token + 0.5) * (canvas.width - left) / 512, 258, 1, 1)
            .data[0])""",
        84,
    )
    assert np.corrcoef(reds, heads.gates[7][:, 5])[0, 1] > 0.98


def test_the_text_follows_the_strip(alone, bundled, long_passage):
    view = alone(widgets.RouteExplorer(bundled, long_passage))
    box = view.locator(".wb-overview").bounding_box()
    view.page.mouse.move(box["x"] + 100, box["y"] + 10)
    view.page.mouse.down()
    view.page.mouse.move(box["x"] + 0.8 * box["width"], box["y"] + 10, steps=4)
    view.page.mouse.up()
    first, last = map(int, re.findall(r"\d+", view.locator(".wb-hint").inner_text()))
    assert first > 300
    for token in (first, last):
        expect(view.locator(".wb-token").nth(token)).to_be_in_viewport()
    expect(view.locator(".wb-shown")).to_have_count(last - first + 1)


def test_moves_read_from_left_to_right_beside_hebrew_and_arabic(alone, bundled):
    changed = {"one": weights.what_if(bundled, weights.Rounding(2)).model}
    passage = "שלום עולם مرحبا بالعالم"
    view = alone(widgets.DriftExplorer(changed, reference=bundled, passage=passage))
    lefts = view.locator("sub:not(:empty)").evaluate_all(
        """moves => moves.map(({ firstChild: text }) => [...text.data].map((_, at) => {
            const range = new Range();
            range.setStart(text, at), range.setEnd(text, at + 1);
            return range.getBoundingClientRect().left;
        }))"""
    )
    assert len(lefts) > 3 and all(each == sorted(each) for each in lefts)


def test_a_report_of_routes_names_the_experts_before_and_after(alone, bundled):
    old = step35.read_routes(bundled, UNUSUAL).at(3)
    expert = int(old.choice[5, 0])
    new = step35.read_routes(step35.DropExpert(expert, layer=3).apply(bundled), UNUSUAL).at(3)
    view = alone(widgets.RouteExplorer(bundled, UNUSUAL, layer=3, drop=expert))
    found = read_token(view, 5)
    assert found["before"] == "{} {}".format(*old.choice[5])
    assert found["all its experts"] == "{} {}".format(*new.choice[5])
    expect(view.locator(".wb-marked")).to_have_count(int(old.used[:, expert].sum()))
    found = read_cell(view, 1, expert, 5)
    assert (float(found["score"]), found["change"]) == (
        near(old.scores[5, expert]),
        "no longer chosen",
    )
    assert float(read_cell(view, 1, int(new.choice[5, 1]), 5)["weight"]) == near(new.weights[5, 1])


def test_a_report_of_drift_says_where_a_token_went_in_each_model(alone, bundled):
    changes = {name: step35.DropExpert(n, layer=7) for name, n in (("one", 0), ("other", 1))}
    changed = {name: change.apply(bundled) for name, change in changes.items()}
    view = alone(widgets.DriftExplorer(changed, reference=bundled, passage=UNUSUAL))
    choose(view.locator("[name=model]"), "other")
    expect(view.page.locator(".wb-caption")).to_contain_text("at other")
    old, new = (step35.read_routes(m, UNUSUAL).at(7) for m in (bundled, changed["other"]))
    token = int(old.used[:, 1].argmax())
    assert read_token(view, token)["moved"] == f"1→{new.choice[token, 1]}"
    kl = step35.what_if(bundled, UNUSUAL, changes["other"]).tokens.kl[token]
    assert float(read_cell(view, 1, 0, token)["KL"]) == near(kl, 4)


def test_pointing_at_a_matrix_shows_its_channels_and_a_click_stays_on_it(alone, model):
    found = inside.read_activations(model, passage=UNUSUAL)
    view = alone(widgets.ActivationExplorer(found, "layers.3.self_attn.o_proj"))
    caption, grid = view.page.locator(".wb-caption"), view.locator(".wb-panel canvas").first
    title, first = view.locator(".wb-title").nth(1), found.table().iloc[1]
    assert first.matrix == "model.layers.0.mlp.down_proj.weight"
    corner = {"position": {"x": 160, "y": 8}}
    grid.hover(**corner)
    expect(title).to_contain_text("mlp.down_proj in layer 0")
    expect(caption).to_contain_text(f"input {first.channel} of {first.matrix}")
    assert float(reading(view)["strongest channel"]) == near(first.channel_ratio, 1)
    view.page.mouse.move(0, 0)
    expect(title).to_contain_text("self_attn.o_proj in layer 3")
    grid.click(**corner)
    view.page.mouse.move(0, 0)
    expect(title).to_contain_text("mlp.down_proj in layer 0")
    seen, read = found.of(first.matrix), read_token(view, 5)
    assert int(read["channel"]) == first.channel == int(read_cell(view, 1, 0, 0)["channel"])
    assert float(read["size"]) == near(abs(seen.values[0, 5]) / seen.peak.max(), 2)


def test_a_token_is_tinted_by_its_kl_with_both_models_guesses_under_the_pointer(alone, model):
    rounded = {f"{n} bits": weights.what_if(model, weights.Rounding(n)).model for n in (6, 2)}
    view = alone(widgets.TokenExplorer(rounded, model, UNUSUAL))
    choose(view.locator("[name=model]"), "2 bits")
    expect(view.page.locator(".wb-caption")).to_contain_text("“2 bits”")
    tokens = inside.token_kl(rounded["2 bits"], model, UNUSUAL).tokens
    worst, best = tokens.kl.idxmax(), tokens.kl.idxmin()
    read = read_token(view, worst)
    assert float(read["KL"]) == near(tokens.kl[worst], 4)
    assert read["this model"] == tokens.guesses[worst]
    assert read["the reference"] == tokens.reference_guesses[worst]
    tints = [view.locator(".wb-token").nth(n).get_attribute("style") for n in (worst, best)]
    assert "rgb(35, 131, 226)" in tints[0] and "rgba(35, 131, 226, 0." in tints[1]


def test_a_report_of_a_gguf_is_searched_and_pointed_at(alone):
    file = ggufio.open_gguf(STEP35 / "flash-like.gguf")
    view = alone(widgets.GgufExplorer(file))
    retype(view.get_by_placeholder("search"), "ATTN_Q.weight blk.2")
    expect(view.locator("option")).to_have_count(1)
    view.get_by_placeholder("search").press("Enter")
    tensor = file.tensors["blk.2.attn_q.weight"]
    expect(view.locator("pre")).to_contain_text(
        tensor.path.read_bytes()[tensor.start :][:16].hex(" ")
    )
    box = view.locator(".wb-panel canvas").first.bounding_box()
    middle = (tensor.start + tensor.nbytes / 2) / tensor.path.stat().st_size
    view.page.mouse.move(box["x"] + middle * box["width"], box["y"] + 10)
    assert reading(view) == {
        "place": f"tensor {tensor.name}",
        "bytes": f"{tensor.nbytes:,}",
        "from byte": f"{tensor.start:,}",
    }


def test_a_report_of_a_size_reads_the_bits_of_the_file_that_is_kept(alone, tmp_path):
    encoder = weights.wbk.Encoder(TINY_LLAMA, data_free=True)
    view = alone(widgets.BudgetExplorer(encoder, bits=4, path=tmp_path / "a.wbk"))
    found = read_cell(view, 0, 2, -1)
    row = weights.wbk.read(tmp_path / "a.wbk").table().set_index("name").loc[found["tensor"]]
    assert (float(found["bits per weight"]), found["bytes"]) == (
        near(row.bits_per_weight, 2),
        f"{row.bytes:,}",
    )


def test_a_report_of_types_follows_its_slider(alone):
    calibration = weights.calibrate(TINY_LLAMA, "*", sensitivity=True, window=32, windows=2)
    explorer = widgets.TypeExplorer(encoder := convert.Encoder(TINY_LLAMA, calibration=calibration))
    view = alone(explorer)
    view.locator("[name=size]").press("End")
    bits = explorer.controls["size"].options[-1][1]
    expect(view.page.locator(".wb-caption")).to_contain_text(f"at {bits:g} bits")
    found = read_cell(view, 0, 2, -1)
    row = encoder.plan(bits=bits).set_index("name").loc[found["tensor"]]
    assert (found["type"], found["bytes"]) == (row["type"], f"{row.bytes:,}")


def test_a_report_of_a_recipe_is_read_but_not_changed(alone, model):
    calibration = weights.calibrate(model, "*", sensitivity=True, window=128)
    recipe = {"mlp": weights.Rounding(3)}
    view = alone(widgets.RecipeExplorer(model, calibration, weights.Rounding(3), recipe=recipe))
    view.get_by_text("mlp.up_proj", exact=True).click()
    kl = weights.predict(model, recipe, calibration, "up_proj").kl
    expect(view).to_contain_text(f"predicted KL of {kl:.3g}")
    expect(view.get_by_text("3 bits", exact=True)).to_be_disabled()
