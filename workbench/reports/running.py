"""Read a notebook, point it at a model, and run it."""

import html
import json
import re
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from workbench.core import hub
from workbench.core.errors import InputError, first_line
from workbench.core.files import StrPath, read_text

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_MODEL_LINE = re.compile(r"^MODEL = .*$", re.MULTILINE)


def read_notebook(path: Path) -> Any:
    text = read_text(path)
    try:
        notebook = nbformat.reads(text, as_version=4)
        nbformat.validate(notebook)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise InputError(f"{path}: not a notebook: {first_line(error):.200}") from None
    return notebook


def _absolute(model: StrPath) -> str:
    """Return a hub name or an absolute path, since the notebook runs in another folder."""
    return str(model if hub.hub_name(model) else hub.locate(model).absolute())


def without_path(notebook: Any, model: StrPath) -> Any:
    """Return a copy to publish, with the model's path replaced by its name."""
    text, path = nbformat.writes(notebook), _absolute(model)
    for spell in (str, html.escape, lambda name: repr(name)[1:-1]):
        old, new = (
            json.dumps(spell(n), ensure_ascii=False)[1:-1] for n in (path, hub.public_name(path))
        )
        # Not within a longer path, a closing tag or a picture's base64.
        text = new.join(re.split(rf"(?:(?<=\\n)|(?<![\w/+<])){re.escape(old)}(?![\w+-])", text))
    return nbformat.reads(text, as_version=4)


def point_at(notebook: Any, model: StrPath, path: Path) -> None:
    line = f"MODEL = {_absolute(model)!r}"
    for cell in notebook.cells:
        if cell.cell_type == "code" and _MODEL_LINE.search(cell.source):
            cell.source = _MODEL_LINE.sub(lambda _: line, cell.source, count=1)
            return
    raise InputError(f"{path}: has no line that starts with `MODEL = `")


def execute(notebook: Any, path: Path, folder: StrPath, **options: Any) -> None:
    """Run the notebook of `path` in `folder`, and keep the outputs that read without a kernel."""
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        extra_arguments=["--ext=workbench.core.alt_text"],
        record_timing=False,
        coalesce_streams=True,
        **options,
    )
    client.config.KernelManager.transport_encryption = "auto"
    try:
        client.execute(cwd=folder)
    except CellExecutionError as error:
        raise InputError(f"{path}: a cell failed with {error.ename}: {error.evalue}") from error
    except DeadKernelError as error:
        raise InputError(f"{path}: its kernel died, perhaps for want of memory") from error
    except AssertionError as error:
        # nbclient takes Ctrl-C for itself, stops the kernel, and then trips on stopping it again.
        if not isinstance(error.__context__, DeadKernelError):
            raise
        raise KeyboardInterrupt from None
    strip_widgets(notebook)


def strip_widgets(notebook: Any) -> None:
    """Remove widgets and finished progress bars, and keep the outputs that need no kernel."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            data = output.get("data", {})
            bare = data.pop(_WIDGET_VIEW, None) and not {"image/png", "text/html"} & set(data)
            if bare or data == {"text/plain": ""}:
                cell.outputs.remove(output)
