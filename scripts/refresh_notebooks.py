"""Run notebooks and store their outputs: python scripts/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
import time
from pathlib import Path

import nbformat

from workbench import reports
from workbench.core.files import atomic_file, bundled

for path in map(Path, sys.argv[1:] or sorted(bundled("notebooks").glob("*.ipynb"))):
    started, notebook = time.monotonic(), reports.read_notebook(path)
    reports.execute(notebook, path)
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    with atomic_file(path) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    print(f"{path.name}: {time.monotonic() - started:.0f} s")
