"""Qwen3.5, dense or with experts. Most of its layers have linear attention, a gated delta net."""

from typing import Any

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.families.plan import FUSED, ONE_BY_ONE, GgufPlan, Stored, layout_of, text_name
from workbench.families.rope import read_rope, rope_keys
from workbench.families.text_model import RMS_EPSILON, SIZES, TextModel

_ATTENTION = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_EXPERTS = {
    "feed_forward_length": "shared_expert_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}


def plan(given: TypedKeys, stored: Stored) -> GgufPlan:
    model = TextModel(given)
    settings, moe = model.settings, "moe" in given.values["model_type"]
    keys = model.sizes(SIZES | _ATTENTION | (_EXPERTS if moe else {}))
    groups, heads, head = (
        keys[f"ssm.{k}"] for k in ("group_count", "time_step_rank", "state_size")
    )
    settings.refuse_unless("hidden_act", "silu")
    settings.refuse_unless("attention_bias", False)
    settings.refuse_unless("linear_value_head_dim", head)
    if heads % groups:
        raise InputError(f"{heads} linear value heads cannot share {groups} key heads")
    keys |= _rope_keys(settings) | {
        RMS_EPSILON: settings.get("rms_norm_eps", float),
        "ssm.inner_size": heads * head,
        "full_attention_interval": model.period(4),
    }
    # transformers keeps the value heads of one key head together. llama.cpp deals them out in turn.
    changes: dict[str, dict[str, Any]] = {
        r"in_proj_(qkv|z)|conv1d|out_proj": {"swapped": (groups, heads // groups, head)},
        r"in_proj_[ab]|A_log|dt_bias": {"swapped": (groups, heads // groups, 1)},
        "out_proj": {"of_columns": True},
        "conv1d": {"squeezed": True},
        "A_log": {"decay": True},
        r"(?<!linear_attn\.)norm\.weight": {"offset": 1.0},
    }
    model.shapes = {name: shape for name, shape in model.shapes.items() if ".experts." not in name}
    made = model.plan("qwen35" + "moe" * moe, keys, changes, {"linear_attn.dt_bias": "ssm_dt.bias"})
    if moe:
        layout = layout_of([FUSED, ONE_BY_ONE], "model.layers.0.", {*map(text_name, stored or ())})
        sizes = keys["expert_count"], keys["expert_feed_forward_length"], keys["embedding_length"]
        for block in range(model.layers):
            made.add(layout.table(*sizes), block, f"model.layers.{block}.")
    return made


def _rope_keys(settings: TypedKeys) -> dict[str, Any]:
    rope, head = read_rope(settings, ["linear", "yarn"], partial=True), settings.size("head_dim")
    keys, sections = rope_keys(rope, head), rope.per_layer("mrope_section", int, 3, None)
    sections = [11, 11, 10] if None in sections else sections
    # Pairs are dealt out to time, height and width. llama.cpp would not turn one that is left over.
    pairs = range(min(sum(sections), keys["rope.dimension_count"] // 2))
    if not 0 < sum(sections) <= head or any(n // 3 >= sections[n % 3] for n in pairs):
        raise InputError(f"mrope_section = {sections} is not implemented")
    return keys | {"rope.dimension_sections": [*sections, 0]}
