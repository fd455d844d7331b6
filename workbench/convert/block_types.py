"""Which of llama.cpp's types each tensor of a GGUF file can take, as codecs for its matrices."""

import math
import re
import statistics
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Rows
from workbench.coding.ggml import FORMATS
from workbench.convert.converting import GgufContents
from workbench.convert.like import types_like
from workbench.convert.speed import NANOSECONDS, least_price, token_time, usual_time, weights_read
from workbench.core.errors import InputError, check_choice, warn
from workbench.core.files import StrPath
from workbench.ggufio.writer import stored_bytes
from workbench.weights.codecs.fused import Fused
from workbench.weights.codecs.ggml import GGML_TYPES, Ggml, GgmlBlocks, SearchedGgml
from workbench.weights.codecs.ggml_layouts import ByRows, Reordered
from workbench.weights.lab.allocate import Candidates
from workbench.weights.lab.coded import Assignment
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.recipe import Recipe, label_of, weights_only

# What a tensor may get beside F16, by the block that divides its rows. The other types never win.
_CHOICES = {
    256: (
        *("IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K"),
        *("IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0"),
    ),
    32: ("IQ4_NL", "Q5_0", "Q5_1", "Q8_0"),
}
_CODECS = {kind: SearchedGgml(kind) for kind in (*_CHOICES[256], *_CHOICES[32])}
_KINDS = (*_CODECS, "F16")
# A codebook is slow to try, so only IQ2_XXS's is. The others' KL is this share of its, to 3 to 7 %.
_SHARES = {"IQ2_XS": 0.73, "IQ2_S": 0.55, "IQ3_XXS": 0.275, "IQ3_S": 0.16}

Typed = tuple[Assignment, dict[str, str]]  # each matrix's codec, and each tensor's type


def check_types(recipe: Recipe) -> None:
    advice = "set the cache's types when you run the file, with llama.cpp's -ctk and -ctv"
    weights_only(recipe, "a GGUF holds the weights", advice)
    for codec in recipe.values():
        if codec is not None and type(codec) not in (Ggml, SearchedGgml):
            raise InputError(
                f"GGUF has no type for {codec.label}; a recipe for it takes only "
                'SearchedGgml("Q4_K"), Ggml("Q4_0") and their like. For any other, use '
                "weights.what_if(model, recipe).model.save(folder)"
            )


def codec_of(type: str, using: str = "covariance") -> GgmlBlocks | None:
    """Return our best codec for a type; None for one that has no blocks."""
    if type in FORMATS:
        return SearchedGgml(type, using)
    return Ggml(type) if type in GGML_TYPES else None


