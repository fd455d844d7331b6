"""Tables as HTML and CSV in which the user's text stays text."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pandas as pd

from workbench.core.errors import printable
from workbench.core.files import StrPath, atomic_file

# Keeps JupyterLab from reading dollar signs in model output as formulas.
PLAIN = "tex2jax_ignore mathjax_ignore"
# Pale enough for black text. No eye tells this many apart, so a number always goes with them.
TINTS = (
    *("#77AADD", "#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#44BB99", "#BBCC33", "#DDDDDD"),
    *("#C9B6E4", "#FFCC99", "#FFF7CC", "#CC99AA", "#DDF0FF", "#BBE8D8", "#AAAA00", "#AAAAAA"),
)
_RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"
_LEFT_TO_RIGHT_MARK = "\u200e"


@dataclass(frozen=True, repr=False)
class Html:
    """Shows as `markup` in a notebook, and as `text` elsewhere."""

    markup: str
    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.markup


Part = str | pd.DataFrame | Mapping[str, Any] | Html


class Result:
    """A base for results: list the `_parts` once, and get `__repr__` and `_repr_html_`.

    A part is a line of text (skipped if empty), a table, a mapping that is one row of a table, or
    an `Html`. A dataclass needs `repr=False`.

    >>> @dataclass(frozen=True, repr=False)
    ... class Sizes(Result):
    ...     table: pd.DataFrame
    ...
    ...     def _parts(self) -> list[Part]:
    ...         return [f"{len(self.table)} files", self.table]
    >>> Sizes(pd.DataFrame({"file": ["a", "b"], "bits": [4.5, 1 / 3]}))
    2 files
    file   bits
       a    4.5
       b 0.3333
    """

    def _parts(self) -> Sequence[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(filter(None, map(_as_text, self._parts())))

    def _repr_html_(self) -> str:
        return "".join(map(_as_html, self._parts()))


def _as_text(part: Part) -> str:
    if isinstance(part, pd.DataFrame):
        return part.to_string(index=False, float_format=number)
    if isinstance(part, Mapping):
        return pd.Series(dict(part)).to_string()
    return part.text if isinstance(part, Html) else printable(part)


def _as_html(part: Part) -> str:
    if isinstance(part, pd.DataFrame):
        return table(part)
    if isinstance(part, Mapping):
        return table(pd.DataFrame([dict(part)]).replace("", math.nan).dropna(axis=1))
    return part.markup if isinstance(part, Html) else part and paragraph(part)


def number(value: float) -> str:
    """Format a number to four figures, or a large one in full.

    >>> [number(value) for value in (0.012345, 68123456.7)]
    ['0.01235', '68,123,457']
    """
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def plus_minus(value: float, error: float) -> str:
    """Format an error to two figures, and its value to the same place. A NaN error is left out.

    >>> plus_minus(0.027149, 0.00118), plus_minus(68123.4, 996), plus_minus(3.14e20, 2e19)
    ('0.0271 ± 0.0012', '68,100 ± 1,000', '(3.14 ± 0.20)e+20')
    """
    value, error = float(value), abs(float(error))
    if math.isnan(error) or not math.isfinite(value):
        return number(value)
    if error in (0, math.inf):
        return f"{number(value)} ± {number(error)}"
    if not -6 <= (power := Decimal(max(abs(value), error)).adjusted()) < 12:
        scaled = (float(Decimal(each).scaleb(-power)) for each in (value, error))
        return f"({plus_minus(*scaled)})e{power:+03}"
    places = 1 - Decimal(f"{error:.1e}").adjusted()  # rounded first, since 0.0996 becomes 0.10
    return " ± ".join(f"{round(each, places):z,.{max(places, 0)}f}" for each in (value, error))


def calibrated_share(calibrated: int | None, weights: int, texts: str = "") -> str:
    """Say how many of the `weights` were calibrated and on which `texts`, if that is known."""
    if calibrated is None:
        return ""
    share = f"; {calibrated:,} weights ({calibrated / max(weights, 1):.0%}) calibrated"
    return share + f" on {texts}" * bool(texts)


def in_order(text: str) -> str:
    """Put invisible marks around Hebrew or Arabic words, so that what is near them keeps its order.

    Without them, a browser or matplotlib draws the numbers and quotes that follow right to left.
    """
    words = f"{_RIGHT_TO_LEFT}+(?: {_RIGHT_TO_LEFT}+)*"
    return re.sub(words, rf"{_LEFT_TO_RIGHT_MARK}\g<0>{_LEFT_TO_RIGHT_MARK}", text)


def paragraph(text: str) -> str:
    return f'<p class="{PLAIN}">{html.escape(in_order(text))}</p>'


def table(frame: pd.DataFrame) -> str:
    return frame.to_html(index=False, float_format=number, na_rep="", classes=PLAIN, border=0)


def columns(frame: pd.DataFrame) -> str:
    """Format a table as left-aligned plain text."""
    rows = [[printable(str(cell)) for cell in row] for row in [frame.columns, *frame.to_numpy()]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def text_table(frame: pd.DataFrame) -> str:
    """Format a table of passages as HTML, keeping their spaces and line breaks."""
    style = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'
    rows = [[f"<th {style}>{html.escape(str(name))}</th>" for name in frame.columns]]
    rows += [[f"<td {style}>{html.escape(cell)}</td>" for cell in row] for row in frame.to_numpy()]
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table class="{PLAIN}">{body}</table>'


def whole_tokens(tokens: Iterable[str]) -> list[str]:
    """Label each empty token with the character before it, whose last bytes it holds.

    >>> whole_tokens([" 東", "", "", "!"])
    [' 東', '…東', '…東', '!']
    """
    named, last = [], ""
    for token in tokens:
        named.append(token or f"…{last}")
        last = token[-1:] or last
    return named


def token_labels(tokens: Iterable[str]) -> list[str]:
    r"""Turn tokens into labels of one line, none of them blank.

    >>> token_labels([" a", "  ", "\n", "\x1b"])
    [' a', '··', '↵', '\\x1b']
    """
    named = (token if token.strip() else token.replace(" ", "·") for token in whole_tokens(tokens))
    return [printable(token.replace("\n", "↵").replace("\t", "→")) for token in named]


def tinted(pieces: Iterable[str], numbers: Iterable[int | None]) -> Html:
    """Show a text's pieces, each tinted by its number and followed by it, if it has one.

    >>> tinted([" to", " be", "\\n"], [3, None, 5])
     to[3] be↵[5]
    <BLANKLINE>
    """
    markup, text = "", ""
    for piece, n in zip(pieces, numbers, strict=True):
        if n is None:
            markup, text = markup + html.escape(piece), text + piece
            continue
        space = " " if re.match(r" \S", piece) else ""
        word = token_labels([piece.removeprefix(space)])[0]
        end = "\n" * ("\n" in piece)
        markup += (
            f'{space}<span style="background:{TINTS[n % len(TINTS)]};color:#000;margin-right:1px">'
            f'{html.escape(word)}<sub dir="ltr" style="font-size:60%">{n}</sub></span>{end}'
        )
        text += f"{space}{word}[{n}]{end}"
    style = "white-space:pre-wrap;font-family:monospace;line-height:1.9"
    return Html(f'<div class="{PLAIN}" style="{style}">{markup}</div>', text)


def write_csv(frame: pd.DataFrame, path: StrPath) -> None:
    """Write a CSV, with a quote before each cell that a spreadsheet would run as a formula."""
    inert = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    with atomic_file(path) as file:
        inert.to_csv(file, index=False, float_format="%.7g")
