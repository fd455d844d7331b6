"""Write a report as a page, and as the notebook that makes it again."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from nbformat import v4, writes

from workbench.core import hub
from workbench.core.errors import InputError, check_count, printable
from workbench.core.files import StrPath, as_path, atomic_file, check_output
from workbench.core.progress import progress
from workbench.core.sizes import Size
from workbench.explain.files import FileReport, open_files
from workbench.explain.model import ModelReport
from workbench.explain.section import Section
from workbench.models.texts import Text
from workbench.reports.pages import render
from workbench.study.study import Study
from workbench.widgets.saving import numbered

_SUFFIXES = (".html", ".ipynb")
_ONWARD = """# Each section has its numbers and figures, and the study has kept its work. Try:
# report.{}().figures[0].savefig("figure.svg")
# study.measure(weights.Rounding(4), weights.Rounding(8))
# {}"""
_ON_FILES = "widgets.TokenExplorer(report.files, MODEL)"


def write(
    model: StrPath,
    files: Sequence[StrPath] = (),
    *,
    out: StrPath,
    text: Sequence[StrPath] = (),
    column: Sequence[str] | None = None,
    windows: int | None = 4,
    context: int | None = None,
    memory: Size | None = None,
    device: str | torch.device | None = None,
) -> tuple[Section, list[Path]]:
    """Write explain.html and explain.ipynb in `out`, about a model or else about its `files`.

    The work is kept in `out`/study. Nothing is replaced: a second run writes explain-2.html.
    Returns the page's first section, and both paths.
    """
    files, text = ([x] if isinstance(x, str | os.PathLike) else list(x) for x in (files, text))
    if column and not text:
        raise InputError("a column needs a file to read it from")
    if context is not None:
        check_count("context", context)
        if not files:
            raise InputError("a context is for the memory that files take; give one or more")
    check_output((folder := as_path(out)) / f".{_SUFFIXES[0]}")
    texts = [Text.read(path, column) for path in text] or None
    open_files(files)  # a wrong name should not wait for the model's download
    settings = {"windows": windows, "memory": memory, "device": device and str(device)}
    options: dict[str, Any] = {"text": texts, **settings}
    study = Study(model, folder / "study", **options)
    report = FileReport(study, files, context) if files else ModelReport(study)

    def place(path: StrPath) -> str:
        """Name a file as the notebook finds it, which holds nothing of a home folder."""
        if hub.hub_name(path):
            return repr(str(path))
        if as_path(path).resolve() == hub.sample_model().resolve():
            return "models.sample_model()"
        found, here = as_path(path).absolute(), folder.resolve()
        near = Path(os.path.relpath(found, here) if found.drive == here.drive else found).as_posix()
        return repr(near if near.startswith(("../", "/")) or found.drive else f"./{near}")

    read = [f"models.Text.read({place(path)}{f', {column!r}' * bool(column)})" for path in text]
    arguments = "".join(f", {k}={v!r}" for k, v in settings.items() if v or k == "windows")
    setup = [
        "from workbench import Study, explain, models, weights, widgets\n",
        f"MODEL = {place(model)}",
        *[f"FILES = [{', '.join(map(place, files))}]"] * bool(files),
        f"TEXT = [{', '.join(read)}]" if read else "TEXT = None  # the default texts",
        f'\nstudy = Study(MODEL, "study", text=TEXT{arguments})',
        f"report = explain.FileReport(study, FILES, context={context})"
        if files
        else "report = explain.ModelReport(study)",
    ]
    name = printable(hub.public_name(study.source.name))
    title = f"What compression did to {name}" if files else f"How small {name} can get"
    # As character references, a name cannot be read as Markdown, HTML or a formula.
    heading = re.sub(r"[^\w ./-]|_", lambda found: f"&#{ord(found[0])};", title)
    cells = [v4.new_markdown_cell(f"# {heading}"), v4.new_code_cell("\n".join(setup))]
    sections: list[Section] = []
    for method, topic in progress(report.SECTIONS, "explaining"):
        sections.append(section := getattr(report, method)())
        shown = {"text/html": section._repr_html_(), "text/plain": repr(section)}
        cell = v4.new_code_cell(
            f"report.{method}()", outputs=[v4.new_output("display_data", shown)]
        )
        cells += [v4.new_markdown_cell(f"## {topic}"), cell]
    onward = ("parts", _ON_FILES) if files else ("sizes", 'study.write("small.wbk", bits=4)')
    cells.append(v4.new_code_cell(_ONWARD.format(*onward)))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    paths = next(
        pair
        for stem in numbered(folder / "explain")
        if not any(map(os.path.lexists, pair := [stem.with_suffix(s) for s in _SUFFIXES]))
    )
    source = writes(notebook)
    page = render(notebook, paths[1], folder, (), code=False, note=None)
    for path, content in zip(paths, (page, source), strict=True):
        with atomic_file(path) as file:
            file.write(content.encode())
    return sections[0], paths
