"""Look into GGUF files and edit their keys. `workbench.convert` writes new ones."""

from workbench.ggufio.editing import add_mask_token, remove_key, set_key
from workbench.ggufio.file import GgufFile, diff, open_gguf
