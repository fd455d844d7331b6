"""Checkpoints on disk, read one tensor at a time. Knows nothing of the forward pass."""

from pathlib import Path

from workbench.checkpoints.tensors import TensorSource
from workbench.core.files import read_text
from workbench.core.hub import TOKENIZER_FILES, tokenizer_paths
from workbench.ggufio.file import Keys

_SIDE_FILES = ("config.json", "*_config.json", *TOKENIZER_FILES)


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
        for source in tokenizer_paths(self.folder, _SIDE_FILES):
            target = folder / source.relative_to(self.folder)
            target.parent.mkdir(exist_ok=True)
            is_text = source.suffix != ".model"
            target.write_bytes(read_text(source).encode() if is_text else source.read_bytes())
