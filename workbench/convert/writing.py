"""Write a GGUF file with one tensor, or one expert of a stack, in memory at a time."""

import math
import shutil
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.shards import DTYPES
from workbench.checkpoints.tensors import check_finite
from workbench.core.errors import InputError
from workbench.core.files import StrPath, atomic_file
from workbench.core.progress import progress
from workbench.ggufio.header import DEFAULT_ALIGNMENT, MAGIC
from workbench.ggufio.values import encode_key, encode_string, infer_type

TYPES = ("f32", "f16", "bf16", "q8_0")
_VERSION, _Q8_BLOCK, _VALUES_AT_ONCE = 3, 32, 1 << 20


@dataclass(frozen=True)
class Output:
    """A tensor to be written. Each of its `pieces` makes an equal share, along the first axis."""

    name: str
    shape: tuple[int, ...]
    pieces: Sequence[Callable[[], Tensor]]

    def stored_type(self, wanted: str) -> str:
        # llama.cpp aborts on 16-bit norms, and a rounded router would pick other experts.
        if len(self.shape) == 1 or "ffn_gate_inp" in self.name:
            return "F32"
        return "F16" if wanted == "q8_0" and self.shape[-1] % _Q8_BLOCK else wanted.upper()


def write_gguf(
    path: StrPath, keys: Mapping[str, Any], tensors: Sequence[Output], wanted: str
) -> None:
    """A key's type follows from its Python value, as `infer_type` has it."""
    file_type = gguf.LlamaFileType["ALL_F32" if wanted == "f32" else f"MOSTLY_{wanted.upper()}"]
    keys = {**keys, "general.file_type": int(file_type)}
    if wanted == "q8_0":
        keys["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(keys))]
    header += [encode_key(key, infer_type(value), value) for key, value in keys.items()]
    offset = 0
    for tensor in tensors:
        kind, axes = gguf.GGMLQuantizationType[tensor.stored_type(wanted)], len(tensor.shape)
        entry = struct.pack(f"<I{axes}QIQ", axes, *reversed(tensor.shape), kind, offset)
        header.append(encode_string(tensor.name) + entry)
        offset += math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        offset += -offset % DEFAULT_ALIGNMENT
    with atomic_file(path) as file:
        if offset > (free := shutil.disk_usage(Path(file.name).parent).free):
            raise InputError(f"{path}: needs {offset:,} bytes, but the disk has {free:,} free")
        file.write(b"".join(header))
        for tensor in progress(tensors, "converting"):
            file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
            for make in tensor.pieces:
                for rows in _checked(tensor, make()).split(_VALUES_AT_ONCE // tensor.shape[-1] + 1):
                    file.write(_encode(tensor.name, rows, tensor.stored_type(wanted)))
        file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))


def _checked(tensor: Output, piece: Tensor) -> Tensor:
    expected = tensor.shape[1:] if piece.ndim < len(tensor.shape) else tensor.shape
    if piece.shape != expected or piece.numel() * len(tensor.pieces) != math.prod(tensor.shape):
        raise InputError(
            f"{tensor.name} has shape {tuple(piece.shape)}, but the config implies {expected}"
        )
    check_finite(piece, tensor.name)
    return piece.detach().reshape(-1, tensor.shape[-1])


def _encode(name: str, rows: Tensor, kind: str) -> bytes:
    rows = rows.to("cpu", torch.float32).contiguous()
    if kind == "Q8_0":
        with np.errstate(all="ignore"):
            blocks = gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType.Q8_0)
        data, limited = blocks.tobytes(), (rows.abs().max() / 127).half()  # the largest scale
    else:
        limited = rows.to(DTYPES[kind])
        data = limited.view(torch.uint8).numpy().tobytes()
    if limited.isinf().any():
        raise InputError(f"{name} has values too large for {kind.lower()}; use bf16 or f32")
    return data
