"""A recipe on one model: the codec of each matrix, of its inputs, and of the cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from workbench.checkpoints.fused import select_parts
from workbench.checkpoints.names import Patterns
from workbench.core.digest import digest, source_digest
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.layout import KEYS, VALUES
from workbench.models.model import Model
from workbench.weights.codecs.by_token import KeptFirst
from workbench.weights.codecs.codec import Codec, Wrapper, run_codec
from workbench.weights.codecs.hadamard import Hadamard
from workbench.weights.codecs.scaling import Scaled, Smoothed, smoothing_scales
from workbench.weights.engine import Engine
from workbench.weights.lab.coded import CODEC_CODE, Assignment
from workbench.weights.lab.recipe import Recipe, assigned, steps_in
from workbench.weights.matrix import Matrix

_CODE = source_digest("weights/lab/plan.py")
_POINTS = {"keys": KEYS, "values": VALUES}

Written = dict[str, list[int]]  # by trace point, the bytes of each window in turn


@dataclass(frozen=True)
class Plan:
    """`weights` and `inputs` are by matrix, and `cache` has "keys" or "values"."""

    recipe: Codec | Recipe
    weights: Assignment
    inputs: Assignment = field(default_factory=dict)
    cache: Assignment = field(default_factory=dict)

    @classmethod
    def of(cls, engine: Engine, recipe: Codec | Recipe, select: Patterns | None) -> "Plan":
        weights = assigned(engine.source, recipe, select)
        if not isinstance(recipe, Recipe):
            return cls(recipe, weights)
        inputs = _checked_inputs(engine, recipe.activations, select) if recipe.activations else {}
        if recipe.cache and not engine.model.layout.cache_bytes:
            raise InputError(f"{engine.source.name}: caches no keys or values")
        steps = {name: _shared_steps(name, inputs[name], weights.get(name)) for name in inputs}
        smoothed = {name: step for name, (step, _) in steps.items() if isinstance(step, Smoothed)}
        scales = _scales(engine, smoothed) if smoothed else {}
        for name, (_, rotation) in steps.items():
            for side, power in ((weights, 1), (inputs, -1)):
                if name in side:
                    codec = _peeled(side[name])[1]
                    codec = replace(rotation, base=codec) if rotation else codec
                    side[name] = Scaled(codec, scales[name], power) if name in scales else codec
        return cls(recipe, weights, inputs, recipe.cache)

    @property
    def rounds_activations(self) -> bool:
        return bool(self.inputs or self.cache)

    @cached_property
    def digest(self) -> str:
        """Hash all but the weights' codecs."""
        return digest(self.inputs, self.cache, _CODE, CODEC_CODE) * self.rounds_activations

    def rounding(self, model: Model, written: Written | None = None) -> Model:
        """Return a copy of the model that rounds its activations and cache. It runs one window."""
        if not self.rounds_activations:
            return model
        edits = {
            (point := f"{_POINTS[part]}-{n}"): partial(_round_heads, codec, heads, point, written)
            for part, codec in {**dict.fromkeys(_POINTS), **self.cache}.items()
            for n, heads in enumerate(model.layout.kv_heads if self.cache else ())
            if heads
        }
        inputs = {name: partial(_round_inputs, codec, name) for name, codec in self.inputs.items()}
        return model.replace(edits=edits, inputs=inputs)


def _round_inputs(codec: Codec, name: str, rows: Tensor, positions: Tensor) -> Tensor:
    matrix = Matrix(rows, f"the input of {name}")
    return run_codec(matrix, _for_rows(codec, positions)).decoded.to(rows)


def _for_rows(codec: Codec, positions: Tensor) -> Codec:
    """Keep exact only those of the window's first tokens that came to this matrix, if an expert."""
    if not any(isinstance(step, KeptFirst) for step in steps_in(codec)):
        return codec
    assert isinstance(codec, Wrapper)
    base = _for_rows(codec.base, positions)
    if not isinstance(codec, KeptFirst):
        return replace(codec, base=base)
    count = int((positions < codec.tokens).sum())
    return KeptFirst(base, count) if count else base


