"""One model with its calibration, its memory and a cache: what studies and encoders work on."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import Patterns
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import check_device
from workbench.core.cache import DiskCache
from workbench.core.digest import digest, source_digest
from workbench.core.errors import check_count
from workbench.core.files import StrPath, check_output
from workbench.core.jobs import run_jobs, threads
from workbench.core.memory import Allowance
from workbench.core.progress import progress
from workbench.core.side_files import CONFIG_FILES, TOKENIZER_FILES, matches
from workbench.core.sizes import Size
from workbench.models.load import ModelSource, load_model, load_paged
from workbench.models.model import Model
from workbench.models.stages import Stages, is_small
from workbench.models.texts import Text, Texts, default_texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.layerwise import Layerwise, Weighting, Windows
from workbench.weights.calibration.storage import fingerprints
from workbench.weights.calibration.windows import BLEND, Reading, draw_unseen
from workbench.weights.settings import DEFAULTS

_RUNNING_CODE = source_digest("checkpoints", "families", "graph", "models")
_CALIBRATING_CODE = source_digest("weights/calibration", "weights/engine.py")
_SINK_SHARE = 0.03  # with sensitivities, the gradient weighs each token instead
_MOST_IN_FLIGHT = 64


@dataclass(frozen=True)
class Task:
    """The cache's entry `key` is `work(load())`. Neighbours with one `load` share its result."""

    key: str
    load: Callable[[], Any]
    work: Callable[[Any], bytes]


class Engine:
    """Nothing is loaded or calibrated until it is needed. `source` names and reads the weights.

    A `Calibration` that is `given` brings its own cache, unless there is another.
    """

    def __init__(
        self,
        model: ModelSource,
        cache: DiskCache | None = None,
        *,
        calibration: Texts | Calibration | None = None,
        blend: float = BLEND,
        tokens: int | None = None,
        weighted_share: float = DEFAULTS.weighted_share,
        memory: Size | None = None,
        device: str | torch.device | None = None,
        executor: Executor | None = None,
        seed: int = 0,
        opener: Callable[[Any], Checkpoint] = open_checkpoint,
    ) -> None:
        check_count("seed", seed, 0)
        text = None if isinstance(calibration, Calibration) else calibration
        self.reading = Reading(text=text, tokens=tokens, blend=blend, sensitivity=True)
        self.given, self.seed = calibration if isinstance(calibration, Calibration) else None, seed
        self._weighted_share, self.executor = weighted_share, executor
        self.allowance, self.device = Allowance(memory), check_device(device) if device else None
        self.cache = cache or getattr(calibration, "cache", None) or DiskCache()
        opened = model if isinstance(model, Model | torch.nn.Module) else opener(model)
        is_paged = isinstance(opened, Checkpoint) and not opened.is_gguf
        if isinstance(opened, Checkpoint) and opened.is_gguf:
            Allowance(memory).require(f"{opened.name}, as float32", 4 * opened.parameters)
        self.source: Any = opened if is_paged else load_model(opened)  # a checkpoint or a model
        self.files = opened.files if isinstance(opened, Checkpoint) else []

    @cached_property
    def model(self) -> Model:
        """The model that runs. Unless it is small or was loaded, its matrices stay on disk."""
        if isinstance(self.source, Model) or is_small(self.source):
            return load_model(self.source).on(self.device)
        return load_paged(self.source, self.device or torch.device("cpu"))

    @cached_property
    def stages(self) -> Stages:
        return Stages(self.model.with_lazy({}))

    @property
    def texts(self) -> tuple[Text, ...]:
        """The calibration's texts, without any that are blended in."""
        return self.given.texts if self.given else self.reading.texts

    @cached_property
    def weights_sha256(self) -> str:
        """The SHA-256 of the SHA-256s of the weights' files, or of a live model's parameters."""
        return hash_files(self.files) if self.files else hash_parameters(self.source)

    @cached_property
    def _identity(self) -> str:
        return digest(
            self.weights_sha256,
            _beside_weights(self.source),
            str(self.device or "cpu"),
            version("transformers"),
            _RUNNING_CODE,
        )

    def key(self, kind: str, *parts: object) -> str:
        """Return the cache's key for work on this model that also depends on these `parts`."""
        return f"{kind}/{digest(self._identity, *parts)}"

    @cached_property
    def calibration_digest(self) -> str:
        """What work that uses the `calibration` depends on. It is known without calibrating."""
        if self.given:
            return self.given.digest
        texts = [(t.sha256, t.answers_only) for t in (*self.texts, *default_texts("calibration"))]
        settings = self.reading.blend, self.reading.tokens, self._weighted_share, self.seed
        return digest(texts, settings, _CALIBRATING_CODE)

    @property
    def seen(self) -> Sequence[str]:
        """The SHA-256 of each text that the calibration reads."""
        if self.given:
            return self.given.hashes
        defaults = default_texts("calibration") if self.reading.blend else ()
        return [text.sha256 for text in (*self.texts, *defaults)]

    @cached_property
    def planned_calibration(self) -> Calibration:
        """The `calibration`, of which nothing may have been measured yet."""
        return self.given or self._plan("*", self.reading)

    @cached_property
    def calibration(self) -> Calibration:
        """The statistics of every matrix, with sensitivities. The first use runs the model."""
        return self.given or self._measured(self.planned_calibration)

    @cached_property
    def unseen(self) -> Windows:
        """Windows that no codec was fitted to. A saved calibration has no text, and gets ours."""
        return self.planned_calibration.unseen or draw_unseen(self.model, (), ())

    @property
    def calibrating_bytes(self) -> int:
        """The memory that the `calibration` still needs."""
        inputs = self.planned_calibration.inputs
        return inputs.least_bytes if isinstance(inputs, Layerwise) else 0

    def calibrate(self, select: Patterns | None = None, **options: Any) -> Calibration:
        """Make another calibration with the `options` of `weights.calibrate`, and keep it too."""
        return self._measured(self._plan(select, Reading(**options)))

    def _plan(self, select: Patterns | None, reading: Reading) -> Calibration:
        names = self.model.select(select)
        sample, held_out = reading.draw(self.model, names, self.seed)
        key = self.key("calibration", _CALIBRATING_CODE)
        statistics = partial(Layerwise, self.stages, names, self.cache, key, self.allowance)
        share = self._weighted_share if reading.sensitivity else None
        return Calibration(
            self.model.name,
            sample.texts,
            statistics(sample.windows, Weighting(share, _SINK_SHARE, self.seed)),
            statistics(held_out, Weighting()) if held_out else {},
            summary=sample.summary,
            unseen=draw_unseen(self.model, sample.texts, sample.windows),
            cache=self.cache,
        )

    def _measured(self, planned: Calibration) -> Calibration:
        for statistics in (planned.inputs, planned.held_out):
            if isinstance(statistics, Layerwise):
                statistics.run()
        key = self.key("calibration", names := list(planned.inputs), _CALIBRATING_CODE)
        marks = self.cache.json(key, lambda: fingerprints(self.model, names))
        return replace(planned, fingerprints=marks)

    def run(
        self,
        tasks: Iterable[Task],
        what: str,
        each: int,
        *,
        compiled: bool = False,
        executor: Executor | None = None,
    ) -> None:
        """Do the tasks that the cache lacks, each in about `each` bytes of memory.

        They go to this `executor` or the engine's, or else to threads if they are `compiled`.
        """
        missing = (task for task in tasks if task.key not in self.cache)
        if not (groups := [list(group) for _, group in groupby(missing, lambda task: task.load)]):
            return
        self.allowance.require(self.source.name, each)
        at_once = 1 + self.allowance.room(each) // (2 * each)
        workers = min(torch.get_num_threads(), at_once) if compiled else 1
        executor = executor or self.executor
        in_flight = min(at_once, _MOST_IN_FLIGHT) if executor else workers + 1
        jobs = ((group[0].load(), [task.work for task in group]) for group in groups)
        with nullcontext(executor) if executor else threads(workers) as pool:
            results = run_jobs(_do_tasks, jobs, len(groups), what, pool, in_flight=in_flight)
            for found, group in zip(results, groups, strict=True):
                for data, task in zip(found, group, strict=True):
                    self.cache.write(task.key, data)
                self.allowance.tidy()

    def result(self, task: Task) -> bytes:
        return self.cache.once(task.key, lambda: task.work(task.load()))

    def check_output(self, path: StrPath, *others: StrPath | None) -> None:
        """Refuse to write over the model, its calibration, its texts or the `others`."""
        inputs = (*self.files, self.source.folder, self.given.path if self.given else None, *others)
        check_output(path, *inputs, *(text.path for text in self.texts))


