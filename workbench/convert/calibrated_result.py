"""What a calibrated GGUF file came to: its size, its types, its KL, and how to run it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.open import open_checkpoint
from workbench.convert.contents import Rows
from workbench.core import display
from workbench.core.errors import printable
from workbench.models.load import load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer
from workbench.models.texts import Text

_WINDOWS, _MOST_NAMED = 2, 8


@dataclass(frozen=True, eq=False, repr=False)
class CalibratedGguf:
    """`tensors` and `scores` have a row for each tensor and text. No token reached the `idle`."""

    path: Path
    nbytes: int
    weights: int
    tensors: pd.DataFrame
    scores: pd.DataFrame
    idle: tuple[str, ...]
    chats: bool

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
        """How many tensors, weights and bytes each type holds."""
        by_type = self.tensors.sort_values("bits_per_weight").groupby("type", sort=False)
        sums = {"weights": ("weights", "sum"), "bytes": ("bytes", "sum")}
        return by_type.agg(tensors=("name", "size"), **sums).reset_index()

    def _parts(self) -> tuple[str, pd.DataFrame, list[str]]:
        title = (
            f"{self.path.name}: {self.weights:,} weights in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight"
        )
        types = self.types().map(lambda cell: cell if isinstance(cell, str) else f"{cell:,}")
        lines = [
            f"KL on held-out {row['text']}: {row['kl']:.3g} ± {row['kl_se']:.1g} nats; the same "
            f"top token at {row['top1_agreement']:.0%} of {row['tokens']:,} places"
            for row in self.scores.to_dict("records")
        ]
        if self.idle:
            more = len(self.idle) - _MOST_NAMED
            names = ", ".join(self.idle[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
            lines.append(f"No calibration token reached {names}")
        return title, types, lines

    def __repr__(self) -> str:
        title, types, lines = self._parts()
        closing = map(printable, [*lines, f"Run it: {self.command}"])
        return "\n".join([printable(title), "", types.to_string(index=False), "", *closing])

    def _repr_html_(self) -> str:
        title, types, lines = self._parts()
        closing = map(display.paragraph, [*lines, f"Run it: {self.command}"])
        return "".join([display.paragraph(title), display.table(types), *closing])


def held_out_scores(
    checkpoint: Checkpoint,
    coded: Mapping[str, Sequence[Rows]],
    path: Path,
    texts: Sequence[Text],
    device: str | torch.device | None,
) -> pd.DataFrame:
    """The original against itself with the file's `coded` tensors, which serves for any family."""
    rows = []
    if texts:
        original = load_model(checkpoint).on(device)
        changed = _with_tensors(original, open_checkpoint(path), coded)
    for text in texts:
        scorer = Scorer.on(original, [text], None, _WINDOWS).against(original)
        protocol = scorer.protocols[0]
        scores = {"text": text.name, **scorer.score(changed)}
        rows.append(scores | {"tokens": protocol.tokens, "protocol": str(protocol)})
    return pd.DataFrame(rows)


def _with_tensors(model: Model, file: Checkpoint, coded: Mapping[str, Sequence[Rows]]) -> Model:
    for _, names in groupby(coded, lambda name: layer_and_role(name)[0]):
        matrices: dict[str, Tensor] = {}
        for name in names:
            pieces = file.tensor(name).flatten(0, -2).split([len(run.rows) for run in coded[name]])
            for run, values in zip(coded[name], pieces, strict=True):
                if run.matrix in model.matrices:  # it leaves out draft layers
                    if run.matrix not in matrices:
                        matrices[run.matrix] = model.matrix(run.matrix)
                    matrices[run.matrix][run.rows] = values / run.scale
        model = model.with_matrices(matrices)
    return model
