"""Real models, real llama.cpp and a real browser. `make test-online` runs these."""

import os
import re
import subprocess
import sys
import time

import gguf
import pytest
import torch
from builders import llama_as_gguf, program

from workbench import models, weights
from workbench.weights import Ggml, Rounding, genesis


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_ggml_bytes_equal_llama_quantizes(kind, tmp_path):
    source, out = llama_as_gguf(tmp_path / "f32.gguf"), tmp_path / "q.gguf"
    subprocess.run([program("llama-quantize"), "--pure", source, out, kind], check=True)
    theirs, quantized = (
        {t.name: t.data for t in gguf.GGUFReader(out).tensors},
        models.open_checkpoint(out),
    )
    for matrix in weights.load_matrices(source):
        trip = weights.round_trip(matrix, Ggml(kind))
        assert trip.data == theirs[matrix.name].tobytes()
        assert torch.equal(trip.decoded, quantized.matrix(matrix.name))


@pytest.mark.peer
def test_scores_equal_llama_perplexitys(model, tmp_path):
    from workbench.models import evaluation

    text = models.default_texts()[0].content[:4000]
    (tmp_path / "text").write_text(text, encoding="utf-8")
    command = ["-m", llama_as_gguf(tmp_path / "a.gguf"), "-f", tmp_path / "text", "-c", "256"]
    run = subprocess.run(
        [program("llama-perplexity"), *command, "--chunks", "3", "--no-escape"],
        capture_output=True,
        text=True,
    )
    theirs = re.search(r"PPL = ([\d.]+) \+/- ([\d.]+)", run.stdout + run.stderr).groups()
    # llama.cpp scores only the second half of each window.
    cut = [evaluation.Window(tokens, 129) for tokens in model.tokenize(text).split(256)[:3]]
    ours = evaluation.score(model, cut, None)
    assert list(ours.values()) == pytest.approx(list(map(float, theirs)), rel=2e-3)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model_scores_as_in_transformers_and_survives_genesis(name, tmp_path):
    from transformers import AutoModelForCausalLM

    model, prose = models.load_model(name), models.default_texts()[0]
    tokens = model.tokenize(prose.content)[None, :256]
    options = {"text": prose, "window": 256, "windows": 1, "prompts": ()}

    def perplexity(source):
        module = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            return float(module(tokens, labels=tokens).loss.exp())

    rounded = models.evaluate(weights.what_if(model, Rounding(8)).model, model, **options).scores
    assert rounded.reference_perplexity[0] == pytest.approx(perplexity(name), rel=1e-4)
    assert 0 < rounded.kl[0] < 0.005
    calibration = weights.calibrate(model, "5.mlp", windows=2)
    genesis.compress(
        name, tmp_path / "a.genesis", rank=256, select="5.mlp", calibration=calibration
    )
    genesis.restore(tmp_path / "a.genesis", tmp_path / "restored", base=name)
    assert 1 < perplexity(tmp_path / "restored") / rounded.reference_perplexity[0] < 1.2


@pytest.mark.peer
def test_lab_opens_the_first_notebook_and_a_slider_redraws_it(tmp_path):
    from playwright.sync_api import sync_playwright

    (tmp_path / "jupyter_lab_config.py").write_text(
        "c.LabApp.expose_app_in_browser = True\nc.LabApp.open_browser = False\n"
        "c.LabApp.news_url = None\nc.ServerApp.ip = '127.0.0.1'\n"
        "c.LabApp.check_for_updates_class = 'jupyterlab.NeverCheckForUpdate'\n"
    )
    scratch = dict.fromkeys(
        ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "HF_HUB_CACHE"], str(tmp_path)
    )
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "workbench", "lab", tmp_path / "mine"]
        lab = subprocess.Popen(
            command, env=os.environ | scratch | {"HF_HUB_OFFLINE": "1"}, stderr=log
        )
    try:
        while not (
            url := re.search(r"http://127.0.0.1:\S+token=\w+", (tmp_path / "log").read_text())
        ):
            assert lab.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.5)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=program("chromium"))
            page = browser.new_page(viewport={"width": 1400, "height": 1000})
            page.set_default_timeout(180_000)
            page.goto(url[0])
            drag_rank(page)
            page.screenshot(path=tmp_path / "lab.png")
    finally:
        lab.terminate()
        lab.wait()


def drag_rank(page):
    panel = "window.jupyterapp?.shell.currentWidget"
    page.wait_for_function(f"{panel}?.sessionContext?.session?.kernel?.status === 'idle'")
    assert page.evaluate(f"{panel}.context.path").startswith("01")
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    page.evaluate(
        f"""() => {{
            const notebook = {panel}.content;
            const holds = cell => cell.model.sharedModel.getSource().includes('Explorer(');
            return notebook.scrollToItem(notebook.widgets.findIndex(holds), 'start');
        }}"""
    )
    picture = page.locator(".jp-OutputArea img.widget-image").first
    before = picture.get_attribute("src")
    handle = page.locator(".widget-slider .noUi-handle").first
    for _ in range(5):
        handle.press("ArrowRight")
    page.wait_for_function(
        "before => document.querySelector('img.widget-image').src !== before", arg=before
    )
    assert not page.locator("[data-mime-type='application/vnd.jupyter.error']").count()
