"""Saving from an explorer, without replacing a file that it did not write."""

import os
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import ipywidgets

from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.files import StrPath, as_path


def numbered(path: StrPath) -> Iterator[Path]:
    """Yield the path, and then the same with -2, -3 and so on before its ending."""
    yield (first := as_path(path))
    yield from (first.with_stem(f"{first.stem}-{number}") for number in count(2))


def new_path(path: StrPath) -> Path:
    """Return the path if it is free, or else the first free one of NAME-2, NAME-3 and on."""
    return next(each for each in numbered(path) if not os.path.lexists(each))


def check_ending(path: StrPath, *endings: str) -> None:
    if Path(path).suffix.lower() not in endings:
        allowed = " or ".join(endings)
        raise InputError(f"the file's name must end in {allowed}; got {os.fspath(path)!r}")


def stamp(path: Path) -> tuple[int, ...] | None:
    """Identify a file as it is now: the result changes if it is edited or replaced."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


class SaveRow(ipywidgets.HBox):  # type: ignore[misc]
    """A box for a file's `name`, a `button`, and a `note` of what happened.

    The name must end as `path` does, or in one of the `other_endings`.
    """

    def __init__(
        self, title: str, path: StrPath, clicked: Callable[[str], None], *other_endings: str
    ) -> None:
        self._endings, self._written = (Path(path).suffix.lower(), *other_endings), set[object]()
        # Sent key by key, the name could reach a busy kernel after the click.
        self.name = ipywidgets.Text(
            str(new_path(path)), description="file", continuous_update=False
        )
        self.button = ipywidgets.Button(description=title, layout={"width": "auto"})
        self.button.on_click(lambda _: clicked(self.name.value.strip()))
        self.note = ipywidgets.HTML()
        super().__init__([self.name, self.button, self.note], layout={"flex_flow": "row wrap"})

    def target(self, name: str) -> Path:
        """Return the path for a typed name. Refuse a wrong ending, or a file not written here."""
        check_ending(name, *self._endings)
        if os.path.lexists(path := as_path(name)) and stamp(path) not in self._written:
            raise InputError(f"{name} already exists; {new_path(path).name} is free")
        return path

    def wrote(self, path: Path) -> None:
        """Let the button replace this file, for as long as nothing else changes it."""
        self._written.add(stamp(path) or path)

    def say(self, text: str) -> None:
        self.note.value = display.paragraph(text)
