"""Run notebook 12 on a real model, with four times its text, and store what it measures."""

import argparse
import os
from pathlib import Path

import pandas as pd
from record import add

from workbench.reports import find_notebooks
from workbench.reports.running import point_at, read_notebook

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("folder", type=Path, help="where its study is kept")
arguments = parser.parse_args()
(path,) = find_notebooks([12])
point_at(notebook := read_notebook(path), arguments.model, path)
arguments.folder.mkdir(exist_ok=True)
os.chdir(arguments.folder)
found = {"display": print}
for cell in notebook.cells:
    if cell.cell_type == "code" and "stored(" not in cell.source and "widgets." not in cell.source:
        exec(cell.source.replace("windows=1", "windows=4"), found)

seen, columns = found["activations"], ["setting", "text", "kl", "kl_se", "uniform_kl", "protocol"]
largest = (
    seen.stream.sort_values("over_median").groupby(["layer", seen.stream.position > 0]).tail(1)
)
tables = {
    "w8a8": (found["w8a8"][columns], ["setting", "text"]),
    "cache": (found["caches"][["cache_bytes", *columns]], ["setting", "text"]),
    "inputs": (seen.table().drop(columns="token"), ["matrix"]),
    "stream": (largest.assign(first=largest.position == 0).sort_index(), ["layer", "first"]),
    "heads": (seen.heads, ["layer", "head"]),
    "keys": (found["keys"], ["layer"]),
}
for name, (table, keys) in tables.items():
    named = pd.DataFrame({"model": Path(arguments.model).name, **table})
    add(named, f"fragility-{name}", ["model", *keys])
