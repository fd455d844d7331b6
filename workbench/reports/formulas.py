"""LaTeX as inline SVG, set by matplotlib, so that a page needs no script to show a formula."""

import html
import re
from itertools import zip_longest
from typing import Any

from jinja2 import pass_context
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

from workbench.core.errors import warn

_EM = 100
_COMMANDS = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
_BRACKETS = {"matrix": ". .", "pmatrix": "( )", "bmatrix": "[ ]", "vmatrix": "| |"}
_BRACKETS |= {"Vmatrix": r"\| \|", "Bmatrix": r"\{ \}", "cases": r"\{ ."}
_MATRIX = re.compile(rf"\\begin\{{({'|'.join(_BRACKETS)})\}}(.*?)\\end\{{\1\}}")
# What MathJax reads and matplotlib does not, and the nearest that it does.
_SPELLINGS = {
    r"\\(begin|end)\{(equation|align|aligned|gather|gathered|split|multline|eqnarray)\*?\}": "",
    r"\\label\{.*?\}|\\(displaystyle|textstyle|(no)?limits|nonumber|[bB]igg?[lr]?)(?![a-zA-Z])": "",
    r"\\([lg])e(?![a-zA-Z])": r"\\\1eq",
    r"\\[lr]([vV]ert)": r"\\\1",
    r"\\tfrac": r"\\frac",
    r"\\(textrm|mbox)": r"\\text",
    r"\\textbf": r"\\mathbf",
    r"\\(math[a-z]+|boldsymbol|sqrt) +(\w)": r"\\\1{\2}",
    r"\\frac *(\d) *(\d)": r"\\frac{\1}{\2}",
}


def typeset(latex: str, *, block: bool) -> str:
    """Return a formula as HTML: as SVG or, if matplotlib fails, as code with a warning."""
    text = " ".join(latex.split())
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    text = _MATRIX.sub(_as_columns, text.replace(r"\frac", r"\dfrac") if block else text)
    # A line ends at each \\ outside a matrix, whose own are spelled with a tab by now.
    lines = [line.replace("&", "").replace("\t", r"\\") for line in text.split(r"\\")]
    try:
        drawn = "<br>".join(_svg(line) for line in lines if line.strip())
    except ValueError:
        warn(f"this formula cannot be typeset, so it is shown as written: {latex:.80}")
        return f"<code>{html.escape(latex)}</code>"
    style = ' style="display:block;text-align:center;margin:.7em 0;overflow-x:auto"' * block
    return f'<span role="math" aria-label="{html.escape(latex.strip())}"{style}>{drawn}</span>'


def _as_columns(matrix: re.Match[str]) -> str:
    rows = [row.split("&") for row in matrix[2].split(r"\\") if row.strip()]
    cells = ("\t".join(column) for column in zip_longest(*rows, fillvalue=r"\ "))
    columns = r"\quad ".join(rf"\substack{{{column}}}" for column in cells)
    left, right = _BRACKETS[matrix[1]].split()
    return rf"\left{left} {columns} \right{right}"


def _svg(latex: str) -> str:
    path = TextPath((0, 0), f"${latex}$", size=_EM)
    outline = "".join(
        _COMMANDS[code] + " ".join(f"{n:.1f}" for n in points) if code in _COMMANDS else "Z"
        for points, code in path.iter_segments(simplify=False)
    )
    if not outline:
        return ""
    left, bottom, width, height = path.get_extents().padded(2).bounds
    style = f"width:{width / _EM:.3f}em;height:{height / _EM:.3f}em;margin:.1em .05em 0;"
    return (
        f'<svg viewBox="{left:.1f} {-bottom - height:.1f} {width:.1f} {height:.1f}" '
        f'style="{style}vertical-align:{bottom / _EM:.3f}em">'
        f'<path transform="scale(1,-1)" fill="currentColor" d="{outline}"></path></svg>'
    )


class _Renderer(IPythonRenderer):  # type: ignore[misc]
    def inline_math(self, body: str) -> str:
        return typeset(body, block=False)

    def block_math(self, body: str) -> str:
        return typeset(body, block=True)

    def latex_environment(self, name: str, body: str) -> str:
        return typeset(rf"\begin{{{name}}}{body}\end{{{name}}}", block=True)


class FormulaExporter(HTMLExporter):  # type: ignore[misc]
    """nbconvert's exporter, with the formulas of Markdown typeset."""

    @pass_context
    def markdown2html(self, context: Any, source: str) -> Any:
        attachments = context.get("cell", {}).get("attachments", {})
        renderer = _Renderer(escape=False, attachments=attachments, **self.lexer_options)
        return MarkdownWithMath(renderer=renderer).render(source)
