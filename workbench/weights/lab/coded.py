"""Matrices coded once each: their bytes wait in the cache until a model or a file needs them."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from torch import Tensor

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.core.digest import digest, source_digest
from workbench.models.paging import LazyMatrices
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats
from workbench.weights.codecs.codec import Codec, decode_checked, run_codec
from workbench.weights.codecs.ggml import GgmlBlocks, SearchedGgml
from workbench.weights.codecs.ggml_layouts import ByRows, Reordered
from workbench.weights.engine import Engine, Task
from workbench.weights.matrix import Matrix, load_matrix
from workbench.weights.needs import coding_bytes

CODEC_CODE = source_digest(
    "coding",
    "weights/codecs",
    "weights/quantize",
    *(f"weights/{name}.py" for name in ("calibration/stats", "lab/coded", "matrix", "svd")),
)
_POOLED_TOKENS = 1.0  # for each input: how many of an expert's own tokens its layer's count as

Assignment = Mapping[str, Codec]  # a codec for each matrix that changes


@dataclass(frozen=True)
class CodedMatrix:
    """A matrix's bytes. It is `calibrated` if it read statistics, and `idle` if they were empty."""

    data: bytes
    weight_error: float
    calibrated: bool
    idle: bool


class MatrixCoder:
    """Takes matrices through codecs. It hashes a codec only once, so make one for each call."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._digests = engine, dict[int, tuple[Codec, str]]()
        self.loader = cache(lambda name, inputs: partial(self._load, name, inputs))

    def inputs_for(self, codec: Codec) -> str:
        """Return which statistics a codec gets: "none", its matrix's "own", or "pooled" ones."""
        if not (codec.uses_inputs or self._engine.given):
            return "none"
        return "pooled" if isinstance(codec, GgmlBlocks) and codec.uses_inputs else "own"

    def digest(self, codec: Codec) -> str:
        """Hash a codec's settings and code, and the calibration if it gets one."""
        if id(codec) not in self._digests:
            fitted = self.inputs_for(codec) != "none" and self._engine.calibration_digest
            self._digests[id(codec)] = codec, digest(codec, CODEC_CODE, fitted)
        return self._digests[id(codec)][1]

    def task(self, name: str, codec: Codec) -> Task:
        key = self._engine.key("matrices", name, self.digest(codec))
        return Task(key, self.loader(name, self.inputs_for(codec)), partial(_encode, codec))

    def encode(self, assignments: Sequence[Assignment]) -> None:
        """Code all that these need, a matrix at a time, so that its codecs share its factors."""
        pairs = [
            (name, each[name])
            for name in self._engine.source.matrices
            for each in assignments
            if name in each
        ]
        tasks = {task.key: task for task in (self.task(*pair) for pair in pairs)}
        self.run(tasks.values(), pairs, "coding")

    def run(self, tasks: Iterable[Task], pairs: Sequence[tuple[str, Codec]], what: str) -> None:
        """Do tasks on these pairs of a matrix and a codec."""
        compiled = all(type(codec) in (SearchedGgml, Reordered, ByRows) for _, codec in pairs)
        self._engine.run(tasks, what, self.memory(pairs), compiled=compiled)

    def memory(self, pairs: Sequence[tuple[str, Codec]]) -> int:
        infos, codecs = (self._engine.source.matrices[n] for n, _ in pairs), [c for _, c in pairs]
        in_runs = all(isinstance(codec, GgmlBlocks) for codec in codecs)  # others copy it whole
        calibrated = any(codec.uses_inputs for codec in codecs)
        return coding_bytes(infos, calibrated=calibrated, per_weight=13 if in_runs else 28)

    def coded(self, name: str, codec: Codec) -> CodedMatrix:
        about, _, data = self._engine.result(self.task(name, codec)).partition(b"\n")
        return CodedMatrix(data, *json.loads(about))

    def decoded(self, name: str, codec: Codec) -> Tensor:
        shape = self._engine.source.matrices[name].shape
        return decode_checked(codec, self.coded(name, codec).data, shape)

    def lazily(self, assignment: Assignment) -> LazyMatrices:
        return {name: partial(self.decoded, name, codec) for name, codec in assignment.items()}

    def _load(self, name: str, inputs: str) -> Matrix:
        source = self._engine.source
        if inputs == "none":
            return load_matrix(source, name)
        calibration = self._engine.calibration
        matrix = load_matrix(source, name, calibration if name in calibration.inputs else None)
        matrix.inputs = matrix.inputs or InputStats.none(matrix.shape[1])  # the model never runs it
        if inputs == "pooled" and (router := _router_before(name, source.matrices, calibration)):
            matrix.inputs = _pooled(matrix.inputs, calibration.inputs[router])
        return matrix


def _encode(codec: Codec, matrix: Matrix) -> bytes:
    trip = run_codec(matrix, codec)
    error = matrix.weight_error(matrix.weight - trip.decoded)
    idle = trip.calibrated and matrix.require_inputs().is_empty
    return json.dumps([error, trip.calibrated, idle]).encode() + b"\n" + trip.data


def _router_before(name: str, matrices: Mapping[str, Any], calibration: Calibration) -> str | None:
    """Return the router that reads the same inputs as this expert's gate or up matrix, if any."""
    if without_expert(name) == name or re.search(r"down|\bw2\b|output_linear", name):
        return None
    place = layer_and_role(name)[0], matrices[name].shape[1]
    routers = (n for n, info in matrices.items() if info.kind == "router")
    found = (n for n in routers if (layer_and_role(n)[0], matrices[n].shape[1]) == place)
    return next((n for n in found if n in calibration.inputs), None)


def _pooled(own: InputStats, layer: InputStats) -> InputStats:
    """Blend an expert's covariance with its layer's, since an expert sees few tokens."""
    if layer.is_empty:
        return own
    tokens = own.tokens + math.ceil(_POOLED_TOKENS * len(own.covariance))
    covariance = layer.covariance.lerp(own.covariance, own.tokens / tokens)
    return InputStats(covariance, tokens, own.sensitivity)
