"""A `Rounder` for each matrix of a job. Their feedback, which is large, waits on the shelf."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch

from workbench.checkpoints.tensors import MatrixInfo
from workbench.checkpoints.wbk_layout import Piece
from workbench.core import memory
from workbench.core.errors import InputError, warn
from workbench.core.progress import progress
from workbench.models.transformers_loading import NotCausalError
from workbench.weights.calibration.stats import InputStats, warn_if_idle
from workbench.weights.calibration.storage import from_triangle, lower_triangle
from workbench.weights.job import Job
from workbench.weights.quantize.error_feedback import Feedback
from workbench.weights.quantize.low_rank_term import common_part
from workbench.weights.quantize.steps import Rounder, feedback_for, shrinking_blocks


class Rounders:
    def __init__(self, job: Job, matrices: Mapping[str, MatrixInfo]) -> None:
        self._job, self._matrices = job, matrices
        self._device = None if job.device.type == "cpu" else job.device
        self._feedback_keys: dict[str, str] = {}
        self.factors: dict[str, Piece] = {}  # of a common part, with no bytes yet for the rest

    @cached_property
    def outlines(self) -> dict[str, Rounder]:
        """Without their feedback's weights: enough to estimate a size. The first use calibrates."""
        job, rounders = self._job, dict(self._calibrated)
        # A matrix with no statistics gets the precision, for its size, that is usual for the rest.
        usual = statistics.median([-rounder.typical for rounder in rounders.values()] or [0])
        for name in progress([name for name in self._matrices if name not in rounders], "reading"):
            step = job.settings.data_free_token_step if self._matrices[name].is_of_tokens else 1.0
            rounders[name] = Rounder.data_free(
                job.checkpoint.matrix(name), step * 2**usual, job.settings
            )
        return rounders

    @property
    def calibrated_weights(self) -> int:
        return sum(math.prod(self._matrices[name].shape) for name in self._calibrated)

    def weight(self, name: str) -> torch.Tensor:
        """What is left to round, beside its `factors`."""
        weight = self._job.checkpoint.matrix(name)
        return self.factors[name].add_factors(weight, -1) if name in self.factors else weight

    def whole(self, name: str) -> Rounder:
        rounder = self.outlines[name]
        if name not in self._feedback_keys:
            return rounder
        triangle = self._job.shelf.get(f"weights of {self._feedback_keys[name]}")["triangle"]
        weights = from_triangle(triangle, len(rounder.column_steps)).numpy()
        return replace(rounder, feedback=replace(rounder.feedback, weights=weights))

    @cached_property
    def _calibrated(self) -> dict[str, Rounder]:
        job, rounders, covariance = self._job, dict[str, Rounder](), None
        if job.data_free:
            return rounders
        try:
            inputs = job.calibration.inputs
        except NotCausalError as error:
            if job.given is not None:
                raise
            warn(f"{error}; coding it data-free, which costs one or two bits per weight")
            return rounders
        for name in progress([name for name in self._matrices if name in inputs], "preparing"):
            memory.trim(memory.SLACK)
            if (stats := inputs[name]).sensitivity is None and not stats.is_empty:
                raise InputError("this calibration was made without sensitivity=True")
            if stats.sensitivity is None or stats.is_empty or not stats.sensitivity.any():
                continue
            if stats.covariance is not covariance:
                covariance, key = stats.covariance, f"feedback for {name}"
                feedback = self._feedback(key, stats)
            if job.settings.feedback:
                self._feedback_keys[name] = key
            if (of_tokens := self._matrices[name].is_of_tokens) and job.settings.low_rank:
                self._factor(name)
            rounders[name] = Rounder.calibrated(
                self.weight(name), stats.sensitivity, feedback, job.settings, of_tokens=of_tokens
            )
        warn_if_idle([name for name in self._matrices if name not in rounders])
        return rounders

    def _factor(self, name: str) -> None:
        shelf, keys = self._job.shelf, [f"{part} of {name}" for part in ("left", "right", "rank")]
        if keys[-1] not in shelf:
            rank, *sides = common_part(self._job.checkpoint.matrix(name)) or (0, b"", b"")
            for key, data in zip(keys, (*sides, bytes([rank])), strict=True):
                shelf.write(key, data)
        left, right, (rank,) = map(shelf.read, keys)
        if rank:
            self.factors[name] = Piece((b"", left, right), (rank,))

    def _feedback(self, key: str, stats: InputStats) -> Feedback:
        """Factored once, here, so that every worker and every resumed run rounds alike."""
        shelf, settings = self._job.shelf, self._job.settings
        if not settings.feedback:
            return feedback_for(stats, settings)
        if key not in shelf:
            made = feedback_for(stats, settings, self._device)
            shelf.put(
                f"weights of {key}", {"triangle": lower_triangle(torch.from_numpy(made.weights))}
            )
            shelf.put(key, {"order": torch.tensor(made.order), "costs": torch.tensor(made.costs)})
        order, costs = (shelf.get(key)[part].numpy() for part in ("order", "costs"))
        return Feedback(
            order, shrinking_blocks(len(order), settings.block), costs, None, self._device
        )
