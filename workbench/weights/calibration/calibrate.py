"""Run a model on text and record what flows into each of its matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal
from weakref import WeakSet

import pandas as pd
import torch

from workbench.checkpoints.names import Patterns
from workbench.checkpoints.shelf import Shelf
from workbench.checkpoints.tensors import TensorSource
from workbench.core import display
from workbench.core.errors import InputError, check_count, printable
from workbench.core.files import StrPath, as_path, check_output
from workbench.core.hub import public_name
from workbench.models.corpus import as_texts
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.texts import Text, Texts
from workbench.models.windows import window_length
from workbench.weights.calibration import storage
from workbench.weights.calibration.fingerprints import (
    Fingerprint,
    as_fingerprint,
    fingerprints,
    is_same,
    vector_names,
)
from workbench.weights.calibration.layerwise import Layerwise, gather
from workbench.weights.calibration.stats import InputStats
from workbench.weights.calibration.windows import (
    BLEND,
    Windows,
    check_blend,
    default_tokens,
    draw,
    warn_if_poor,
)
from workbench.weights.settings import DEFAULTS

_SINK_SHARE = 0.03  # with sensitivities, the gradient weighs each token instead


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Input statistics by matrix name: `inputs` to fit codecs to, `held_out` to judge them on."""

    model: str
    texts: tuple[Text, ...]
    inputs: Mapping[str, InputStats]
    held_out: Mapping[str, InputStats]
    _: KW_ONLY
    summary: str = ""  # how many tokens of which texts; the first files did not say
    fingerprints: Mapping[str, Fingerprint] = field(default_factory=dict)
    path: Path | None = None  # of the file that it was loaded from, which keeps only these:
    text_hashes: tuple[str, ...] = ()
    _checked: WeakSet[TensorSource] = field(default_factory=WeakSet, init=False)

    def save(self, path: StrPath) -> None:
        """Write it as safetensors: 2·inputs² bytes for each distinct input."""
        check_output(path, self.path, *(text.path for text in self.texts))
        texts = [
            [public_name(t.name), t.origin, digest]
            for t, digest in zip(self.texts, self._hashes, strict=True)
        ]
        about = {
            "model": public_name(self.model),
            "texts": texts,
            "summary": self.summary,
            "fingerprints": dict(self.fingerprints),
        }
        storage.write(path, {"inputs": self.inputs, "held_out": self.held_out}, about)

    @classmethod
    def load(cls, path: StrPath) -> "Calibration":
        """Open a saved one, to be read a matrix at a time. It serves only its own model."""
        groups, about = storage.read(file := as_path(path).absolute())
        try:
            return cls(
                str(about["model"]),
                tuple(Text(str(name), "", str(origin)) for name, origin, _ in about["texts"]),
                groups["inputs"],
                groups["held_out"],
                summary=printable(str(about.get("summary", ""))),
                fingerprints={n: as_fingerprint(f) for n, f in dict(about["fingerprints"]).items()},
                path=file,
                text_hashes=tuple(digest for *_, digest in about["texts"]),
            )
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{path}: corrupt: its manifest is malformed") from None

    @property
    def _hashes(self) -> tuple[str, ...]:
        return self.text_hashes or tuple(text.sha256 for text in self.texts)

    def has_seen(self, text: Text) -> bool:
        return text.sha256 in self._hashes

    def check_model(self, source: TensorSource, names: Sequence[str]) -> None:
        """One in memory may be lent to a changed model on purpose; a file is easily mistaken."""
        if not self.path:
            return
        vectors = [] if source in self._checked else vector_names(source)
        for name in (name for name in (*vectors, *names) if name in self.fingerprints):
            if not is_same(source, name, self.fingerprints[name]):
                raise InputError(
                    f"{self.path}: was made for {self.model}, but {name} of {source.name} has "
                    "other weights"
                )
        self._checked.add(source)

    def key(self, name: str) -> str:
        """The name itself, once it is known to be covered."""
        if name not in self.inputs:
            raise InputError(f"the calibration of {self.model} does not cover {name}")
        return name

    def check_unseen(self, texts: Sequence[Text]) -> None:
        _check_unseen(self._hashes, texts)

    def table(self) -> pd.DataFrame:
        """Tokens seen by each matrix, and its strongest input channel's RMS over the median's."""
        rms = [stats.covariance.diagonal().sqrt() for stats in self.inputs.values()]
        return pd.DataFrame(
            {
                "matrix": list(self.inputs),
                "tokens": [stats.tokens for stats in self.inputs.values()],
                "peak_to_median": [float(channel.max() / channel.median()) for channel in rms],
            }
        )

    def __repr__(self) -> str:
        names = self.summary or " and ".join(text.name for text in self.texts)
        return f"Inputs of {len(self.inputs)} matrices of {self.model}, on {names}"

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self)) + self.table().to_html(
            max_rows=20, index=False, float_format=display.number
        )


def check_calibration(given: object) -> None:
    if not isinstance(given, Calibration | None):
        raise InputError(f"need the result of calibrate or Calibration.load; got {given!r:.60}")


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
    which takes a backward pass. Memory: 4·inputs² bytes for each distinct input.
    """
    check_blend(blend)
    if tokens is not None:
        check_count("tokens", tokens)
        if windows != "auto":
            raise InputError("give one of tokens and windows, not both")
    elif windows is not None and windows != "auto":
        check_count("windows", windows)
    texts = as_texts(text, "calibration")
    unseen = () if held_out is None else as_texts(held_out, "evaluation")
    _check_unseen([text.sha256 for text in texts], unseen)  # before a download
    model = load_model(model).on(device)
    names, length = model.select(select), window_length(model, window)
    each = None if windows == "auto" else windows
    tokens = tokens or (default_tokens(model) if windows == "auto" else None)
    sample = draw(model, texts, length, tokens, each=each, blend=blend)
    _check_unseen([text.sha256 for text in sample.texts], unseen)
    warn_if_poor(model, names, sample, tokens or (each and each * length * len(texts)))
    share = DEFAULTS.weighted_share if sensitivity else None
    held_back = draw(model, unseen, length, tokens, each=each).windows if unseen else []
    return Calibration(
        model.name,
        sample.texts,
        _record(model, names, sample.windows, share, _SINK_SHARE),
        _record(model, names, held_back, None) if unseen else {},
        summary=sample.summary,
        fingerprints=fingerprints(model, names),
    )


def _check_unseen(hashes: Sequence[str], texts: Sequence[Text]) -> None:
    for text in texts:
        if text.sha256 in hashes:
            raise InputError(
                f"{text.name}: was used for calibration, so it would flatter the score"
            )


def _record(
    model: Model,
    names: Sequence[str],
    windows: Windows,
    weighted_share: float | None,
    sink_share: float = 0,
) -> Mapping[str, InputStats]:
    live = model.names.live_matrices(names)
    found = {name: InputStats.none(info.shape[1]) for name, info in live.items()}
    walk = Layerwise(
        model, live, windows, Shelf(), weighted_share=weighted_share, sink_share=sink_share
    )
    for _, measured in walk.run(walk.passes, found.get):
        found |= measured
    return {name: gather(model, name, found) for name in names}