class BlockTypes:
    """The tensors that can take blocks, as `runs` of the rows of a checkpoint's `matrices`.

    llama.cpp fixes the types of the others, such as the routers.
    """

    def __init__(self, checkpoint: Checkpoint, contents: GgufContents) -> None:
        self._checkpoint, self._contents = checkpoint, contents
        self._plain = contents.plain_types("q8_0")
        listed = {name: contents.rows(name) for name, kind in self._plain.items() if kind == "Q8_0"}
        self.runs = {
            name: runs
            for name, runs in listed.items()
            if runs and all(run.scale == 1 and not run.transposed for run in runs)
        }
        self.matrices = list({run.matrix: None for runs in self.runs.values() for run in runs})
        if not self.runs:
            raise InputError(f"{checkpoint.name}: no matrix has rows of a multiple of 32 weights")

    def nbytes(self, tensor: str, type: str) -> int:
        return stored_bytes(self._contents.tensors[tensor].shape, type)

    def _choices(self, matrix: str) -> tuple[str, ...]:
        return _CHOICES[32 if self._checkpoint.matrices[matrix].shape[1] % 256 else 256]

    @property
    def smallest(self) -> int:
        least = {name: self._choices(runs[0].matrix)[0] for name, runs in self.runs.items()}
        return self._contents.nbytes(self._plain | least)

    def of_type(self, type: str) -> Typed:
        """Give every tensor one type, or if its rows do not fit, the next with blocks of 32."""
        type = str(type).upper()
        if type not in FORMATS and re.fullmatch(r"(UD-)?I?Q[2-8]_(K_\w+|M|XS)", type):
            raise InputError(
                f"{type} is a mix of types, which differs from file to file; copy one with "
                f"--like ORG/REPO:{type} or --like OTHER.gguf, or give a --size"
            )
        check_choice("type", type, FORMATS)
        wanted, tensors = FORMATS[type], self._contents.tensors
        unfit = [name for name in self.runs if tensors[name].shape[-1] % wanted.block]
        instead = next(kind for kind in _CHOICES[32] if FORMATS[kind].bits >= wanted.bits)
        if unfit:
            warn(
                f"{type} needs rows of a multiple of {wanted.block} weights, so {len(unfit)} of "
                f"{len(self.runs)} tensors, such as {unfit[0]}, get {instead}"
            )
        others = {run.matrix: SearchedGgml(instead) for name in unfit for run in self.runs[name]}
        return self.of_recipe(Recipe.of(dict.fromkeys(self.matrices, SearchedGgml(type)) | others))

    def like(self, other: StrPath) -> Typed:
        """Give each tensor its type in another GGUF file."""
        types = self._plain | types_like(other, self._contents)
        by_matrix: dict[str, list[tuple[GgmlBlocks, Rows]]] = {}
        for name, runs in self.runs.items():
            if codec := codec_of(types[name]):
                for run in runs:
                    by_matrix.setdefault(run.matrix, []).append((codec, run))
        codecs = {}
        for name, parts in by_matrix.items():
            codecs[name] = first = parts[0][0]
            if all(codec == first for codec, _ in parts):
                continue
            by_row = np.full(self._checkpoint.matrices[name].shape[0], first)
            for codec, run in parts:
                by_row[run.rows.numpy()] = codec
            if any((by_row[run.rows.numpy()] != codec).any() for codec, run in parts):
                raise InputError(f"{other}: holds {name} twice, in two types; we code it only once")
            codecs[name] = ByRows(tuple(by_row))
        return self._as_stored(codecs), types

    def _as_stored(self, codecs: Mapping[str, Any]) -> Assignment:
        """Return the codecs in the checkpoint's order, each on the columns as the file has them."""
        orders = {run.matrix: run.columns for runs in self.runs.values() for run in runs}
        return {
            name: codecs[name]
            if (order := orders[name]) is None
            else Reordered(codecs[name], tuple(order.tolist()))
            for name in self._checkpoint.matrices
            if name in codecs
        }

    def within(self, candidates: Candidates, budget: int) -> Typed:
        """Choose the types with the least predicted KL in a size, of those that are fast enough."""
        rows = {name: number for number, name in enumerate(self._checkpoint.matrices)}
        read = np.zeros(len(rows))
        for name, runs in self.runs.items():
            read[rows[runs[0].matrix]] += weights_read(self._contents, name)
        choices = {name: self._choices(runs[0].matrix) for name, runs in self.runs.items()}
        usual = usual_time(self._contents, choices, budget - candidates.rest)
        frontier = candidates.frontier()
        kl = np.interp(budget, frontier["bytes"], frontier["kl"])
        penalties = np.outer(read, [NANOSECONDS[kind] for kind in _KINDS]) * kl / usual

        @cache
        def typed(price: float) -> Typed:
            return self.of_recipe(candidates.within(budget, price * penalties), left="F16")

        def time_at(price: float) -> float:
            return token_time(self._contents, {name: typed(price)[1][name] for name in choices})

        return typed(least_price(time_at, usual))

    def of_recipe(self, recipe: Recipe, left: str | None = None) -> Typed:
        """Give each tensor its matrices' type. One with none gets `left`, or its stored type."""
        check_types(recipe)
        checkpoint, types = self._checkpoint, dict(self._plain)
        wanted = recipe.codecs(checkpoint)
        for name in (name for name, codec in wanted.items() if isinstance(codec, Fused)):
            raise InputError(f"GGUF holds one type for all of {name}, so its parts cannot differ")
        for name, (first, *others) in self.runs.items():
            codec, info = wanted.get(first.matrix), checkpoint.matrices[first.matrix]
            for other in (run.matrix for run in others if wanted.get(run.matrix) != codec):
                raise InputError(
                    f"GGUF holds one type for all of {name}, but {info.name} has {label_of(codec)} "
                    f"and {other} has {label_of(wanted.get(other))}"
                )
            if isinstance(codec, GgmlBlocks):
                codec.check_width(info.name, info.shape[1])
                types[name] = codec.type
            else:
                stored = checkpoint.tensors[info.tensor].dtype
                types[name] = left or (stored if stored in ("F16", "BF16") else "F32")
        codecs = {name: wanted.pop(name) for name in self.matrices if name in wanted}
        if rest := list(wanted):
            warn(f"{len(rest)} of the recipe's matrices, such as {rest[0]}, take no blocks in GGUF")
        return self._as_stored(codecs), types

    def candidates(self, costs: Costs) -> Candidates:
        """Cost the types of every tensor, at the bytes that each takes in the file."""
        rows = {name: number for number, name in enumerate(self._checkpoint.matrices)}
        columns, known = {kind: n for n, kind in enumerate(_KINDS)}, costs.importances
        sizes, kls = np.zeros((2, len(rows), len(columns)))
        groups: dict[str, tuple[str, ...]] = {}  # matrices that share a tensor must share a type
        for name, runs in self.runs.items():
            joined = {m: None for run in runs for m in groups.get(run.matrix, [run.matrix])}
            groups |= dict.fromkeys(joined, tuple(joined))
            offered = (*self._choices(runs[0].matrix), "F16")
            sizes[rows[runs[0].matrix]] += [
                self.nbytes(name, kind) if kind in offered else np.inf for kind in columns
            ]

        def unit(name: str, kind: str) -> float:  # a bit more for each weight quarters the KL
            return math.prod(self._checkpoint.matrices[name].shape) * math.pow(
                4, -FORMATS[kind].bits
            )

        moved = [name for name in self.matrices if name in known and known[name].kl]
        tried = {name: [k for k in self._choices(name) if k not in _SHARES] for name in moved}
        found = costs.options({name: [_CODECS[k] for k in tried[name]] for name in moved})
        priced = {}
        for name in moved:
            for kind, cost in zip(tried[name], found[name], strict=True):
                if isinstance(cost, str):
                    raise InputError(cost)
                priced[name, kind] = cost.kl
                if kind == "IQ2_XXS":
                    priced |= {(name, other): cost.kl * share for other, share in _SHARES.items()}
        # A matrix that the text never moved is taken to matter as much as is usual for its size.
        usual = statistics.median([kl / unit(*pair) for pair, kl in priced.items()] or [1.0])
        for name in self.matrices:
            for kind in self._choices(name):
                kls[rows[name], columns[kind]] = priced.get((name, kind), usual * unit(name, kind))
        rest = self._contents.nbytes(self._plain) - sum(self.nbytes(n, "Q8_0") for n in self.runs)
        distinct = list(dict.fromkeys(groups.values()))
        return Candidates(costs, [*_CODECS.values(), None], distinct, sizes, kls, rest)
