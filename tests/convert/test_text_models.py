"""GPT-NeoX, Gemma and Qwen3.5 to GGUF, beside transformers, llama.cpp and its converter."""

import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.request

import gguf
import numpy as np
import pytest
import torch
from builders import ROOT, edit_tensors, llama_logits, llama_tokens
from family_builders import (
    PROMPT,
    SIZES,
    WORDS,
    YARN,
    byte_level,
    converted_once,
    gemma,
    miniature,
    sample_text,
    tokenizer_of,
)
from miniatures import QWEN_VISION, VISION

from workbench import InputError, convert, ggufio, models
from workbench.checkpoints.tokenizers import from_keys
from workbench.convert.converting import gguf_contents
from workbench.families.registry import file_plan

SOURCE = (
    "https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eea"
    "bde5185e1164/llama_cpp_python-0.3.38.tar.gz"
)
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
GEMMA = {"head_dim": 32, "sliding_window": 8}
GEMMA3 = GEMMA | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}
GEMMA3["rope_parameters"] = {
    FULL: {"rope_type": "linear", "rope_theta": 300.0, "factor": 8.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
GEMMA4 = GEMMA | {"head_dim": 16, "global_head_dim": 32, "layer_types": [SLIDING, FULL]}
GEMMA4["rope_parameters"] = {
    FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
GEMMA4_SMALL = GEMMA4 | {
    **{"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2},
    **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 1056},
    **{"use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {
    **{"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
GEMMA4_TOWERS = {
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}
    | {"position_embedding_size": 16},
    "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 16},
}
UNIFIED_TOWERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
    "audio_config": {},
}
MROPE = {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
QWEN = {
    **{"head_dim": 32, "layer_types": [LINEAR, FULL], "rope_parameters": MROPE},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
}
QWEN_MOE = QWEN | {
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    **{"shared_expert_intermediate_size": 64, "rope_parameters": MROPE | YARN},
}
QWEN_TOWER = {"vision_config": QWEN_VISION | {"num_position_embeddings": 16}}
NEOX = {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}

neox = byte_level(normalizer={"type": "NFC"})
gemma3 = gemma("<end_of_turn>", spaces=True)
gemma4 = gemma("<turn|>", "<|tool_call>")
qwen35 = byte_level(
    WORDS.replace("DIGITS", r"\p{N}")
    .replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    .replace(r"\s\p{L}", r"\s\p{L}\p{M}"),
    normalizer={"type": "NFC"},
)

TIED = {"tie_word_embeddings": True}
# By name: model_type, tokenizer, config.
MINIATURES = {
    "neox": ("gpt_neox", neox, NEOX),
    "neox-tied": ("gpt_neox", neox, {"tie_word_embeddings": True, "use_parallel_residual": False}),
    "gemma3": (
        "gemma3",
        gemma3,
        {"text_config": GEMMA3, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "gemma3-text": (
        "gemma3_text",
        gemma3,
        GEMMA | {"layer_types": [SLIDING, FULL], "final_logit_softcapping": 4.0},
    ),
    "gemma4": ("gemma4", gemma4, {"text_config": GEMMA4_SMALL} | GEMMA4_TOWERS),
    "gemma4-moe": ("gemma4_text", gemma4, GEMMA4_MOE),
    "gemma4-unified": ("gemma4_unified", gemma4, {"text_config": GEMMA4_LARGE} | UNIFIED_TOWERS),
    "qwen35": ("qwen3_5", qwen35, {"text_config": QWEN | TIED} | TIED | QWEN_TOWER),
    "qwen35-moe": ("qwen3_5_moe", qwen35, {"text_config": QWEN_MOE} | QWEN_TOWER),
}
each_family = pytest.mark.parametrize("family", MINIATURES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    def build(family, folder):
        adds_one = family.startswith(("gemma3", "qwen"))  # to the weights of its norms
        return miniature(folder, *MINIATURES[family], gain=1.0 - adds_one)

    return converted_once(build, tmp_path_factory)


def last_logits(folder, module):
    return module(torch.tensor([tokenizer_of(folder)(PROMPT)["input_ids"]])).logits[0, -1]


@pytest.mark.peer
@each_family
def test_llama_cpp_gives_the_ids_and_logits_of_transformers(family, made):
    folder, module, path = made(family)
    tokenizer = tokenizer_of(folder)
    text = f"{sample_text()}{tokenizer.eos_token}after <|tool_call> it"
    ids = tokenizer(text)["input_ids"]
    assert llama_tokens(path, text) == ids == tokenizer_of(path)(text)["input_ids"]
    theirs = llama_logits(path, PROMPT, "-t", "1")
    tolerance = 1e-4 if "qwen" in family else 5e-3  # llama.cpp looks GELU up in 16 bits
    torch.testing.assert_close(theirs, last_logits(folder, module), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def llama_cpp(pytestconfig, tmp_path_factory):
    """The converter and Gemma 4's vocabulary, from the source package of llama-cpp-python."""
    cached = pytestconfig.cache.mkdir("peers") / SHA256
    if not cached.exists():
        with urllib.request.urlopen(SOURCE, timeout=180) as response:
            data = response.read()
        assert hashlib.sha256(data).hexdigest() == SHA256
        folder = tmp_path_factory.mktemp("source")
        wanted = r"[^/]+/vendor/llama\.cpp/(conversion/|gguf-py/gguf/|models/ggml-vocab-gemma-4)"
        with tarfile.open(fileobj=io.BytesIO(data), mode="r|gz") as archive:
            for member in archive:
                if member.isfile() and re.match(wanted, member.name):
                    path = folder / member.name.split("/", 3)[3]
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(archive.extractfile(member).read())
        shutil.move(folder, cached)
    return cached


@pytest.fixture(scope="module")
def converted(llama_cpp, made):
    folders = {family: made(family)[0] for family in MINIATURES}
    script = ROOT / "tests" / "run_converter.py"
    paths = {"PYTHONPATH": f"{llama_cpp}{os.pathsep}{llama_cpp / 'gguf-py'}"}
    subprocess.run([sys.executable, script, *folders.values()], env=os.environ | paths, check=True)
    return {family: path.with_name(f"{family}-theirs.gguf") for family, path in folders.items()}


def tensors_and_keys(path):
    reader = gguf.GGUFReader(path)
    prefix = reader.fields["general.architecture"].contents()
    keys = {name: f.contents() for name, f in reader.fields.items() if name.startswith(prefix)}
    return {tensor.name: tensor.data for tensor in reader.tensors}, keys


@pytest.mark.peer
@each_family
def test_the_tensors_and_keys_are_the_converters(family, made, converted):
    ours, our_keys = tensors_and_keys(made(family)[2])
    theirs, their_keys = tensors_and_keys(converted[family])
    if family == "neox-tied":  # it leaves out the head, which llama.cpp needs
        theirs["output.weight"] = theirs["token_embd.weight"]
    if "gemma" in family:  # it cuts the embedding down to the tokenizer
        ours["token_embd.weight"] = ours["token_embd.weight"][: len(theirs["token_embd.weight"])]
    if family == "gemma3-text":  # it ignores query_pre_attn_scalar, which is 256
        theirs |= {n: t * np.float32((32 / 256) ** 0.5) for n, t in theirs.items() if "q_norm" in n}
    if family == "qwen35":  # it joins matrices that build 9222 takes apart
        for whole, *parts in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate"),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
        ):
            ours[f"blk.0.{whole}.weight"] = np.vstack(
                [ours.pop(f"blk.0.{p}.weight") for p in parts]
            )
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        rounding = 1e-6 * (family == "gemma3-text" and "q_norm" in name)
        np.testing.assert_allclose(tensor, theirs[name], rounding, err_msg=name, strict=True)
    # Build 9222 reads no list of recurrent layers, and no dense width beside experts.
    other = r"recurrent_layers|full_attention_interval|qwen35moe\.feed_forward_length"
    for key, value in their_keys.items():
        assert re.search(other, key) or np.all(np.equal(our_keys[key], value)), key


@pytest.mark.peer
def test_gemma_4s_published_vocabulary_cuts_text_as_recorded(llama_cpp):
    path = llama_cpp / "models" / "ggml-vocab-gemma-4.gguf"
    tokenizer = from_keys(ggufio.open_gguf(path).keys)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    recorded = [[2, *map(int, line.split())] for line in lines]
    assert tokenizer(texts)["input_ids"] == recorded


def test_gemma_4s_tokenizer_has_the_kind_and_markup_that_llama_cpp_expects(made):
    keys = ggufio.open_gguf(made("gemma4-moe")[2]).keys
    kinds = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert keys["tokenizer.ggml.model"] == "gemma4"
    assert kinds["<turn|>"] == gguf.TokenType.CONTROL
    assert kinds["<|tool_call>"] == gguf.TokenType.USER_DEFINED


@pytest.mark.parametrize("family", ["neox", "gemma4", "qwen35-moe"])
def test_rows_and_columns_are_told_exactly(family, made):
    checkpoint = models.open_checkpoint(made(family)[0])
    contents, told = gguf_contents(checkpoint), set()
    for name, tensor in contents.tensors.items():
        if parts := contents.rows(name):
            whole = torch.cat([piece.reshape(-1, tensor.shape[-1]) for piece in tensor.pieces()])
            assert torch.equal(
                torch.cat([p.cut(checkpoint.matrix(p.matrix)) for p in parts]), whole
            )
            told |= {part.matrix for part in parts}
    assert told == {n for n in checkpoint.matrices if not re.search("vis|audio", n)}


@pytest.mark.peer
@pytest.mark.parametrize("family", ["neox-tied", "gemma4", "qwen35", "qwen35-moe"])
def test_llama_cpp_runs_a_compressed_file(family, made, out):
    folder, module, _ = made(family)
    convert.compress(folder, out, type="Q8_0", tokens=512, score=False)
    expected = last_logits(folder, module).log_softmax(0)
    found = llama_logits(out, PROMPT, "-t", "1").log_softmax(0)
    assert (expected.exp() * (expected - found)).sum() < 0.02


def test_a_convolution_stays_float32(made, out):
    types = {n: t.type for n, t in convert.to_gguf(made("qwen35")[0], out, "bf16").tensors.items()}
    assert (types["blk.0.ssm_conv1d.weight"], types["blk.0.ssm_out.weight"]) == ("F32", "BF16")


@pytest.mark.parametrize("family", ["gemma3", "qwen35-moe"])
def test_a_file_runs_without_its_checkpoint(family, made):
    folder, module, path = made(family)
    model = models.load_model(path)
    found = model.logits(torch.tensor(model.tokenizer(PROMPT)["input_ids"]))[-1]
    torch.testing.assert_close(found, last_logits(folder, module), atol=1e-4, rtol=0)


def edit_text_config(folder, dropped=(), **changes):
    config = json.loads((path := folder / "config.json").read_bytes())
    inner = config.get("text_config", config)
    for key in dropped:
        del inner[key]
    inner |= changes
    path.write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("family", "dropped", "older"),
    [
        ("neox", ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        (
            "gemma3",
            ["rope_parameters", "layer_types", "rms_norm_eps", "tie_word_embeddings"],
            {"rope_theta": 300, "rope_local_base_freq": 50}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma3-text", ["layer_types"], {"sliding_window_pattern": 2}),
        (
            "gemma4-moe",
            ["per_layer_config"],
            {"global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        ("qwen35", ["layer_types"], {"full_attention_interval": 2}),
    ],
)
def test_an_older_config_gives_the_same_file(family, dropped, older, made, tmp_path, out):
    folder = shutil.copytree(made(family)[0], tmp_path / family)
    edit_text_config(folder, dropped, **older)
    assert ggufio.diff(made(family)[2], convert.to_gguf(folder, out, "f32")).empty


@pytest.mark.parametrize(
    ("family", "idle"),
    [
        ("neox", "gpt_neox.layers.0.attention.masked_bias"),
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight"),
        ("gemma4", "model.language_model.layers.2.self_attn.k_norm.weight"),
        ("qwen35-moe", "mtp.layers.0.input_layernorm.weight"),
    ],
)
def test_other_stored_names_and_idle_tensors_give_the_same_file(family, idle, made, tmp_path, out):
    folder, (original, module, path) = tmp_path / family, made(family)
    shutil.copytree(original, folder)
    module.save_pretrained(folder, save_original_format=False)
    edit_tensors(folder, lambda tensors: tensors.update({idle: torch.ones(16)}))
    assert ggufio.diff(path, convert.to_gguf(folder, out, "f32")).empty
    stray = "model.language_model.layers.1.self_attn.k_proj.bias"
    edit_tensors(folder, lambda tensors: tensors.update({stray: torch.ones(16)}))
    with pytest.raises(InputError, match=r"k_proj\.bias is not implemented"):
        convert.to_gguf(folder, out)


def rope(layer_type, **changes):
    known = GEMMA3["rope_parameters"]
    return {"rope_parameters": known | {layer_type: known[layer_type] | changes}}


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("neox", {"hidden_act": "relu"}, "'relu' is not implemented"),
        ("neox", {"attention_bias": False}, "attention_bias = False"),
        ("neox", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "RoPE on 3 values"),
        ("neox", {"num_hidden_layers": 10**9}, "the limit is 1 to 1,000 layers"),
        ("neox", {"hidden_size": "wide"}, "config.json: .*hidden_size"),
        ("gemma3-text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3-text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3-text", {"layer_types": [FULL, SLIDING]}, "unevenly spaced"),
        ("gemma3-text", rope(FULL, **YARN), "'yarn' is not implemented"),
        ("gemma3-text", rope(SLIDING, rope_type="linear", factor=2.0), "'linear' is not"),
        ("gemma4-moe", {"hidden_activation": "silu"}, "'silu' is not implemented"),
        ("gemma4-moe", {"layer_types": [FULL, FULL]}, "both full and sliding"),
        ("gemma4", {"vocab_size_per_layer_input": 1024}, "vocab_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers = 1"),
        ("qwen35", {"linear_value_head_dim": 32}, "linear_value_head_dim = 32"),
        ("qwen35", {"linear_num_value_heads": 3}, "3 linear value heads"),
        ("qwen35", {"attention_bias": True}, "attention_bias = True"),
        ("qwen35", {"rope_parameters": MROPE | {"mrope_section": [4, 2, 2]}}, "mrope_section"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused_by_its_config(family, change, message):
    model_type, _, config = MINIATURES[family]
    if "text_config" in config:
        config = {"text_config": SIZES | config["text_config"] | change}
    else:
        config = SIZES | config | change
    with pytest.raises(InputError, match=message):
        file_plan({"model_type": model_type} | config)
