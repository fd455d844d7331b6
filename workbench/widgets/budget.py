"""Choose a file size, see where the bits go and what the model then writes, and keep the file."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from workbench import models
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.wbk import weight_count
from workbench.core.arguments import checked
from workbench.core.errors import check_positive
from workbench.core.files import StrPath
from workbench.core.sizes import Size, parse_size
from workbench.plots.files import bits_panel
from workbench.plots.scene import Axis, Field, LayerGrid, Panel, Scale, Scene
from workbench.weights import wbk
from workbench.weights.engine import Engine
from workbench.widgets.explorer import Values
from workbench.widgets.sizes import SizeExplorer
from workbench.widgets.view import Caption

_BITS = (2, 2.5, 3, 4, 5, 6)


@dataclass(frozen=True)
class _Trial:
    file: wbk.WbkFile
    scores: pd.DataFrame
    model_writes: str


class BudgetExplorer(SizeExplorer):
    """Writes, decodes and scores a `.wbk` file at each size chosen, which takes a while.

    It opens at `size` bytes, or else at `bits` per weight. No file is larger than its label says.
    Given a `path`, the file of the size on show is always at `.path`: there or, if another file
    is, beside it under a number. `keep` saves it anywhere.
    """

    _ending = ".wbk"

    @checked
    def __init__(
        self,
        source: wbk.Encoder | Engine | StrPath | Checkpoint,
        *,
        bits: float = 3,
        prompt: str = "The sun rises in the east and",
        size: Size | None = None,
        path: StrPath | None = None,
    ) -> None:
        check_positive("bits", bits)
        size = None if size is None else parse_size(size)
        self._encoder = source if isinstance(source, wbk.Encoder) else wbk.Encoder(source)
        self._original, self._prompt = models.load_model(self._encoder.checkpoint), prompt
        self._original_writes = self._original.generate(prompt)
        self._trials: dict[float, _Trial] = {}
        self._weights = weight_count(self._encoder.checkpoint)
        self._sizes = {each: _rounded_down(each * self._weights / 8) for each in (*_BITS, bits)}
        bits = bits if size is None else self._add_size(size)
        slider = ipywidgets.SelectionSlider(
            options=self._options(), value=bits, continuous_update=False
        )
        typed = ipywidgets.FloatText(None, description="or MB", layout={"width": "180px"})
        typed.value = self._sizes[bits] / 1e6
        typed.observe(self._typed, "value")
        self._typed_size = typed
        super().__init__(self._encoder.engine, slider, path, beside=[typed])

    def table(self) -> pd.DataFrame:
        """The scores of every size tried so far, and then each tensor's bits per weight."""
        with self._lock:
            self._trial(self.controls["size"].value)
            trials = [self._trials[bits] for bits in sorted(self._trials)]
        bits = [_rounded(trial).set_index("name")["bits_per_weight"] for trial in trials]
        rows = [
            t.scores.join(b.to_frame().T, how="cross") for t, b in zip(trials, bits, strict=True)
        ]
        return pd.concat(rows, ignore_index=True)

    def keep(self, path: StrPath) -> wbk.WbkFile:
        """Save the file of the chosen size."""
        self._keep(path)
        return wbk.read(path)

    def _made(self, bits: float) -> Path:
        return self._trial(bits).file.path

    def _inputs(self) -> list[Any]:
        return [*super()._inputs(), self._typed_size]

    def _options(self) -> list[tuple[str, float]]:
        return [(f"{size / 1e6:.10g} MB", bits) for bits, size in sorted(self._sizes.items())]

    def _add_size(self, size: int) -> float:
        bits = next(
            (b for b, known in self._sizes.items() if known == size), 8 * size / self._weights
        )
        self._sizes[bits] = size
        return bits

    def _typed(self, change: Any) -> None:
        size, slider = max(round(change.new * 1e6), 0), self.controls["size"]
        if size != self._sizes[slider.value]:
            bits = self._add_size(size)
            slider.unobserve(self._moved, "value")  # new options select the first of them
            slider.options = self._options()
            slider.value = bits
            slider.observe(self._moved, "value")
            self._moved(change)

    def _fit_controls(self, values: Values) -> None:
        self._typed_size.value = self._sizes[values["size"]] / 1e6

    def _trial(self, bits: float) -> _Trial:
        if bits not in self._trials:
            size = self._sizes[bits]
            file = self._encoder.write(Path(self._scratch.name, f"{size}.wbk"), size=size)
            model = models.load_model(file)
            result = models.evaluate(model, self._original, windows=2, prompts=())
            scores = result.scores.assign(bytes=file.nbytes, bits_per_weight=file.bits_per_weight)
            self._trials[bits] = _Trial(file, scores, model.generate(self._prompt))
        return self._trials[bits]

    def _caption(self, values: Values) -> Caption:
        trial, limit = self._trial(values["size"]), self._sizes[values["size"]]
        kls = ", ".join(f"{kl:.3g} on {text}" for text, kl in trial.scores[["text", "kl"]].values)
        return Caption(
            f"{trial.file.nbytes:,} bytes",
            f"of the {limit:,} allowed, or {trial.file.bits_per_weight:.2f} bits per weight. "
            f"The KL from the original, in nats per token, is {kls}.",
        )

    def _view(self, values: Values) -> Scene:
        trial = self._trial(values["size"])
        panel = bits_panel(grid := LayerGrid(_rounded(trial)))
        fields = [*panel.fields, Field("tensor", grid.texts("name"))]
        fields += [Field(column, grid.read(column), 0) for column in ("bytes", "weights")]
        tensors = replace(panel, title="Bits per weight, as written", fields=fields)
        texts = {"prompt": self._prompt, "original": self._original_writes}
        notes = {name: repr(t) for name, t in (texts | {"this file": trial.model_writes}).items()}
        return Scene([tensors, self._sizes_tried(values["size"])], notes=notes, layout=[[0, 1]])

    def _sizes_tried(self, chosen: float) -> Panel:
        tried = sorted(self._trials)
        scores = [self._trials[bits].scores for bits in tried]
        kl, same = (np.stack([s[name] for s in scores], 1) for name in ("kl", "top1_agreement"))
        shown = np.broadcast_to(np.where(np.equal(tried, chosen), "on show", ""), kl.shape)
        return Panel(
            "KL of the sizes tried so far (nats per token)",
            Axis("", list(scores[0]["text"])),
            Axis("MB", [f"{self._sizes[bits] / 1e6:.10g}" for bits in tried]),
            [
                Field("KL", kl, 4, written=True, unit="nats per token"),
                Field("same top token", same),
                Field("size", shown, mark=0),
            ],
            Scale.ink(float(kl.max()), power=0.5),
            marks="this size",
        )


def _rounded(trial: _Trial) -> pd.DataFrame:
    return trial.file.table().query("coding == 'rounded'")


def _rounded_down(size: float) -> int:
    """Round down to three digits, so that a short label is the true limit.

    >>> _rounded_down(1_400_451.5)
    1400000
    """
    step: int = 10 ** max(len(str(math.floor(size))) - 3, 0)
    return math.floor(size) // step * step
