"""What compressing a model takes in memory, disk and time, from its shapes and a short probe."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.core import display
from workbench.core.memory import gigabytes
from workbench.models import stages
from workbench.models.paging import fastest_float32, running_bytes
from workbench.models.texts import DEFAULT_WINDOW
from workbench.weights.calibration.layerwise import expert_of, routed_share
from workbench.weights.quantize.steps import Rounder

_CODING_BYTES = 13  # for each weight of the matrix in hand
_CODING_WORKSPACE = 300_000_000
# Measured times over those of the bare products and of one plain coding.
_CALIBRATING, _CODING = 1.5, 1.5


@dataclass(frozen=True, repr=False)
class Needs:
    """All but `seconds` are bytes: the expected peak, the least that would do, and so on."""

    memory: int
    least_memory: int
    disk: int
    download: int
    seconds: float

    def __repr__(self) -> str:
        minutes = self.seconds / 60
        duration = f"{minutes / 60:,.1f} hours" if minutes > 90 else f"{minutes:.1f} minutes"
        return (
            f"about {duration}, {gigabytes(self.memory)} of memory (at least "
            f"{gigabytes(self.least_memory)}), {gigabytes(self.disk)} of disk for work in "
            f"progress, and {gigabytes(self.download)} to download"
        )

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self))


class Workload:
    """A model's matrices, calibrated on `tokens`."""

    def __init__(self, catalog: Catalog, tokens: int, *, factors: bool) -> None:
        self._factors = factors  # whether it is coded with covariances, measured now or before
        self._catalog, self._tokens = catalog, tokens
        self._matrices = list(catalog.matrices.values())
        layers: dict[int, list[MatrixInfo]] = defaultdict(list)
        for info in self._matrices:
            if (number := layer_and_role(info.name)[0]) is not None:
                layers[number].append(info)
        self._layer = max(layers.values(), key=_weights, default=self._matrices)
        self._per_stage = (
            min(len(layers), stages.STAGE_WEIGHTS // max(_weights(self._layer), 1)) or 1
        )
        self._stages = math.ceil(len(layers) / self._per_stage)
        self._widest = max(info.shape[1] for info in self._matrices)
        self._routed = routed_share(catalog)

    def _per_token(self, infos: Iterable[MatrixInfo], cost: Callable[[int, int], float]) -> float:
        return sum(cost(*i.shape) * (1 if expert_of(i) is None else self._routed) for i in infos)

    def calibrating_bytes(self, *, whole: bool = False) -> int:
        """The least for a stage, or for the `whole` model as one."""
        infos, count = (self._matrices, 1) if whole else (self._layer, self._per_stage)
        covariances = 4 * sum(i.shape[1] ** 2 for i in infos if not expert_of(i))
        # Each product's input and output are kept, with their gradients and what lies between.
        activations = 14 * DEFAULT_WINDOW * self._per_token(infos, lambda a, b: a + b)
        stage = count * (covariances + activations) + 8 * self._widest**2
        return int(stage + running_bytes(self._catalog, logits=3))

    @property
    def job_bytes(self) -> int:
        """The largest matrix with its feedback."""
        return max(4 * b * (a + b * self._factors) for a, b in (i.shape for i in self._matrices))

    @property
    def coding_bytes(self) -> int:
        shapes = (info.shape for info in self._matrices)
        coding = max(_CODING_BYTES * a * b + 8 * b * b * self._factors for a, b in shapes)
        return coding + min(_CODING_WORKSPACE, 4 * coding)

    @property
    def least_bytes(self) -> int:
        return max(
            self.coding_bytes,
            18 * self._widest**2 * self._factors,
            self.calibrating_bytes() if self._tokens else 0,
        )

    def useful_bytes(self) -> int:
        """With room to keep a stage's weights."""
        if not self._tokens:
            return self.least_bytes
        experts = 4 * self._per_stage * sum(i.shape[1] ** 2 for i in self._layer if expert_of(i))
        kept = max(
            _weights(self._layer) * self._per_stage, *(_weights([i]) for i in self._matrices)
        )
        return max(self.least_bytes, self.calibrating_bytes() + max(4 * kept, experts))

    def disk_bytes(self, output: int) -> int:
        """States, then covariances and their factors as triangles, then coded matrices twice."""
        width = self._catalog.size("hidden_size", "n_embd", "d_model") or self._widest
        states = 4 * self._tokens * width * (self._stages + 1) * (self._stages > 1)
        return max(states, self._covariance_values() * 4 * self._factors + 2 * output) + output

    def _covariance_values(self) -> int:
        """Key, value and up read what their neighbours do."""
        shared = ("k_proj", "v_proj", "up_proj", "w3", "attn_k", "attn_v", "ffn_up")
        own = (i for i in self._matrices if not any(f".{part}" in i.name for part in shared))
        return sum(info.shape[1] ** 2 for info in own)

    def seconds(self) -> dict[str, float]:
        """By the names of their progress loops."""
        flop, coding, copying = _probe()
        used = [
            i
            for i in self._matrices
            if i.kind != "embedding" or i.name in self._catalog.aliases.values()
        ]
        forward = self._per_token(used, lambda a, b: 2 * a * b) * flop
        sums = self._per_token(used, lambda _, b: 0.7 * b * b) * flop
        feedback = sum(a * b * b for a, b in (i.shape for i in self._matrices)) * flop
        factoring = sum(
            b**3 / 3 * flop + 30 * b * b * copying for _, b in (i.shape for i in self._matrices)
        )
        return {
            "reading ahead": _CALIBRATING * self._tokens * forward * (self._stages > 1),
            "calibrating": _CALIBRATING * self._tokens * (2 * forward + sums),
            "preparing": factoring * self._factors,
            "coding": _CODING * (_weights(self._matrices) * coding + feedback * self._factors),
        }


def _weights(infos: Iterable[MatrixInfo]) -> int:
    return sum(math.prod(info.shape) for info in infos)


def _probe() -> tuple[float, float, float]:
    """Seconds for one operation of a product, to code one weight, and to read one."""

    def timed(work: Callable[[], object], rounds: int) -> float:
        started = time.perf_counter()
        for _ in range(rounds):
            work()
        return (time.perf_counter() - started) / rounds

    values = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    rounder, stored = Rounder.data_free(values[:, :512]), values.bfloat16()
    rounder.encode(values[:, :512], -2)  # the first call loads compiled code
    with fastest_float32():
        product = min(timed(lambda: values @ values, 4) for _ in range(2))
    return (
        product / (2 * 1024**3),
        timed(lambda: rounder.encode(values[:, :512], -2), 1) / (1024 * 512),
        timed(lambda: stored.clone().float(), 20) / 1024**2 * 3,  # fresh pages cost more
    )
