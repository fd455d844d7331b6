import re

import nbformat
import pytest
from bs4 import BeautifulSoup
from builders import ROOT, TINY_LLAMA
from nbformat.v4 import new_code_cell, new_markdown_cell

from workbench import InputError, reports
from workbench.cli import main


def write(path, *sources):
    cells = [new_code_cell(cell) if isinstance(cell, str) else cell for cell in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def parsed(page):
    return BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")


def links(page):
    return {link["href"] for link in parsed(page).select("a[href]:not([href^='#'])")}


def test_every_page_stands_alone_and_links_to_pages_that_exist(tmp_path):
    pages = reports.report(tmp_path, run=False, code=False)
    assert len(pages) == len(list((ROOT / "notebooks").glob("*.ipynb")))
    for page in pages:
        text = page.read_text(encoding="utf-8")
        assert "data:image/png" in text and "<details>" in text and "sample_model" not in text
        assert not re.search(r"""<script|src=["'](?!data:)|url\(["']?http|<link""", text)
        assert links(page) - {"index.html"} and all((tmp_path / n).exists() for n in links(page))
        prose = " ".join(part.get_text() for part in parsed(page).select(".jp-RenderedMarkdown"))
        assert not re.search(
            r"\b(Try it|[Cc]lick|Drag|slider|Type (your|a)|Run All|buttons?)\b", prose
        )
        folds = parsed(page).select(".jp-RenderedMarkdown details")
        assert len(folds) >= 2 and all(fold.select("p, pre") for fold in folds)
    assert links(tmp_path / "index.html") == {page.name for page in pages}


def test_a_few_pages_link_only_to_each_other_and_share_an_index(tmp_path):
    assert main(["report", str(tmp_path), "7", "--no-run"]) == 0
    assert links(tmp_path / "07-packets.html") == {"index.html"}
    assert "What is inside a GGUF file?" in parsed(tmp_path / "07-packets.html").get_text()
    (page,) = reports.report(tmp_path, "06", run=False)
    assert links(page) == {"index.html", "07-packets.html"}
    titles = [link.get_text() for link in parsed(tmp_path / "index.html").select("a")]
    assert len(titles) == 2 and titles[0] == "How small can a tokenizer get?"
    with pytest.raises(InputError, match="there is no notebook 77; they are 0 to"):
        reports.report(tmp_path, "77")


def test_formulas_are_typeset_and_other_dollars_stay(tmp_path):
    formulas = [
        r"$\tfrac12 g \le \lVert \delta \rVert^2$",
        r"$$\mathrm{KL} = \sum_t p_t \log \frac{p_t}{q_t}$$",
        r"\begin{align} a &= b \\ c &= \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \end{align}",
    ]
    prose = new_markdown_cell("\n\n".join([*formulas, r"\$5 and \$6, `$x$`, $\nonsense <b>$"]))
    shown = nbformat.v4.new_output("display_data", {"text/latex": r"$\displaystyle x^2$"})
    notebook = write(tmp_path / "a.ipynb", prose, new_code_cell(outputs=[shown]))
    with pytest.warns(match="cannot be typeset.*nonsense"):
        (page,) = reports.report(tmp_path, notebook, run=False)
    assert [len(math.select("svg")) for math in parsed(page).select("[role=math]")] == [1, 1, 2, 1]
    assert parsed(page).main.get_text().strip() == r"$5 and $6, $x$, \nonsense <b>"


def test_someone_elses_index_is_left_alone(tmp_path):
    (tmp_path / "index.html").write_text("<p>mine</p>")
    with pytest.warns(match="left as it is"):
        reports.report(tmp_path, write(tmp_path / "a.ipynb"), run=False)
    assert (tmp_path / "index.html").read_text() == "<p>mine</p>"


def test_figures_are_described_numbers_labelled_and_pages_before_a_failure_kept(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(home := tmp_path))
    (home / "a b.png").write_bytes(b"picture")
    plot = "plt.barh(['one', '<b>\"'], [3, 5]); plt.xlabel('size (MB)');"
    first = write(
        home / "my first.ipynb",
        new_markdown_cell(
            "# A <i>title</i>\n![mine](a%20b.png) [on](b.ipynb) [here](my%20first.ipynb#A)"
        ),
        f"import matplotlib.pyplot as plt\n{plot}",
        new_code_cell(plot, metadata={"alt": "Two bars"}),
        "secret = open('a b.png').read()\nlen(secret)",
        "print(f'{len(secret)} letters')",
    )
    with pytest.raises(InputError, match="ZeroDivisionError"):
        reports.report("~/out", [f"~/{first.name}", write(home / "b.ipynb", "1 / 0")], code=False)
    page = home / "out" / "my first.html"
    own, drawn, told = parsed(page).select("img")
    assert own["src"] == "data:image/png;base64,cGljdHVyZQ==" and told["alt"] == "Two bars"
    assert drawn["alt"] == 'Bar chart of size (MB) by one, <b>": the length ranges from 3 to 5.'
    results = [result.get_text().strip() for result in parsed(page).select("pre")]
    assert results == ["len(secret)\n7", "7 letters"]
    assert links(page) == {"index.html", "my%20first.html#A"}
    assert links(home / "out" / "index.html") == {"my%20first.html"}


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
    assert TINY_LLAMA.name in text and str(TINY_LLAMA.parent) not in text


def test_a_failing_or_foreign_notebook_is_named_and_writes_nothing(tmp_path):
    failing, out = write(tmp_path / "a.ipynb", "1 / 0"), tmp_path / "out"
    with pytest.raises(InputError, match=r"a\.ipynb: a cell failed with ZeroDivisionError"):
        reports.report(out, failing)
    with pytest.raises(InputError, match="no line that starts with"):
        reports.report(out, failing, model=TINY_LLAMA)
    with pytest.raises(InputError, match=r"config\.json: not a notebook"):
        reports.report(out, TINY_LLAMA / "config.json")
    assert not out.exists()
