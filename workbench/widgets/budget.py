"""Choose a file size, and see where the bits go and what the model then writes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import models, plots
from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.wbk import weight_count
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.models.evaluation import PROMPTS
from workbench.plots import style
from workbench.plots.budget import draw_sizes_tried, draw_texts
from workbench.weights import wbk
from workbench.widgets.explorer import Explorer, Values

_BITS = (2, 2.5, 3, 4, 5, 6)


@dataclass(frozen=True)
class _Trial:
    tensors: pd.DataFrame
    scores: pd.DataFrame
    model_writes: str


class BudgetExplorer(Explorer):
    """Each new size really writes a `.wbk` file, decodes it and scores it, so it takes a while."""

    def __init__(
        self,
        source: wbk.Encoder | StrPath | Checkpoint,
        *,
        bits: float = 3,
        prompt: str = PROMPTS[0],
    ) -> None:
        self._encoder = source if isinstance(source, wbk.Encoder) else wbk.Encoder(source)
        self._original, self._prompt = models.load_model(self._encoder.checkpoint), prompt
        self._original_writes = self._original.generate(prompt)
        self._trials: dict[float, _Trial] = {}
        if not bits > 0:
            raise InputError(f"bits must be above 0; got {bits}")
        megabytes = weight_count(self._encoder.checkpoint) / 8e6
        sizes = [(f"{each * megabytes:.3g} MB", each) for each in sorted({*_BITS, bits})]
        slider = ipywidgets.SelectionSlider(options=sizes, value=bits, continuous_update=False)
        super().__init__({"size": slider})

    def table(self) -> pd.DataFrame:
        """The scores of every size tried so far."""
        return pd.concat([self._trials[b].scores for b in sorted(self._trials)], ignore_index=True)

    def _trial(self, bits: float) -> _Trial:
        if bits not in self._trials:
            with tempfile.TemporaryDirectory() as scratch:
                file = self._encoder.write(Path(scratch, "model.wbk"), bits=bits)
                model = models.load_model(file)
            result = models.evaluate(model, self._original, windows=2, prompts=())
            scores = result.scores.assign(bytes=file.nbytes, bits_per_weight=file.bits_per_weight)
            self._trials[bits] = _Trial(file.table(), scores, model.generate(self._prompt))
        return self._trials[bits]

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        trial = self._trial(values["size"])
        tensors, curves, foot = style.panels(
            figure, (11, 5.8), "tc;ff", height_ratios=[5, 1], width_ratios=[3, 2]
        )
        size, bits = trial.scores[["bytes", "bits_per_weight"]].iloc[0]
        plots.bits_map(trial.tensors, ax=tensors).set_title(f"{size:,.0f} bytes")
        draw_sizes_tried(curves, self.table(), bits, max(_BITS))
        texts = {"prompt": self._prompt, "original": self._original_writes}
        draw_texts(foot, texts | {"this file": trial.model_writes})
