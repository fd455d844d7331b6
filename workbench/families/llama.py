"""Llama, and the families that differ from it by a few tensors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, warn
from workbench.families.plan import (
    ExpertNames,
    GgufPlan,
    Stored,
    TensorTable,
    layout_of,
    outer_tensors,
    swiglu,
)
from workbench.families.rope import FACTORS, read_rope, rope_factors, rope_keys, rope_parameters
from workbench.families.text_model import RMS_EPSILON, SIZES
from workbench.graph.config import Config, Layer, Rope

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
}


@dataclass(frozen=True)
class LlamaVariant:
    """How a family differs from Llama.

    `sizes` and `multipliers` are further keys. `defaults` are transformers' for a config that is
    silent, and `fixed` is what llama.cpp takes for granted.
    """

    architecture: str
    sizes: Mapping[str, str] = field(default_factory=dict)
    multipliers: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    experts: Sequence[ExpertNames] = ()
    interleaved: bool = True  # llama.cpp turns neighbours, where transformers turns halves
    biases: bool = False
    head_norms: bool = False

    def plan(self, settings: TypedKeys, stored: Stored) -> GgufPlan:
        settings = TypedKeys({**_DEFAULTS, **self.defaults, **settings.values})
        for key, value in {**_FIXED, **self.fixed}.items():
            settings.refuse_unless(key, value)
        by_pair = ["llama3", "longrope"] * (self.architecture == "llama")
        rope = read_rope(settings, ["linear", "yarn", *by_pair])
        keys = self._keys(settings)
        keys |= rope_keys(rope, keys["attention.key_length"])
        plan = GgufPlan(self.architecture, keys, lambda name: name.endswith("rotary_emb.inv_freq"))
        plan.add(outer_tensors(settings, stored, keys["embedding_length"]))
        plan.add_constant(FACTORS, rope_factors(rope, keys["rope.dimension_count"]))
        for block in range(keys["block_count"]):
            prefix = f"model.layers.{block}."
            plan.add(
                self._attention(keys) | self._feed_forward(keys, prefix, stored), block, prefix
            )
        return plan

    def _keys(self, settings: TypedKeys) -> dict[str, Any]:
        if "num_experts" in settings.values:  # Qwen's spelling
            settings = TypedKeys(
                {"num_local_experts": settings.values["num_experts"], **settings.values}
            )
        keys: dict[str, Any] = {
            k: settings.size(name) for k, name in {**SIZES, **self.sizes}.items()
        }
        heads = keys["attention.head_count"]
        head_width = settings.size("head_dim", keys["embedding_length"] // heads)
        window = settings.get("use_sliding_window", bool, False) and settings.get(
            "sliding_window", int, 0
        )
        if 0 < window < keys["context_length"]:
            warn(
                f"llama.cpp ignores its sliding window, so the file's context is {window:,} tokens"
            )
            keys["context_length"] = window
        for key, name in self.multipliers.items():
            keys[key] = settings.get(name, float, 1.0)
            if not keys[key]:
                raise InputError(f"{name} is 0")
        return keys | {
            "vocab_size": settings.size("vocab_size"),
            "block_count": settings.layer_count("num_hidden_layers"),
            "attention.head_count_kv": settings.size("num_key_value_heads", heads),
            "attention.key_length": head_width,
            "attention.value_length": head_width,
            RMS_EPSILON: settings.get("rms_norm_eps", float),
        }

    def config(self, keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
        config = {name: keys.size(key) for key, name in {**SIZES, **self.sizes}.items()}
        heads = config["num_attention_heads"]
        head_width = keys.size("attention.key_length", config["hidden_size"] // heads)
        keys.refuse_unless("attention.value_length", head_width)
        keys.refuse_unless("rope.dimension_count", head_width)
        if self.multipliers:
            keys.refuse_unless("rope.scaling.finetuned", True)  # Granite's switch for RoPE itself
        neutral = {
            key: head_width**-0.5 if key == "attention.scale" else 1.0 for key in self.multipliers
        }
        return {
            **config,
            **self.fixed,
            **{
                name: keys.assumed(k, float, neutral[k]) or neutral[k]
                for k, name in self.multipliers.items()
            },
            "num_hidden_layers": keys.layer_count("block_count"),
            "num_key_value_heads": keys.size("attention.head_count_kv", heads),
            "head_dim": head_width,
            "rms_norm_eps": keys.get(RMS_EPSILON, float),
            "rope_parameters": rope_parameters(keys, file),
        }

    def graph(self, settings: TypedKeys, stored: Stored) -> tuple[Config, GgufPlan]:
        """Map Llama or GraniteMoE onto the Step35 graph, exactly up to float rounding.

        Granite's multipliers are folded into the weights, and its shared expert is zeros.
        """
        plan = self.plan(settings, stored)
        keys, config = plan.keys, _graph_config(plan)
        embedding, logits = keys.get("embedding_scale", 1.0), keys.get("logit_scale", 1.0)
        scales = {
            "token_embd": embedding,
            "output": 1 / logits,
            "output_norm": 1 / (embedding * logits) if config.tied else 1.0,
            **dict.fromkeys(["attn_output", "ffn_down_exps"], keys.get("residual_scale", 1.0)),
        }
        if "attention.scale" in keys:
            scales["attn_q"] = keys["attention.scale"] * math.sqrt(config.key_width)
        transforms = {
            name: replace(transform, interleaved=0, scale=scales.get(name.split(".")[-2], 1.0))
            for name, transform in plan.transforms.items()
        }
        return config, GgufPlan(ignores=plan.ignores, shapes=config.shapes(), transforms=transforms)

    def _attention(self, keys: Mapping[str, Any]) -> TensorTable:
        width, head = keys["embedding_length"], keys["attention.key_length"]
        heads = {
            "q": keys["attention.head_count"],
            **dict.fromkeys("kv", keys["attention.head_count_kv"]),
        }
        table: TensorTable = {"attn_norm": ("input_layernorm", (width,))}
        for x, count in heads.items():
            turned = count * (self.interleaved and x != "v")
            transform = Transform(f"self_attn.{x}_proj.weight", interleaved=turned)
            table[f"attn_{x}"] = transform, (count * head, width)
            if self.biases:
                table[f"attn_{x}.bias"] = f"self_attn.{x}_proj.bias", (count * head,)
            if self.head_norms and x != "v":
                table[f"attn_{x}_norm"] = f"self_attn.{x}_norm", (head,)
        return table | {"attn_output": ("self_attn.o_proj", (width, heads["q"] * head))}

    def _feed_forward(self, keys: Mapping[str, Any], prefix: str, stored: Stored) -> TensorTable:
        width, hidden = keys["embedding_length"], keys["feed_forward_length"]
        table: TensorTable = {"ffn_norm": ("post_attention_layernorm", (width,))}
        if not self.experts:
            return table | swiglu("mlp", hidden, width)
        count, hidden = keys["expert_count"], keys.get("expert_feed_forward_length", hidden)
        return table | layout_of(self.experts, prefix, stored).table(count, hidden, width)


def _graph_config(plan: GgufPlan) -> Config:
    keys, moe = plan.keys, "expert_count" in plan.keys
    TypedKeys(keys).refuse_unless("rope.scaling.type", "linear")
    factors, scale = tuple(plan.constants.get(FACTORS, ())), keys.get("rope.scaling.factor", 1.0)
    rope = Rope(keys["rope.dimension_count"], keys["rope.freq_base"], factors, scale)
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
        epsilon=keys[RMS_EPSILON],
        experts=keys.get("expert_count", 0),
        top_k=keys.get("expert_used_count", 0),
        expert_width=keys["feed_forward_length"] * moe,
        shared_width=int(moe),
        gating="softmax",
        normalize=moe,
        tied="output.weight" not in plan.shapes,
    )
