"""What a calibrated GGUF file came to: its size, its types, its KL, and how to run it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.rows import Rows
from workbench.checkpoints.tensors import expert_name
from workbench.core import display
from workbench.core.errors import listed, printable
from workbench.models.load import load_within
from workbench.models.scorer import Scorer
from workbench.models.texts import Text
from workbench.weights.job import Job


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
        """How many tensors, weights and bytes each type holds."""
        by_type = self.tensors.sort_values("bits_per_weight").groupby("type", sort=False)
        sums = {"weights": ("weights", "sum"), "bytes": ("bytes", "sum")}
        return by_type.agg(tensors=("name", "size"), **sums).reset_index()

    def _parts(self) -> tuple[str, pd.DataFrame, list[str]]:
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
    job: Job, coded: Mapping[str, Sequence[Rows]], path: Path, texts: Sequence[Text]
) -> pd.DataFrame:
    """The original against itself with the file's `coded` tensors, which serves for any family."""
    rows = []
    if texts:
        sources = job.checkpoint, _Rounded(job.checkpoint, open_checkpoint(path), coded)
        original, changed = load_within(sources, job.memory, job.device)
    for text in texts:
        scorer = Scorer.quick(original, text).against(original)
        protocol = scorer.protocols[0]
        scores = {"text": text.name, **scorer.score(changed)}
        rows.append(scores | {"tokens": protocol.tokens, "protocol": str(protocol)})
    return pd.DataFrame(rows)


class _Rounded(Checkpoint):
    """A checkpoint, with the rows that a GGUF file holds in their place."""

    def __init__(
        self, source: Checkpoint, file: Checkpoint, coded: Mapping[str, Sequence[Rows]]
    ) -> None:
        super().__init__(source.name, source.tensors, source.config, source.aliases)
        self.files, self._source, self._file = source.files, source, file
        self._places: dict[
            str, list[tuple[str, int, Rows]]
        ] = {}  # a tensor, and its first row there
        for name, runs in coded.items():
            for run, start in zip(
                runs, accumulate((len(run.rows) for run in runs), initial=0), strict=False
            ):
                self._places.setdefault(source.matrices[run.matrix].tensor, []).append(
                    (name, start, run)
                )

    @property
    def folder(self) -> Path:
        return self._source.folder

    def _read(self, name: str, expert: int | None) -> Tensor:
        if name not in self._places:
            return (
                self._source.tensor(name) if expert is None else self._source.tensor(name)[expert]
            )
        shape = self.tensors[name].shape
        tensor = self._source.tensor(name).float() if expert is None else torch.empty(shape[1:])
        for stored, start, run in self._places[name]:
            if expert in (None, (info := self.matrices[run.matrix]).expert):
                slot = (info if expert is None else replace(info, expert=None)).view(tensor)
                slot[run.rows] = self._rows_from(stored, start)[: len(run.rows)].div_(run.scale)
        return tensor

    def _rows_from(self, stored: str, start: int) -> Tensor:
        number, row = divmod(start, self._file.tensors[stored].shape[-2])
        matrix = stored if stored in self._file.matrices else expert_name(stored, number)
        if matrix in self._file.matrices:
            return self._file.matrix(matrix)[row:]
        return self._file.tensor(stored).flatten(0, -2)[start:].float()  # GLM stacks it by head
