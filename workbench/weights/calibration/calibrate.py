"""What flowed into each of a model's matrices on some text, in memory or in a file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from weakref import WeakSet

import pandas as pd

from workbench.checkpoints.tensors import TensorSource
from workbench.core import display
from workbench.core.cache import DiskCache
from workbench.core.digest import digest
from workbench.core.errors import InputError, printable
from workbench.core.files import StrPath, as_path, check_output
from workbench.core.hub import public_name
from workbench.models.texts import Text
from workbench.weights.calibration import storage
from workbench.weights.calibration.layerwise import Layerwise, Windows
from workbench.weights.calibration.stats import InputStats
from workbench.weights.calibration.storage import (
    Fingerprint,
    as_fingerprint,
    is_same,
    vector_names,
)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Input statistics by matrix name: `inputs` to fit codecs to, `held_out` to judge them on.

    Work that is based on it is kept in its `cache`. `unseen` are windows like those that it read.
    """

    model: str
    texts: tuple[Text, ...]
    inputs: Mapping[str, InputStats]
    held_out: Mapping[str, InputStats]
    _: KW_ONLY
    summary: str = ""  # how many tokens of which texts; the first files did not say
    fingerprints: Mapping[str, Fingerprint] = field(default_factory=dict)
    path: Path | None = None  # of the file that it was loaded from, which keeps only these:
    text_hashes: tuple[str, ...] = ()
    unseen: Windows = ()
    cache: DiskCache = field(default_factory=DiskCache)
    _checked: WeakSet[TensorSource] = field(default_factory=WeakSet, init=False)

    def save(self, path: StrPath) -> None:
        """Write it as safetensors: 2·inputs² bytes for each distinct input."""
        check_output(path, self.path, *(text.path for text in self.texts))
        texts = [
            [public_name(t.name), t.origin, sha256]
            for t, sha256 in zip(self.texts, self.hashes, strict=True)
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
                text_hashes=tuple(sha256 for *_, sha256 in about["texts"]),
            )
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{path}: corrupt: its manifest is malformed") from None

    @property
    def hashes(self) -> tuple[str, ...]:
        """The SHA-256 of each text that it read."""
        return self.text_hashes or tuple(text.sha256 for text in self.texts)

    @cached_property
    def digest(self) -> str:
        if isinstance(self.inputs, Layerwise):
            return self.inputs.key
        return digest([(name, digest(stats)) for name, stats in self.inputs.items()])

    def check_model(self, source: TensorSource, names: Sequence[str]) -> None:
        """Refuse another model's file. One in memory may be lent to a changed model on purpose."""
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

    def check_covers(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.inputs:
                raise InputError(
                    f"the calibration of {self.model} does not cover {name}; to cover all, make it "
                    'with calibrate(model, "*")'
                )

    def table(self) -> pd.DataFrame:
        """List each matrix's tokens, and its strongest input channel's RMS over the median's."""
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


def check_unseen(hashes: Sequence[str], texts: Sequence[Text]) -> None:
    for text in (text for text in texts if text.sha256 in hashes):
        raise InputError(f"{text.name}: is used for calibration, so it would flatter the score")
