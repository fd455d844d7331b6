"""What a calibrated GGUF file came to: its size, its types, its KL, and how to run it."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from workbench.core import display
from workbench.core.errors import listed


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedGguf(display.Result):
    """`tensors` and `scores` have a row for each tensor and text. No token reached the `idle`."""

    path: Path
    nbytes: int
    weights: int
    tensors: pd.DataFrame
    scores: pd.DataFrame
    idle: tuple[str, ...]
    chats: bool
    calibrated: int
    calibrated_on: str

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    @property
    def predicted_kl(self) -> float:
        return float(self.tensors["predicted_kl"].sum())

    @property
    def command(self) -> str:
        """The line that runs it in llama.cpp."""
        if self.chats:
            return shlex.join(["llama-cli", "-m", str(self.path)])
        return shlex.join(["llama-completion", "-m", str(self.path), "-n", "64", "-p", "Once"])

    def types(self) -> pd.DataFrame:
        """Return how many tensors, weights and bytes each type holds."""
        by_type = self.tensors.sort_values("bits_per_weight").groupby("type", sort=False)
        sums = {"weights": ("weights", "sum"), "bytes": ("bytes", "sum")}
        return by_type.agg(tensors=("name", "size"), **sums).reset_index()

    def _parts(self) -> list[display.Part]:
        title = (
            f"{self.path.name}: {self.weights:,} weights in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight"
        ) + display.calibrated_share(self.calibrated, self.weights, self.calibrated_on)
        types = self.types().map(lambda cell: cell if isinstance(cell, str) else f"{cell:,}")
        lines = [
            f"KL on held-out {row['text']}: {row['kl']:.3g} ± {row['kl_se']:.1g} nats; the same "
            f"top token at {row['top1_agreement']:.0%} of {row['tokens']:,} places"
            for row in self.scores.to_dict("records")
        ]
        if self.idle:
            lines.append(f"No calibration token reached {listed(self.idle)}")
        return [title, types, *lines, f"Run it: {self.command}"]
