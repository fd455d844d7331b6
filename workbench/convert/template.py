"""Write a checkpoint of any family after a GGUF that llama.cpp's converter made of the same model.

The template gives keys, names, shapes and vectors. The matrices' values are the checkpoint's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.matching import match_rows
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import Pending
from workbench.convert.metadata import copied_keys
from workbench.core.errors import InputError, warn
from workbench.core.files import StrPath
from workbench.core.hub import public_name
from workbench.ggufio.pretokenizers import loadable_name

_OF_THE_FILE = ("split.", "general.alignment", "general.file_type", "general.quantization_version")


def template_contents(
    checkpoint: Checkpoint, path: StrPath
) -> tuple[dict[str, Any], dict[str, Pending], Callable[[str], Sequence[Rows]], set[str]]:
    """Return the fields of `GgufContents` for a checkpoint written after the template at `path`."""
    template = open_checkpoint(path)
    if not template.is_gguf or not template.tensors:
        raise InputError(f"the template {path} is not a GGUF model")
    for info in template.tensors.values():
        if info.dtype not in ("F32", "F16", "BF16"):
            raise InputError(
                f"the template must be unquantized, but its {info.name} is {info.dtype}"
            )
    rows, _ = match_rows(checkpoint, template, exact=True)
    used = {part.matrix for parts in rows.values() for part in parts}
    if unused := [name for name in checkpoint.select() if name not in used]:
        warn(f"{checkpoint.name}: {len(unused)} matrices are not in the template: {unused[0]}, ...")

    def pieces(name: str) -> Iterator[Tensor]:
        if name not in rows:
            yield template.tensor(name)
        for matrix, parts in groupby(rows.get(name, ()), lambda part: part.matrix):
            values = checkpoint.matrix(matrix)
            yield from (part.cut(values) for part in parts)

    infos = template.tensors.values()
    is_16_bit = any(info.dtype != "F32" for info in infos)
    # A norm may have a row for each head, and llama.cpp aborts unless it is float32.
    precise = {name for name in template.tensors if name not in rows or "_norm." in name}
    keys = {n: key for n, key in copied_keys(template).items() if not n.startswith(_OF_THE_FILE)}
    if isinstance(title := keys.get("general.name"), str):
        tokens = template.keys.get("tokenizer.ggml.tokens", ())
        keys["general.name"] = loadable_name(public_name(title), tokens)
    return (
        keys,
        {i.name: Pending(i.name, i.shape, torch.float32, partial(pieces, i.name)) for i in infos},
        lambda name: rows.get(name, ()),
        precise | {info.name for info in infos if is_16_bit and info.dtype == "F32"},
    )
