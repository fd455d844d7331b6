"""The base class of the explorers that write a file of the chosen size."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import ipywidgets

from workbench.core.errors import WorkbenchError
from workbench.core.files import StrPath, atomic_file
from workbench.weights.engine import Engine
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.saving import SaveRow, check_ending, new_path, numbered, stamp


class SizeExplorer(Explorer):
    """A slider of sizes, and a button that keeps the chosen size's file.

    Given a `path`, that file is always on disk, and the attribute `path` says where: at the path
    given or, if another file is there, beside it under a number.
    """

    _ending: str

    def __init__(
        self,
        engine: Engine,
        slider: Any,
        path: StrPath | None,
        *,
        picks: Collection[str] = (),
        beside: Sequence[Any] = (),
    ) -> None:
        if path is not None:
            check_ending(path, self._ending)
            engine.check_output(new_path(path))
        self.path: Path | None = None
        self._engine, self._wanted, self._scratch = engine, path, tempfile.TemporaryDirectory()
        self._followed: float | None = None
        self._replaceable: object = ()
        self._clicks: list[tuple[str, float]] = []
        self._saving = SaveRow("Keep this file", path or f"model{self._ending}", self._clicked)
        row = ipywidgets.HBox([*beside, self._saving], layout={"display": "contents"})
        super().__init__({"size": slider}, picks=picks, beside={"size": row})
        self._write_files(self._values())

    def _made(self, bits: float) -> Path:
        """Return the file of this size in the scratch folder, writing it if need be."""
        raise NotImplementedError

    def _keep(self, path: StrPath) -> None:
        check_ending(path, self._ending)
        self._engine.check_output(path)
        with self._lock:
            self._copy_file(self._made(self.controls["size"].value), path)

    def _copy_file(self, made: Path, path: StrPath) -> None:
        self._engine.check_output(path)
        with made.open("rb") as source, atomic_file(path) as target:
            shutil.copyfileobj(source, target)
        self._saving.say(_holds(Path(path), made))

    def _clicked(self, name: str) -> None:
        self._clicks.append((name, self.controls["size"].value))
        self._work.start(0)

    def _write_files(self, values: Values) -> None:
        if self._wanted is not None and values["size"] != self._followed:
            self._follow(self._wanted, self._made(values["size"]))
            self._followed = values["size"]
        while self._clicks:
            name, bits = self._clicks[0]  # it stays listed if the work is cut short
            try:
                self._saving.target(name)
                made = self._made(bits)  # meanwhile, a file of that name may have come
                self._copy_file(made, path := self._saving.target(name))
                self._saving.wrote(path)
            except WorkbenchError as error:
                self._saving.say(f"Not kept: {error}.")
            self._clicks.pop(0)

    def _follow(self, wanted: StrPath, made: Path) -> None:
        """Replace only the file that the last move left, and not once the reader has kept it."""
        for path in numbered(wanted):
            if not os.path.lexists(path) or stamp(path) == self._replaceable:
                self._copy_file(made, path)
                self._replaceable = stamp(path)
                self._saving.wrote(path)
                break
            if path.is_file() and os.access(path, os.R_OK) and filecmp.cmp(path, made, False):
                break
        self.path, name = path, Path(wanted).name
        self._saving.say(_holds(path, made) + f" {name} is left as it was." * (path.name != name))


def _holds(path: Path, made: Path) -> str:
    return f"{path.name} holds {made.stat().st_size:,} bytes."
