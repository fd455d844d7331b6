"""What writing a model takes in memory and disk, and the refusals before the long work."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.core import display
from workbench.core.errors import InputError, log, naming
from workbench.core.files import StrPath
from workbench.core.memory import Allowance, gigabytes
from workbench.models.load import implied_by
from workbench.models.transformers_loading import NotCausalError
from workbench.weights.calibration.layerwise import calibration_disk
from workbench.weights.calibration.windows import default_tokens
from workbench.weights.engine import Engine

_THINNEST = 8  # a matrix with fewer rows or columns is kept exactly
_ADVICE = "; --method data-free codes a .wbk without running the model"
_CODING_WORKSPACE = 300_000_000


@dataclass(frozen=True, repr=False)
class Needs(display.Result):
    """Bytes: the least `memory` that is accepted, `disk` for work in progress, and a `download`."""

    memory: int
    disk: int
    download: int = 0

    def _parts(self) -> list[display.Part]:
        return [
            f"at least {gigabytes(self.memory)} of memory, about {gigabytes(self.disk)} of disk "
            f"for work in progress, and {gigabytes(self.download)} to download",
            "With the weights at hand, it will also count what a window takes"
            * bool(self.download),
        ]


class NotFetchedError(Exception):
    """Ends a dry run that would download weights, with the `Needs` that the config shows."""


def is_coded(info: MatrixInfo) -> bool:
    """Routers stay exact: they are small, and the gradient is blind to a change of expert."""
    return info.kind != "router" and min(info.shape) >= _THINNEST


def coding_bytes(infos: Iterable[MatrixInfo], *, calibrated: bool, per_weight: int = 13) -> int:
    """Return the memory that coding the largest of these matrices takes, with its covariance."""
    shapes = [info.shape for info in infos] or [(1, 1)]
    coding = max(per_weight * a * b + 8 * b * b * calibrated for a, b in shapes)
    factoring = max(18 * b * b for _, b in shapes) * calibrated
    return max(coding + min(_CODING_WORKSPACE, 4 * coding), factoring)


def _disk_bytes(model: Catalog, tokens: int, output: int) -> int:
    """Return the disk for the calibration, as much for its factors, and coded matrices twice."""
    names = list(model.matrices) * bool(tokens)
    return calibration_disk(model, names, tokens) + calibration_disk(model, names, 0) + 3 * output


def engine_for_writing(
    source: StrPath | Checkpoint | Engine,
    accept: Callable[[Mapping[str, Any]], object] | None = None,
    *,
    calibrated: bool = True,
    fetch: bool = True,
    **options: Any,
) -> Engine:
    """Open a checkpoint. Each refusal that its config allows, and `accept`'s, precedes a fetch."""

    def check(name: str, config: Mapping[str, Any], download: int) -> None:
        with naming(name):
            if accept:
                accept(config)
        try:
            implied = implied_by(name, config)
        except InputError as error:
            if calibrated and not isinstance(error, NotCausalError):
                raise InputError(f"{error}{_ADVICE}") from error
            implied = Catalog(name, {}, config, {})
        least = coding_bytes(implied.matrices.values(), calibrated=calibrated)
        if download:
            Allowance(options.get("memory")).require(f"{name}, for its matrices alone", least)
        if download and not fetch:
            disk = _disk_bytes(implied, default_tokens(implied) * calibrated, download // 4)
            raise NotFetchedError(Needs(Allowance().asked(least), disk, download))

    def opener(source: StrPath | Checkpoint) -> Checkpoint:
        if (checkpoint := open_checkpoint(source, check=check)).is_gguf:
            raise InputError(f"{checkpoint.name}: is GGUF; compress the checkpoint it came from")
        return checkpoint

    if isinstance(source, Engine) and options:
        raise InputError(f"a study has its own settings, so it takes no {', '.join(options)}")
    engine = source if isinstance(source, Engine) else Engine(source, opener=opener, **options)
    if not isinstance(engine.source, Checkpoint):
        raise InputError(
            f"{engine.source.name}: a file is written from a checkpoint's name or path"
        )
    return engine


def check_needs(engine: Engine, output: int, *, calibrated: bool, scoring: int = 0) -> Needs:
    """Make the last refusals before an `output` of so many bytes, and `scoring` in so many."""
    source, tokens = engine.source, 0
    least = max(coding_bytes(source.matrices.values(), calibrated=calibrated), scoring)
    if calibrated:
        planned = engine.planned_calibration
        tokens = engine.reading.tokens or default_tokens(source)
        least = max(least, engine.calibrating_bytes)
        held = [info for name, info in source.matrices.items() if name in engine.model.matrices]
        planned.check_covers(info.name for info in held if is_coded(info))
        planned.check_model(source, [info.name for info in held])
    engine.allowance.require(source.name, least, _ADVICE * calibrated)
    engine.cache.reserve(disk := _disk_bytes(source, tokens, output))
    return Needs(engine.allowance.asked(least), disk)


def load_for_writing(engine: Engine) -> None:
    """Load the model that a calibration runs, or say how to do without one."""
    try:
        _ = engine.stages
    except NotCausalError:
        raise
    except InputError as error:
        raise InputError(f"{error}{_ADVICE}") from error


def announce(engine: Engine, needs: Needs) -> None:
    """Say where a command's work is kept, and how large it will get."""
    if engine.cache.folder.suffix == ".work":
        verb = "going on from" if any(engine.cache.sizes().values()) else "keeping"
        log.info(
            f"{verb} the work in {engine.cache.folder}, which will grow to about "
            f"{gigabytes(needs.disk)}"
        )