def calibrate(
    model: ModelSource,
    select: Patterns | None = None,
    *,
    text: Texts | None = None,
    held_out: Texts | None = None,
    window: int | None = None,
    windows: int | Literal["auto"] | None = "auto",
    tokens: int | None = None,
    blend: float = BLEND,
    sensitivity: bool = False,
    device: str | torch.device | None = None,
) -> Calibration:
    """Record the inputs of the selected matrices, on the tokens that `compress` would read.

    For another amount, give `tokens` in all, or `windows` for each text; `windows=None` reads all.
    A `text` of your own is blended with the default texts, which get the `blend` share.
    With `held_out` texts, also record inputs on those, so that output errors are measured on
    text that no codec was fitted to. `sensitivity` also measures how much each output matters,
    which takes a backward pass. It lies in a temporary folder: 2·inputs² bytes for each input.
    """
    amount: dict[str, Any] = {"window": window, "windows": windows, "tokens": tokens}
    reading = Reading(text=text, held_out=held_out, blend=blend, sensitivity=sensitivity, **amount)
    engine = Engine(model, device=device)
    return engine._measured(engine._plan(select, reading))


def _do_tasks(subject: Any, works: Sequence[Callable[[Any], bytes]]) -> list[bytes]:
    return [work(subject) for work in works]


def hash_files(paths: Sequence[Path]) -> str:
    whole = hashlib.sha256()
    for path in progress(paths, "identifying"):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def hash_parameters(model: Model) -> str:
    whole = hashlib.sha256()
    for parameter in model.module.parameters():
        values = parameter.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        whole.update(hashlib.sha256(values.numpy().data).digest())
    return whole.hexdigest()


def _beside_weights(source: Checkpoint | Model) -> object:
    """Return all else that a model's outputs depend on."""
    if isinstance(source, Checkpoint):
        files = source.side_files().items()
        return [(n, data) for n, data in files if matches(n, (*CONFIG_FILES, *TOKENIZER_FILES))]
    module, tokenizer = source.module, source.tokenizer
    hooks = [[*m._forward_pre_hooks.values(), *m._forward_hooks.values()] for m in module.modules()]
    edits = source.edits, source.backend.inputs, source.backend.settings
    running = repr(module), [*module.buffers()], hooks, edits
    rules = getattr(tokenizer, "backend_tokenizer", None)
    words = rules.to_str() if rules else tokenizer.get_vocab()
    return repr(source.config), source.tensors, running, words, tokenizer.chat_template
