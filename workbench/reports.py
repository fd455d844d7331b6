"""Notebooks, run afresh, as HTML pages that need no kernel and no network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError
from nbconvert import HTMLExporter

from workbench.core import hub
from workbench.core.errors import InputError, first_line
from workbench.core.files import StrPath, atomic_file, bundled, check_output, read_text
from workbench.core.progress import progress

__all__ = ["report"]

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_MODEL_LINE = re.compile(r"^MODEL = .*$", re.MULTILINE)
# The stock page fetches its script loader, MathJax and Mermaid from the web.
_OFFLINE_PAGE = (
    '{% extends "lab/index.html.j2" %}{% block html_head_js %}{% endblock %}'
    "{% block html_head_js_mathjax %}{% endblock %}{% block html_head_js_mermaidjs %}{% endblock %}"
)


def report(
    folder: StrPath,
    notebooks: StrPath | Sequence[StrPath] = (),
    *,
    model: StrPath | None = None,
    code: bool = True,
    run: bool = True,
) -> list[Path]:
    """Write NAME.html in `folder` for each notebook, by default for all the bundled ones.

    A notebook is a path or a number such as "03". `model` replaces its `MODEL = ...` line.
    Without `run`, the outputs that it was saved with are used.
    """
    if model is not None and not run:
        raise InputError("another model needs the notebooks to be run")
    listed = [notebooks] if isinstance(notebooks, str | os.PathLike) else notebooks
    paths = [_find(name) for name in listed] or sorted(bundled("notebooks").glob("*.ipynb"))
    if len({path.stem for path in paths}) < len(paths):
        raise InputError("two of the notebooks have the same name")
    loaded = [read_notebook(path) for path in paths]
    if model is not None:
        for path, notebook in zip(paths, loaded, strict=True):
            _point_at(notebook, model, path)
    exporter = HTMLExporter(
        raw_template=_OFFLINE_PAGE,
        embed_images=True,
        exclude_input=not code,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    pages = [Path(folder, f"{path.stem}.html") for path in paths]
    for page in pages:
        check_output(page, *paths)
    for path, notebook, page in progress(list(zip(paths, loaded, pages, strict=True)), "reporting"):
        if run:
            execute(notebook, path)
        _make_still(notebook)
        about = {"metadata": {"name": path.stem, "path": str(path.parent)}}
        markup, _ = exporter.from_notebook_node(notebook, about)
        with atomic_file(page) as file:
            file.write(re.sub(r'(href="[\w-]+)\.ipynb"', r'\1.html"', markup).encode())
    return pages


def _find(name: StrPath) -> Path:
    numbered = re.fullmatch(r"\d\d", str(name)) and bundled("notebooks").glob(f"{name}-*.ipynb")
    return next(iter(numbered or ()), Path(name))


def read_notebook(path: Path) -> Any:
    text = read_text(path)
    try:
        notebook = nbformat.reads(text, as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{path}: not a notebook: {first_line(error):.200}") from None
    return notebook


def _point_at(notebook: Any, model: StrPath, path: Path) -> None:
    # The notebook runs in its own folder, so a relative path would point elsewhere.
    line = f"MODEL = {model if hub.hub_name(model) else str(hub.locate(model).absolute())!r}"
    for cell in notebook.cells:
        if cell.cell_type == "code" and _MODEL_LINE.search(cell.source):
            cell.source = _MODEL_LINE.sub(lambda _: line, cell.source, count=1)
            return
    raise InputError(f"{path}: has no line that starts with `MODEL = `")


def execute(notebook: Any, path: Path) -> None:
    """Run the notebook in the folder of `path`, and keep the outputs that read without a kernel."""
    client = NotebookClient(
        notebook, kernel_name="python3", record_timing=False, coalesce_streams=True
    )
    client.config.KernelManager.transport_encryption = "auto"
    try:
        client.execute(cwd=path.parent)
    except CellExecutionError as error:
        raise InputError(f"{path}: a cell failed with {error.ename}: {error.evalue}") from error
    except DeadKernelError as error:
        raise InputError(f"{path}: its kernel died, perhaps for want of memory") from error
    _make_still(notebook)


def _make_still(notebook: Any) -> None:
    """Reduce each widget to its picture, or it reopens as an error. A progress bar has none."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            data = output.get("data", {})
            if data.pop(_WIDGET_VIEW, None) and "image/png" not in data:
                cell.outputs.remove(output)
