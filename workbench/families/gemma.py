"""Gemma 3 and Gemma 4, whose layers with a sliding window have a RoPE of their own."""

import math
from typing import Any

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.families.plan import GgufPlan, Stored
from workbench.families.rope import FACTORS, read_rope, rope_factors, rope_keys
from workbench.families.text_model import RMS_EPSILON, SIZES, TextModel

_USUAL_PERIOD, _LAYERS_OF_27B = 6, 62
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_RENAMED = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def plan_3(given: TypedKeys, stored: Stored) -> GgufPlan:
    model = TextModel(given)
    settings, head = model.settings, model.settings.size("head_dim")
    settings.refuse_unless("attn_logit_softcapping")
    keys = _keys(model, head) | rope_keys(_rope(model, "full_attention", "linear"), head)
    keys |= model.sizes({"attention.head_count_kv": "num_key_value_heads"})
    if (period := model.period(_USUAL_PERIOD)) == 1:
        del keys["attention.sliding_window"]
    elif period != _USUAL_PERIOD:
        keys["attention.sliding_window_pattern"] = period
    # llama.cpp has no key for the queries' scale, so their norm makes up any difference.
    is_27b = model.layers == _LAYERS_OF_27B
    assumed = keys["embedding_length"] // keys["attention.head_count"] if is_27b else head
    scale = math.sqrt(assumed / settings.size("query_pre_attn_scalar"))
    changes = {r"norm\.weight": {"offset": 1.0}, "q_norm": {"scale": scale, "offset": scale}}
    return model.plan("gemma3", keys, changes)


def plan_4(given: TypedKeys, stored: Stored) -> GgufPlan:
    model = TextModel(given)
    settings, numbers = model.settings, range(model.layers)
    sliding = [kind == "sliding_attention" for kind in settings.get("layer_types", list)]
    if not any(sliding):
        raise InputError("llama.cpp runs Gemma 4 only with both full and sliding layers")
    own = model.layers - (shared := settings.get("num_kv_shared_layers", int))
    if shared and sliding[:own][-2:] != [True, False]:
        raise InputError(
            f"num_kv_shared_layers = {shared} is not implemented: llama.cpp shares the keys and "
            "values only of a sliding layer and a full one that come just before"
        )

    def rows(number: int, module: str) -> int:
        return model.shapes[f"model.layers.{number}.{module}.weight"][0]

    heads = {sliding[n]: rows(n, "self_attn.q_norm") for n in numbers}
    if any(rows(n, "self_attn.q_norm") != heads[sliding[n]] for n in numbers):
        raise InputError("a head_dim that differs between layers of one type is not implemented")
    owners = [n if n < own else own - 1 - sliding[n] for n in numbers]
    full = _rope(model, "full_attention", "proportional")
    keys = _keys(model, heads[False]) | {
        "feed_forward_length": [rows(n, "mlp.up_proj") for n in numbers],
        "attention.head_count_kv": [
            rows(n, "self_attn.k_proj") // heads[sliding[n]] for n in owners
        ],
        "attention.key_length_swa": heads[True],
        "attention.value_length_swa": heads[True],
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": settings.get("hidden_size_per_layer_input", int, 0),
        "rope.dimension_count": heads[False],
        "rope.dimension_count_swa": heads[True],
        "rope.freq_base": full.get("rope_theta", float),
    }
    if keys["embedding_length_per_layer_input"]:
        settings.refuse_unless("vocab_size_per_layer_input", keys["vocab_size"])
    if settings.get("enable_moe_block", bool, False):
        keys |= model.sizes(_EXPERTS)
    # Published checkpoints hold keys and values for the layers that share them, too.
    idle = rf"layers\.({'|'.join(map(str, numbers[own:]))})\.self_attn\.[kv]_"
    made = model.plan("gemma4", keys, {}, _RENAMED, idle)
    made.add_constant(FACTORS, rope_factors(full, heads[False]) or [1.0] * (heads[False] // 2))
    return made


def _keys(model: TextModel, head: int) -> dict[str, Any]:
    settings = model.settings
    settings.refuse_unless("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    settings.refuse_unless("attention_bias", False)
    settings.refuse_unless("use_bidirectional_attention", False, "vision")
    return model.sizes(SIZES | {"attention.sliding_window": "sliding_window"}) | {
        "attention.key_length": head,
        "attention.value_length": head,
        RMS_EPSILON: settings.get("rms_norm_eps", float),
        "rope.freq_base_swa": _rope(model, "sliding_attention").get("rope_theta", float),
        # 0 turns it off. Without the key, llama.cpp would cap Gemma 4's logits at 30.
        "final_logit_softcapping": settings.get("final_logit_softcapping", float, 0.0),
    }


def _rope(model: TextModel, layer_type: str, *kinds: str) -> TypedKeys:
    by_type = TypedKeys(model.settings.get("rope_parameters", dict))
    rope = by_type.get(layer_type, dict)
    partial = rope.get("rope_type") == "proportional"
    return read_rope(TypedKeys({"rope_parameters": rope}), kinds, partial=partial)
