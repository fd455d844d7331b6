"""Tables for a paper, read back with real parsers."""

import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from workbench import InputError, models, results, weights
from workbench.core.display import plus_minus

AWKWARD = ["a|b", r"a\|b", "_x_ *y*", "$1 and $2", "5% & #1", "<b>b</b>", "C:\\new\\", "[1](x)"]
AWKWARD += ["两行\n文字", "`x` ~~y~~ ^z", "&amp; {}", "--size", "=1+1"]


def cells_of(markup):
    page = BeautifulSoup(markup, "html.parser")
    assert not page.select("b, em, a, code, s")
    rows = [[cell.get_text() for cell in row.select("th, td")] for row in page.select("tr")]
    return rows, "".join(note.get_text() for note in page.select("p"))


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.23456, 0.0996, "1.23 ± 0.10"),
        (-0.00001, 0.012, "0.000 ± 0.012"),
        (-0.5, 0.25, "-0.50 ± 0.25"),
        (1234.5, 12.3, "1,234 ± 12"),
        (3, 1234, "0 ± 1,200"),
        (np.float32(2.5e-9), np.float32(1.2e-10), "(2.50 ± 0.12)e-09"),
        (1.7e308, 1e307, "(1.70 ± 0.10)e+308"),
        (0, 0, "0 ± 0"),
        (0.12345678, math.nan, "0.1235"),
        (2, math.inf, "2 ± inf"),
        (math.inf, math.inf, "inf"),
        (math.nan, 1, "nan"),
    ],
)
def test_plus_minus_worked_by_hand(value, error, text):
    assert plus_minus(value, error) == text


def test_plus_minus_keeps_two_figures_of_any_error():
    rng = np.random.default_rng(0)
    for error in 10 ** rng.uniform(-5, 0.9, 500):
        value = rng.normal() * 100 * error
        shown, spread = map(Decimal, plus_minus(value, error).replace(",", "").split(" ± "))
        assert len(spread.as_tuple().digits) == 2
        assert shown.as_tuple().exponent == (place := spread.as_tuple().exponent)
        assert max(abs(float(shown) - value), abs(float(spread) - error)) <= 0.5001 * 10.0**place


def test_text_stays_text_in_markdown_and_html():
    frame = pd.DataFrame({"<b>|_": AWKWARD, "x": -1.0, "x_se": 0.25, "protocol": "<b>*a*</b> $"})
    table, parser = results.table(frame), MarkdownIt("js-default", {"html": True})
    rows = [["<b>|_", "x"], *([text.replace("\n", " "), "-1.00 ± 0.25"] for text in AWKWARD)]
    note = "± is one standard error. Scored on <b>*a*</b> $."
    assert cells_of(parser.render(table.markdown)) == (rows, note)
    assert cells_of(table._repr_html_()) == (rows, note)


def test_latex_worked_by_hand():
    frame = pd.DataFrame({"a_b": ["[5% & $]", "--\\<|"], "x": [-1, None], "x_se": [0.25, None]})
    assert results.table(frame).latex.splitlines()[1:] == [
        r"\begin{tabular}{@{}lr@{}}",
        r"\toprule",
        r"a\_b & x \\",
        r"\midrule",
        r"{[}5\% \& \$] & $-$1.00 $\pm$ 0.25 \\",
        r"-{}-\textbackslash{}\textless{}\textbar{} &  \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\par\smallskip{\footnotesize $\pm$ is one standard error.\par}",
    ]


def test_columns_choose_and_rename_and_labels_of_rows_are_kept():
    frame = pd.DataFrame({"name": ["a", "b"], "n": [2024, 123456], "kl": 0.5, "kl_se": 0.1})
    table = results.table(frame, {"kl": "KL", "n": "count"})
    assert table.cells.to_dict("list") == {"KL": ["0.50 ± 0.10"] * 2, "count": ["2024", "123,456"]}
    assert not results.table(frame, "name").note
    means = results.table(frame.groupby("name").agg({"kl": ["mean"]}))
    assert means.cells.to_dict("list") == {"name": ["a", "b"], "kl mean": ["0.5", "0.5"]}
    assert results.table(frame[:0]).markdown.startswith("| name | n | KL (nats) |\n")
    for wrong, cause in [
        ((frame, ["KL"]), "one of name, n"),
        ((frame, []), "no col"),
        ([3], "int"),
    ]:
        with pytest.raises(InputError, match=cause):
            results.table(*wrong)


def test_scores_come_out_narrow_with_their_protocol_beneath(tmp_path):
    model = models.load_model(models.sample_model())
    protocol = {"text": models.default_texts()[0], "window": 32}
    scores = weights.compare(model, [weights.Rounding(3)], "layers.0", **protocol)
    table, main = results.table(scores), ["perplexity", "KL (nats)", "top-1"]
    assert list(table.cells) == ["method", "setting", "bits/weight", "MB", *main]
    assert float(table.cells["MB"][0]) == pytest.approx(scores.model_bytes[0] / 1e6, rel=1e-3)
    paired = results.table(scores.assign(kl_difference=0.1, kl_difference_se=0.01, baseline="NF4"))
    assert list(paired.cells)[4:] == ["KL (nats)", "KL difference"] and "with NF4." in paired.note
    assert scores.protocol[0] in table.note
    evaluation = models.evaluate(model, model, window=32, windows=1, prompts=())
    assert list((several := results.table(evaluation)).cells) == ["text", *main]
    assert all(str(each) in several.note for each in evaluation.protocols)

    for name in ("t.md", "t.tex", "t.csv"):
        table.save(tmp_path / name)
    assert (tmp_path / "t.md").read_text("utf-8") == table.markdown
    assert (tmp_path / "t.tex").read_text("utf-8") == table.latex
    (row,) = pd.read_csv(tmp_path / "t.csv").to_dict("records")
    assert row["KL (nats)_se"] == pytest.approx(scores.kl_se[0], rel=1e-6)
    assert row["protocol"] == scores.protocol[0]
    with pytest.raises(InputError, match="suffix"):
        table.save(tmp_path / "t.xlsx")


def test_a_rounded_column_keeps_its_trailing_zeros():
    frame = pd.DataFrame({"a": [0.11, 1.496, None], "b": [1.0, 2.0, 3.0], "c": [1 / 3, 0.5, 2]})
    rows = results.table(frame).cells.to_numpy().tolist()
    assert rows == [["0.110", "1", "0.3333"], ["1.496", "2", "0.5"], ["", "3", "2"]]
