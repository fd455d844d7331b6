"""RoPE's settings, between a config and GGUF. Per-pair factors are a tensor there."""

import math
from collections.abc import Sequence
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, naming

FACTORS = "rope_freqs.weight"
MOST_HEAD_WIDTH = 65536


def read_rope(
    settings: TypedKeys, kinds: Sequence[str] = (), *, partial: bool = False
) -> TypedKeys:
    """Read the RoPE settings, wherever the config has them. Refuse scaling not among `kinds`.

    With `partial`, RoPE may turn only a share of each head.
    """
    where = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    inner = settings.get(where, dict, {})
    kind = inner.get("rope_type") or inner.get("type") or "default"
    rope = TypedKeys({**settings.values, **inner, "rope_type": kind})
    with naming(where):
        rope.refuse_unless("rope_type", "default", *kinds)
    if not partial or not 0 < rope.get("partial_rotary_factor", float, 1) < 1:
        rope.refuse_unless("partial_rotary_factor", 1)
    return rope


def rope_keys(rope: TypedKeys, head_width: int) -> dict[str, Any]:
    turned = int(head_width * rope.get("partial_rotary_factor", float, 1))
    if turned % 2 or not turned:
        raise InputError(f"RoPE on {turned} values of each head is not implemented, only on pairs")
    keys = {"rope.dimension_count": turned, "rope.freq_base": rope.get("rope_theta", float)}
    if (kind := rope.get("rope_type", str)) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.get("factor", float)}
    if kind == "yarn":
        for key in ("attention_factor", "mscale", "mscale_all_dim"):
            rope.refuse_unless(key)
        for key, value in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
            rope.refuse_unless(key, value)
        trained = rope.size(
            "original_max_position_embeddings", rope.size("max_position_embeddings")
        )
        keys["rope.scaling.original_context_length"] = trained
    return keys


def rope_factors(rope: TypedKeys, width: int) -> tuple[float, ...]:
    """Return the divisor of each pair's frequency; nothing if RoPE is not scaled by pair."""
    if width > MOST_HEAD_WIDTH:
        raise InputError(f"head_dim is {width:,}; the limit is 1 to {MOST_HEAD_WIDTH:,}")
    match rope.get("rope_type", str):
        case "llama3":
            return _llama3_factors(rope, width)
        case "proportional":  # the later pairs stand still
            turned = int(rope.get("partial_rotary_factor", float, 1) * width // 2)
            return (rope.get("factor", float, 1.0),) * turned + (1e30,) * (width // 2 - turned)
        case "longrope":
            short, long = (
                rope.per_layer(f"{x}_factor", float, width // 2) for x in ("short", "long")
            )
            if short != long or rope.get("attention_factor", float, None) != 1:
                raise InputError("rope_type = 'longrope' is not implemented")
            return tuple(short)
    return ()


def _llama3_factors(rope: TypedKeys, width: int) -> tuple[float, ...]:
    """Divide low frequencies by `factor`, keep high ones, and interpolate between them."""
    keys = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor")
    base, factor, low, high = (rope.get(key, float) for key in keys)
    original = rope.size("original_max_position_embeddings")
    if factor <= 0 or base <= 0 or high <= low:
        raise InputError(
            f"llama3 scaling by {factor}, {low} to {high}, of base {base} is impossible"
        )
    turns = (original / (2 * math.pi * base ** (2 * j / width)) for j in range(width // 2))
    blends = (min(max((count - low) / (high - low), 0.0), 1.0) for count in turns)
    return tuple(1 / (blend + (1 - blend) / factor) for blend in blends)


def rope_parameters(keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    """Return a GGUF file's RoPE settings as transformers' `rope_parameters`."""
    keys.refuse_unless("rope.scaling.type", "none", "linear", "yarn")
    for key in ("attn_factor", "yarn_log_multiplier", "yarn_ext_factor", "yarn_attn_factor"):
        keys.refuse_unless(f"rope.scaling.{key}", *[1] * (key == "attn_factor"))
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 1.0))
    factor = 1.0 if kind == "none" else factor or 1.0
    trained = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
    rope = {"rope_theta": keys.assumed("rope.freq_base", float, 10000.0)}
    scaled = rope | {"factor": factor, "original_max_position_embeddings": trained}
    if FACTORS not in file.tensors:
        if factor == 1:
            return rope | {"rope_type": "default"}
        return (scaled if kind == "yarn" else rope) | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        raise InputError(f"{FACTORS} together with yarn is not implemented")
    # Only longrope lets transformers take a factor for each pair.
    factors = (file.tensor(FACTORS).float().flatten() * factor).tolist()
    both = {"short_factor": factors, "long_factor": factors, "attention_factor": 1.0}
    return scaled | both | {"rope_type": "longrope", "factor": 1.0}
