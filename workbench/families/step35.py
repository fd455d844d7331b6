"""Step-3.5: a `step35` GGUF's keys as llama.cpp reads them, and the hub's `step3p5` layout."""

import re
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, check_choice, check_count, warn
from workbench.families.plan import GgufPlan, Stored, layer_of, model_keys
from workbench.families.rope import FACTORS, MOST_HEAD_WIDTH, read_rope, rope_factors
from workbench.graph.config import Config, Layer, Rope
from workbench.graph.step35 import LEAST_CLAMP

GATING_CODES = {0: "sigmoid", 1: "softmax", 2: "sigmoid", 3: "softmax after selection"}
_CONTEXT_STEP = 256
_IGNORED = r"rope_(freqs|factors_long|factors_short)\.weight|blk\.\d+\.attn_q\.bias"
_HUB_PARTS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_gate": "self_attn.g_proj",
    "ffn_gate_inp": "moe.gate",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{
        f"ffn_{x}{suffix}": f"{module}.{x}_proj"
        for x in ("gate", "up", "down")
        for suffix, module in (("", "mlp"), ("_exps", "moe"), ("_shexp", "share_expert"))
    },
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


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
    file.untie()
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


def hub_name(name: str) -> str:
    """Return the checkpoint's name for a tensor of the graph.

    >>> hub_name("blk.3.attn_gate.weight"), hub_name("output.weight")
    ('model.layers.3.self_attn.g_proj.weight', 'lm_head.weight')
    """
    *block, part, _ = name.split(".")
    stored = "moe.router_bias" if part == "exp_probs_b" else f"{_HUB_PARTS[part]}.weight"
    return f"model.layers.{block[1]}.{stored}" if block else stored


def step3p5_plan(settings: TypedKeys, stored: Stored) -> tuple[Config, GgufPlan]:
    """Map Step-3.5 onto the graph. The `stored` names, or the config, decide optional parts."""
    settings.refuse_unless("zero_centered", True)
    settings.refuse_unless("hidden_act", "silu")
    settings.refuse_unless("moe_router_activation", "sigmoid", "softmax")
    count, key_width = settings.layer_count("num_hidden_layers"), settings.get("head_dim", int)
    if not 0 < key_width <= MOST_HEAD_WIDTH:
        raise InputError(f"head_dim is {key_width:,}; the limit is 1 to {MOST_HEAD_WIDTH:,}")
    settings.refuse_unless("query_pre_attn_scalar", key_width)
    layers = _hub_layers(settings, count, stored)
    config = Config(
        vocabulary=settings.get("vocab_size", int),
        width=settings.get("hidden_size", int),
        context=settings.get("max_position_embeddings", int),
        layers=layers,
        key_width=key_width,
        value_width=key_width,
        window=settings.get("sliding_window", int),
        full_rope=_hub_rope(settings, layers, sliding=False),
        sliding_rope=_hub_rope(settings, layers, sliding=True),
        dense_width=settings.get("intermediate_size", int),
        epsilon=settings.get("rms_norm_eps", float, 1e-5),
        experts=settings.get("moe_num_experts", int, 0),
        top_k=settings.get("moe_top_k", int, 0),
        expert_width=settings.get("moe_intermediate_size", int, 0),
        shared_width=settings.get("share_expert_dim", int, 0),
        gating=settings.get("moe_router_activation", str, "sigmoid"),
        normalize=settings.get("norm_expert_weight", bool, True),
        route_scale=settings.get("moe_router_scaling_factor", float, 1.0),
    )
    shapes = config.shapes()
    # The hub stores each norm's weight less one.
    transforms = {n: Transform(hub_name(n), offset=1.0 * ("_norm." in n)) for n in shapes}
    drafts = range(count, count + settings.get("num_nextn_predict_layers", int, 0))
    return config, GgufPlan("step35", {}, lambda n: layer_of(n) in drafts, shapes, transforms)


def _hub_layers(settings: TypedKeys, count: int, stored: Stored) -> tuple[Layer, ...]:
    kinds = settings.per_layer("layer_types", str, count)
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise InputError(f"layer type {min(unknown)!r} is not implemented")
    other = TypedKeys({**settings.values, **settings.get("attention_other_setting", dict, {})})
    other.refuse_unless("head_dim", settings.get("head_dim", int))
    other.refuse_unless("attention_type", _SLIDING)
    routed = [int(n) for n in re.findall(r"\d{1,9}", str(settings.values.get("moe_layers_enum")))]
    expert_clamps = settings.per_layer("swiglu_limits", float, count, 0.0)
    clamps = settings.per_layer("swiglu_limits_shared", float, count, 0.0)

    def layer(number: int) -> Layer:
        def has(name: str, by_config: bool) -> bool:
            return by_config if stored is None else hub_name(f"blk.{number}.{name}") in stored

        attention = other if kinds[number] == _SLIDING else settings
        qk_norm = settings.get("use_qk_norm", bool, True)
        return Layer(
            attention.get("num_attention_heads", int),
            attention.get("num_attention_groups", int),
            sliding=kinds[number] == _SLIDING,
            moe=has("ffn_gate_inp.weight", number in routed),
            q_norm=has("attn_q_norm.weight", qk_norm),
            k_norm=has("attn_k_norm.weight", qk_norm),
            gated=has("attn_gate.weight", settings.get("use_head_wise_attn_gate", bool, True)),
            router_bias=has(
                "exp_probs_b.bias",
                number in routed and settings.get("use_moe_router_bias", bool, True),
            ),
            expert_clamp=expert_clamps[number],
            clamp=clamps[number],
        )

    return tuple(map(layer, range(count)))


def _hub_rope(settings: TypedKeys, layers: tuple[Layer, ...], *, sliding: bool) -> Rope:
    kind, share = (_SLIDING, 1.0) if sliding else (_FULL, 0.5)
    settings.refuse_unless("rope_parameters")

    def of_this_kind(key: str, default: float) -> set[float]:
        values = settings.per_layer(key, float, len(layers), default)
        return {v for v, layer in zip(values, layers, strict=True) if layer.sliding == sliding}

    if of_this_kind("partial_rotary_factors", 1.0) - {share}:
        raise InputError(f"partial_rotary_factors other than {share} for {kind} is not implemented")
    base, *others = of_this_kind("rope_theta", 10000.0) or {10000.0}
    if others:
        raise InputError(f"a rope_theta that differs between {kind} layers is not implemented")
    width = int(settings.get("head_dim", int) * share)
    scaling = settings.get("rope_scaling", dict, None)
    if scaling and settings.values.get("yarn_only_types") not in (None, [_FULL]):
        raise InputError(f"yarn_only_types other than [{_FULL!r}] is not implemented")
    rope = read_rope(TypedKeys({"rope_scaling": scaling, "rope_theta": base}), ["llama3"])
    return Rope(width, base, () if sliding else rope_factors(rope, width))
