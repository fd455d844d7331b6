"""Run notebooks on a model: whether each reaches its end, what it skips, and how long it takes."""

import argparse
import os
import re
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import pandas as pd
from record import save

from workbench import InputError, models, results
from workbench.core.files import atomic_file, bundled
from workbench.core.hub import display_name, hub_name
from workbench.reports import find_notebooks
from workbench.reports.running import execute, point_at, read_notebook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", help="numbers or paths; default: all")
parser.add_argument("--model", default=models.sample_model())
parser.add_argument("--keep", type=Path, metavar="DIR", help="store the executed notebooks here")
parser.add_argument("--studies", type=Path, metavar="DIR", help="shared by them, as by a reader's")
parser.add_argument("--again", action="store_true", help="note the run as a second one")
arguments = parser.parse_args()
model = arguments.model
name = model if hub_name(model) else Path(display_name(model)).name


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def skips(notebook):
    """Each section that says that it skips something, and its reason."""
    section, found = "Set-up", {}
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            section = [section, *re.findall("^## (.+)", cell.source, re.M)][-1]
        for output in cell.get("outputs", ()):
            text = output.get("text") or output.get("data", {}).get("text/plain", "")
            for reason in re.findall(r"^Skipped\W+(.+)", text, re.M):
                found.setdefault(reason.replace(str(model), name), {})[section] = None
    return " ".join(f"[{'; '.join(sections)}] {reason}" for reason, sections in found.items())


for path in find_notebooks(arguments.notebooks):
    notebook, error = read_notebook(path), ""
    point_at(notebook, model, path)
    for cell in notebook.cells:
        cell.get("outputs", []).clear()
    started, used = time.monotonic(), cpu_seconds()
    try:
        with TemporaryDirectory() as scratch:
            if arguments.studies:
                Path(scratch, "studies").symlink_to(arguments.studies.absolute())
            execute(notebook, path, scratch)
    except InputError as failure:
        error = str(failure).removeprefix(f"{path}: ")
    row = {
        "model": name,
        "notebook": path.stem,
        "run": 1 + arguments.again,
        "reached_end": not error,
        "seconds": round(time.monotonic() - started),
        "cpu_seconds": round(cpu_seconds() - used),
        "threads": int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count()),
        "skipped": skips(notebook),
        "error": error,
    }
    if arguments.keep:
        with atomic_file(arguments.keep / path.name) as file:
            file.write(nbformat.writes(notebook).encode())
    # Stored after each, beside the pairs of earlier runs: one pair can take many minutes.
    stored = [results.load("notebooks")] if bundled("data/results/notebooks.csv").exists() else []
    table = pd.concat([*stored, pd.DataFrame([row])])
    table = table.drop_duplicates(["model", "notebook", "run"], keep="last")
    save(table.sort_values(["model", "notebook", "run"]).fillna(""), "notebooks")
