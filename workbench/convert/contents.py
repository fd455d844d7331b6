"""What a GGUF file will hold, written with one tensor, or one expert, in memory at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gguf
import numpy as np
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import DTYPES, Pending
from workbench.core.errors import InputError
from workbench.core.files import StrPath, reading
from workbench.ggufio import GgufFile, open_gguf
from workbench.ggufio.writer import Tensors, encode_header, stored_bytes, write_gguf

TYPES = ("f32", "f16", "bf16", "q8_0")
_Q8_BLOCK, _VALUES_AT_ONCE = 32, 1 << 20


@dataclass(frozen=True)
class GgufContents:
    """A GGUF file's keys and lazy tensors. `rows` gives the checkpoint's rows in a tensor.

    The tensors named in `precise` must stay float32.
    """

    keys: Mapping[str, Any]
    tensors: Mapping[str, Pending]
    rows: Callable[[str], Sequence[Rows]] = lambda name: ()
    precise: Collection[str] = ()

    @cached_property
    def header_bytes(self) -> int:
        """The same whatever the types."""
        types = self.plain_types("f32")
        return len(encode_header(self._keys(types), self._table(types)))

    def nbytes(self, types: Mapping[str, str]) -> int:
        return self.header_bytes + sum(
            stored_bytes(*entry) for entry in self._table(types).values()
        )

    def plain_types(self, wanted: str) -> dict[str, str]:
        """Give each tensor the `wanted` one of `TYPES`, or a wider type if it cannot take that."""

        def fitting(tensor: Pending) -> str:
            # llama.cpp aborts on 16-bit norms, and a rounded router would pick other experts.
            if (
                len(tensor.shape) == 1
                or "ffn_gate_inp" in tensor.name
                or tensor.name in self.precise
            ):
                return "F32"
            return "F16" if wanted == "q8_0" and tensor.shape[-1] % _Q8_BLOCK else wanted.upper()

        return {name: fitting(tensor) for name, tensor in self.tensors.items()}

    def write(
        self,
        path: StrPath,
        types: Mapping[str, str],
        packed: Callable[[str], Iterable[bytes] | None] = lambda name: None,
    ) -> GgufFile:
        """Write the file. A tensor for which `packed` gives no blocks is rounded to nearest."""
        write_gguf(
            path,
            self._keys(types),
            self._table(types),
            lambda name: packed(name) or _rounded(self.tensors[name], types[name]),
        )
        return open_gguf(path)

    def _table(self, types: Mapping[str, str]) -> Tensors:
        return {name: (tensor.shape, types[name]) for name, tensor in self.tensors.items()}

    def _keys(self, types: Mapping[str, str]) -> dict[str, Any]:
        """Return the keys, with the file labelled by the type that holds the most weights."""
        weights = dict.fromkeys(types.values(), 0)
        for name, kind in types.items():
            weights[kind] += self.tensors[name].nbytes
        most = max(weights, key=weights.__getitem__)
        return {
            **self.keys,
            "general.file_type": next(t.value for t in gguf.LlamaFileType if f"_{most}" in t.name),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }


def copied_keys(file: Checkpoint) -> dict[str, Any]:
    """Copy a GGUF's keys. Arrays and rare types keep their bytes: llama.cpp is strict on types."""
    keys, header = {}, open_gguf(file.files[0]).parts[0]
    for name, key in header.keys.items():
        with reading(header.path, key.start) as reader:
            simple = key.type in ("string", "u32", "f32", "bool")
            keys[name] = key.value if simple else reader.take(key.stop - key.start, name)
    return keys


def _rounded(tensor: Pending, kind: str) -> Iterator[bytes]:
    width = tensor.shape[-1]
    for piece in tensor.pieces():
        for rows in piece.detach().reshape(-1, width).split(_VALUES_AT_ONCE // width + 1):
            rows = rows.to("cpu", torch.float32).contiguous()
            if kind == "Q8_0":
                with np.errstate(all="ignore"):
                    data = gguf.quantize(rows.numpy(), gguf.GGMLQuantizationType.Q8_0)
                limited = (rows.abs().max() / 127).half()  # the largest scale
            else:
                limited = rows.to(DTYPES[kind])
                data = limited.view(torch.uint8).numpy()
            if limited.isinf().any():
                raise InputError(
                    f"{tensor.name} has values too large for {kind.lower()}; use bf16 or f32"
                )
            yield data.tobytes()
