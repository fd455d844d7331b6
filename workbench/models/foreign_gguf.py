"""Load a GGUF of a family outside the registry, by transformers but with llama.cpp's settings.

transformers reads the tensors and the sizes. It passes over most other keys, and takes some other
model's values in their place, so they are read here. A key that neither reads is refused.
"""

import re
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, naming
from workbench.families.plan import model_keys
from workbench.families.rope import rope_parameters
from workbench.models.transformers_loading import LOAD_OPTIONS, checked

# The tests compare each with llama.cpp.
ARCHITECTURES = (
    *("bloom", "falcon", "gemma2", "gemma3", "lfm2", "mamba", "minimax-m2", "nemotron"),
    *("phi3", "qwen2moe", "qwen35", "qwen35moe", "stablelm", "starcoder2"),
)
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp picks its attention's scale

# Each key, and the names that configs give it.
_PLAIN = {
    "attention.key_length": ["head_dim"],
    "attention.layer_norm_epsilon": ["norm_eps", "layer_norm_epsilon"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size"],
}
# transformers reads these, or they only repeat a tensor's shape, or they change no logit.
_READ = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "attention.recurrent_layers", "full_attention_interval"),
    *("expert_count", "expert_used_count", "nextn_predict_layers"),
    *("ssm.conv_kernel", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
    *("ssm.group_count", "shortconv.l_cache", "use_parallel_residual", "tensor_data_layout"),
    *("rope.dimension_count", "rope.dimension_sections", "rope.freq_base", "rope.scale_linear"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
    "rope.scaling.finetuned",
}
_OF_GEMMA = {
    *("attention.sliding_window", "rope.freq_base_swa"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
}
# Those that are implemented at one value alone.
_FIXED = {
    "attention.causal": True,
    "ssm.dt_b_c_rms": False,
    "rope.scaling.attn_factor": 1,
    "expert_gating_func": 2,
}


def load_foreign_gguf(file: Checkpoint) -> Any:
    import transformers

    where: dict[str, Any] = {"gguf_file": file.files[0].name, "trust_remote_code": False}
    with naming(file.name), transformers_errors(file.name):
        keys = _checked_keys(file)
        theirs = transformers.AutoConfig.from_pretrained(file.folder, **where)
        config = type(theirs).from_dict(_as_llama_cpp(theirs.to_dict(), keys, file))
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            file.folder,
            config=config,
            quantization_config=transformers.GgufConfig(dequantize=True),
            **where,
            **LOAD_OPTIONS,
        )
    return checked(file, module, report)


def _checked_keys(file: Checkpoint) -> TypedKeys:
    keys, architecture = model_keys(file), file.keys.get("general.architecture")
    if architecture not in ARCHITECTURES:
        raise InputError(
            f"GGUF architecture {architecture!r} cannot be run here; give the checkpoint that it "
            "was made from"
        )
    if len(file.files) > 1:
        raise InputError("to run a split GGUF of this architecture, join it with llama-gguf-split")
    known = {*_PLAIN, *_READ, *_FIXED, *(_OF_GEMMA if architecture in _GEMMA_27B_LAYERS else ())}
    if architecture == "phi3":
        known.add("attention.sliding_window")  # llama.cpp ignores it
    unread = [key for key in keys.values if key not in known]
    if unread := unread + [name for name in file.tensors if re.search("^rope_|attn_norm_2", name)]:
        raise InputError(f"{unread[0]} is not implemented for {architecture!r}")
    for key, value in _FIXED.items():
        keys.refuse_unless(key, value)
    return keys


def _as_llama_cpp(config: dict[str, Any], keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    architecture = file.keys["general.architecture"]
    for key, names in _PLAIN.items():
        config |= {
            name: keys.values[key] for name in names if name in config and key in keys.values
        }
    config |= {"tie_word_embeddings": "output.weight" not in file.tensors, "pad_token_id": None}
    if not config.get("rope_parameters"):
        return config
    heads = keys.size("attention.head_count")
    head_width = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    rope = rope_parameters(keys, file)
    if architecture in _GEMMA_27B_LAYERS:
        keys.refuse_unless("rope.dimension_count", head_width)
        is_27b = keys.layer_count("block_count") == _GEMMA_27B_LAYERS[architecture]
        scalar = keys.size("embedding_length") // heads if is_27b else head_width
        return config | _gemma(architecture, keys, rope) | {"query_pre_attn_scalar": scalar}
    share = keys.size("rope.dimension_count", head_width) / head_width
    if share != 1 and "partial_rotary_factor" not in config["rope_parameters"]:
        keys.refuse_unless("rope.dimension_count", head_width)
    config.pop("partial_rotary_factor", None)
    rope = config["rope_parameters"] | rope | {"partial_rotary_factor": share}
    return config | {"rope_parameters": rope}


def _gemma(architecture: str, keys: TypedKeys, rope: dict[str, Any]) -> dict[str, Any]:
    if architecture == "gemma2":
        keys.refuse_unless("rope.freq_base_swa", rope["rope_theta"])
        return {
            "rope_parameters": rope,
            "sliding_window": keys.size("attention.sliding_window", 4096),
            "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
            "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
        }
    sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 1e4)}
    config = {
        "rope_parameters": {"full_attention": rope, "sliding_attention": sliding},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0.0) or None,
    }
    if not keys.get("attention.sliding_window", int, 0):
        return config | {"layer_types": ["full_attention"] * keys.layer_count("block_count")}
    return config
