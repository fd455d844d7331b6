"""Checkpoints on disk, read one tensor at a time. Knows nothing of the forward pass."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from workbench.checkpoints.tensors import TensorSource
from workbench.core.errors import InputError, listed, log, warn
from workbench.core.files import MAX_TEXT_BYTES, OUR_SUFFIXES, read_bytes, strip_bom
from workbench.core.hub import INDEX
from workbench.core.side_files import (
    CONFIG,
    CONFIG_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    files_in,
    is_side_file,
    links_outside,
    matches,
    without_paths,
)
from workbench.ggufio.file import Keys

_INDISPENSABLE = (CONFIG, *VOCABULARY_FILES, "merges.txt")


class Checkpoint(TensorSource):
    """Weights on disk. `files` are its weight files; `folder` holds its config and tokenizer."""

    files: list[Path]
    is_gguf = False
    keys = Keys({})  # a GGUF file's, for the package's own use

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def is_step35(self) -> bool:
        return (
            self.config.get("model_type") == "step3p5"
            or self.config.get("architecture") == "step35"
        )

    def _side_paths(self) -> dict[str, Path]:
        """Find its side files. Beside a lone weight file, only a tokenizer's count."""
        paths = files_in(self.folder, ("*", *TOKENIZER_FILES) if self.config else TOKENIZER_FILES)
        named = {path.relative_to(self.folder).as_posix(): path for path in sorted(paths)}
        return {name: path for name, path in named.items() if is_side_file(name)}

    def side_files(self) -> dict[str, bytes]:
        """Read the configs, tokenizer, licence and model card beside its weights, by name."""
        return {name: read_bytes(path, MAX_TEXT_BYTES) for name, path in self._side_paths().items()}

    def shareable_files(self, private: Iterable[Path | None] = ()) -> dict[str, bytes]:
        """Read the side files, but for the `private` ones and links out of the folder."""
        files, withheld = {}, {path.resolve() for path in private if path}
        for name, path in self._side_paths().items():
            if links_outside(path, self.folder):
                cause = f"{self.name}: {name} is a link that leads out of the folder"
                if matches(name, _INDISPENSABLE):
                    raise InputError(f"{cause}; put a copy of the file in its place")
                warn(f"{cause}, so it is left out; to include it, put a copy in its place")
            elif path.resolve() not in withheld or matches(name, _INDISPENSABLE):
                files[name] = read_bytes(path, MAX_TEXT_BYTES)
        return without_paths(files)

    def files_to_pack(self, private: Iterable[Path | None] = ()) -> dict[str, bytes]:
        """Return `shareable_files`, and log what else in the folder is left out."""
        files = self.shareable_files(private)
        own = {INDEX, *(path.name for path in self.files), *(name.split("/")[0] for name in files)}
        left = [
            path.name + "/" * path.is_dir()
            for path in sorted(self.folder.glob("[!.]*") if self.config else ())
            if path.name not in own and path.suffix.lower() not in (*OUR_SUFFIXES, ".work")
        ]
        if left:
            log.info(f"{self.name}: left out {listed(left, 30)}")
        return files


def write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write the files, without any BOM in those that transformers reads: it would fail."""
    for name, data in files.items():
        is_read = matches(name, (*CONFIG_FILES, *TOKENIZER_FILES))
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(strip_bom(data) if is_read else data)
