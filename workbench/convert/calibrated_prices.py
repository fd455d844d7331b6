"""What each GGUF tensor would add to the KL in each type, from a sample of its rows."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Rows
from workbench.coding.ggml_formats import FORMATS
from workbench.convert.contents import GgufContents
from workbench.core.errors import InputError
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats, drawn
from workbench.weights.job import Job
from workbench.weights.quantize.ggml import group_feedback, round_rows

_SAMPLED_ROWS, _SAMPLED_EXPERTS = 64, 4
_POOLED_TOKENS = 1.0  # for each input: how many of an expert's own tokens its layer's count as


@dataclass(frozen=True, eq=False)
class Parts:
    """The weights and statistics of a GGUF tensor, a matrix or an expert at a time."""

    checkpoint: Checkpoint
    contents: GgufContents
    calibration: Calibration

    def weight(self, part: Rows) -> Tensor:
        return self.checkpoint.rows(part.matrix, part.rows).mul_(part.scale)

    def measured(self, part: Rows) -> InputStats | None:
        """None if no token reached it."""
        stats = self.calibration.inputs.get(part.matrix)
        if stats is None or stats.is_empty:
            return None
        if stats.sensitivity is None:
            raise InputError("this calibration was made without sensitivity=True")
        return InputStats(
            stats.covariance, stats.tokens, stats.sensitivity[part.rows] / part.scale**2
        )

    def inputs(self, name: str, part: Rows) -> InputStats | None:
        """An expert's few tokens are eked out with those of its layer, which its router saw."""
        own, (layer, _, role) = self.measured(part), name.rpartition(".ffn_")
        router = f"{layer}.ffn_gate_inp.weight"
        if not role.startswith(("gate_exps", "up_exps")) or router not in self.contents.tensors:
            return own
        pooled = self.measured(self.contents.rows(router)[0])
        if pooled is None or own is None:
            return own or pooled
        tokens = own.tokens + round(_POOLED_TOKENS * len(own.covariance))
        covariance = pooled.covariance.lerp(own.covariance, own.tokens / tokens)
        return InputStats(covariance, tokens, own.sensitivity)


def predicted_kl(
    parts: Parts, choices: Mapping[str, Sequence[str]], job: Job, executor: Executor | None
) -> dict[str, dict[str, float]]:
    """For each tensor, the KL in each of its `choices`: ½·Σ sensitivity·δ·H·δ over its rows."""

    def arguments(name: str) -> tuple[Any, ...]:
        return list(_samples(parts, name)), choices[name]

    jobs = {
        f"prices of {name} as {types}": partial(arguments, name) for name, types in choices.items()
    }
    job.shelve(_price, jobs, "preparing", executor)
    results = (json.loads(job.shelf.read(key)) for key in jobs)
    found = {name: prices for name, prices in zip(choices, results, strict=True) if prices}

    def at_error(name: str, type: str) -> float:
        """A bit more for each weight quarters the squared error."""
        bits = FORMATS[type].bits if type in FORMATS else math.inf
        return math.prod(parts.contents.tensors[name].shape) * math.pow(4, -bits)

    # A tensor that the text never moved is taken to matter as much as is usual for its size.
    known = [
        kl / at_error(name, type)
        for name, prices in found.items()
        for type, kl in prices.items()
        if type in FORMATS
    ]
    usual = statistics.median(known or [1.0])
    return {
        name: found.get(name) or {type: usual * at_error(name, type) for type in types}
        for name, types in choices.items()
    }


def _samples(parts: Parts, name: str) -> Iterator[tuple[Tensor, Tensor, InputStats]]:
    """Rows drawn by how much they matter, and the sensitivities that make them stand for all."""
    runs = parts.contents.rows(name)
    stakes = torch.tensor([_stake(parts.measured(run)) for run in runs])
    for number, stands_for in zip(*drawn(stakes, _SAMPLED_EXPERTS), strict=True):
        weight, inputs = parts.weight(runs[number]), parts.inputs(name, runs[number])
        assert inputs is not None and inputs.sensitivity is not None
        count = max(_SAMPLED_ROWS, len(weight) // 256)
        rows, times = drawn(inputs.sensitivity * weight.norm(dim=1).square(), count)
        if len(rows):
            yield weight[rows], inputs.sensitivity[rows] * times * stands_for, inputs


def _stake(stats: InputStats | None) -> float:
    if stats is None or stats.sensitivity is None:
        return 0.0
    return float(stats.sensitivity.sum()) * float(stats.covariance.trace())


def _price(samples: Sequence[tuple[Tensor, Tensor, InputStats]], types: Sequence[str]) -> bytes:
    prices = dict.fromkeys(types, 0.0) if samples else {}
    formats = [FORMATS[type] for type in types if type in FORMATS]
    for weight, sensitivity, inputs in samples:
        variance = float(inputs.covariance.diagonal().mean())
        for group in {format.group for format in formats}:
            feedback = group_feedback(weight, inputs, group)
            for format in (format for format in formats if format.group == group):
                costs = round_rows(weight, feedback, format)[1]
                prices[format.name] += variance * float(costs @ sensitivity.double()) / 2
    return json.dumps(prices).encode()
