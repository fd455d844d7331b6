"""GLM-DSA's config as GGUF keys, and which layers have an indexer of their own."""

from collections.abc import Sequence
from typing import Any

from workbench.core.errors import InputError, check_count
from workbench.graph.architectures.plan import Settings

# Each GGUF key, and the names that configs give it.
_SIZES = {
    "vocab_size": ["vocab_size"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.q_lora_rank": ["q_lora_rank"],
    "attention.kv_lora_rank": ["kv_lora_rank"],
    "attention.value_length_mla": ["v_head_dim"],
    "rope.dimension_count": ["qk_rope_head_dim"],
    "attention.indexer.head_count": ["index_n_heads", "indexer_n_head"],
    "attention.indexer.key_length": ["index_head_dim", "indexer_head_size"],
    "attention.indexer.top_k": ["index_topk", "indexer_top_k"],
    "expert_count": ["n_routed_experts", "num_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "leading_dense_block_count": ["first_k_dense_replace"],
}
_SIGMOID = 2


def _size(settings: Settings, names: Sequence[str], *default: int) -> int:
    name = next((name for name in names if name in settings.values), names[0])
    size: int = settings.get(name, int, *default)
    check_count(name, size)
    return size


def model_keys(settings: Settings) -> dict[str, Any]:
    """Without the architecture's prefix, the block count and the roles."""
    for key, supported in [
        ("hidden_act", "silu"),
        ("scoring_func", "sigmoid"),
        ("attention_bias", False),
        ("rope_interleave", True),
        ("moe_layer_freq", 1),
    ]:
        settings.refuse_unless(key, supported)
    keys: dict[str, Any] = {key: _size(settings, names) for key, names in _SIZES.items()}
    rotary, latent = keys["rope.dimension_count"], keys["attention.kv_lora_rank"]
    if rotary % 2 or keys["attention.indexer.key_length"] <= rotary:
        raise InputError(f"qk_rope_head_dim is {rotary}; it must be even, and below index_head_dim")
    if keys["expert_used_count"] > keys["expert_count"]:
        raise InputError("num_experts_per_tok is more than n_routed_experts")
    if keys["leading_dense_block_count"] >= settings.layer_count("num_hidden_layers"):
        raise InputError("first_k_dense_replace leaves no layer with experts")
    return keys | {
        "attention.head_count_kv": 1,  # all heads share one latent vector
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": _size(settings, ["qk_nope_head_dim"]) + rotary,
        "attention.layer_norm_rms_epsilon": settings.get("rms_norm_eps", float),
        "expert_gating_func": _SIGMOID,
        "expert_weights_scale": settings.get("routed_scaling_factor", float),
        "expert_weights_norm": settings.get("norm_topk_prob", bool),
        "expert_group_count": _size(settings, ["n_group"], 1),
        "expert_group_used_count": _size(settings, ["topk_group"], 1),
        "rope.freq_base": settings.unscaled_rope().get("rope_theta", float),
    }


def declared_roles(settings: Settings) -> list[bool] | None:
    """True for a full layer, by the first of the three spellings that transformers finds."""
    count, declared = settings.layer_count("num_hidden_layers"), []
    for key in ("indexer_types", "index_topk_pattern"):
        if (given := settings.values.get(key)) is not None:
            words = [str(word).lower() for word in given] if isinstance(given, str | list) else []
            if len(words) != count or not {*words} <= {"full", "f", "shared", "s"}:
                raise InputError(f"{key} must say full or shared for each of {count} layers")
            declared.append([word.startswith("f") for word in words])
    if settings.values.get("index_topk_freq") is not None:
        every, offset = (
            _size(settings, ["index_topk_freq"]),
            settings.get("index_skip_topk_offset", int, 2),
        )
        declared.append([n < offset or (n - offset + 1) % every == 0 for n in range(count)])
    return declared[0] if declared else None
