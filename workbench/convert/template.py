"""Match a checkpoint of any family to a GGUF that llama.cpp's converter made of the same model.

The template gives keys, names and shapes. Converters cut, join and reorder a matrix's rows, so each
row is looked for, by value, among those of the checkpoint's matrices of the same layer.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import groupby, takewhile
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import DTYPES, Pending
from workbench.checkpoints.tensors import TensorInfo
from workbench.convert.metadata import copied_keys
from workbench.core.errors import InputError, warn
from workbench.core.files import StrPath
from workbench.core.hub import public_name
from workbench.core.progress import progress
from workbench.ggufio.pretokenizers import loadable_name

_VALUES_AT_ONCE = 1 << 22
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
    rows = match_rows(checkpoint, template)
    used = {part.matrix for parts in rows.values() for part in parts}
    if unused := [name for name in checkpoint.select() if name not in used]:
        warn(f"{checkpoint.name}: {len(unused)} matrices are not in the template: {unused[0]}, ...")

    def pieces(name: str) -> Iterator[Tensor]:
        if name not in rows:
            yield template.tensor(name)
        for part in rows.get(name, ()):
            yield checkpoint.matrix(part.matrix)[part.rows]

    infos = template.tensors.values()
    is_16_bit = any(info.dtype != "F32" for info in infos)
    keys = {n: key for n, key in copied_keys(template).items() if not n.startswith(_OF_THE_FILE)}
    if isinstance(title := keys.get("general.name"), str):
        tokens = template.keys.get("tokenizer.ggml.tokens", ())
        keys["general.name"] = loadable_name(public_name(title), tokens)
    return (
        keys,
        {i.name: Pending(i.name, i.shape, torch.float32, partial(pieces, i.name)) for i in infos},
        lambda name: rows.get(name, ()),
        {i.name for i in infos if i.name not in rows or (is_16_bit and i.dtype == "F32")},
    )


def _layer(name: str) -> int:
    return -1 if (layer := layer_and_role(name)[0]) is None else layer


def match_rows(checkpoint: Checkpoint, template: Checkpoint) -> dict[str, list[Rows]]:
    """Return the checkpoint's rows in each matrix of the template. Refuse what has no match."""
    found = {}
    names = progress(sorted(template.tensors, key=_layer), "checking the template")
    for layer, group in groupby(names, _layer):
        matrices = [info for info in checkpoint.matrices.values() if _layer(info.tensor) == layer]
        others = [info for info in checkpoint.tensors.values() if _layer(info.name) == layer]
        hashes = cache(lambda name, kind: _row_hashes(checkpoint.matrix(name).to(DTYPES[kind])))
        for name in group:
            info, values = template.tensors[name], template.tensor(name)
            if values.ndim > 1 and name.endswith("weight"):
                alike = [m.name for m in matrices if m.shape[1] == info.shape[-1]]
                if parts := _find_rows(
                    _row_hashes(values), {m: hashes(m, info.dtype) for m in alike}
                ):
                    found[name] = parts
                    continue
            # RoPE's factors come from the config, and so are in no tensor.
            if not name.startswith("rope_") and not _is_among(values, checkpoint, others):
                raise InputError(
                    f"nothing in it matches {name} of the template {template.name}, which is of "
                    "another model, or was changed by more than a new order of rows"
                )
    return found


def _row_hashes(values: Tensor) -> list[int]:
    """Return a 64-bit hash of each row."""
    width, seeded = values.shape[-1], torch.Generator().manual_seed(0)
    salt = torch.randint(-(2**62), 2**62, (width,), generator=seeded)
    bits = values.reshape(-1, width).view(torch.int32 if values.itemsize == 4 else torch.int16)
    sums = [(rows * salt).sum(1) for rows in bits.split(_VALUES_AT_ONCE // width + 1)]
    return torch.cat(sums).tolist()


def _find_rows(wanted: list[int], matrices: Mapping[str, list[int]]) -> list[Rows]:
    """Cover the `wanted` rows with the longest runs from `matrices`; nothing if one is missing."""
    places = {
        name: {digest: n for n, digest in enumerate(hashes)} for name, hashes in matrices.items()
    }
    parts, at = [], 0

    def run(name: str) -> list[int]:
        if wanted[at : at + len(matrices[name])] == matrices[name]:  # keeps equal rows apart
            return list(range(len(matrices[name])))
        ahead = map(wanted.__getitem__, range(at, len(wanted)))
        return [places[name][digest] for digest in takewhile(places[name].__contains__, ahead)]

    while at < len(wanted):
        runs = {name: run(name) for name in matrices if wanted[at] in places[name]}
        if not runs:
            return []
        best = max(runs, key=lambda name: len(runs[name]))
        parts.append(Rows(best, torch.tensor(runs[best])))
        at += len(runs[best])
    return parts


def negative_exp(values: Tensor) -> Tensor:
    """Return -exp(x) in float32: Mamba stores the logarithm of its decay rates."""
    return -values.float().exp()


def _is_among(values: Tensor, checkpoint: Checkpoint, infos: Sequence[TensorInfo]) -> bool:
    """Tell whether a stored vector holds these values in some order: as is, less 1, or as logs."""
    wanted = values.flatten().sort().values
    for info in infos:
        is_matrix = len(info.shape) == 2 and info.name.endswith("weight") and min(info.shape) > 1
        if not is_matrix and torch.Size(info.shape).numel() == len(wanted):
            stored = checkpoint.tensor(info.name).float().flatten()
            for changed in (stored, stored + 1, negative_exp(stored)):
                if torch.allclose(changed.sort().values.to(wanted), wanted, rtol=1e-6, atol=0):
                    return True
    return False
