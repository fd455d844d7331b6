"""Architectures that transformers reads for us, beside llama.cpp on the same random file."""

import re

import gguf
import pytest
import torch
from builders import llama_logits, tokenizer_keys, write_gguf
from family_builders import PROMPT, byte_level, miniature

from workbench import InputError, ggufio, models
from workbench.explain.parts import file_matrices

SIZES = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
RMS, LAYER = ({f"attention.layer_norm_{name}": 0.01} for name in ("rms_epsilon", "epsilon"))
BASE = {"rope.freq_base": 300.0}
HALF = BASE | {"rope.dimension_count": 8}
HEAD = {"attention.key_length": 32, "attention.value_length": 32}
GEMMA = RMS | BASE | HEAD | {"attention.sliding_window": 8, "final_logit_softcapping": 4.0}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
YARN = LINEAR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 32}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
SHARED = EXPERTS | {"expert_shared_feed_forward_length": 64}
MOE = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 4}
QWEN35 = RMS | HALF | HEAD | SSM | {"ssm.group_count": 2, "ssm.inner_size": 64}
QWEN35 |= {"full_attention_interval": 2, "rope.dimension_sections": [2, 1, 1, 0]}
HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}

# By architecture: its keys, and a model_type and config that give the tensors' shapes.
FILES = {
    "bloom": (LAYER | {"attention.head_count_kv": 4, "feed_forward_length": 256}, "bloom", {}),
    "falcon": (
        LAYER | BASE | {"attention.head_count_kv": 1, "feed_forward_length": 256},
        "falcon",
        {"tie_word_embeddings": False},
    ),
    "gemma2": (GEMMA | {"attn_logit_softcapping": 5.0}, "gemma2", {"head_dim": 32}),
    "gemma2 27B": (GEMMA | {"block_count": 46}, "gemma2", {"head_dim": 32}),
    "gemma3": (
        GEMMA | LINEAR | {"block_count": 6, "rope.freq_base_swa": 50.0},
        "gemma3_text",
        {"head_dim": 32},
    ),
    "gemma3 27B": (GEMMA | {"block_count": 62}, "gemma3_text", {"head_dim": 32}),
    "lfm2": (
        RMS | BASE | LINEAR | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "mamba": (
        RMS | SSM | {"ssm.inner_size": 128, "attention.head_count": 0},
        "mamba",
        {"intermediate_size": 128},
    ),
    "minimax-m2": (
        RMS | HALF | HEAD | EXPERTS | {"expert_gating_func": 2, "feed_forward_length": 32},
        "minimax_m2",
        {"head_dim": 32, "num_local_experts": 4, "intermediate_size": 32},
    ),
    "nemotron": (LAYER | HALF, "nemotron", {}),
    "phi3": (RMS | HALF, "phi3", {}),
    "qwen2moe": (RMS | BASE | YARN | SHARED, "qwen2_moe", MOE),
    "qwen35": (QWEN35, "qwen3_5_text", HYBRID),
    "qwen35moe": (QWEN35 | SHARED, "qwen3_5_moe_text", HYBRID | MOE),
    "stablelm": (LAYER | HALF, "stablelm", {}),
    "starcoder2": (LAYER | BASE, "starcoder2", {}),
}


def gguf_tensors(module, architecture, layers):
    """Random weights need only llama.cpp's names and shapes, and none of its reorderings."""
    (known,) = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known, layers), {}
    for name, values in {**dict(module.named_buffers()), **dict(module.named_parameters())}.items():
        name = name.replace("dt_bias", "dt_proj.bias").replace("correction_bias", "correction.bias")
        if architecture == "bloom":
            name = name.removeprefix("transformer.")
        if architecture == "minimax-m2":
            name = name.replace("mlp.e_score", "block_sparse_moe.e_score")
        parts = {name: -values.exp() if "A_log" in name else values.squeeze()}
        if stack := re.fullmatch(r"(.*experts\.)(\w+)_proj", name):
            roles = stack[2].split("_")
            pieces = zip(roles, values.chunk(len(roles), 1), strict=True)
            parts = {f"{stack[1]}{role}_proj.weight": piece for role, piece in pieces}
        for part, piece in parts.items():
            if own := names.get_name(part, (".weight", ".bias")):
                tensors[own] = piece.contiguous().numpy()
    return tensors


def random_file(name, folder):
    (keys, model_type, config), architecture = FILES[name], name.split()[0]
    layers = (keys := SIZES | keys)["block_count"]
    config = config | {"vocab_size": 1024, "pad_token_id": None, "num_hidden_layers": layers}
    tensors = gguf_tensors(
        miniature(folder, model_type, byte_level(), config), architecture, layers
    )
    if layers > 9:  # small steps, or rounding errors would grow with each layer
        tensors |= {n: t / 8 for n, t in tensors.items() if "post_" in n}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    keys |= {"general.architecture": architecture} | tokenizer_keys()
    return write_gguf(folder / "a.gguf", keys, tensors)


@pytest.mark.peer
@pytest.mark.parametrize("name", FILES)
def test_the_logits_are_llama_cpps(name, tmp_path):
    model = models.load_model(path := random_file(name, tmp_path))
    ours = model.logits(model.tokenize(PROMPT))[-1]
    # llama.cpp looks GELU up in 16 bits.
    torch.testing.assert_close(ours, llama_logits(path, PROMPT), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["gemma3", "falcon", "qwen2moe"])
def test_explain_finds_the_bytes_of_its_matrices(name, tmp_path):
    path = random_file(name, tmp_path)
    _, sizes = file_matrices(model := models.load_model(path), model, models.open_checkpoint(path))
    stored = [t.n_bytes for t in gguf.GGUFReader(path).tensors if len(t.shape) > 1]
    assert sum(sizes.values()) == pytest.approx(sum(stored), rel=0.002)


def test_every_architecture_that_is_run_is_compared():
    assert {name.split()[0] for name in FILES} == {*models.transformers_loading.ARCHITECTURES}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("gemma3.attention.sliding_window_pattern", 2, "sliding_window_pattern is not implemented"),
        ("gemma3.rope.scaling.attn_factor", 2.0, "attn_factor = 2.0 is not implemented"),
        ("general.architecture", "gemma4", "'gemma4' cannot be run"),
    ],
)
def test_what_is_not_read_is_refused(key, value, message, tmp_path):
    ggufio.set_key(path := random_file("gemma3", tmp_path), key, value)
    with pytest.raises(InputError, match=message):
        models.load_model(path)
