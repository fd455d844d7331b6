"""Notebooks, run afresh, as HTML pages that need no kernel and no network."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from workbench.core.errors import InputError
from workbench.core.files import StrPath, as_path, atomic_file, bundled, check_output
from workbench.core.hub import display_name, public_name
from workbench.core.progress import progress
from workbench.reports.pages import is_page, render, write_index
from workbench.reports.running import execute, point_at, read_notebook, without_path

__all__ = ["report"]

_NUMBERED = "[0-9][0-9]-*.ipynb"


def report(
    folder: StrPath,
    notebooks: StrPath | Sequence[StrPath] = (),
    *,
    model: StrPath | None = None,
    code: bool = True,
    run: bool = True,
) -> list[Path]:
    """Write NAME.html in `folder` for each notebook, by default all the bundled ones, and an index.

    A notebook is a path, and runs in its own folder; or the number of a bundled one, which runs in
    a scratch folder. `model` replaces its `MODEL = ...` line. Without `run`, the outputs that it
    was saved with are used. Cells with the tag `needs-kernel` are left out of the page.
    """
    if model is not None and not run:
        raise InputError("another model needs the notebooks to be run")
    listed = [notebooks] if isinstance(notebooks, str | os.PathLike) else notebooks
    paths, folder = find_notebooks(listed), as_path(folder)
    if len({path.stem for path in paths}) < len(paths):
        raise InputError("two of the notebooks have the same name")
    loaded = {path: read_notebook(path) for path in paths}
    pages = {path: folder / f"{path.stem}.html" for path in paths}
    for path, notebook in loaded.items():
        check_output(pages[path], *paths)
        if model is not None:
            point_at(notebook, model, path)
    done = []
    try:
        for path in progress(paths, "reporting"):
            if run:
                with TemporaryDirectory() as scratch:
                    execute(loaded[path], path, path.parent if _is_given(path, listed) else scratch)
            if model is not None:
                loaded[path] = without_path(loaded[path], model)
            done.append(path)
    finally:  # a late failure keeps the earlier pages, and they must not link to the missing ones
        names = {pages[path].name for path in done}
        names |= {page.name for page in folder.glob("*.html") if is_page(page)}
        about = "" if model is None else f"Run on {public_name(display_name(model))}"
        for path in done:
            markup = render(loaded[path], path, folder, names, code=code, note=about)
            with atomic_file(pages[path]) as file:
                file.write(markup.encode())
        if done and "index" not in (path.stem for path in done):
            write_index(folder)
    return list(pages.values())


def find_notebooks(names: Sequence[StrPath]) -> list[Path]:
    """Resolve paths and numbers of bundled notebooks. With no names, return all bundled ones."""
    ours = {int(path.name[:2]): path for path in sorted(bundled("notebooks").glob(_NUMBERED))}
    if unknown := [name for name in names if _is_number(name) and int(str(name)) not in ours]:
        raise InputError(f"there is no notebook {unknown[0]}; they are 0 to {max(ours)}")
    return [ours[int(str(n))] if _is_number(n) else as_path(n) for n in names] or [*ours.values()]


def _is_number(name: StrPath) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,3}", str(name)))


def _is_given(path: Path, names: Sequence[StrPath]) -> bool:
    return any(not _is_number(name) and as_path(name) == path for name in names)
