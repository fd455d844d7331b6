"""Run notebooks and store their outputs: python scripts/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
import time
from tempfile import TemporaryDirectory

import nbformat

from workbench.core.files import atomic_file
from workbench.reports import find_notebooks
from workbench.reports.running import execute, read_notebook

for path in find_notebooks(sys.argv[1:]):
    started, notebook = time.monotonic(), read_notebook(path)
    with TemporaryDirectory() as scratch:
        execute(notebook, path, scratch)
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if "image/png" in output.get("data", {}):  # GitHub runs no script, so the still will do
            output.data.pop("text/html", None)
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    with atomic_file(path) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    print(f"{path.name}: {time.monotonic() - started:.0f} s")
