"""Named tensors seen as matrices: what a checkpoint on disk and a live model have in common."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from workbench.checkpoints.names import Patterns, kind_of, match, natural_order
from workbench.core.errors import InputError, first_line, no_match

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_TRANSPOSED_EXPERT_MODELS = ("gpt_oss", "llama4", "llama4_text", "aria", "aria_text")
_VALUES_IN_RUN = 2**22
_BLOCK_KINDS = ("attention", "feed-forward", "other")


@dataclass(frozen=True)
class TensorInfo:
    """A tensor as it is stored. `dtype` is safetensors' or GGUF's name: BF16, F32, Q4_0."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class MatrixInfo:
    """A 2-D tensor, or one expert of a stack. `shape` is always (outputs, inputs)."""

    name: str
    shape: tuple[int, int]
    kind: str
    tensor: str
    expert: int | None
    transposed: bool
    nbytes: int

    @property
    def is_of_tokens(self) -> bool:
        return self.kind in ("embedding", "head")

    def view(self, tensor: Tensor) -> Tensor:
        """Return this matrix within its stored tensor, as [outputs, inputs]."""
        matrix = tensor if self.expert is None else tensor[self.expert]
        return matrix.T if self.transposed else matrix


def check_finite(tensor: Tensor, what: str) -> None:
    # A sum carries any NaN or infinity and copies nothing, but it may also overflow.
    if not tensor.sum().isfinite() and not torch.stack(torch.aminmax(tensor)).isfinite().all():
        raise InputError(f"{what} holds {int((~tensor.isfinite()).sum()):,} NaN or infinite values")


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {device!r} cannot be used: {first_line(error)}") from None


def several(source: str, pattern: str, found: list[str]) -> InputError:
    return InputError(
        f"{source}: {pattern!r} fits {len(found)} matrices, such as {found[0]} and {found[1]}; "
        "name one"
    )


def expert_name(stack: str, expert: int) -> str:
    return f"{stack}.expert_{expert}"


