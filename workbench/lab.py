"""Hand the notebooks to a reader."""

import os
import sys
from pathlib import Path

from workbench.core.files import StrPath, as_path, atomic_file, bundled


def copy_notebooks(folder: StrPath) -> list[Path]:
    """Copy in the notebooks that the folder lacks, leaving the reader's edits alone."""
    copies = []
    for source in sorted(bundled("notebooks").glob("*.ipynb")):
        copies.append(as_path(folder) / source.name)
        if not copies[-1].exists():
            with atomic_file(copies[-1]) as file:
                file.write(source.read_bytes())
    return copies


def launch(folder: StrPath) -> None:
    """Become JupyterLab, showing the first notebook."""
    first = copy_notebooks(folder)[0]
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={first.parent.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{first.name}")
    # JupyterLab stops at root, which is the only user in many containers.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    os.execv(sys.executable, command)
