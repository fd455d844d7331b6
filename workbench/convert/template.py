"""Match a checkpoint of any family to a GGUF that llama.cpp's converter made of the same model.

The template gives keys, names and shapes. Converters cut, join and reorder a matrix's rows, so each
row is looked for, by value, among those of the checkpoint's matrices of the same layer.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby, takewhile

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import DTYPES
from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError
from workbench.core.progress import progress

_VALUES_AT_ONCE = 1 << 22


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