class Catalog:
    """Tensors' names and shapes. A tied one is listed once, with its other name in `aliases`."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, TensorInfo],
        config: Mapping[str, Any],
        aliases: Mapping[str, str],
    ) -> None:
        self.name, self.tensors, self.config, self.aliases = name, tensors, config, aliases

    def find(self, name: str) -> MatrixInfo:
        """Return the one matrix with this name, or that this pattern fits."""
        if name in self.matrices:
            return self.matrices[name]
        found = self.select(name)
        if len(found) > 1:
            raise several(self.name, name, found)
        return self.matrices[found[0]]

    def select(self, patterns: Patterns | None = None) -> list[str]:
        """List the matrices that fit. By default all but embeddings, head and routers."""
        if patterns is None:
            names = [name for name, info in self.matrices.items() if info.kind in _BLOCK_KINDS]
            if not names:
                raise InputError(f"{self.name}: holds no attention or feed-forward matrices")
            return names
        found = match(list(self.matrix_names), patterns, self.name)
        return list(dict.fromkeys(self.matrix_names[name] for name in found))

    @cached_property
    def matrices(self) -> Mapping[str, MatrixInfo]:
        """Every matrix, in layer order. Expert 3 of a stack `x` is named `x.expert_3`."""
        return {
            matrix.name: matrix
            for name in sorted(self.tensors, key=natural_order)
            for matrix in self._matrices_of(self.tensors[name])
        }

    @cached_property
    def matrix_names(self) -> Mapping[str, str]:
        """Maps each name of a matrix, aliases included, to the one that it is listed by."""
        tied = {alias: name for alias, name in self.aliases.items() if name in self.matrices}
        return {name: name for name in self.matrices} | tied

    def _matrices_of(self, info: TensorInfo) -> Iterator[MatrixInfo]:
        name, shape = info.name, info.shape
        is_integer = re.fullmatch(r"[IU]\d+|BOOL", info.dtype)
        stacked = len(shape) == 3 and bool(re.search("expert|exps|moe", name))
        if is_integer or 0 in shape or not (stacked or len(shape) == 2):
            return
        # In a model, a table that multiplies nothing (Mamba's A_log) is not called a weight.
        is_weight = "model_type" not in self.config or re.search("weight$|expert|exps|proj", name)
        if not is_weight or re.search(r"(bias|_bias\.weight|A_log|ssm_a)$", name):
            return
        kind = "embedding" if name in self.aliases.values() else kind_of(name)
        if stacked:
            transposed = self.config.get("model_type") in _TRANSPOSED_EXPERT_MODELS
        else:
            transposed = self._uses_conv1d and bool(re.search(r"\b(c_\w+|q_attn)\.weight$", name))
        size = (shape[-1], shape[-2]) if transposed else (shape[-2], shape[-1])
        if not stacked:
            yield MatrixInfo(name, size, kind, name, None, transposed, info.nbytes)
            return
        nbytes = info.nbytes // shape[0]
        for expert in range(shape[0]):
            yield MatrixInfo(
                expert_name(name, expert), size, kind, name, expert, transposed, nbytes
            )

    @cached_property
    def _uses_conv1d(self) -> bool:
        """Whether it stores [inputs, outputs], as GPT-2 does. A fused qkv's shape shows it."""
        return self.config.get("model_type") in _CONV1D_MODELS or any(
            name.endswith("c_attn.weight") and info.shape[1:] == (3 * info.shape[0],)
            for name, info in self.tensors.items()
            if info.shape
        )

    def size(self, *keys: str) -> int:
        """Return the first of these keys that the config or its `text_config` has; else 0."""
        nested = self.config.get("text_config")
        config = nested if isinstance(nested, dict) else self.config
        return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)

    @property
    def parameters(self) -> int:
        return sum(math.prod(info.shape) for info in self.tensors.values())

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        """The stored bits per weight, over all matrices."""
        infos = self.matrices.values()
        return 8 * sum(i.nbytes for i in infos) / sum(math.prod(i.shape) for i in infos)

    def table(self) -> pd.DataFrame:
        """List the name, shape, dtype and bytes of every tensor. Reads no weights."""
        names = sorted(self.tensors, key=natural_order)
        return pd.DataFrame([self.tensors[name] for name in names])

    def __repr__(self) -> str:
        return (
            f"<{self.name}: {len(self.tensors):,} tensors, "
            f"{self.parameters:,} values, {self.nbytes / 1e6:,.1f} MB as stored>"
        )


class TensorSource(Catalog, ABC):
    """A catalog whose tensors can be read."""

    reads_rows = False  # whether `rows` costs less than the whole matrix

    @abstractmethod
    def _read(self, name: str, expert: int | None) -> Tensor:
        """Read a fresh copy of a tensor, or of one slice along its first axis."""

    def tensor(self, name: str) -> Tensor:
        """Read one tensor in its stored layout and dtype; quantized types come as float32."""
        name = self.aliases.get(name, name)
        if name not in self.tensors:
            raise no_match(list(self.tensors), name, self.name)
        return self._read(name, None)

    def matrix(self, name: str) -> Tensor:
        """Read one matrix as float32 [outputs, inputs], by name or by a pattern for it."""
        info = self.find(name)
        stored = self._read(info.tensor, info.expert)
        check_finite(stored, f"{self.name}: {info.name}")
        return (stored.T if info.transposed else stored).float().contiguous()

    def rows(self, name: str, wanted: Tensor) -> Tensor:
        """Read a fresh copy of these rows of a matrix."""
        matrix = self.matrix(name)
        return matrix if torch.equal(wanted, torch.arange(len(matrix))) else matrix[wanted]

    def runs(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Read a matrix some rows at a time, as their numbers and their values."""
        outputs, inputs = self.matrices[name].shape
        height = max(1, _VALUES_IN_RUN // inputs) if self.reads_rows else outputs
        return ((rows, self.rows(name, rows)) for rows in torch.arange(outputs).split(height))
