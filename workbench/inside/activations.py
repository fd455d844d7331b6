"""What flows into each matrix: its outlier channels, and the tokens that carry them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import Catalog
from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.graph.trace import Trace
from workbench.inside.heads import head_points, heads_in
from workbench.inside.passages import TextOrTokens, open_paged, runs_of, token_rows
from workbench.models.load import ModelSource
from workbench.models.model import Model
from workbench.models.scorer import quick_length
from workbench.models.texts import Texts

# Sun et al. (arXiv 2402.17762) call a value massive if it is over both of these.
MASSIVE, MASSIVE_OVER_MEDIAN = 100, 1000
_STRONGEST = 8

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Inputs:
    """One matrix's inputs: each channel's `rms` and `peak`, and each token's largest magnitude.

    `values` is [channels, tokens], for the `strongest` channels by RMS. A token that did not reach
    an expert is NaN.
    """

    rms: Floats
    peak: Floats
    token_peak: Floats
    kurtosis: float
    strongest: NDArray[np.int64]
    values: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Activations(display.Result):
    """The `inputs` of each matrix, and tables of the `tokens`, the residual `stream` and `heads`.

    docs/inside.md defines the columns.
    """

    catalog: Catalog
    tokens: pd.DataFrame
    inputs: Mapping[str, Inputs]
    stream: pd.DataFrame
    heads: pd.DataFrame

    @property
    def massive(self) -> pd.DataFrame:
        """The rows of `stream` whose value is massive."""
        rows = self.stream
        return rows[(rows["value"].abs() > MASSIVE) & (rows["over_median"] >= MASSIVE_OVER_MEDIAN)]

    def of(self, matrix: str) -> Inputs:
        """Return the inputs of one matrix, by its name or by a pattern that fits only it."""
        if (name := self.catalog.find(matrix).name) not in self.inputs:
            raise InputError(f"no token of this text reached {name}")
        return self.inputs[name]

    def table(self) -> pd.DataFrame:
        """Return a row for each matrix that a token reached."""
        names, rows = display.whole_tokens(self.tokens["token"]), []
        for name, seen in self.inputs.items():
            layer, role = layer_and_role(without_expert(name))
            at = int(np.nanargmax(seen.token_peak))
            rows.append(
                {
                    "matrix": name,
                    "layer": layer,
                    "role": role,
                    "tokens": int(np.isfinite(seen.token_peak).sum()),
                    "rms": float(np.sqrt(np.square(seen.rms).mean())),
                    "peak": float(seen.peak.max()),
                    "kurtosis": seen.kurtosis,
                    "channel": int(seen.rms.argmax()),
                    "channel_ratio": float(over_median(seen.rms).max()),
                    "token": names[at],
                    "position": self.tokens["position"][at],
                    "token_ratio": float(over_median(seen.token_peak)[at]),
                }
            )
        return pd.DataFrame(rows)

    def _parts(self) -> list[display.Part]:
        table, massive = self.table(), self.massive
        worst = table.drop_duplicates(["layer", "channel_ratio"]).nlargest(8, "channel_ratio")
        carriers = ", ".join(map(repr, massive["token"].unique()[:8]))
        return [
            f"Inputs of {len(table):,} matrices of {self.catalog.name}, on {len(self.tokens):,} "
            "tokens. These have the strongest outlier channels:",
            worst.drop(columns=["layer", "role", "rms"]).assign(token=worst["token"].map(repr)),
            f"Massive activations in {massive['layer'].nunique()} layers, on the tokens {carriers}"
            if len(massive)
            else f"No massive activation: at most {self.stream['over_median'].max():,.0f} times "
            "its layer's median",
        ]


def over_median(sizes: Floats) -> Floats:
    """Divide sizes by the median of those above zero, since a ReLU leaves many at zero."""
    live = sizes[sizes > 0]
    return sizes / np.median(live) if len(live) else sizes


class _Sums:
    """Running sums over one matrix's inputs, so that no window's activations are kept."""

    def __init__(self, width: int, tokens: int) -> None:
        self._count, self._moments = 0, torch.zeros(4, dtype=torch.float64)
        self._squares, self._peak = torch.zeros(2, width)
        self._by_token = torch.full((tokens, 1 + min(_STRONGEST, width)), math.nan)

    def add(self, rows: Tensor) -> None:
        self._count += len(rows)
        self._squares += (squares := rows.square()).sum(0)
        self._peak = self._peak.maximum(rows.abs().amax(0))
        powers = rows, squares, squares * rows, squares.square()
        self._moments += torch.stack([power.sum(1).double().sum() for power in powers])

    @cached_property
    def _strongest(self) -> Tensor:
        return torch.topk(self._squares, self._by_token.shape[1] - 1).indices

    def follow(self, rows: Tensor, tokens: Tensor) -> None:
        """Keep the strongest channels' values, once all windows have been added."""
        self._by_token[tokens] = torch.cat([rows.abs().amax(1, True), rows[:, self._strongest]], 1)

    def inputs(self) -> Inputs:
        m1, m2, m3, m4 = self._moments / (self._count * len(self._peak))
        kurtosis = float((m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / (m2 - m1**2) ** 2)
        rms, by_token = (self._squares / self._count).sqrt().numpy(), self._by_token.T.numpy()
        strongest = self._strongest.numpy()
        return Inputs(rms, self._peak.numpy(), by_token[0], kurtosis, strongest, by_token[1:])


def _stream(trace: Trace, first: int) -> Iterator[pd.DataFrame]:
    """Yield each layer's largest output on each token."""
    for layer, output in trace.layers("l_out").items():
        values = output[0].float().cpu()
        peaks, channels = values.abs().max(1)
        columns = {"channel": channels, "value": values.gather(1, channels[:, None])[:, 0]}
        columns["over_median"] = peaks / values.abs().median()
        yield pd.DataFrame({"layer": layer, **columns}, range(first, first + len(values)))


def read_activations(
    model: ModelSource,
    text: Texts | None = None,
    *,
    window: int | None = None,
    windows: int | None = 1,
    passage: TextOrTokens | None = None,
) -> Activations:
    """Measure what flows into every matrix: on 128 tokens of each text, or on one `passage`."""
    (opened,) = open_paged(model)
    length = quick_length(opened) if window is None and passage is None else window
    runs, spell = runs_of(opened, text, length, windows, passage)
    layout, tokens = opened.layout, token_rows(runs, spell)
    points = head_points(layout, max(len(ids) for _, ids in runs))
    sums, heads, streams = dict[str, _Sums](), [], list[pd.DataFrame]()

    def hear(name: str, first: int | None, rows: Tensor, positions: Tensor) -> Tensor:
        if len(rows) == len(positions):  # else its rows are not tokens
            if name not in sums:
                sums[name] = _Sums(rows.shape[1], len(tokens))
            if first is None:
                sums[name].add(rows.float().cpu())
            else:
                sums[name].follow(rows.float().cpu(), first + positions)
        return rows

    # Matrices that run as one product are heard once.
    holders = {name: opened.names.parts[name][0].live.name for name in opened.matrices}

    def listening(first: int | None) -> Model:
        return opened.replace(inputs={n: partial(hear, live, first) for n, live in holders.items()})

    summing = listening(None)
    for _, ids in progress(runs, "measuring channels"):
        summing.trace(ids)
    firsts = tokens.index[tokens["position"] == 0]
    for first, (_, ids) in zip(firsts, progress(runs, "following tokens"), strict=True):
        listening(first).logits(ids, trace=(trace := Trace("l_out", *points)))
        heads += [heads_in(trace, layout, spell(ids)).table()] if points else []
        streams += _stream(trace, first)
    found = {name: each.inputs() for name, each in sums.items()}
    inputs = {name: found[live] for name, live in holders.items() if live in found}
    stream = pd.concat(streams).join(tokens)
    shares = ["layer", "head", "first_token", "first_token_chance"]
    by_head = pd.concat(heads)[shares] if heads else pd.DataFrame(columns=shares)
    return Activations(
        Catalog(opened.name, opened.tensors, opened.conversion.stored.config, opened.aliases),
        tokens,
        inputs,
        stream.sort_values("layer", kind="stable", ignore_index=True),
        by_head.groupby(["layer", "head"], as_index=False).mean(),
    )
