"""Run notebooks and store their outputs: python scripts/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from workbench.files import atomic_file, bundled

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent)
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if keep_still(output)]
    with atomic_file(path) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())


def keep_still(output: nbformat.NotebookNode) -> bool:
    """Reduce a widget to its picture, or it reopens as an error. A progress bar has none."""
    data = output.get("data", {})
    return data.pop(WIDGET_VIEW, None) is None or "image/png" in data


if __name__ == "__main__":
    for notebook_path in map(Path, sys.argv[1:] or sorted(bundled("notebooks").glob("*.ipynb"))):
        started = time.monotonic()
        refresh(notebook_path)
        print(f"{notebook_path.name}: {time.monotonic() - started:.0f} s")
