"""Hand the notebooks to a reader."""

import os
import sys
from pathlib import Path

import nbformat
from nbconvert.preprocessors import ClearOutputPreprocessor, TagRemovePreprocessor

from workbench.core.files import StrPath, as_path, atomic_file, atomic_folder, bundled


def copy_notebooks(folder: StrPath) -> list[Path]:
    """Copy in the notebooks that the folder lacks, leaving the reader's edits alone."""
    copies = []
    for source in sorted(bundled("notebooks").glob("*.ipynb")):
        copies.append(as_path(folder) / source.name)
        if not copies[-1].exists():
            with atomic_file(copies[-1]) as file:
                file.write(source.read_bytes())
    return copies


def handout(folder: StrPath) -> list[Path]:
    """Write the notebooks to a new or empty folder, without their answers and outputs."""
    sources = sorted(bundled("notebooks").glob("*.ipynb"))
    with atomic_folder(folder) as staging:
        for source in sources:
            notebook = nbformat.read(source, as_version=4)
            TagRemovePreprocessor(remove_cell_tags=["answer"]).preprocess(notebook, {})
            ClearOutputPreprocessor().preprocess(notebook, {})
            nbformat.write(notebook, staging / source.name)
    return [as_path(folder) / source.name for source in sources]


def launch(folder: StrPath) -> None:
    """Become JupyterLab, showing the first notebook."""
    first = copy_notebooks(folder)[0]
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={first.parent.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{first.name}")
    # JupyterLab stops at root, which is the only user in many containers.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command)
