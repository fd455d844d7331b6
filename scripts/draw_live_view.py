"""Take docs/live-view.png: a live view's first panel in Chromium, with the pointer on a cell.

The view is opened as a report, which needs no kernel. Chromium must be on PATH.
"""

import io
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

from workbench import models, reports, widgets
from workbench.core.files import bundled

PASSAGE = "We must work together for a lasting peace among the nations of the world."
MARGIN = 8
ARROW = [(0, 0), (0, 17), (4, 13), (7, 20), (10, 19), (7, 12), (12, 12)]

explorer = widgets.GateExplorer(models.sample_model(), PASSAGE, layer=4, head=1)
output = nbformat.v4.new_output("display_data", explorer._repr_mimebundle_())
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])

with TemporaryDirectory() as folder, sync_playwright() as playwright:
    nbformat.write(notebook, Path(folder, "view.ipynb"))
    (path,) = reports.report(folder, Path(folder, "view.ipynb"), run=False)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 900, "height": 1400}, offline=True)
    page.goto(path.as_uri())
    view = page.locator(".wb-view")
    first = view.locator(".wb-panel").first.bounding_box()
    top = view.bounding_box()["y"] - MARGIN
    left, bottom = first["x"] - MARGIN, first["y"] + first["height"]
    clip = {"x": left, "y": top, "width": first["width"] + 2 * MARGIN, "height": bottom - top}
    x, y = left + 0.55 * clip["width"], top + 0.66 * clip["height"]
    page.mouse.move(x, y)
    view.locator(".wb-tip").wait_for()
    picture = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")

# A screenshot leaves the pointer out, so draw it where it was.
arrow = [(x - left + dx, y - top + dy) for dx, dy in ARROW]
ImageDraw.Draw(picture).polygon(arrow, fill="black", outline="white")
picture.quantize(256).save(bundled("docs", "live-view.png"), optimize=True)
