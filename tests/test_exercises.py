"""Each notebook's exercise in code, and the copies that a class is given."""

import math
import re

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from builders import ROOT

from workbench.cli import main
from workbench.notebook import check

NOTEBOOKS = {int(path.name[:2]): path for path in sorted((ROOT / "notebooks").glob("*.ipynb"))}
# By notebook: some text of its solution, what a student may write instead, and the hint for it.
MISTAKES = {
    0: [
        ("p * np.log(p / q)", "q * np.log(q / p)", "not symmetric"),
        (".mean()", ".sum()", "mean over places"),
    ],
    1: [
        (" ** 2", "", "root of a sum of squares"),
        ("[rank:]", "[rank : rank + 1]", "Every dropped component"),
    ],
    2: [
        ("w[rest] += error", "w[rest] -= error", "must go up"),
        (
            "np.linalg.solve(C[rest, rest], C[rest, i])",
            "C[rest, i] / np.diag(C)[rest]",
            "solve for them together",
        ),
    ],
    3: [
        (" / np.sqrt(len(query))", "", "square root of 4"),
        ("gate * (attention @ values)", "attention @ values", "scales the output"),
    ],
    4: [
        ("= scores[picked]", "= (scores + bias)[picked]", "stays out of the weights"),
        ("np.argsort(scores + bias)", "np.argsort(scores)", "takes part in the choice"),
    ],
    5: [
        ("np.log2", "np.log", "log base 2"),
        ("(shares * np.log2(shares)).sum()", "np.log2(shares).mean()", "average over weights"),
    ],
    6: [
        (
            "tokens[left] + tokens[right]",
            "tokens[right] + tokens[left]",
            "left part, then the right",
        ),
        ("tokens[left] + tokens[right]", "characters[left] + characters[right]", "growing list"),
    ],
    7: [
        ("range(parity + 1)", "range(parity)", "no packet is lost"),
        ("math.comb(sent, lost) * ", "", "Count each way"),
    ],
    8: [('"little"', '"big"', "lowest byte is first"), ("at + 8", "at + 1", "takes 8 bytes")],
    9: [
        ("len(set(a) - set(b))", "(a != b).sum()", "as sets"),
        ("set(a) - set(b)", "set(a) ^ set(b)", "count a swap once"),
    ],
    10: [(".clip(-8, 7)", "", "Levels stop at"), ("strengths * ", "", "strong input")],
    11: [
        ("/= 4", "/= 2", "error's square"),
        ("left.index(max(left))", "kl.index(max(kl))", "look again"),
    ],
    12: [("np.sqrt(", "(", "square root"), ("np.abs(x)", "x", "negative numbers")],
}


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def solution_of(number):
    answers = tagged(nbformat.read(NOTEBOOKS[number], as_version=4), "answer")
    (cell,) = (cell for cell in answers if "<summary>Solution</summary>" in cell.source)
    return re.search(r"```python\n(.*?)```", cell.source, re.S)[1]


def checked(number, attempt=""):
    """Run the exercise's cell, with the attempt in place of its blank."""
    (cell,) = tagged(nbformat.read(NOTEBOOKS[number], as_version=4), "exercise")
    blank, call = re.split(r"(?m)^(?=check\()", cell.source)
    names = {"np": np, "torch": torch, "math": math, "pd": pd, "check": check}
    exec(f"{blank}\n{attempt}", names)
    return eval(call, names)


@pytest.mark.parametrize("number", NOTEBOOKS)
def test_the_check_passes_the_solution_and_says_why_others_fail(number):
    solution, blank = solution_of(number), checked(number)
    assert checked(number, solution).passed
    assert not blank.passed and "returns nothing" in blank.message
    for right, wrong, hint in MISTAKES[number]:
        assert right in solution
        result = checked(number, solution.replace(right, wrong))
        assert not result.passed and hint in result.message


@pytest.mark.parametrize(
    ("found", "wanted", "passed"),
    [
        (np.array([[1.0, 2.0004]]), [[1, 2]], True),
        (torch.tensor(0.5), 0.5, True),
        ((b"a", "b"), [b"a", "b"], True),
        (np.inf, math.inf, True),
        (10_001, 10_000, False),
        (2.01, 2, False),
        ([2.0], 2, False),
        ([1, 2], [1, 2, 3], False),
        (math.nan, 0, False),
        ("2", 2, False),
        (pd.DataFrame({"a": [1, 2]}), [1, 2], False),
    ],
)
def test_results_are_compared_by_value_and_shape(found, wanted, passed):
    assert check(lambda: found, ((), wanted, "")).passed == passed


def test_an_attempt_can_neither_stop_the_notebook_nor_spoil_a_later_case():
    assert "raises ZeroDivisionError" in check(lambda x: 1 / x, ((0,), 1, "")).message
    assert check(list.pop, *[(([1, 2],), 2, "")] * 2).passed
    assert "&lt;b&gt;" in check(lambda: "<b>", ((), "", ""))._repr_html_()


def test_a_handout_has_all_but_the_answers_and_outputs(tmp_path):
    assert main(["handout", str(tmp_path / "class")]) == 0
    for number, path in NOTEBOOKS.items():
        ours, theirs = (
            nbformat.read(p, as_version=4) for p in (path, tmp_path / "class" / path.name)
        )
        nbformat.validate(theirs)
        kept = [cell for cell in ours.cells if cell not in tagged(ours, "answer")]
        for key in ("source", "attachments"):
            assert [cell.get(key) for cell in theirs.cells] == [cell.get(key) for cell in kept]
        text = "\n".join(cell.source for cell in theirs.cells)
        assert "<details>" not in text and solution_of(number) not in text
        assert tagged(theirs, "exercise")
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in theirs.cells)


def test_a_handout_never_replaces_a_students_work(tmp_path, capsys):
    (work := tmp_path / "00-tour.ipynb").write_text("my answers")
    assert main(["handout", str(tmp_path)]) == 1
    assert "not an empty folder" in capsys.readouterr().err and work.read_text() == "my answers"
