"""A tokenizer as the files that it comes in."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, first_line, naming
from workbench.core.files import StrPath, atomic_folder, decode_text, json_object, read_bytes
from workbench.core.hub import display_name, locate
from workbench.core.side_files import TOKENIZER_FILES, files_in, links_outside
from workbench.tokenizer.binary import MAX_BYTES, check_size, sized

MAX_FILES = 1000
# A delta capsule pins the hash of all that these find in its base, so they are part of the format.
BASE_FILES = (*TOKENIZER_FILES, "chat_template.*", "tokenizer*.json")
# No part may be empty, start with a dot or hold what some system reads as a path.
_PART = r'[^.\\/:*?"<>|\x00-\x1f\x7f\ud800-\udfff][^\\/:*?"<>|\x00-\x1f\x7f\ud800-\udfff]{0,200}'


class Files(Mapping[str, bytes]):
    """File contents by name. No name can lead out of the folder that they are saved in."""

    def __init__(self, contents: Mapping[str, bytes], name: str = "the tokenizer") -> None:
        self._contents, self.name = dict(sorted(contents.items())), name
        self.paths: frozenset[Path] = frozenset()  # the files and folder that it was read from
        self.linked: list[str] = []  # those that a link took from outside that folder
        check_size(len(self), MAX_FILES, "files")
        check_size(self.nbytes)
        for file in self:
            if not re.fullmatch(f"({_PART}/)?{_PART}", file):
                raise InputError(f"{file!r} is not a safe file name")
        if len({file.casefold() for file in self}) < len(self):
            raise InputError("two file names differ only by case")

    def __getitem__(self, name: str) -> bytes:
        return self._contents[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.values()))

    @property
    def sha256(self) -> str:
        """The hash of every name and every byte."""
        listed = (sized(name.encode()) + sized(data) for name, data in self.items())
        return hashlib.sha256(b"".join(listed)).hexdigest()

    def text(self, name: str) -> str:
        return decode_text(self[name], name)

    def json(self, name: str) -> dict[str, Any]:
        return json_object(self.text(name), name)

    def save(self, folder: StrPath) -> None:
        """Write the files to a new or empty folder."""
        with atomic_folder(folder, needs_bytes=self.nbytes) as staging:
            for name, data in self.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(data)

    def load(self) -> Any:
        """Load its tokenizer.json as a `tokenizers.Tokenizer`."""
        import tokenizers

        if "tokenizer.json" not in self:
            raise InputError(f"{self.name}: has no tokenizer.json")
        try:
            return tokenizers.Tokenizer.from_str(self.text("tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{self.name}: cannot be loaded: {first_line(error)}") from error

    def __repr__(self) -> str:
        listed = ", ".join(f"{name} ({len(data):,})" for name, data in self.items())
        return f"{self.name}: {self.nbytes:,} bytes in {listed}"


TokenizerSource = StrPath | Mapping[str, bytes]


def read_files(source: TokenizerSource) -> Files:
    """Read a hub id's or folder's tokenizer files, or one file; vocab.json brings merges.txt."""
    return _read(source, TOKENIZER_FILES)


def read_base(source: TokenizerSource) -> Files:
    return _read(source, BASE_FILES)


def _read(source: TokenizerSource, patterns: Sequence[str]) -> Files:
    if isinstance(source, Mapping):
        return source if isinstance(source, Files) else Files(source)
    path = locate(source, patterns)
    if path.is_dir():
        folder, paths = path, files_in(path, patterns)
    else:
        folder, pair = path.parent, ("vocab.json", "merges.txt")
        paths = {folder / name for name in pair} if path.name in pair else {path}
    with naming(name := display_name(source)):
        if not paths:
            raise InputError("holds no tokenizer files")
        check_size(sum(p.stat().st_size for p in paths if p.exists()))
    contents = {p.relative_to(folder).as_posix(): read_bytes(p, MAX_BYTES) for p in paths}
    with naming(name):
        files = Files(contents, name)
    files.paths = frozenset(p.absolute() for p in (*paths, path))
    files.linked = sorted(p.name for p in paths - {path} if links_outside(p, folder))
    return files
