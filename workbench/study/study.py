"""A model, its texts and a folder that keeps all the work done on them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import cached_property
from types import EllipsisType
from typing import Any

import pandas as pd
import torch

from workbench import convert
from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.cache import DiskCache, check_cache_folder
from workbench.core.errors import InputError, check_count, warn
from workbench.core.files import StrPath, as_path
from workbench.core.memory import gigabytes
from workbench.core.sizes import Size, parse_size
from workbench.models.evaluation import Evaluation
from workbench.models.load import ModelSource
from workbench.models.model import Model
from workbench.models.scorer import Protocol
from workbench.models.texts import Texts, as_texts
from workbench.study import record
from workbench.weights import wbk
from workbench.weights.calibration.calibrate import Calibration, check_unseen
from workbench.weights.calibration.windows import BLEND
from workbench.weights.codecs.codec import Codec
from workbench.weights.engine import Engine, hash_parameters
from workbench.weights.lab.allocate import Candidates, budget_of
from workbench.weights.lab.coded import MatrixCoder
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.measure import Measurement, tabulate
from workbench.weights.lab.plan import Plan
from workbench.weights.lab.predict import Prediction, checked_prediction
from workbench.weights.lab.recipe import Lines, Recipe, Treatment, as_treatment, as_treatments


class Study(Engine, display.Result):
    """Predicts, measures and allocates recipes for one model, and never does the same work twice.

    `calibration` is text for codecs to fit to, or a `Calibration`; `blend`, `tokens` and `seed` are
    as for `compress`. Recipes are scored on `windows` windows of each `text`. The process stays
    within `memory`, and the folder within `disk`: by default 10 GB, or what calibrating needs.
    """

    def __init__(
        self,
        model: ModelSource,
        folder: StrPath,
        calibration: Texts | Calibration | None = None,
        text: Texts | None = None,
        windows: int | None = 4,
        memory: Size | None = None,
        seed: int = 0,
        *,
        window: int | None = None,
        blend: float = BLEND,
        tokens: int | None = None,
        disk: Size | None = None,
        device: str | torch.device | None = None,
        executor: Executor | None = None,
    ) -> None:
        if windows is not None:
            check_count("windows", windows)
        self.folder = as_path(folder).absolute()
        limit = None if disk is None else parse_size(disk, "disk")
        earlier = record.read(self.folder) if (self.folder / record.NAME).exists() else None
        if not earlier:
            check_cache_folder(self.folder)
        self.text, self.window, self.windows = as_texts(text, "evaluation"), window, windows
        reading: dict[str, Any] = {"blend": blend, "tokens": tokens, "seed": seed}
        running: dict[str, Any] = {"memory": memory, "device": device, "executor": executor}
        cache = DiskCache(self.folder, limit)
        super().__init__(model, cache, calibration=calibration, **reading, **running)
        check_unseen(self.seen, self.text)
        if earlier and earlier["model"]["sha256"] != self.weights_sha256:
            raise InputError(
                f"{folder}: is a study of {earlier['model']['name']}, whose weights were not those "
                f"of {self.source.name}; choose another folder"
            )
        self._state = self._state_of_weights() if self.files else self.weights_sha256
        settings = {"windows": windows, "window": window, "disk": limit, **reading}
        record.write(self, model, self.text, settings | {"memory": memory and parse_size(memory)})
        if limit is not None:
            cache.shrink(limit)

    @classmethod
    def open(cls, folder: StrPath, model: ModelSource | None = None, **changes: Any) -> "Study":
        """Open a study as it was last set up, but for any `changes`. Give a `model` that moved."""
        known = changes if model is None else changes | {"model": model}
        return cls(folder=folder, **record.arguments(as_path(folder).absolute(), known))

    def predict(self, recipe: Treatment, select: Patterns | None = None) -> Prediction:
        """Estimate a recipe's size and KL, as `weights.predict` does."""
        self._check_unchanged()
        return checked_prediction(self.costs, recipe, select)

    def allocate(
        self,
        codecs: Codec | Iterable[Codec],
        size: Size | None = None,
        *,
        bits: float | None = None,
        fixed: Lines = (),
        select: Patterns | None = None,
    ) -> Recipe:
        """Return the recipe with the least predicted KL in a size, as `weights.allocate` does."""
        self._check_unchanged()
        budget = budget_of(self.source, size, bits)
        return Candidates.of(self.costs, codecs, Recipe(fixed), select, budget).within(budget)

    def measure(
        self,
        *recipes: Treatment | Iterable[Treatment],
        select: Patterns | None = None,
        text: Texts | None = None,
        window: int | None = None,
        windows: int | EllipsisType | None = ...,
        baseline: Treatment | None = None,
    ) -> pd.DataFrame:
        """Return a row for each recipe or codec, and text: `model_bytes`, `kl`, `kl_se` and more.

        `text`, `window` and `windows` are the study's unless they are given. A `baseline` adds
        each row's paired differences from it, as in `weights.compare`.
        """
        listed = [each for given in recipes or [()] for each in as_treatments(given)]
        if (base := None if baseline is None else as_treatment(baseline)) is not None:
            listed.append(base)
        return tabulate(self._measurements(listed, select, text, window, windows), base)

    def evaluate(
        self, recipe: Treatment, select: Patterns | None = None, **protocol: Any
    ) -> Evaluation:
        """Measure one recipe, with each token's scores: `a.minus(b)` pairs two results."""
        (found,) = self._measurements(listed := as_treatments([recipe]), select, **protocol)
        return Evaluation(
            f"{self.source.name} with {listed[0].label}",
            self.source.name,
            pd.DataFrame(each.row for each in found).loc[:, "text":"top1_agreement"],
            tuple(Protocol(**each.protocol) for each in found),
            pd.DataFrame(),
            per_token=tuple(each.per_token for each in found),
        )

    def _measurements(
        self,
        recipes: Sequence[Codec | Recipe],
        select: Patterns | None,
        text: Texts | None = None,
        window: int | None = None,
        windows: int | EllipsisType | None = ...,
    ) -> list[list[Measurement]]:
        texts = self.text if text is None else as_texts(text, "evaluation")
        check_unseen(self.seen, texts)
        window = self.window if window is None else window
        windows = self.windows if isinstance(windows, EllipsisType) else windows
        self._check_unchanged()
        plans = [Plan.of(self, recipe, select) for recipe in recipes]
        return self.costs.runner.measure(plans, texts, window, windows)

    def apply(self, recipe: Treatment, select: Patterns | None = None) -> Model:
        """Return the model under a recipe, to look inside or to generate with.

        Its matrices stay coded in the folder, and are decoded as they are needed.
        """
        self._check_unchanged()
        plan, coder = Plan.of(self, treatment := as_treatment(recipe), select), MatrixCoder(self)
        coder.encode([plan.weights])
        used = {name: codec for name, codec in plan.weights.items() if name in self.model.matrices}
        model = plan.rounding(self.model.with_lazy(coder.lazily(used)))
        model.name = f"{model.name} with {treatment.label}"
        return model

    def write(
        self, path: StrPath, size: Size | None = None, *, bits: float | None = None, **gguf: Any
    ) -> convert.CalibratedGguf | wbk.WbkFile:
        """Write a .gguf or a .wbk within `size` bytes or `bits` per weight.

        A .gguf also takes `recipe`, `type`, `like`, `template` and `score`, as `compress` does.
        """
        self._check_unchanged()
        if (suffix := as_path(path).suffix.lower()) == ".gguf":
            encoder = convert.Encoder(self, template=gguf.pop("template", None))
            return encoder.write(path, size=size, bits=bits, **gguf)
        if suffix != ".wbk":
            raise InputError(f"{path}: the output's name must end in .gguf or .wbk")
        if gguf:
            raise InputError(f"a .wbk has its own codec, so it takes size or bits, not {min(gguf)}")
        return wbk.Encoder(self).write(path, size=size, bits=bits)

    def table(self) -> pd.DataFrame:
        """Return all that was measured, in any kernel, oldest first, with its time and versions."""
        keys = [key for key in self.cache.entries("results") if not key.endswith(".partial")]
        found = [Measurement.from_bytes(data) for data in map(self.cache.read, keys) if data]
        if len(found) < len(keys):
            warn(f"{len(keys) - len(found)} results were damaged; measuring makes them again")
        found.sort(key=lambda each: each.origin["time"])
        return pd.DataFrame(each.row | each.origin for each in found)

    @cached_property
    def costs(self) -> Costs:
        return Costs(self)

    @property
    def nbytes(self) -> int:
        """The size of its folder."""
        return sum(self.cache.sizes().values()) + (self.folder / record.NAME).stat().st_size

    def _state_of_weights(self) -> object:
        if not self.files:
            return hash_parameters(self.source)
        return [(file.stat().st_size, file.stat().st_mtime_ns) for file in self.files]

    def _check_unchanged(self) -> None:
        if self._state_of_weights() != self._state:
            raise InputError(f"{self.source.name}: its weights have changed; start another study")

    def _parts(self) -> list[display.Part]:
        kept = [f"{kind} {gigabytes(n)}" for kind, n in self.cache.sizes().items() if n >= 5e5]
        return [
            f"A study of {self.source.name} in {self.folder.name}, with "
            f"{len(self.cache.entries('results'))} results",
            f"It takes {gigabytes(self.nbytes)} of at most {gigabytes(self.cache.limit)}"
            + f": {', '.join(kept)}" * bool(kept),
        ]
