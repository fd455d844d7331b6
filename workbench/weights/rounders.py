"""A `Rounder` for each matrix of a `.wbk`. Their feedback, which is large, waits in the cache."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import safetensors.torch
import torch

from workbench.checkpoints.tensors import MatrixInfo
from workbench.checkpoints.wbk_layout import Piece
from workbench.core.digest import digest, source_digest
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.calibration.storage import from_triangle, lower_triangle
from workbench.weights.engine import Engine
from workbench.weights.quantize.error_feedback import Feedback
from workbench.weights.quantize.steps import Rounder, common_part, feedback_for, shrinking_blocks
from workbench.weights.settings import Settings

_CODE = source_digest("coding", "weights/quantize", "weights/rounders.py", "weights/svd.py")


class Rounders:
    def __init__(
        self, engine: Engine, matrices: Mapping[str, MatrixInfo], settings: Settings, fitted: bool
    ) -> None:
        self._engine, self._matrices, self._settings = engine, matrices, settings
        self._fitted = fitted
        self._device = None if str(engine.device or "cpu") == "cpu" else engine.device
        self._digest = digest(_CODE, settings, fitted and engine.calibration_digest)
        self._first_reader: dict[str, str] = {}  # of each matrix's inputs, whose feedback it shares
        self.factors: dict[str, Piece] = {}  # of a common part, with no bytes yet for the rest

    def key(self, *parts: object) -> str:
        return self._engine.key("matrices", self._digest, *parts)

    @cached_property
    def outlines(self) -> dict[str, Rounder]:
        """The rounders without their feedback's weights, which is enough to estimate a size."""
        settings, rounders = self._settings, dict(self._calibrated)
        # A matrix with no statistics gets the precision, for its size, that is usual for the rest.
        usual = statistics.median([-rounder.typical for rounder in rounders.values()] or [0])
        for name in progress([name for name in self._matrices if name not in rounders], "reading"):
            step = settings.data_free_token_step if self._matrices[name].is_of_tokens else 1.0
            rounders[name] = Rounder.data_free(self.weight(name), step * 2**usual, settings)
        return rounders

    @property
    def calibrated_weights(self) -> int:
        return sum(math.prod(self._matrices[name].shape) for name in self._calibrated)

    def weight(self, name: str) -> torch.Tensor:
        """Return what is left to round, beside the matrix's `factors`."""
        weight: torch.Tensor = self._engine.source.matrix(name)
        return self.factors[name].add_factors(weight, -1) if name in self.factors else weight

    def whole(self, name: str) -> Rounder:
        rounder = self.outlines[name]
        if name not in self._first_reader or not self._settings.feedback:
            return rounder
        triangle = self._factored(self._first_reader[name])["triangle"]
        weights = from_triangle(triangle, len(rounder.column_steps)).numpy()
        return replace(rounder, feedback=replace(rounder.feedback, weights=weights))

    @cached_property
    def _calibrated(self) -> dict[str, Rounder]:
        settings, rounders, covariance = self._settings, dict[str, Rounder](), None
        if not self._fitted:
            return rounders
        inputs = self._engine.calibration.inputs
        for name in progress([name for name in self._matrices if name in inputs], "preparing"):
            self._engine.allowance.tidy()
            if (stats := inputs[name]).sensitivity is None and not stats.is_empty:
                raise InputError("this calibration was made without sensitivity=True")
            if stats.sensitivity is None or stats.is_empty or not stats.sensitivity.any():
                continue
            if stats.covariance is not covariance:
                covariance, reader, feedback = stats.covariance, name, self._feedback(name)
            self._first_reader[name] = reader
            if (of_tokens := self._matrices[name].is_of_tokens) and settings.low_rank:
                self._factor(name)
            rounders[name] = Rounder.calibrated(
                self.weight(name), stats.sensitivity, feedback, settings, of_tokens=of_tokens
            )
        warn_if_idle([name for name in self._matrices if name not in rounders])
        return rounders

    def _factor(self, name: str) -> None:
        def stored() -> bytes:
            rank, left, right = common_part(self._engine.source.matrix(name)) or (0, b"", b"")
            return bytes([rank]) + len(left).to_bytes(8) + left + right

        data = self._engine.cache.once(self.key("common part", name), stored)
        if rank := data[0]:
            middle = 9 + int.from_bytes(data[1:9])
            self.factors[name] = Piece((b"", data[9:middle], data[middle:]), (rank,))

    def _feedback(self, name: str) -> Feedback:
        if not self._settings.feedback:
            return feedback_for(self._engine.calibration.inputs[name], self._settings)
        stored = self._factored(name)
        order, costs = (stored[part].numpy().copy() for part in ("order", "costs"))
        blocks = shrinking_blocks(len(order), self._settings.block)
        return Feedback(order, blocks, costs, None, self._device)

    def _factored(self, name: str) -> dict[str, torch.Tensor]:
        """Factor a covariance once, here, so that every worker and resumed run rounds alike."""

        def stored() -> bytes:
            made = feedback_for(self._engine.calibration.inputs[name], self._settings, self._device)
            parts = {"order": torch.tensor(made.order), "costs": torch.tensor(made.costs)}
            triangle = lower_triangle(torch.from_numpy(made.weights))
            return safetensors.torch.save(parts | {"triangle": triangle})

        return safetensors.torch.load(self._engine.cache.once(self.key("feedback", name), stored))
