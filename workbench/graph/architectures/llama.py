"""Llama, and the families that differ from it by a few tensors."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.checkpoints.settings import Settings
from workbench.core.errors import InputError
from workbench.graph.architectures.plan import Experts, Plan, Table, ends, swiglu
from workbench.graph.config import Config, Layer, Rope
from workbench.graph.origin import Source

# Each GGUF key, and its name in the config.
_SIZES = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_ROUTING = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_EPSILON = "attention.layer_norm_rms_epsilon"


@dataclass(frozen=True)
class Family:
    """`multipliers` are further keys, which default to 1."""

    architecture: str
    experts: Experts | None = None
    multipliers: Mapping[str, str] = field(default_factory=dict)

    def plan(self, settings: Settings, stored: Collection[str] | None) -> Plan:
        keys = self._keys(settings)
        plan = Plan(ignores=_is_rope_table, architecture=self.architecture, keys=keys)
        plan.add(ends(settings, stored))
        for block in range(keys["block_count"]):
            plan.add(self._block(keys), block, f"model.layers.{block}.")
        return plan

    def _keys(self, settings: Settings) -> dict[str, Any]:
        settings.refuse_unless("hidden_act", "silu")
        for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
            settings.refuse_unless(key, False)
        sizes = _SIZES | (_ROUTING if self.experts else {})
        keys: dict[str, Any] = {key: settings.size(name) for key, name in sizes.items()}
        heads = keys["attention.head_count"]
        head_width = settings.size("head_dim", keys["embedding_length"] // heads)
        return keys | {
            "block_count": settings.layer_count("num_hidden_layers"),
            "attention.head_count_kv": settings.size("num_key_value_heads", heads),
            "attention.key_length": head_width,
            "attention.value_length": head_width,
            "rope.dimension_count": head_width,
            "rope.freq_base": settings.unscaled_rope().get("rope_theta", float, 10000.0),
            _EPSILON: settings.get("rms_norm_eps", float, 1e-6),
            **{key: settings.get(name, float, 1.0) for key, name in self.multipliers.items()},
        }

    def _block(self, keys: Mapping[str, Any]) -> Table:
        width, hidden = keys["embedding_length"], keys["feed_forward_length"]
        heads, kv_heads = keys["attention.head_count"], keys["attention.head_count_kv"]
        q, kv = (count * keys["attention.key_length"] for count in (heads, kv_heads))
        table: Table = {
            "attn_norm": ("input_layernorm", (width,)),
            "attn_q": (Source("self_attn.q_proj.weight", interleaved=heads), (q, width)),
            "attn_k": (Source("self_attn.k_proj.weight", interleaved=kv_heads), (kv, width)),
            "attn_v": ("self_attn.v_proj", (kv, width)),
            "attn_output": ("self_attn.o_proj", (width, q)),
            "ffn_norm": ("post_attention_layernorm", (width,)),
        }
        if self.experts:
            return table | self.experts.table(keys["expert_count"], hidden, width)
        return table | swiglu("mlp", hidden, width)


def _is_rope_table(name: str) -> bool:
    return name.endswith("rotary_emb.inv_freq")


LLAMA = Family("llama")
GRANITE_MOE = Family(
    "granitemoe",
    Experts(
        "block_sparse_moe.router.layer",
        "block_sparse_moe.input_linear.weight",
        None,
        "block_sparse_moe.output_linear.weight",
    ),
    {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
)


def on_graph(plan: Plan) -> tuple[Config, Plan]:
    """Llama and GraniteMoE are special cases of Step35, exact up to float rounding.

    Granite's multipliers are folded into the weights beside them, and its shared expert is zeros.
    """
    keys, config = plan.keys, _config(plan)
    embedding, logits = keys.get("embedding_scale", 1.0), keys.get("logit_scale", 1.0)
    if not embedding * logits:
        raise InputError("embedding_multiplier or logits_scaling is 0")
    scales = {
        "token_embd": embedding,
        "output": 1 / logits,
        "output_norm": 1 / (embedding * logits) if config.tied else 1.0,
        **dict.fromkeys(["attn_output", "ffn_down_exps"], keys.get("residual_scale", 1.0)),
    }
    if "attention.scale" in keys:
        scales["attn_q"] = keys["attention.scale"] * math.sqrt(config.key_width)
    sources = {
        name: replace(source, interleaved=0, scale=scales.get(name.split(".")[-2], 1.0))
        for name, source in plan.sources.items()
    }
    return config, Plan(config.shapes(), sources, plan.ignores)


def _config(plan: Plan) -> Config:
    keys, moe = plan.keys, "expert_count" in plan.keys
    rope = Rope(keys["rope.dimension_count"], keys["rope.freq_base"])
    # llama.cpp needs a layer of each kind, and a window as long as the context hides nothing.
    first = Layer(keys["attention.head_count"], keys["attention.head_count_kv"], False, moe)
    return Config(
        vocabulary=keys["vocab_size"],
        width=keys["embedding_length"],
        context=keys["context_length"],
        layers=(first, *[replace(first, sliding=True)] * (keys["block_count"] - 1)),
        key_width=rope.width,
        value_width=rope.width,
        window=keys["context_length"],
        full_rope=rope,
        sliding_rope=rope,
        dense_width=keys["feed_forward_length"],
        epsilon=keys[_EPSILON],
        experts=keys.get("expert_count", 0),
        top_k=keys.get("expert_used_count", 0),
        expert_width=keys["feed_forward_length"] * moe,
        shared_width=int(moe),
        gating="softmax",
        normalize=moe,
        tied="output.weight" not in plan.shapes,
    )