def _round_heads(
    codec: Codec | None, heads: int, point: str, written: Written | None, x: Tensor
) -> Tensor:
    """Round each head as a matrix of tokens by channels. With no codec, count 16 bits for each."""
    nbytes = 2 * x.numel()
    if codec:
        by_head = x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)
        trips = [run_codec(Matrix(rows, point), codec) for rows in by_head.flatten(0, 1)]
        nbytes, rounded = sum(len(t.data) for t in trips), torch.stack([t.decoded for t in trips])
        x = rounded.view(by_head.shape).transpose(1, 2).reshape(x.shape)
    if written is not None:
        written.setdefault(point, []).append(nbytes)
    return x


def _checked_inputs(engine: Engine, lines: Recipe, select: Patterns | None) -> dict[str, Codec]:
    source, names = engine.source, engine.model.names
    for part in (p for p in select_parts(source, lines.patterns) if p not in source.matrices):
        raise InputError(f"{part} shares its inputs with its whole matrix; name that instead")
    tied = names.aliases.values()
    tables = {n for n, info in names.matrices.items() if info.kind == "embedding" and n not in tied}
    chosen = {*source.select("*" if select is None else select)} & names.parts.keys() - tables
    codecs = {name: codec for name, codec in lines.codecs(source).items() if name in chosen}
    if not codecs and any(lines.values()):
        raise InputError(f"{lines.label}: selects no inputs to round; an embedding has none")
    for name, codec in codecs.items():
        product = names.parts_in[names.parts[name][0].live.name]
        for other in (part.matrix for part in product if codecs.get(part.matrix) != codec):
            raise InputError(f"{name} and {other} run as one product, so round both inputs alike")
    return codecs


def _peeled(codec: Codec) -> tuple[list[Wrapper], Codec]:
    """Return the smoothing and rotation that a codec starts with, and the rest of it."""
    if not isinstance(codec, Smoothed | Hadamard | KeptFirst):
        return [], codec
    steps, rest = _peeled(codec.base)
    if isinstance(codec, KeptFirst):
        return steps, replace(codec, base=rest)
    return [codec, *steps], rest


def _shared_steps(name: str, *sides: Codec | None) -> tuple[Wrapper | None, Wrapper | None]:
    """Return the smoothing and the rotation that either side names, which both must take."""
    steps = [step for codec in sides if codec for step in _peeled(codec)[0]]
    found = [{s._step: s for s in steps if isinstance(s, kind)} for kind in (Smoothed, Hadamard)]
    for clash in (each for each in found if len(each) > 1):
        raise InputError(
            f"{name}: its weights and inputs must agree, but have {' and '.join(clash)}"
        )
    smoothing, rotation = (next(iter(each.values()), None) for each in found)
    return smoothing, rotation


def _scales(engine: Engine, smoothed: Mapping[str, Smoothed]) -> dict[str, Tensor]:
    """Return SmoothQuant's scales. Matrices that read the same input share theirs."""
    peaks, parts, columns = _input_peaks(engine), engine.model.names.parts, dict[str, Tensor]()
    inputs = {name: peaks.get(parts[name][0].live.name) for name in smoothed}
    groups = {name: name if peak is None else digest(peak) for name, peak in inputs.items()}
    for name in progress(smoothed, "smoothing"):
        own = engine.source.matrix(name).abs().amax(0)
        columns[groups[name]] = own.maximum(columns.get(groups[name], own))
    return {
        n: smoothing_scales(inputs[n], columns[groups[n]], s.alpha) for n, s in smoothed.items()
    }


def _input_peaks(engine: Engine) -> dict[str, Tensor]:
    """Return each input channel's largest magnitude, on a few windows of calibration text."""
    key = engine.key("calibration", "peaks", engine.calibration_digest, _CODE)
    if (stored := engine.cache.read_tensors(key)) is not None:
        return stored
    model, peaks = engine.model, dict[str, Tensor]()

    def hear(live: str, rows: Tensor, _: Tensor) -> Tensor:
        peak = rows.abs().amax(0).float().cpu()
        peaks[live] = peak.maximum(peaks.get(live, peak))
        return rows

    parts = model.names.parts.items()
    listening = model.replace(inputs={name: partial(hear, own[0].live.name) for name, own in parts})
    for _, tokens in progress(engine.unseen, "reading peaks"):
        listening.trace(tokens)
    engine.cache.write_tensors(key, peaks)
    return peaks
