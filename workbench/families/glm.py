"""GLM-DSA: its keys, its tensors, and which layers have an indexer of their own."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, check_count, naming, warn
from workbench.core.files import StrPath
from workbench.families.plan import (
    FUSED,
    ONE_BY_ONE,
    ExpertNames,
    GgufPlan,
    Stored,
    TensorTable,
    layer_of,
    layout_of,
    outer_tensors,
    swiglu,
)
from workbench.families.rope import read_rope, rope_parameters

ARCHITECTURE = "glm-dsa"
_INDEXER = ("wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias")
# Each GGUF key, and the names that configs give it.
_SIZES = {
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
_SIGMOID, _ROLES = 2, "attention.indexer.types"


def plan(
    settings: TypedKeys,
    stored: Stored,
    *,
    copy_indexers: bool = True,
    mtp: bool = True,
) -> GgufPlan:
    """Plan the GGUF. Without `stored`, assume no draft layers and an indexer in each full layer."""
    keys, roles = _keys(settings), _roles(settings, stored)
    count = len(roles)
    drafts = _draft_layers(settings, stored, count) if stored else 0
    blocks = count + drafts * mtp
    keys |= {"block_count": blocks, _ROLES: roles}
    if blocks > count:
        keys["nextn_predict_layers"] = drafts
    made = GgufPlan(ARCHITECTURE, keys, lambda name: blocks <= layer_of(name) < count + drafts)
    made.add(outer_tensors(settings, stored, keys["embedding_length"]))
    last_full, lacking = 0, 0
    for block, has_indexer in enumerate(_stored_roles(stored, blocks) if stored else roles):
        prefix = f"model.layers.{block}."
        experts = layout_of([ONE_BY_ONE, FUSED], prefix, stored)
        made.add(_attention(keys) | _feed_forward(keys, block, experts), block, prefix)
        last_full = block if block < count and roles[block] else last_full
        is_shared = not has_indexer and block < count
        if has_indexer or (is_shared and copy_indexers and stored):
            owner = block if has_indexer else last_full
            made.add(_indexer(keys), block, f"model.layers.{owner}.self_attn.indexer.")
        elif is_shared:
            lacking += 1
        if block >= count:
            made.add(_draft_head(keys, prefix, stored or ()), block, prefix)
    if lacking and stored:
        warn(
            f"{lacking} shared layers have no indexer tensors, and llama.cpp build 9222 will not "
            "load that; --copy-indexers gives them copies"
        )
    return made


def config(keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    keys.refuse_unless("expert_gating_func", _SIGMOID)
    count = keys.layer_count("block_count") - keys.get("nextn_predict_layers", int, 0)
    check_count("block_count less nextn_predict_layers", count)
    roles = [f"blk.{n}.indexer.attn_k.weight" in file.tensors for n in range(count)]
    if _ROLES in keys.values:
        roles = keys.per_layer(_ROLES, bool, count)
    sizes = {names[0]: keys.size(key) for key, names in _SIZES.items()}
    return sizes | {
        "num_hidden_layers": count,
        "num_key_value_heads": sizes["num_attention_heads"],
        "qk_nope_head_dim": keys.size("attention.key_length_mla") - sizes["qk_rope_head_dim"],
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "routed_scaling_factor": keys.assumed("expert_weights_scale", float, 1.0) or 1.0,
        "norm_topk_prob": keys.assumed("expert_weights_norm", bool, False),
        "n_group": keys.get("expert_group_count", int, 1) or 1,
        "topk_group": keys.get("expert_group_used_count", int, 1) or 1,
        "rope_parameters": rope_parameters(keys, file),
        "indexer_types": ["full" if full else "shared" for full in roles],
    }


def _attention(keys: Mapping[str, Any]) -> TensorTable:
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    query, latent = keys["attention.q_lora_rank"], keys["attention.kv_lora_rank"]
    key, value = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
    unturned = key - keys["rope.dimension_count"]
    k_b, v_b = _kv_b(heads, unturned, value)
    return {
        "attn_norm": ("input_layernorm", (width,)),
        "ffn_norm": ("post_attention_layernorm", (width,)),
        "attn_output": ("self_attn.o_proj", (width, heads * value)),
        "attn_q_a": ("self_attn.q_a_proj", (query, width)),
        "attn_q_a_norm": ("self_attn.q_a_layernorm", (query,)),
        "attn_q_b": ("self_attn.q_b_proj", (heads * key, query)),
        "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa", (keys["attention.key_length"], width)),
        "attn_kv_a_norm": ("self_attn.kv_a_layernorm", (latent,)),
        "attn_k_b": (k_b, (heads, latent, unturned)),
        "attn_v_b": (v_b, (heads, value, latent)),
    }


def _kv_b(heads: int, key: int, value: int) -> tuple[Transform, Transform]:
    # Each head owns a run of rows: those of its unrotated key, then those of its value.
    whole = Transform("self_attn.kv_b_proj.weight", groups=heads)
    return replace(whole, rows=slice(key), transposed=True), replace(
        whole, rows=slice(key, key + value)
    )


def split_kv_b(
    weight: Tensor, heads: int, key_width: int, value_width: int
) -> tuple[Tensor, Tensor]:
    """Split kv_b into `attn_k_b` [heads, latent, key] and `attn_v_b` [heads, value, latent].

    The key half is transposed because llama.cpp applies it to the query, not to the cache.
    """
    for name, size in (("heads", heads), ("key_width", key_width), ("value_width", value_width)):
        check_count(name, size)
    if weight.ndim != 2 or len(weight) != heads * (key_width + value_width):
        raise InputError(
            f"kv_b needs {heads} x ({key_width} + {value_width}) rows; got {tuple(weight.shape)}"
        )
    k_b, v_b = _kv_b(heads, key_width, value_width)
    return k_b.convert(weight).contiguous(), v_b.convert(weight).contiguous()


def _indexer(keys: Mapping[str, Any]) -> TensorTable:
    heads, key = keys["attention.indexer.head_count"], keys["attention.indexer.key_length"]
    return {
        "indexer.attn_q_b": ("wq_b", (heads * key, keys["attention.q_lora_rank"])),
        "indexer.attn_k": ("wk", (key, keys["embedding_length"])),
        "indexer.proj": ("weights_proj", (heads, keys["embedding_length"])),
        "indexer.k_norm": ("k_norm", (key,)),
        "indexer.k_norm.bias": ("k_norm.bias", (key,)),
    }


def _feed_forward(keys: Mapping[str, Any], block: int, experts: ExpertNames) -> TensorTable:
    width, count = keys["embedding_length"], keys["expert_count"]
    if block < keys["leading_dense_block_count"]:
        return swiglu("mlp", keys["feed_forward_length"], width)
    hidden = keys["expert_feed_forward_length"]
    return {
        "exp_probs_b.bias": ("mlp.gate.e_score_correction_bias", (count,)),
        **swiglu("mlp.shared_experts", hidden * keys["expert_shared_count"], width, "_shexp"),
        **experts.table(count, hidden, width),
    }


def _draft_head(keys: Mapping[str, Any], prefix: str, stored: Collection[str]) -> TensorTable:
    width = keys["embedding_length"]
    optional = {"shared_head_head": "shared_head.head", "embed_tokens": "embed_tokens"}
    return {
        "nextn.eh_proj": ("eh_proj", (width, 2 * width)),
        "nextn.enorm": ("enorm", (width,)),
        "nextn.hnorm": ("hnorm", (width,)),
        "nextn.shared_head_norm": ("shared_head.norm", (width,)),
        **{
            f"nextn.{name}": (part, (keys["vocab_size"], width))
            for name, part in optional.items()
            if f"{prefix}{part}.weight" in stored
        },
    }


def _draft_layers(settings: TypedKeys, stored: Collection[str], count: int) -> int:
    """Count the stored draft layers. The config may list some that transformers dropped."""
    declared = settings.get("num_nextn_predict_layers", int, 0)
    check_count("num_nextn_predict_layers", declared, 0)
    found = len({n for n in map(layer_of, stored) if count <= n < count + declared})
    if found < declared:
        warn(f"the config has {declared} MTP layers, but its tensors {found}; {found} are written")
    return found


def _keys(settings: TypedKeys) -> dict[str, Any]:
    for key, supported in [
        ("hidden_act", "silu"),
        ("scoring_func", "sigmoid"),
        ("attention_bias", False),
        ("rope_interleave", True),
        ("moe_layer_freq", 1),
    ]:
        settings.refuse_unless(key, supported)
    keys: dict[str, Any] = {
        key: settings.size(next((name for name in names if name in settings.values), names[0]))
        for key, names in _SIZES.items()
    }
    rotary, latent = keys["rope.dimension_count"], keys["attention.kv_lora_rank"]
    if rotary % 2 or keys["attention.indexer.key_length"] <= rotary:
        raise InputError(f"qk_rope_head_dim is {rotary}; it must be even, and below index_head_dim")
    if keys["expert_used_count"] > keys["expert_count"]:
        raise InputError("num_experts_per_tok is more than n_routed_experts")
    if keys["leading_dense_block_count"] >= settings.layer_count("num_hidden_layers"):
        raise InputError("first_k_dense_replace leaves no layer with experts")
    return keys | {
        "vocab_size": settings.size("vocab_size"),
        "attention.head_count_kv": 1,  # all heads share one latent vector
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": settings.size("qk_nope_head_dim") + rotary,
        "attention.layer_norm_rms_epsilon": settings.get("rms_norm_eps", float),
        "expert_gating_func": _SIGMOID,
        "expert_weights_scale": settings.get("routed_scaling_factor", float),
        "expert_weights_norm": settings.get("norm_topk_prob", bool),
        "expert_group_count": settings.size("n_group", 1),
        "expert_group_used_count": settings.size("topk_group", 1),
        "rope.freq_base": read_rope(settings).get("rope_theta", float),
    }


def _declared_roles(settings: TypedKeys) -> list[bool] | None:
    """Return whether each layer is full, by the first config key that transformers would read."""
    count, declared = settings.layer_count("num_hidden_layers"), []
    for key in ("indexer_types", "index_topk_pattern"):
        if (given := settings.values.get(key)) is not None:
            words = [str(word).lower() for word in given] if isinstance(given, str | list) else []
            if len(words) != count or not {*words} <= {"full", "f", "shared", "s"}:
                raise InputError(f"{key} must say full or shared for each of {count} layers")
            declared.append([word.startswith("f") for word in words])
    if settings.values.get("index_topk_freq") is not None:
        every = settings.size("index_topk_freq")
        offset = settings.get("index_skip_topk_offset", int, 2)
        declared.append([n < offset or (n - offset + 1) % every == 0 for n in range(count)])
    return declared[0] if declared else None


def _stored_roles(stored: Collection[str], count: int) -> list[bool]:
    roles = []
    for layer in range(count):
        prefix = f"model.layers.{layer}.self_attn.indexer."
        present = sum(prefix + part in stored for part in _INDEXER)
        if present not in (0, len(_INDEXER)):
            raise InputError(f"layer {layer} has {present} of the {len(_INDEXER)} indexer tensors")
        roles.append(bool(present))
    return roles


def _roles(settings: TypedKeys, stored: Stored) -> list[bool]:
    count = settings.layer_count("num_hidden_layers")
    found = [True] * count if stored is None else _stored_roles(stored, count)
    roles = _declared_roles(settings) or found
    for layer, (full, has_tensors) in enumerate(zip(roles, found, strict=True)):
        if full and not has_tensors:
            raise InputError(f"layer {layer} is declared full, but has no indexer tensors")
    if not roles[0]:
        raise InputError("layer 0 is shared, but no full layer comes before it")
    return roles


def indexer_table(source: StrPath | Checkpoint | dict[str, Any]) -> pd.DataFrame:
    """List each layer's role, and whose indexer it `uses`, from a checkpoint or a config alone."""
    if isinstance(source, dict):
        roles = _roles(TypedKeys(source), None)
    else:
        checkpoint = open_checkpoint(source)
        with naming(checkpoint.name):
            roles = _roles(TypedKeys(checkpoint.config), checkpoint.tensors)
    table = pd.DataFrame(
        {"layer": range(len(roles)), "role": ["full" if r else "shared" for r in roles]}
    )
    return table.assign(uses=table["layer"].where(pd.Series(roles)).ffill().astype("Int64"))
