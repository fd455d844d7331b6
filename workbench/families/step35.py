"""A `step35` GGUF file's keys, read as llama.cpp reads them, and written."""

import re
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, check_choice, check_count, warn
from workbench.families.plan import GgufPlan, layer_of, model_keys
from workbench.families.rope import FACTORS
from workbench.graph.config import Config, Layer, Rope
from workbench.graph.step35 import LEAST_CLAMP

GATING_CODES = {0: "sigmoid", 1: "softmax", 2: "sigmoid", 3: "softmax after selection"}
_CONTEXT_STEP = 256
_IGNORED = r"rope_(freqs|factors_long|factors_short)\.weight|blk\.\d+\.attn_q\.bias"


def gguf_plan(checkpoint: Checkpoint, context: int | None) -> tuple[Config, GgufPlan]:
    keys = model_keys(checkpoint)
    keys.refuse_unless("expert_group_count", 0, 1)
    keys.refuse_unless("rope.scaling.type", "linear", "none", "longrope")
    blocks = keys.layer_count("block_count")
    count = blocks - keys.get("nextn_predict_layers", int, 0)
    check_count("block_count less nextn_predict_layers", count)
    config = _config(checkpoint, keys, _layers(checkpoint, keys, count), context)

    def ignores(name: str) -> bool:
        return bool(re.fullmatch(_IGNORED, name)) or count <= layer_of(name) < blocks

    return config, GgufPlan.unchanged(config.shapes(), ignores=ignores)


def _layers(checkpoint: Checkpoint, keys: TypedKeys, count: int) -> tuple[Layer, ...]:
    heads = keys.per_layer("attention.head_count", int, count)
    kv_heads = keys.per_layer("attention.head_count_kv", int, count, None)
    sliding = keys.per_layer("attention.sliding_window_pattern", bool, count)
    clamps = [keys.per_layer(f"swiglu_clamp_{k}", float, count, 0.0) for k in ("exp", "shexp")]

    def layer(number: int) -> Layer:
        def has(name: str) -> bool:
            return f"blk.{number}.{name}" in checkpoint.tensors

        routed, other = (c[number] if c[number] > LEAST_CLAMP else 0.0 for c in clamps)
        return Layer(
            heads[number],
            heads[number] if kv_heads[number] is None else kv_heads[number],
            sliding[number],
            moe=has("ffn_gate_inp.weight"),
            q_norm=has("attn_q_norm.weight"),
            k_norm=has("attn_k_norm.weight"),
            gated=has("attn_gate.weight"),
            router_bias=has("exp_probs_b.bias"),
            expert_clamp=routed,
            clamp=other,
        )

    return tuple(map(layer, range(count)))


