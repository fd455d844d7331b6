"""Tables as HTML and CSV in which the user's text stays text."""

import html

import pandas as pd

from workbench.files import StrPath, atomic_file

# Keeps JupyterLab from reading dollar signs in model output as formulas.
_PLAIN = "tex2jax_ignore mathjax_ignore"


def number(value: float) -> str:
    """
    >>> [number(value) for value in (0.012345, 68123456.7)]
    ['0.01235', '68,123,457']
    """
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def paragraph(text: str) -> str:
    return f'<p class="{_PLAIN}">{html.escape(text)}</p>'


def table(frame: pd.DataFrame) -> str:
    return frame.to_html(index=False, float_format=number, na_rep="", classes=_PLAIN, border=0)


def text_table(frame: pd.DataFrame) -> str:
    """A table of passages, with their spaces and line breaks kept."""
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
    rows = [[f"<th {style}>{html.escape(str(name))}</th>" for name in frame.columns]]
    rows += [[f"<td {style}>{html.escape(cell)}</td>" for cell in row] for row in frame.to_numpy()]
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table class="{_PLAIN}">{body}</table>'


def write_csv(frame: pd.DataFrame, path: StrPath) -> None:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    inert = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    with atomic_file(path) as file:
        inert.to_csv(file, index=False, float_format="%.7g")
