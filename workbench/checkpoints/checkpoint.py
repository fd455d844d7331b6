"""Checkpoints on disk, read one tensor at a time. Knows nothing of the forward pass."""

from codecs import BOM_UTF8
from pathlib import Path

from workbench.checkpoints.tensors import TensorSource
from workbench.core.hub import TOKENIZER_FILES, small_files, tokenizer_paths
from workbench.ggufio.file import Keys

_SETTINGS = ("*config.json", *TOKENIZER_FILES)


class Checkpoint(TensorSource):
    """Weights on disk. `files` are its weight files; `folder` holds its config and tokenizer."""

    files: list[Path]
    is_gguf = False
    reads_rows = False  # whether `rows` costs less than the whole matrix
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

    def side_files(self) -> dict[str, bytes]:
        """The small files of its folder. A lone weight file's neighbours may be anything."""
        folder = self.folder
        paths = small_files(folder) if self.config else tokenizer_paths(folder)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def copy_side_files(self, folder: Path) -> None:
        """Byte for byte, but for a BOM in a file that transformers reads: it would choke."""
        read = tokenizer_paths(self.folder, _SETTINGS)
        for name, data in self.side_files().items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data.removeprefix(BOM_UTF8 * (self.folder / name in read)))
