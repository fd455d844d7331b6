"""Tables for a paper: "value ± error" as Markdown, LaTeX and HTML, with the protocol as a note."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import pandas as pd

from workbench.core import display
from workbench.core.errors import InputError, check_choice, printable
from workbench.core.files import StrPath, as_path, atomic_file

_HEADINGS = {"bits_per_weight": "bits/weight", "kl": "KL (nats)"}
_HEADINGS |= {"top1_agreement": "top-1", "kl_difference": "KL difference"}
_FORMATS = {"bits_per_weight": ".2f", "top1_agreement": ".1%"}
_NOTES = {"baseline": "Differences are paired with", "protocol": "Scored on"}
# What a table of a model's scores leaves out, unless it is asked for.
_DETAILS = {"rank", "bits", "bytes", "weight_error", "reference_perplexity", "uniform_kl"}
_DETAILS |= {"kl_p50", "kl_p90", "kl_p99", "loss_difference"}
_DETAILS |= {"time", "seed", "workbench", "torch", "transformers", "numpy"}
_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {"±": r"$\pm$", "\\": r"\textbackslash{}"}
_LATEX |= {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {"[": "{[}", "*": "{*}"}  # or the \\ that ends the row before would take them


@dataclass(frozen=True, eq=False, repr=False)
class PaperTable(display.Result):
    """Formatted `cells` with a `note` beneath them, and the `numbers` that they were made from."""

    cells: pd.DataFrame
    note: str
    numbers: pd.DataFrame
    alignment: str  # "l" or "r" for each column

    @property
    def markdown(self) -> str:
        """A table in GitHub's Markdown, and the note."""
        head, *body = ([_as_markdown(cell) for cell in row] for row in self._rows())
        rule = [{"l": ":--", "r": "--:"}[side] for side in self.alignment]
        lines = [f"| {' | '.join(row)} |\n" for row in (head, rule, *body)]
        return "".join(lines) + f"\n{_as_markdown(self.note)}\n" * bool(self.note)

    @property
    def latex(self) -> str:
        """A `tabular` for the booktabs package, and the note, to put in a `table` environment."""
        head, *body = (" & ".join(map(_as_latex, row)) + r" \\" for row in self._rows())
        lines = [r"% needs \usepackage{booktabs}", r"\begin{tabular}{@{}" + self.alignment + "@{}}"]
        lines += [r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        lines += [rf"\par\smallskip{{\footnotesize {_as_latex(self.note)}\par}}"] * bool(self.note)
        return "\n".join(lines) + "\n"

    def save(self, path: StrPath) -> None:
        """Write the table as .md or .tex, or as .csv with each value and its error apart."""
        suffix = as_path(path).suffix.lower()
        check_choice(f"{path}: the suffix", suffix, (".md", ".tex", ".csv"))
        if suffix == ".csv":
            display.write_csv(self.numbers, path)
            return
        with atomic_file(path) as file:
            file.write((self.markdown if suffix == ".md" else self.latex).encode())

    def _rows(self) -> list[list[str]]:
        return [list(self.cells.columns), *self.cells.to_numpy().tolist()]

    def _parts(self) -> list[display.Part]:
        return [self.cells, self.note]


def table(frame: Any, columns: Iterable[str] | Mapping[str, str] | None = None) -> PaperTable:
    """Format a DataFrame, or a result's `table` or `scores`, for a paper.

    Columns `x` and `x_se` become one. `columns` chooses which to show, and as a mapping renames
    them. Without it, a table of a model's scores is cut down to its size and main scores.

    >>> print(table(pd.DataFrame({"type": ["Q4_0"], "kl": [0.02714], "kl_se": [0.00118]})).markdown)
    | type | KL (nats) |
    | :-- | --: |
    | Q4\\_0 | 0.0271 ± 0.0012 |
    <BLANKLINE>
    ± is one standard error.
    <BLANKLINE>
    """
    data = _frame_of(frame)
    if columns is None:
        if "model_bytes" in data.select_dtypes("number") and "MB" not in data:
            data = data.rename(columns={"model_bytes": "MB"}).assign(MB=data["model_bytes"] / 1e6)
        columns = {name: _HEADINGS.get(name, name) for name in _main_columns(data)}
    elif not isinstance(columns, Mapping):
        columns = {name: name for name in ([columns] if isinstance(columns, str) else columns)}
    if not (headings := {str(name): _one_line(title) for name, title in columns.items()}):
        raise InputError("the table has no column to show")
    cells, numbers, alignment, notes = [], [], "", []
    numeric = list(data.select_dtypes("number"))
    for name, title in headings.items():
        check_choice("a column", name, list(data))
        numbers.append(data[name].rename(title))
        alignment += "r" if name in numeric else "l"
        if name in numeric and f"{name}_se" in numeric:
            numbers.append(data[f"{name}_se"].rename(f"{title}_se"))
            pairs = data[[name, f"{name}_se"]].astype(float).to_numpy()
            cells.append(["" if pd.isna(pair[0]) else display.plus_minus(*pair) for pair in pairs])
            notes = ["± is one standard error."]
        else:
            form = _FORMATS.get(name) or _shared_places(data[name]) if name in numeric else ""
            cells.append([_cell(value, form) for value in data[name].astype(object)])
    for name, words in _NOTES.items():
        if name in data and name not in headings:
            numbers.append(data[name])
            notes += [f"{words} {each}." for each in data[name].dropna().unique()]
    shown = pd.DataFrame(zip(*cells, strict=True), columns=list(headings.values()))
    return PaperTable(shown, _one_line(" ".join(notes)), pd.concat(numbers, axis=1), alignment)


def _frame_of(source: Any) -> pd.DataFrame:
    """Return a result's table with plain column names, and any labels of its rows as columns."""
    if not isinstance(data := source, pd.DataFrame):
        data = getattr(source, "scores", getattr(source, "table", None))
        if not isinstance(data := data() if callable(data) else data, pd.DataFrame):
            raise InputError(f"need a table, or a result that has one; got {type(source).__name__}")
        if len(protocols := getattr(source, "protocols", ())) == len(data) > 0:
            data = data.assign(protocol=[str(each) for each in protocols])
    numbered = data.index.dtype.kind == "i" and not data.index.name
    flat: pd.DataFrame = data.reset_index(drop=numbered, allow_duplicates=True).infer_objects()
    flat.columns = [" ".join(map(str, c)).strip() if type(c) is tuple else str(c) for c in flat]
    if flat.columns.has_duplicates:
        raise InputError(f"two columns are named {flat.columns[flat.columns.duplicated()][0]}")
    return flat


def _main_columns(data: pd.DataFrame) -> list[str]:
    hidden = {*_NOTES} | ({*_DETAILS} if "perplexity_se" in data else set())
    if {"kl_difference", "perplexity_se"} <= set(data):
        hidden |= {"perplexity", "top1_agreement"}  # or it is wider than a page
    if {"text", "protocol"} <= set(data) and data["text"].nunique() == 1:
        hidden.add("text")  # the note names it
    numeric = set(data.select_dtypes("number"))
    hidden |= {f"{name}_se" for name in numeric} & numeric
    return [name for name in data.columns if name not in hidden]


def _shared_places(values: "pd.Series[Any]") -> str:
    """Return the format of a column that was rounded to a few places, so that all show them."""
    places = next((n for n in range(5) if values.round(n).equals(values)), 0)
    return f"z,.{places}f" * bool(places)


def _cell(value: Any, form: str) -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, float) and not form:
        return display.number(value)
    return _one_line(
        format(value, form or "," * (isinstance(value, Integral) and abs(int(value)) >= 1e4))
    )


def _one_line(text: object) -> str:
    return printable(re.sub(r"\s", " ", str(text)))


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", text)


def _as_latex(text: str) -> str:
    escaped = re.sub("([-',])(?=\\1)", r"\1{}", text.translate(str.maketrans(_LATEX)))  # ligatures
    return re.sub(r"^(\(?)-(?=\d)", r"\1$-$", escaped)
