"""From what the user typed to the reader that fits it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.gguf import GgufCheckpoint
from workbench.checkpoints.safetensors import SafetensorsCheckpoint, open_folder, read_config
from workbench.checkpoints.wbk import WbkFile
from workbench.core.errors import InputError
from workbench.core.files import StrPath, reading
from workbench.core.hub import display_name, locate_model
from workbench.ggufio.header import MAGIC

Check = Callable[[str, Mapping[str, Any], int], object]


def open_checkpoint(source: StrPath | Checkpoint, *, check: Check | None = None) -> Checkpoint:
    """Open a hub id, a folder, or a .safetensors, .gguf or .wbk file, to read on demand.

    Before the hub's weights are fetched, `check` gets the name, the config and the bytes to come.
    """
    if isinstance(source, Checkpoint):
        return source
    name = display_name(source)

    def before_weights(folder: Path, download: int) -> None:
        config = read_config(name, folder)
        if check:
            check(name, config, download)

    path = locate_model(source, before_weights)
    if path.is_dir():
        return open_folder(name, path)
    with reading(path) as reader:
        is_gguf = reader.file.read(len(MAGIC)) == MAGIC  # Ollama's blobs have no ending
    if is_gguf or path.suffix.lower() == ".gguf":
        return GgufCheckpoint(name, path)
    if path.suffix.lower() == ".safetensors":
        return SafetensorsCheckpoint(name, [path])
    if path.suffix.lower() == ".wbk":
        return WbkFile(path, name)
    if path.suffix.lower() == ".genesis":
        raise InputError(f"{name}: a .genesis file is not a whole model; restore it with a base")
    raise InputError(f"{name}: not a .safetensors, .gguf or .wbk file (pickles are never loaded)")
