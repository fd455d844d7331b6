"""Step-3.5's own layout on the hub: `model_type` step3p5."""

import re

from workbench.checkpoints.rows import Transform
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.families.plan import GgufPlan, Stored, layer_of
from workbench.families.rope import MOST_HEAD_WIDTH, read_rope, rope_factors
from workbench.graph.config import Config, Layer, Rope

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
    layers = _layers(settings, count, stored)
    config = Config(
        vocabulary=settings.get("vocab_size", int),
        width=settings.get("hidden_size", int),
        context=settings.get("max_position_embeddings", int),
        layers=layers,
        key_width=key_width,
        value_width=key_width,
        window=settings.get("sliding_window", int),
        full_rope=_rope(settings, layers, sliding=False),
        sliding_rope=_rope(settings, layers, sliding=True),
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


def _layers(settings: TypedKeys, count: int, stored: Stored) -> tuple[Layer, ...]:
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


def _rope(settings: TypedKeys, layers: tuple[Layer, ...], *, sliding: bool) -> Rope:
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
