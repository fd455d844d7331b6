import re

import nbformat
import pytest
from builders import ROOT, TINY_LLAMA

from workbench import InputError, reports
from workbench.cli import main


def write(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)]), path)
    return path


def test_every_page_stands_alone_and_links_to_pages_that_exist(tmp_path):
    pages = reports.report(tmp_path, run=False, code=False)
    assert len(pages) == len(list((ROOT / "notebooks").glob("*.ipynb")))
    for page in pages:
        text = page.read_text(encoding="utf-8")
        assert "data:image/png" in text and "<details>" in text and "sample_model" not in text
        assert not re.search(r"""<script|src=["'](?!data:)|url\(["']?http|<link""", text)
        links = re.findall(r'href="([^#"]+)"', text)
        assert links and all((tmp_path / link).exists() for link in links)


def test_the_model_is_a_parameter_and_explorers_become_pictures(tmp_path, monkeypatch):
    notebook = write(
        tmp_path / "mine.ipynb",
        "from workbench import models, weights, widgets\nMODEL = models.sample_model()  # or not",
        "print(models.open_checkpoint(MODEL).config['model_type'].upper())",
        "widgets.MatrixExplorer(weights.load_matrix(MODEL, 'layers.0.mlp.up_proj'))",
    )
    saved = notebook.read_bytes()
    monkeypatch.chdir(TINY_LLAMA.parent)
    assert main(["report", str(tmp_path), str(notebook), "--model", TINY_LLAMA.name]) == 0
    text = (tmp_path / "mine.html").read_text(encoding="utf-8")
    assert "LLAMA" in text and "open_checkpoint" in text and 'src="data:image/png' in text
    assert notebook.read_bytes() == saved


def test_a_failing_or_foreign_notebook_is_named_and_writes_nothing(tmp_path):
    failing, out = write(tmp_path / "a.ipynb", "1 / 0"), tmp_path / "out"
    with pytest.raises(InputError, match=r"a\.ipynb: a cell failed with ZeroDivisionError"):
        reports.report(out, failing)
    with pytest.raises(InputError, match="no line that starts with"):
        reports.report(out, failing, model=TINY_LLAMA)
    with pytest.raises(InputError, match=r"config\.json: not a notebook"):
        reports.report(out, TINY_LLAMA / "config.json")
    assert not out.exists()
