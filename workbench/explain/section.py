"""A part of a page: computed sentences, tables and figures."""

import base64
import html
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from workbench.core import alt_text, display


@dataclass(frozen=True, eq=False, repr=False)
class Section(display.Result):
    """It displays its `parts`. `table` has the numbers behind them, and `figures` can be saved."""

    table: pd.DataFrame
    parts: Sequence[display.Part | display.Result | Figure]

    @property
    def figures(self) -> list[Figure]:
        return [part for part in self.parts if isinstance(part, Figure)]

    def _parts(self) -> list[display.Part]:
        return list(self._shown())

    def _shown(self) -> Iterator[display.Part]:
        for part in self.parts:
            if isinstance(part, Figure):
                part.savefig(png := io.BytesIO(), format="png", dpi=100)
                data, alt = base64.b64encode(png.getvalue()).decode(), alt_text.describe(part)
                image = f'<img src="data:image/png;base64,{data}" alt="{html.escape(alt)}">'
                yield display.Html(f"<p>{image}</p>", "")
            elif isinstance(part, display.Result):
                yield display.Html(part._repr_html_(), repr(part))
            else:
                yield part


def verbatim(text: str) -> display.Html:
    """Show text that is meant to be copied."""
    style = 'style="white-space:pre-wrap;word-break:normal;font-family:monospace;margin:1em"'
    return display.Html(f'<pre class="{display.PLAIN}" {style}>{html.escape(text)}\n</pre>', text)


def passages(frame: pd.DataFrame) -> display.Html:
    """Show a table of text, with its spaces and line breaks."""
    return display.Html(display.text_table(frame), display.columns(frame))


def megabytes(nbytes: float) -> str:
    """Format a size finely enough to tell two files apart.

    >>> [megabytes(n) for n in (25_600, 2_345_000, 90_880_000, 4_372_000_000)]
    ['26 kB', '2.35 MB', '90.9 MB', '4.37 GB']
    """
    if nbytes < 1e6:
        return f"{nbytes / 1e3:.0f} kB"
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:,.2f} GB"
    return f"{nbytes / 1e6:.{1 + (nbytes < 1e7)}f} MB"
