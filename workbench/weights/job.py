"""What every `compress` shares: its checks, memory, calibration and work in progress."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.shelf import Shelf, resumable
from workbench.checkpoints.tensors import Catalog, MatrixInfo, check_device
from workbench.core import memory
from workbench.core.errors import InputError, check_count, log, naming
from workbench.core.files import StrPath, as_path, check_output, check_space
from workbench.core.jobs import run_jobs, threads
from workbench.core.progress import progress, whole_job
from workbench.core.side_files import CONFIG_FILES, TOKENIZER_FILES, files_in
from workbench.core.sizes import Size, parse_size
from workbench.models.corpus import as_texts, default_texts
from workbench.models.load import implied_by, load_paged
from workbench.models.model import Model
from workbench.models.stages import Stages
from workbench.models.texts import Text, Texts
from workbench.models.transformers_loading import NotCausalError
from workbench.models.windows import window_length
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.whole import calibrate_whole
from workbench.weights.calibration.windows import (
    BLEND,
    check_blend,
    default_tokens,
    draw,
    warn_if_poor,
)
from workbench.weights.needs import Needs, Workload
from workbench.weights.settings import DEFAULTS, Settings

_THINNEST = 8  # a matrix with fewer rows or columns is kept exactly
_ADVICE = "; --method data-free codes a .wbk without running the model"
_MOST_IN_FLIGHT = 64


def is_coded(info: MatrixInfo) -> bool:
    """Routers stay exact: they are small, and the gradient is blind to a change of expert."""
    return info.kind != "router" and min(info.shape) >= _THINNEST


class _PlannedError(Exception):
    """Ends a download that was begun only to read the config."""


class Job:
    """`memory` bounds the whole process's peak; by default it is most of what is free."""

    def __init__(
        self,
        *,
        calibration: Texts | Calibration | None = None,
        blend: float = BLEND,
        data_free: bool = False,
        device: str | torch.device | None = None,
        memory: Size | None = None,
        seed: int = 0,
        settings: Settings = DEFAULTS,
    ) -> None:
        if data_free and calibration is not None:
            raise InputError("data-free coding uses no calibration")
        check_count("seed", seed, 0)
        check_blend(blend)
        self._blend = blend
        self.device = check_device(device or "cpu")
        if calibration is not None and not isinstance(calibration, Calibration):
            calibration = as_texts(calibration, "calibration")
        self.given, self.data_free, self.settings = calibration, data_free, settings
        self.memory, self._seed = None if memory is None else parse_size(memory, "memory"), seed
        self._resuming: tuple[Path, ExitStack] | None = None

    @property
    def texts(self) -> tuple[Text, ...]:
        """Those that the caller gave."""
        return self.given.texts if isinstance(self.given, Calibration) else self.given or ()

    def open(
        self,
        source: StrPath | Checkpoint,
        accept: Callable[[Mapping[str, Any]], object] | None = None,
    ) -> Checkpoint:
        """Make every refusal that a config allows, `accept`'s too, before fetching a weight."""

        def check(name: str, config: Mapping[str, Any], _: int) -> None:
            with naming(name):
                if accept:
                    accept(config)
            if not self.data_free and (implied := self._implied(name, config)):
                self._spare(implied)

        self.checkpoint = open_checkpoint(source, check=check)
        if self.checkpoint.is_gguf:
            raise InputError(
                f"{self.checkpoint.name}: is GGUF; compress the checkpoint it came from"
            )
        return self.checkpoint

    def _implied(self, name: str, config: Mapping[str, Any]) -> Catalog | None:
        try:
            return implied_by(name, config)
        except NotCausalError:
            return None
        except InputError as error:
            raise InputError(f"{error}{_ADVICE}") from error

    def _tokens(self, catalog: Catalog) -> int:
        return self.settings.calibration_tokens or default_tokens(catalog)

    def _workload(self, catalog: Catalog) -> Workload:
        runs = not (self.data_free or isinstance(self.given, Calibration))
        tokens = self._tokens(catalog) * runs
        if self.texts and runs and not self._blend:  # a token is seldom under three characters
            tokens = min(tokens, sum(len(text.content) for text in self.texts) // 3 + 1)
        return Workload(catalog, tokens, factors=not self.data_free)

    def _spare(self, catalog: Catalog) -> int:
        least = self._workload(catalog).least_bytes
        return memory.spare(catalog.name, least, self.memory, _ADVICE * (not self.data_free))

    def plan(self, source: StrPath | Checkpoint, size: Size | None, bits: float | None) -> Needs:
        """What the job would take. Of a model on the hub, only the small files are fetched."""

        def check(name: str, config: Mapping[str, Any], download: int) -> None:
            if download:
                raise _PlannedError(implied_by(name, config), download)

        try:
            catalog, download = open_checkpoint(source, check=check), 0
        except _PlannedError as planned:
            catalog, download = planned.args
        if not self.data_free:
            self._implied(catalog.name, catalog.config)  # loads what a run holds before it starts
        workload, spare, now = self._workload(catalog), self._spare(catalog), memory.held()
        return Needs(
            memory=now + min(workload.useful_bytes(), workload.least_bytes + spare),
            least_memory=now + workload.least_bytes,
            disk=workload.disk_bytes(parse_size(size or (bits or 4) * catalog.parameters / 8)),
            download=download,
            seconds=sum(workload.seconds().values()),
        )

    def check_output(self, path: StrPath, *others: StrPath | None) -> None:
        saved = self.given.path if isinstance(self.given, Calibration) else None
        inputs = (*self.checkpoint.files, self.checkpoint.folder, saved, *others)
        check_output(path, *inputs, *(text.path for text in self.texts))

    @contextmanager
    def resuming(self, path: StrPath) -> Iterator[None]:
        """Inside this, work goes to PATH.work, and what the same job left there is taken up."""
        with ExitStack() as stack:
            self._resuming = as_path(f"{path}.work"), stack
            yield

    def start(self, output_bytes: int) -> None:
        """Make the last checks before the long work, and open the `shelf`."""
        if "shelf" in vars(self):
            return
        if not self.data_free:
            self._implied(self.checkpoint.name, self.checkpoint.config)
        workload, spare = self._workload(self.checkpoint), self._spare(self.checkpoint)
        disk = workload.disk_bytes(output_bytes)
        self._in_flight = max(1, min(_MOST_IN_FLIGHT, spare // workload.job_bytes))
        self._workers = min(torch.get_num_threads(), 1 + spare // (2 * workload.coding_bytes))
        if self._resuming is None:
            self.shelf = Shelf()
        else:
            folder, stack = self._resuming
            self.shelf = stack.enter_context(resumable(folder, self._identity()))
        there = sum(file.stat().st_size for file in self.shelf.folder.iterdir())
        check_space(self.shelf.folder, disk - there, f"{self.shelf.folder}: work in progress")
        if self._resuming:
            verb = "going on from" if there else "keeping"
            log.info(
                f"{verb} the work in {folder}, which will grow to about {memory.gigabytes(disk)}"
            )
            stack.enter_context(whole_job(workload.seconds()))

    def shelve(
        self,
        work: Callable[..., bytes],
        jobs: Mapping[str, Callable[[], tuple[Any, ...]]],
        what: str,
        executor: Executor | None,
    ) -> None:
        """Put `work(*arguments())` on the shelf under each key, if it is not there yet."""
        missing = [key for key in jobs if key not in self.shelf]
        with ExitStack() as stack:
            in_flight = self._in_flight if executor else self._workers + 1
            executor = executor or stack.enter_context(threads(self._workers))
            inputs = (jobs[key]() for key in missing)
            results = run_jobs(work, inputs, len(missing), what, executor, in_flight=in_flight)
            for data, key in zip(results, missing, strict=True):
                self.shelf.write(key, data)
                memory.trim(memory.SLACK)

    def _identity(self) -> str:
        """Differs with the model, the text, the seed, the settings and the code."""
        versions = [metadata.version(name) for name in ("torch", "transformers", "numpy")]
        hashes = [text.sha256 for text in (*self.texts, *default_texts("calibration"))]
        about = (
            versions,
            hashes,
            self._blend,
            self.data_free,
            self._seed,
            self.settings,
            self.device,
        )
        digest, folder = hashlib.sha256(repr(about).encode()), self.checkpoint.folder
        if isinstance(self.given, Calibration):
            for name, stats in self.given.inputs.items():
                sums = [s for s in (stats.covariance.sum(0), stats.sensitivity) if s is not None]
                digest.update(repr((name, stats.tokens, [s.tolist() for s in sums])).encode())
        code = sorted(Path(__file__).parents[1].rglob("*.py"))
        settings = sorted(files_in(folder, (*CONFIG_FILES, *TOKENIZER_FILES)))
        for path in progress([*self.checkpoint.files, *settings, *code], "identifying"):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]

    @cached_property
    def calibration(self) -> Calibration:
        """Of each of the checkpoint's matrices that the model holds. The first use runs it."""
        self.start(0)
        try:
            model = load_paged(self.checkpoint, self.device)
            if not isinstance(self.given, Calibration):
                stages, workload = Stages(model), self._workload(self.checkpoint)
                least = workload.calibrating_bytes(whole=stages.is_indivisible)
                room = memory.spare(model.name, least, self.memory)
        except NotCausalError:
            raise
        except InputError as error:
            raise InputError(f"{error}{_ADVICE}") from error
        if isinstance(self.given, Calibration):
            return self._covering(model, self.given)
        texts, tokens = as_texts(self.given, "calibration"), self._tokens(self.checkpoint)
        length = window_length(model, None)
        sample = draw(model, texts, length, tokens, blend=self._blend, seed=self._seed)
        warn_if_poor(model, list(model.names.matrices), sample, tokens)
        return calibrate_whole(
            model,
            sample,
            self.settings,
            shelf=self.shelf,
            room=room,
            seed=self._seed,
            stages=stages,
        )

    def _covering(self, model: Model, given: Calibration) -> Calibration:
        held = [
            info for name, info in self.checkpoint.matrices.items() if name in model.names.parts
        ]
        for info in filter(is_coded, held):
            given.key(info.name)
        given.check_model(self.checkpoint, [info.name for info in held])
        return given
