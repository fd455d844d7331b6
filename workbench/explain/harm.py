"""The KL that some changed matrices do alone, measured on a few short windows of each text."""

import io
import math
from collections.abc import Iterable, Mapping

import pandas as pd

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import Catalog
from workbench.core.digest import source_digest
from workbench.core.progress import progress
from workbench.models.paging import LazyMatrices
from workbench.models.scorer import (
    QUICK_LENGTH,
    QUICK_WINDOWS,
    Scorer,
    quick_length,
    standard_error,
)
from workbench.models.windows import window_length
from workbench.study.study import Study

CODE = source_digest(
    *(f"explain/{name}.py" for name in ("harm", "parts", "scoring")), "weights/lab/measure.py"
)
_MOST_BANDS = 8
_PAGE_BYTES = 250_000_000  # for figures, and what the files' tokenizers and skeletons hold


def by_role(model: Catalog) -> dict[str, list[str]]:
    """Group the matrices by role."""
    groups: dict[str, list[str]] = {}
    for name, info in model.matrices.items():
        groups.setdefault(layer_and_role(without_expert(info.tensor))[1], []).append(name)
    return groups


def by_layer(model: Catalog) -> dict[str, list[str]]:
    """Group the layers' matrices into at most eight runs of layers, since each costs a pass."""
    layer_of = {name: layer_and_role(info.tensor)[0] for name, info in model.matrices.items()}
    layers = sorted({layer for layer in layer_of.values() if layer is not None})
    step, groups = max(math.ceil(len(layers) / _MOST_BANDS), 1), {}
    for band in (layers[first : first + step] for first in range(0, len(layers), step)):
        label = f"{band[0]} to {band[-1]}" if band[1:] else str(band[0])
        groups[label] = [name for name, layer in layer_of.items() if layer in band]
    return groups


def require_memory(study: Study, least: int, held: int = 0) -> None:
    """Refuse at once for the most that any step takes: scoring, or another's `least` bytes.

    `held` bytes stay in memory throughout.
    """
    length = window_length(study.model, study.window)
    scoring = study.costs.runner.least_bytes(study.source.matrices, length)
    study.allowance.require(study.source.name, max(least, scoring) + held + _PAGE_BYTES)


class Harm:
    """Runs a study's model with a few matrices changed. Its results are kept in the study."""

    def __init__(self, study: Study, length: int = QUICK_LENGTH) -> None:
        self._study, length = study, min(length, quick_length(study.model))
        each = math.ceil(QUICK_WINDOWS / len(study.text))
        self._windows = Scorer.on(study.model, study.text, length, each).windows
        tokens = sum(len(window.targets) for window in self._windows)
        self.protocol = (
            f"{tokens:,} tokens of {', '.join(text.name for text in study.text)}, "
            f"in {len(self._windows)} windows of up to {length}"
        )

    def table(
        self,
        changed: LazyMatrices,
        identity: str,
        groups: Mapping[str, Iterable[str]],
        whole: Iterable[str] | None = None,
    ) -> pd.DataFrame:
        """Return each group's `kl` and `kl_se`. The `identity` is a hash of what is `changed`.

        Given the names of a `whole`, the error is that of a group's share of its KL, in nats. It
        leaves out how much harder one window is than another, which no ranking of groups needs.
        """
        rows, total = [], self._per_token(changed, identity, whole)["kl"] if whole else None
        for names in progress(groups.values(), "parts"):
            kl = spread = (own := self._per_token(changed, identity, names))["kl"]
            if total is not None and total.any():
                spread = kl - total * kl.mean() / total.mean()
            rows.append((kl.mean(), standard_error(spread, own["window"])))
        return pd.DataFrame(rows, list(groups), ["kl", "kl_se"])

    def _per_token(
        self, changed: LazyMatrices, identity: str, names: Iterable[str]
    ) -> pd.DataFrame:
        def measure() -> bytes:
            return self._study.costs.runner.per_token(own, self._windows).to_parquet()

        own = {name: changed[name] for name in names}
        tokens = [(w.tokens, w.first_scored, w.only) for w in self._windows]
        key = self._study.key("costs", CODE, identity, list(own), tokens)
        return pd.read_parquet(io.BytesIO(self._study.cache.once(key, measure)))
