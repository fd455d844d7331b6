"""Small random models of many families, built and saved by transformers itself."""

import copy

import torch
import transformers as T
from builders import save_with_tokenizer

TEXT = {
    **{"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
    **{"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0},
}
HEAD = TEXT | {"head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
AUDIO = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
LINEAR = HEAD | {
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2},
    **{"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]},
}
MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_chunk_size": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "patch_size": 4}

CAUSAL = {
    "llama": TEXT,
    "qwen2": TEXT,
    "phi3": TEXT,
    "gemma2": HEAD,
    "gpt2": TEXT,
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "bloom": TEXT,
    "falcon": TEXT,
    "mixtral": TEXT | EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": HEAD | EXPERTS | {"num_experts": 4},
    "granitemoe": TEXT | EXPERTS | {"num_local_experts": 4},
    "gpt_oss": HEAD | EXPERTS | {"num_local_experts": 4},
    "deepseek_v3": TEXT
    | EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"v_head_dim": 8, "num_key_value_heads": 4},
    "mamba": TEXT | {"state_size": 8, "time_step_rank": 8, "intermediate_size": 64},
    "mamba2": TEXT
    | {"state_size": 8, "num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    "jamba": TEXT
    | EXPERTS
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 8},
    "bamba": TEXT | MAMBA | {"attn_layer_indices": [1]},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
}
WITH_IMAGES = {
    "qwen3_5": {
        "text_config": LINEAR | {"rope_parameters": MROPE | {"partial_rotary_factor": 1.0}},
        "vision_config": QWEN_VISION | {"num_position_embeddings": 16},
    },
    "qwen2_5_vl": {"text_config": TEXT | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION},
    "llama4": {
        "text_config": HEAD | {"num_local_experts": 4, "intermediate_size_mlp": 48},
        "vision_config": VISION
        | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    },
    "gemma3": {"text_config": HEAD, "vision_config": VISION, "mm_tokens_per_image": 4},
    "mistral3": {
        "text_config": HEAD | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION},
}
WITH_AUDIO = {"qwen2_audio": {"text_config": TEXT | {"model_type": "qwen2"}, "audio_config": AUDIO}}
FAMILIES = {
    kind: (auto, config)
    for auto, configs in [
        (T.AutoModelForCausalLM, CAUSAL),
        (T.AutoModelForImageTextToText, WITH_IMAGES),
        (T.AutoModelForSeq2SeqLM, WITH_AUDIO),
    ]
    for kind, config in configs.items()
}


def miniature(kind, folder, auto=None, **config):
    """Saves one with the tiny tokenizer, and returns the module."""
    known, defaults = FAMILIES.get(kind, (T.AutoModelForCausalLM, TEXT))
    torch.manual_seed(0)
    described = T.AutoConfig.for_model(kind, **copy.deepcopy(defaults | config))
    module = (auto or known).from_config(described).eval()
    save_with_tokenizer(module, folder)
    return module
