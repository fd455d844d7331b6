"""The wheel, installed outside the checkout, as a new user meets it in a real browser."""

import os
import re
import subprocess
import sys
import time

import pytest
from builders import ROOT, program
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.peer

PANEL = "window.jupyterapp?.shell.currentWidget"
CONFIG = """
c.LabApp.expose_app_in_browser = True
c.LabApp.open_browser = False
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
c.ServerApp.ip = "127.0.0.1"
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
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
        command = [home / "site/bin/workbench", "lab", "mine"]
        lab = subprocess.Popen(command, cwd=home, env=environment, stderr=log)
    try:
        while not (url := re.search(r"http://127.0.0.1:\S+token=\w+", (home / "log").read_text())):
            assert lab.poll() is None, (home / "log").read_text()
            time.sleep(0.5)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program("chromium"))
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(300_000)
            page.goto(url[0])
            page.wait_for_function(f"{PANEL}?.context?.path === '00-tour.ipynb'")
            yield page
    finally:
        lab.terminate()
        lab.wait()


def command(page, name, **arguments):
    script = "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }"
    page.evaluate(script, [name, arguments])


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("notebooks/*.ipynb")))
def test_it_runs_and_a_control_redraws_its_picture(name, page, tmp_path):
    command(page, "docmanager:open", path=name)
    page.wait_for_function(f"{PANEL}?.context?.path === '{name}'")
    page.wait_for_function(f"{PANEL}.sessionContext.session?.kernel?.status === 'idle'")
    command(page, "notebook:run-all-cells")
    cells = page.evaluate(f"{PANEL}.content.model.toJSON().cells")
    assert not [o for cell in cells for o in cell.get("outputs", []) if o["output_type"] == "error"]
    explorer = next(
        number
        for number, cell in enumerate(cells)
        if cell["cell_type"] == "code" and "Explorer(" in cell["source"]
    )
    page.evaluate(f"{PANEL}.content.scrollToItem({explorer}, 'start')")
    box = page.locator(".widget-vbox:visible", has=page.locator("img.widget-image")).first
    picture = box.locator("img.widget-image")
    before = picture.get_attribute("src")
    if box.locator(".noUi-handle").count():
        box.locator(".widget-slider .noUi-origin:not([disabled]) .noUi-handle").last.press(
            "ArrowRight"
        )
    else:
        box.locator("select").first.select_option(index=0)
    expect(picture).not_to_have_attribute("src", before, timeout=120_000)
    page.screenshot(path=tmp_path / "lab.png")
    page.evaluate(f"{PANEL}.sessionContext.shutdown()")
