"""Run a model and record each stage of its routing."""

import json
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from workbench.core.progress import progress
from workbench.graph.step35 import Step35
from workbench.graph.trace import Trace
from workbench.inside.changes import chosen_layers
from workbench.inside.passages import TextOrTokens, encode
from workbench.inside.routes import LayerRoutes, Routes
from workbench.models.corpus import as_texts, default_texts
from workbench.models.load import ModelSource, as_graph, on_graph
from workbench.models.spelling import Speller
from workbench.models.texts import Text, Texts
from workbench.models.windows import cut_windows, window_length

_STAGES = {
    "logits": "ffn_moe_logits",
    "scores": "ffn_moe_probs",
    "biased": "ffn_moe_probs_biased",
    "choice": "ffn_moe_topk",
    "weights": "ffn_moe_weights_scaled",
    "output_norms": "ffn_moe_down",
}


def domain_texts() -> tuple[Text, Text, Text]:
    """The default prose and code, and JSON records: text new to the bundled model."""
    letters = (chr(code) for code in range(0x21, 0x2C00, 5) if unicodedata.name(chr(code), ""))
    records = (
        {"name": unicodedata.name(c).title(), "code": ord(c), "kind": unicodedata.category(c)}
        for c in letters
    )
    content = "\n".join(map(json.dumps, records))
    prose, code, *_ = default_texts()
    return prose, code, Text("records", content, f"Unicode {unicodedata.unidata_version}")


def read_routes(model: ModelSource, passage: TextOrTokens) -> Routes:
    """The routing of one passage."""
    graph = as_graph(model)
    ids, spell = encode(graph, passage)
    return _record(graph, [(passage.name if isinstance(passage, Text) else "passage", ids)], spell)


def survey_routes(
    model: ModelSource,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 4,
) -> Routes:
    """The routing of evenly spaced windows of each text; by default, of `domain_texts()`."""
    texts = domain_texts() if text is None else as_texts(text, "evaluation")
    runner = on_graph(model)
    length = window_length(runner, window)
    runs = [
        (item.name, part.tokens[None])
        for item in texts
        for part in cut_windows(runner, item, length, windows)
    ]
    return _record(runner.module, runs, Speller(runner.tokenizer))


def _record(graph: Step35, runs: Sequence[tuple[str, Tensor]], spell: Speller) -> Routes:
    config = graph.config
    layers = chosen_layers(None, config.moe_layers, "experts")
    clamped = {
        (number, part, prefix): limit
        for number, layer in enumerate(config.layers)
        for part, prefix, limit in (
            ("routed experts", "ffn_moe", layer.expert_clamp * layer.moe),
            ("shared expert" if layer.moe else "dense", "ffn", layer.clamp),
        )
        if limit
    }
    watched = [f"{prefix}_{side}-{n}" for n, _, prefix in clamped for side in ("gate", "up")]
    parts: dict[tuple[int, str], list[Tensor]] = {(n, key): [] for n in layers for key in _STAGES}
    tokens, clamps = [], []
    for name, ids in progress(runs, "routing"):
        trace = graph.trace(ids, *_STAGES.values(), *watched)
        for (number, key), kept in parts.items():
            value = trace[f"{_STAGES[key]}-{number}"][0]
            kept.append((value.float().norm(dim=-1) if key == "output_norms" else value).cpu())
        position = np.arange(ids.numel())
        tokens.append(pd.DataFrame({"text": name, "position": position, "token": spell(ids[0])}))
        clamps += [_clamp_hits(trace, *where, limit) for where, limit in clamped.items()]
    stages = {
        number: LayerRoutes(**{key: torch.cat(parts[number, key]).numpy() for key in _STAGES})
        for number in layers
    }
    hits = pd.DataFrame(clamps, columns=["layer", "part", "limit", "values", "hits", "largest"])
    totals = {"values": "sum", "hits": "sum", "largest": "max"}
    hits = hits.groupby(["layer", "part", "limit"], as_index=False).agg(totals)
    hits = hits.assign(hit_share=hits["hits"] / hits["values"])
    return Routes(pd.concat(tokens, ignore_index=True), stages, hits)


def _clamp_hits(trace: Trace, layer: int, part: str, prefix: str, limit: float) -> list[object]:
    gate, up = (trace[f"{prefix}_{side}-{layer}"] for side in ("gate", "up"))
    reach = torch.maximum(functional.silu(gate), up.abs())
    return [layer, part, limit, reach.numel(), int((reach > limit).sum()), float(reach.max())]
