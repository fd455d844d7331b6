"""Checkpoints on disk, read one tensor at a time. Knows nothing of the forward pass."""

import shutil
from pathlib import Path

from workbench.checkpoints.tensors import TensorSource
from workbench.core.files import read_text
from workbench.ggufio.file import Keys

_SIDE_FILES = (
    "config.json",
    "*_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "chat_template.*",
)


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

    def copy_side_files(self, folder: Path) -> None:
        """Copy the config and tokenizer, without the BOM that transformers would choke on."""
        for source in {path for pattern in _SIDE_FILES for path in self.folder.glob(pattern)}:
            if source.suffix == ".model":
                shutil.copyfile(source, folder / source.name)
            else:
                (folder / source.name).write_bytes(read_text(source).encode())
