"""Tables as HTML and CSV in which the user's text stays text."""

import html
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from workbench.core.errors import printable
from workbench.core.files import StrPath, atomic_file

# Keeps JupyterLab from reading dollar signs in model output as formulas.
_PLAIN = "tex2jax_ignore mathjax_ignore"
# Pale enough for black text. No eye tells this many apart, so a number always goes with them.
TINTS = (
    *("#77AADD", "#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#44BB99", "#BBCC33", "#DDDDDD"),
    *("#C9B6E4", "#FFCC99", "#FFF7CC", "#CC99AA", "#DDF0FF", "#BBE8D8", "#AAAA00", "#AAAAAA"),
)


@dataclass(frozen=True, repr=False)
class Html:
    """Shows as `markup` in a notebook, and as `text` elsewhere."""

    markup: str
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.markup


def number(value: float) -> str:
    """
    >>> [number(value) for value in (0.012345, 68123456.7)]
    ['0.01235', '68,123,457']
    """
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def calibrated_share(calibrated: int | None, weights: int) -> str:
    """The end of a result's summary, if the count is known."""
    return (
        ""
        if calibrated is None
        else f"; {calibrated:,} weights ({calibrated / max(weights, 1):.0%}) calibrated"
    )


def paragraph(text: str) -> str:
    return f'<p class="{_PLAIN}">{html.escape(text)}</p>'


def table(frame: pd.DataFrame) -> str:
    return frame.to_html(index=False, float_format=number, na_rep="", classes=_PLAIN, border=0)


def columns(frame: pd.DataFrame) -> str:
    """A table as left-aligned plain text."""
    rows = [[printable(str(cell)) for cell in row] for row in [frame.columns, *frame.to_numpy()]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def text_table(frame: pd.DataFrame) -> str:
    """A table of passages, with their spaces and line breaks kept."""
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
    rows = [[f"<th {style}>{html.escape(str(name))}</th>" for name in frame.columns]]
    rows += [[f"<td {style}>{html.escape(cell)}</td>" for cell in row] for row in frame.to_numpy()]
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table class="{_PLAIN}">{body}</table>'


def tinted(pieces: Iterable[str], numbers: Iterable[int | None]) -> Html:
    """Pieces of a text, each tinted by its number, if it has one, and marked with it."""
    pairs = list(zip(pieces, numbers, strict=True))
    spans = "".join(
        html.escape(piece)
        if n is None
        else f'<span style="background:{TINTS[n % len(TINTS)]};color:#000">'
        f'<sub style="font-size:60%">{n}</sub>{html.escape(piece)}</span>'
        for piece, n in pairs
    )
    style = "white-space:pre-wrap;font-family:monospace;line-height:1.9"
    markup = f'<div class="{_PLAIN}" style="{style}">{spans}</div>'
    return Html(markup, "".join(piece if n is None else f"[{n}]{piece}" for piece, n in pairs))


def write_csv(frame: pd.DataFrame, path: StrPath) -> None:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    inert = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    with atomic_file(path) as file:
        inert.to_csv(file, index=False, float_format="%.7g")
