"""Convert a checkpoint or a live graph to GGUF, with one tensor or expert in memory at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.shards import DTYPES, Pending
from workbench.convert.metadata import file_keys
from workbench.convert.template import template_contents
from workbench.core.errors import InputError, check_choice, naming
from workbench.core.files import StrPath, check_output
from workbench.families.plan import GgufPlan
from workbench.families.registry import file_plan, graph_plan, unpacked
from workbench.families.step35 import as_step35
from workbench.ggufio import GgufFile, open_gguf
from workbench.ggufio.writer import TensorTypes, encode_header, stored_bytes, write_gguf
from workbench.models.load import ModelSource, as_graph
from workbench.models.model import Model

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

    def _table(self, types: Mapping[str, str]) -> TensorTypes:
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


def to_gguf(
    source: ModelSource,
    path: StrPath,
    type: str | None = None,
    *,
    copy_indexers: bool = True,
    mtp: bool = True,
    template: StrPath | None = None,
) -> GgufFile:
    """Convert a checkpoint under its family's architecture, or a live graph as `step35`.

    `type` is f32, f16, bf16 or q8_0; by default the checkpoint's own, or f32. For GLM-DSA,
    `copy_indexers=False` leaves shared layers bare, and `mtp=False` drops draft layers.
    An unknown family needs a `template`: an unquantized GGUF of the same model.
    """
    if type is not None:
        check_choice("type", type := str(type).lower(), TYPES)
    if isinstance(source, Model | torch.nn.Module):
        with naming((live := as_graph(source)).origin.name):
            if template:
                raise InputError("a live graph is always written as step35, with no template")
            for point, _ in live.edits:
                raise InputError(f"its edit of {point} is not a weight, so no GGUF can hold it")
            if isinstance(source, Model) and source.backend.inputs:
                raise InputError("its inputs are rounded, which no GGUF can hold")
            plan = as_step35(live.config, GgufPlan.unchanged(live.config.shapes()))
            contents = _contents(live.origin.name, plan, live.get_parameter, live.origin.checkpoint)
            return contents.write(path, contents.plain_types(type or "f32"))
    check_output(path)  # before any download

    def check(name: str, config: Mapping[str, Any], _: int) -> None:
        with naming(name):
            file_plan(config)

    checkpoint = open_checkpoint(source, check=None if template else check)
    check_output(
        path, *checkpoint.files, checkpoint.folder, *(open_gguf(template).paths if template else ())
    )
    contents = gguf_contents(checkpoint, template, copy_indexers=copy_indexers, mtp=mtp)
    own = max(checkpoint.tensors.values(), key=lambda info: info.nbytes).dtype.lower()
    with naming(checkpoint.name):
        return contents.write(path, contents.plain_types(type or (own if own in TYPES else "f32")))


def gguf_contents(
    checkpoint: Checkpoint, template: StrPath | None = None, **glm_options: bool
) -> GgufContents:
    """Return the keys and lazy tensors of a checkpoint's GGUF. Only a template reads weights."""
    checkpoint = unpacked(checkpoint)
    with naming(checkpoint.name):
        if template is not None:
            return GgufContents(*template_contents(checkpoint, template))
        if checkpoint.is_gguf:
            plan = as_step35(*graph_plan(checkpoint, None))
        else:
            plan = file_plan(
                checkpoint.config, {*map(unwrapped, checkpoint.tensors)}, **glm_options
            )
        plan = plan.checked(checkpoint)
        contents = _contents(checkpoint.name, plan, checkpoint.tensor, checkpoint)
    return replace(contents, rows=partial(plan.rows, checkpoint=checkpoint))


def _contents(
    name: str, plan: GgufPlan, read: Callable[[str], Tensor], source: Checkpoint | None
) -> GgufContents:
    tensors = {
        name: Pending(name, shape, torch.float32, partial(plan.pieces, name, read))
        for name, shape in plan.shapes.items()
    }
    kernels = {name for name, transform in plan.transforms.items() if transform.squeezed}
    return GgufContents(file_keys(name, plan, source), tensors, precise=kernels)
