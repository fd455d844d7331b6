"""Write a GGUF file from packed blocks, with a type for each tensor."""

import math
import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf

from workbench.core.errors import InputError
from workbench.core.files import StrPath, atomic_file, check_space
from workbench.core.progress import progress
from workbench.ggufio.header import DEFAULT_ALIGNMENT, MAGIC
from workbench.ggufio.values import encode_key, encode_string, infer_type

# By name: the shape in numpy's order, and a type such as Q4_K.
TensorTypes = Mapping[str, tuple[tuple[int, ...], str]]
_VERSION = 3


def _packed_bytes(shape: tuple[int, ...], kind: str) -> int:
    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    if shape[-1] % values:
        raise InputError(f"{kind} needs rows that are a multiple of {values}; got shape {shape}")
    return math.prod(shape) // values * nbytes


def stored_bytes(shape: tuple[int, ...], kind: str) -> int:
    """Return the bytes that a tensor adds to a file, padding included."""
    return (nbytes := _packed_bytes(shape, kind)) + -nbytes % DEFAULT_ALIGNMENT


def encode_header(keys: Mapping[str, Any], tensors: TensorTypes) -> bytes:
    """Encode the keys and tensor table. Types are inferred; bytes stand for a whole key."""
    parts, offset = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(keys))], 0
    for key, value in keys.items():
        parts.append(
            value if isinstance(value, bytes) else encode_key(key, infer_type(value), value)
        )
    for name, (shape, kind) in tensors.items():
        entry = (len(shape), *reversed(shape), gguf.GGMLQuantizationType[kind], offset)
        parts.append(encode_string(name) + struct.pack(f"<I{len(shape)}QIQ", *entry))
        offset += stored_bytes(shape, kind)
    return (header := b"".join(parts)) + bytes(-len(header) % DEFAULT_ALIGNMENT)


def write_gguf(
    path: StrPath,
    keys: Mapping[str, Any],
    tensors: TensorTypes,
    pack: Callable[[str], Iterable[bytes]],
) -> None:
    """Write a GGUF file. `pack` gives a tensor's bytes, in any pieces, when its turn comes."""
    header = encode_header(keys, tensors)
    needed = len(header) + sum(stored_bytes(*tensor) for tensor in tensors.values())
    with atomic_file(path) as file:
        check_space(Path(file.name).parent, needed, path)
        file.write(header)
        for name, (shape, kind) in progress(tensors.items(), "writing"):
            if (written := sum(map(file.write, pack(name)))) != _packed_bytes(shape, kind):
                raise InputError(f"{name} has {written:,} bytes, which is no {kind} {shape}")
            file.write(bytes(-written % DEFAULT_ALIGNMENT))
