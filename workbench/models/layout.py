"""What each layer of a running model has, whichever backend runs it."""

from dataclasses import dataclass

import pandas as pd

from workbench.core import display
from workbench.graph.config import Config

# The trace points that both backends have, under llama.cpp's names. docs/inside.md lists them all.
ATTENTION, GATE, CHOICE = "kq_soft_max", "attn_gate_sigmoid", "ffn_moe_topk"
KEYS, VALUES, BIASED = "Kcur_pos", "Vcur", "ffn_moe_probs_biased"


@dataclass(frozen=True, repr=False, kw_only=True)
class Layout(display.Result):
    """`heads` and `kv_heads` are by layer, and 0 where it has no attention or caches nothing.

    The other tuples list layers: those that are `sliding` over a `window` of tokens, have learnt
    `sinks`, a `shared` expert or a `biased` router, or are `clamped` on the graph.
    """

    width: int
    points: tuple[str, ...]
    heads: tuple[int, ...]
    kv_heads: tuple[int, ...]
    cache_bytes: int  # of one token's keys and values, at 16 bits
    window: int
    sliding: tuple[int, ...]
    sinks: tuple[int, ...] = ()
    experts: int
    top_k: int
    shared: tuple[int, ...]
    biased: tuple[int, ...]
    clamped: tuple[int, ...] = ()

    @classmethod
    def of(cls, config: Config) -> "Layout":
        layers, kv_heads = config.layers, tuple(layer.kv_heads for layer in config.layers)
        return cls(
            width=config.width,
            points=tuple(config.trace_points()),
            heads=tuple(layer.heads for layer in layers),
            kv_heads=kv_heads,
            cache_bytes=2 * sum(kv_heads) * (config.key_width + config.value_width),
            window=config.window,
            sliding=tuple(
                n for n, x in enumerate(layers) if x.sliding and config.window < config.context
            ),
            experts=config.experts,
            top_k=config.top_k,
            shared=tuple(config.moe_layers if config.shared_width > 1 else ()),  # else all zeros
            biased=tuple(n for n in config.moe_layers if layers[n].router_bias),
            clamped=tuple(n for n, x in enumerate(layers) if x.clamp or x.moe * x.expert_clamp),
        )

    def trace_points(self) -> list[str]:
        """List every name that can be kept or edited."""
        return list(self.points)

    def having(self, point: str) -> list[int]:
        """List the layers that have a trace point."""
        return [n for n in range(len(self.heads)) if f"{point}-{n}" in self.points]

    @property
    def attention_layers(self) -> list[int]:
        return self.having(ATTENTION)

    @property
    def gated_layers(self) -> list[int]:
        return self.having(GATE)

    @property
    def moe_layers(self) -> list[int]:
        return self.having(CHOICE)

    def table(self) -> pd.DataFrame:
        """Return a row for each layer."""
        gated, routed, rows = self.gated_layers, self.moe_layers, []
        for n, heads in enumerate(self.heads):
            attention = f"sliding, {self.window}" if n in self.sliding else "full"
            attention += ", gated" * (n in gated) + ", learnt sinks" * (n in self.sinks)
            experts = f"{self.top_k} of {self.experts}" + " + shared" * (n in self.shared)
            rows.append(
                {
                    "layer": n,
                    "attention": attention if heads else "none",
                    "heads": heads,
                    "kv_heads": self.kv_heads[n],
                    "experts": experts if n in routed else "none",
                }
            )
        return pd.DataFrame(rows)

    def _parts(self) -> list[display.Part]:
        table = self.table().astype({"layer": str})
        alike = table.groupby(list(table.columns[1:]), sort=False, as_index=False).agg(", ".join)
        title = f"{len(table)} layers of width {self.width:,}"
        return [title, alike[table.columns].rename(columns={"layer": "layers"})]
