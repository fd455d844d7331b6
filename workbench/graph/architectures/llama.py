"""Llama and GraniteMoE are special cases of Step35, exact up to float rounding."""

import math
from dataclasses import replace

from workbench.core.errors import InputError, check_count
from workbench.graph.architectures.plan import Plan, Settings
from workbench.graph.architectures.step3p5 import hub_name
from workbench.graph.config import Config, Layer, Rope
from workbench.graph.origin import Source


def llama_plan(settings: Settings) -> Plan:
    config = _config(settings, moe=False)
    return Plan(config, {name: Source(hub_name(name)) for name in config.shapes()}, _is_rope_table)


def granite_plan(settings: Settings) -> Plan:
    """Granite's four multipliers are folded into the weights beside them."""
    config = _config(settings, moe=True)
    residual = settings.get("residual_multiplier", float, 1.0)
    if not (logits_scaling := settings.get("logits_scaling", float, 1.0)):
        raise InputError("logits_scaling is 0")
    multipliers = {
        "token_embd": settings.get("embedding_multiplier", float, 1.0),
        "output": 1 / logits_scaling,
        "attn_q": settings.get("attention_multiplier", float, 1.0) * math.sqrt(config.key_width),
        "attn_output": residual,
    }
    hidden = config.expert_width

    def source(name: str) -> Source:
        *block, part, _ = name.split(".")
        moe = f"model.layers.{block[1]}.block_sparse_moe" if block else ""
        match part:
            case "ffn_gate_inp":
                return Source(f"{moe}.router.layer.weight")
            case "ffn_gate_exps":
                return Source(f"{moe}.input_linear.weight", slice(hidden))
            case "ffn_up_exps":
                return Source(f"{moe}.input_linear.weight", slice(hidden, None))
            case "ffn_down_exps":
                return Source(f"{moe}.output_linear.weight", scale=residual)
        return Source(hub_name(name), scale=multipliers.get(part, 1.0))

    # Granite has no shared expert, and Step35 must have one: with no source, it is all zeros.
    sources = {name: source(name) for name in config.shapes() if "_shexp" not in name}
    return Plan(config, sources, _is_rope_table)


def _is_rope_table(name: str) -> bool:
    return name.endswith("rotary_emb.inv_freq")


def _config(settings: Settings, *, moe: bool) -> Config:
    settings.refuse_unless("hidden_act", "silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        settings.refuse_unless(key, False)
    rope = settings.unscaled_rope()
    width, heads = settings.get("hidden_size", int), settings.get("num_attention_heads", int)
    check_count("num_attention_heads", heads)
    key_width = settings.get("head_dim", int, width // heads)
    turn = Rope(key_width, rope.get("rope_theta", float, 10000.0))
    context, hidden = (
        settings.get(k, int) for k in ("max_position_embeddings", "intermediate_size")
    )
    # llama.cpp needs a layer of each kind, and a window as long as the context hides nothing.
    first = Layer(heads, settings.get("num_key_value_heads", int, heads), sliding=False, moe=moe)
    later = (replace(first, sliding=True),) * (settings.layer_count("num_hidden_layers") - 1)
    return Config(
        vocabulary=settings.get("vocab_size", int),
        width=width,
        context=context,
        layers=(first, *later),
        key_width=key_width,
        value_width=key_width,
        window=context,
        full_rope=turn,
        sliding_rope=turn,
        dense_width=hidden,
        epsilon=settings.get("rms_norm_eps", float, 1e-6),
        experts=settings.get("num_local_experts", int) if moe else 0,
        top_k=settings.get("num_experts_per_tok", int) if moe else 0,
        expert_width=hidden if moe else 0,
        shared_width=1 if moe else 0,
        gating="softmax",
        normalize=moe,
    )