def _config(
    checkpoint: Checkpoint, keys: TypedKeys, layers: tuple[Layer, ...], context: int | None
) -> Config:
    width, trained = keys.get("embedding_length", int), keys.get("context_length", int)
    check_count("attention.head_count", layers[0].heads)
    key_width = keys.get("attention.key_length", int, width // layers[0].heads)
    rotary = keys.get("rope.dimension_count", int, key_width)
    scaling = keys.get("rope.scaling.type", str, "linear")
    factors_name, max_tokens = FACTORS, None
    if scaling == "longrope":
        # llama.cpp picks the factors by the context it allocates, whatever the input's length.
        original = keys.get("rope.scaling.original_context_length", int, trained)
        allocated = -(
            -(context or max(original // _CONTEXT_STEP * _CONTEXT_STEP, 1)) // _CONTEXT_STEP
        )
        long = allocated * _CONTEXT_STEP > original
        factors_name = f"rope_factors_{'long' if long else 'short'}.weight"
        max_tokens = None if long else allocated * _CONTEXT_STEP
    factors = (
        checkpoint.tensor(factors_name).flatten() if factors_name in checkpoint.tensors else None
    )
    magnitude = keys.get("rope.scaling.attn_factor", float, 1.0)
    gating = keys.get("expert_gating_func", int, 0)
    check_choice("expert_gating_func", gating, GATING_CODES)
    # A router with a bias comes with both keys below; a plainer one rightly has neither.
    routing = keys.assumed if any(layer.router_bias for layer in layers) else keys.get
    return Config(
        vocabulary=checkpoint.keys.length("tokenizer.ggml.tokens") or keys.get("vocab_size", int),
        width=width,
        context=trained,
        layers=layers,
        key_width=key_width,
        value_width=keys.get("attention.value_length", int, width // layers[0].heads),
        window=keys.get("attention.sliding_window", int),
        full_rope=Rope(
            rotary // 2,
            keys.assumed("rope.freq_base", float, 10000.0),
            () if factors is None else tuple(factors[: rotary // 4].tolist()),
            1.0 if scaling == "none" else keys.get("rope.scaling.factor", float, 0) or 1.0,
            magnitude,
        ),
        sliding_rope=Rope(
            keys.get("rope.dimension_count_swa", int, rotary),
            keys.get("rope.freq_base_swa", float, 10000.0),
            magnitude=magnitude,
        ),
        dense_width=keys.per_layer("feed_forward_length", int, 1)[0],
        epsilon=keys.get("attention.layer_norm_rms_epsilon", float),
        experts=keys.get("expert_count", int, 0),
        top_k=keys.get("expert_used_count", int, 0),
        expert_width=keys.get("expert_feed_forward_length", int, 0),
        shared_width=keys.get("expert_shared_feed_forward_length", int, 0),
        gating=GATING_CODES[gating],
        normalize=routing("expert_weights_norm", bool, False),
        route_scale=routing("expert_weights_scale", float, 1.0) or 1.0,
        max_tokens=max_tokens,
    )


def as_step35(config: Config, plan: GgufPlan) -> GgufPlan:
    """Turn the graph's plan into a file's: add its keys, its RoPE factors and an untied head."""
    file = GgufPlan("step35", _keys(config), plan.ignores, dict(plan.shapes), dict(plan.transforms))
    file.shapes.setdefault("output.weight", plan.shapes["token_embd.weight"])
    file.transforms.setdefault("output.weight", plan.transforms["token_embd.weight"])
    if factors := config.full_rope.factors:
        pairs = max(config.full_rope.width, config.sliding_rope.width) // 2
        file.add_constant(FACTORS, [*factors, *[1.0] * (pairs - len(factors))])
    if config.max_tokens:
        warn(f"only the short longrope factors are written, for {config.max_tokens} tokens")
    return file


def _keys(config: Config) -> dict[str, Any]:
    layers, full, sliding = config.layers, config.full_rope, config.sliding_rope
    if len({layer.sliding for layer in layers}) < 2:
        raise InputError("llama.cpp runs Step35 only with both full and sliding layers")
    if (sliding.factors, sliding.scale, sliding.magnitude) != ((), 1, full.magnitude):
        raise InputError("scaled RoPE on sliding layers is not supported by GGUF")
    return {
        "block_count": len(layers),
        "vocab_size": config.vocabulary,
        "context_length": min(config.context, config.max_tokens or config.context),
        "embedding_length": config.width,
        "feed_forward_length": config.dense_width,
        "attention.head_count": [layer.heads for layer in layers],
        "attention.head_count_kv": [layer.kv_heads for layer in layers],
        "attention.key_length": config.key_width,
        "attention.value_length": config.value_width,
        "attention.layer_norm_rms_epsilon": float(config.epsilon),
        "attention.sliding_window": int(config.window),
        "attention.sliding_window_pattern": [layer.sliding for layer in layers],
        "rope.dimension_count": 2 * full.width,  # llama.cpp halves it
        "rope.dimension_count_swa": sliding.width,
        "rope.freq_base": float(full.base),
        "rope.freq_base_swa": float(sliding.base),
        "rope.scaling.factor": float(full.scale),
        "rope.scaling.attn_factor": float(full.magnitude),
        "expert_count": config.experts,
        "expert_used_count": int(config.top_k),
        "expert_feed_forward_length": config.expert_width,
        "expert_shared_feed_forward_length": config.shared_width,
        "expert_gating_func": max(n for n, name in GATING_CODES.items() if name == config.gating),
        "expert_weights_norm": config.normalize,
        "expert_weights_scale": float(config.route_scale),
        "swiglu_clamp_exp": [float(layer.expert_clamp) for layer in layers],
        "swiglu_clamp_shexp": [float(layer.clamp) for layer in layers],
    }
