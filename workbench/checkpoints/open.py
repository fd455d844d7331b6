"""From what the user typed to the reader that fits it."""

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.gguf import GgufCheckpoint
from workbench.checkpoints.safetensors import SafetensorsCheckpoint, open_folder
from workbench.checkpoints.wbk import WbkFile
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.core.hub import display_name, locate


def open_checkpoint(source: StrPath | Checkpoint) -> Checkpoint:
    """Open a hub id, a folder, or a .safetensors, .gguf or .wbk file, to read on demand."""
    if isinstance(source, Checkpoint):
        return source
    path, name = locate(source), display_name(source)
    if path.is_dir():
        return open_folder(name, path)
    if path.suffix.lower() == ".gguf":
        return GgufCheckpoint(name, path)
    if path.suffix.lower() == ".safetensors":
        return SafetensorsCheckpoint(name, [path])
    if path.suffix.lower() == ".wbk":
        return WbkFile(path, name)
    if path.suffix.lower() == ".genesis":
        raise InputError(f"{name}: a .genesis file is not a whole model; restore it with a base")
    raise InputError(f"{name}: not a .safetensors, .gguf or .wbk file (pickles are never loaded)")
