"""Miniatures, and GGUF files of them that are laid out here with the `gguf` package."""

import gguf
import torch
from builders import tokenizer_keys, write_gguf
from family_builders import byte_level, miniature

_SIZES = {"context_length": 256, "embedding_length": 64, "block_count": 2}
_SIZES |= {"feed_forward_length": 96, "attention.head_count": 4}
_EXPERTS = {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 32}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32}

# By GGUF architecture: model_type, config, keys.
LAYOUTS = {
    "gptneox": (
        "gpt_neox",
        {"hidden_act": "gelu_pytorch_tanh"},
        {
            "rope.dimension_count": 4,
            "use_parallel_residual": True,
            "attention.layer_norm_epsilon": 1e-5,
        },
    ),
    "command-r": (
        "cohere",
        {"num_attention_heads": 2, "use_qk_norm": True, "rope_theta": 1e4},
        {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5},
    ),
    "deepseek2": (
        "deepseek_v2",
        _LATENT
        | {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
        | {"n_routed_experts": 3, "n_shared_experts": 1, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
        _EXPERTS
        | {"expert_shared_count": 1, "leading_dense_block_count": 1, "expert_weights_scale": 1.0}
        | {"attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-6}
        | {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 32, "rope.dimension_count": 8}
        | {"attention.key_length": 40, "attention.value_length": 32}
        | {"attention.key_length_mla": 40, "attention.value_length_mla": 16},
    ),
}


def save_miniature(architecture, folder, **config):
    model_type, own, _ = LAYOUTS[architecture]
    return miniature(folder, model_type, byte_level(), {"vocab_size": 1024} | own | config)


def laid_out(architecture, tensors):
    """Return a module's tensors as llama.cpp wants them."""
    (number,) = (n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, made = gguf.get_tensor_name_map(number, 2), {}
    for name, tensor in tensors.items():
        parts = {
            name.replace("lm_head", "embed_out" if "neox" in architecture else "lm_head"): tensor
        }
        if "query_key_value" in name:  # it is stored head by head, and all of q must come first
            parts = {name: tensor.unflatten(0, (4, 3, 16)).transpose(0, 1).flatten(0, 2)}
        elif "kv_b_proj" in name:
            keys, values = tensor.unflatten(0, (4, -1)).split([32, 16], 1)
            parts = {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        elif ".experts." in name:
            stack, roles = name.rsplit(".", 1)[0], name.rsplit(".", 1)[1].split("_")[:-1]
            pieces = zip(roles, tensor.chunk(len(roles), 1), strict=True)
            parts = {f"{stack}.{role}_proj.weight": piece for role, piece in pieces}
        made |= {names.get_name(n, (".weight", ".bias")): t.contiguous() for n, t in parts.items()}
    return made


def write_template(architecture, module, path, dtype=torch.float32, keys=(), tensors=(), **options):
    """Write a miniature's GGUF, with any other `keys` and `tensors`; None removes one."""
    made = laid_out(architecture, dict(module.named_parameters())) | dict(tensors)
    arrays = {
        n: (t.to(dtype) if t.ndim > 1 else t).numpy() for n, t in made.items() if t is not None
    }
    own = {
        f"{architecture}.{k}": v
        for k, v in (_SIZES | LAYOUTS[architecture][2] | dict(keys)).items()
    }
    return write_gguf(
        path, {"general.architecture": architecture} | own | tokenizer_keys(), arrays, **options
    )
