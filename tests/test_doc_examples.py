"""Every Python block of README.md and docs/*.md runs offline, and shows what its page says.

A page's blocks run in order, like the cells of one notebook, in an empty folder. A block shows
what it prints, and then the value of its last expression. A `text` block right after it must
match that. Spacing is free, and `...` stands for anything. A decimal or a percentage may differ
by one in its last digit, so an example should print only digits that hold on every machine.
"""

import ast
import io
import re
import socket
from contextlib import redirect_stdout
from decimal import Decimal

import huggingface_hub.constants
import matplotlib.pyplot as plt
import pytest
from builders import ROOT

_OPENING = re.compile(r"(?mi)^[ \t>]*(?:```+|~~~+) *py")
_EXAMPLE = re.compile(r"(?ms)^```python\n(.*?)^```$(?:\s*^```text\n(.*?)^```$)?")
_INEXACT = r"[-+]?\d+(?:\.\d+(?:e[-+]?\d+)?|(?=%))"
_NUMBER = r"([-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if _OPENING.search(path.read_text(encoding="utf-8"))
]


def matches(shown, output):
    """Whether a block's `output` is what the page has `shown`."""
    parts = re.split(rf"(\.\.\.|{_INEXACT})", " ".join(shown.split()))
    pattern = "".join(
        re.escape(part) if n % 2 == 0 else ".*?" if part == "..." else _NUMBER
        for n, part in enumerate(parts)
    )
    found = re.fullmatch(pattern, " ".join(output.split()))
    numbers = [Decimal(part) for part in parts[1::2] if part != "..."]
    return bool(found) and all(
        abs(Decimal(got) - number) <= Decimal(10) ** number.as_tuple().exponent
        for number, got in zip(numbers, found.groups(), strict=True)
    )


def run_block(code, name, namespace):
    """Run code as a notebook's cell, and return what it shows."""
    module = ast.parse(code, name)
    last = module.body.pop() if isinstance(module.body[-1], ast.Expr) else None
    with redirect_stdout(io.StringIO()) as output:
        exec(compile(module, name, "exec"), namespace)
        value = last and eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        if value is not None:
            print(repr(value))
    return output.getvalue()


def run_page(page, name):
    """Run a page's examples, and return a report of each output that is not as shown."""
    examples, namespace, faults = list(_EXAMPLE.finditer(page)), {"__name__": "__main__"}, []
    assert len(examples) == len(_OPENING.findall(page)), "start each with ```python, not indented"
    for example in examples:
        line, (code, shown) = page.count("\n", 0, example.start(1)), example.groups()
        output = run_block("\n" * line + code, name, namespace)  # a traceback gives the page's line
        if shown is not None and not matches(shown, output):
            faults.append(f"{name}:{line} shows\n{shown}but gives\n{output}")
    return faults


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """Work in an empty folder, with no network and no cached model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it needs the network"))
    yield
    plt.close("all")


@pytest.mark.parametrize("name", PAGES)
def test_the_examples_of_a_page_run_and_give_what_it_shows(offline, name):
    faults = run_page((ROOT / name).read_text(encoding="utf-8"), str(ROOT / name))
    assert not faults, "\n".join(faults)


def test_each_part_of_the_api_page_has_an_example_before_its_table():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    parts = dict(re.findall(r"(?ms)^## (.*?)$(.*?)(?=^## |^\||\Z)", page))
    del parts["Conventions"]
    assert {"README.md", "docs/api.md"} <= set(PAGES) and len(parts) > 10
    assert [heading for heading, start in parts.items() if "```python" not in start] == []


@pytest.mark.parametrize(
    ("shown", "output", "same"),
    [
        ("KL 0.15 on 17 tokens", "KL  0.16\non 17 tokens\n", True),
        ("KL 0.15", "KL 0.161", False),
        ("KL 0.15", "KL -0.15", False),
        ("KL 0.15", "KL nan", False),
        ("KL 0.15", "loss 0.15", False),
        ("KL 0.15", "KL 0.15 and more", False),
        ("17 tokens", "18 tokens", False),
        ("59%", "60%", True),
        ("59%", "61%", False),
        ("1.2e-05", "1.3e-05", True),
        ("1.2e-05", "1.2e-04", False),
        ("wrote ... bytes", "wrote 1,024 bytes", True),
    ],
)
def test_only_a_last_digit_or_an_ellipsis_may_differ(shown, output, same):
    assert matches(shown, output) == same


def test_a_wrong_output_a_broken_block_and_a_block_that_would_be_missed_all_fail():
    page = "```python\nx = 2\n```\nThen:\n```python\nprint('x')\nx + 1\n```\n\n```text\nx\n3\n```\n"
    assert run_page(page, "page") == []
    assert run_page(page.replace("3", "4"), "page") == ["page:5 shows\nx\n4\nbut gives\nx\n3\n"]
    with pytest.raises(NameError):
        run_page(page.replace("x = 2", "y = 2"), "page")
    with pytest.raises(AssertionError, match="not indented"):
        run_page(page.replace("```python", "  ```python", 1), "page")
