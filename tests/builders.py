"""Files for tests, written by other libraries than the code under test."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parent / "fixtures"
TINY_LLAMA = FIXTURES / "tiny-llama"
STEP35 = FIXTURES / "step35"
ROOT = Path(__file__).parent.parent

needs_raptorq = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="raptorq has no wheel here"
)


def program(name):
    return shutil.which(name) or pytest.fail(f"{name} is not on PATH; .ci/run installs it")


def llama_logits(path, prompt, *options, cache=("-fa", "off", "-ctk", "f32", "-ctv", "f32")):
    """llama.cpp's logits at the last token, by default with nothing rounded to 16 bits."""
    command = [program("llama-debug"), "-m", path, "-p", prompt, "--save-logits", *options]
    exact = [*cache, "--logits-output-dir", path.parent]
    subprocess.run([*command, *exact], check=True, capture_output=True)
    return torch.tensor(np.fromfile(path.parent / f"llamacpp-{path.stem}.bin", "f4"))


def llama_tokens(path, text):
    path.with_suffix(".txt").write_text(text, encoding="utf-8")
    command = [program("llama-tokenize"), "-m", path, "-f", path.with_suffix(".txt"), "--no-escape"]
    return json.loads(subprocess.check_output([*command, "--ids", "--log-disable"]))


def save_with_tokenizer(module, folder, **options):
    module.save_pretrained(folder, **options)
    for path in TINY_LLAMA.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def edit_tensors(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_shards(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, keys, tensors, alignment=None):
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    if alignment:
        writer.add_custom_alignment(alignment)
    kinds = gguf.GGUFValueType
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor)
    finish_gguf(writer)
    return path


def step35_variant(path, keys=(), tensors=(), source="flash-like.gguf"):
    """A fixture with other keys and tensors; None removes one."""
    reader = gguf.GGUFReader(STEP35 / source)
    kept = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    stored = {tensor.name: tensor.data for tensor in reader.tensors}
    return write_gguf(path, kept | dict(keys), stored | dict(tensors))


def tokenizer_keys(folder=TINY_LLAMA, pre="gpt-2"):
    bpe = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(bpe["vocab"], key=bpe["vocab"].get),
        "token_type": [3] + [1] * (len(bpe["vocab"]) - 1),
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]],
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def step35_with_tokenizer(path, keys=(), tensors=(), **tokenizer):
    keys = tokenizer_keys(**tokenizer) | {"step35.vocab_size": None} | dict(keys)
    size = len(keys["tokenizer.ggml.tokens"])
    tables = np.random.default_rng(0).normal(size=(2, size, 32)).astype("f4")
    tensors = {"token_embd.weight": tables[0], "output.weight": tables[1] / 4} | dict(tensors)
    return step35_variant(path, keys, tensors)


def llama_as_gguf(path):
    """The tiny Llama as a float32 GGUF that llama.cpp runs."""
    folder = TINY_LLAMA
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    keys = {
        "general.architecture": "llama",
        "general.name": "sample",
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": 10000.0,
        "tokenizer.ggml.add_bos_token": False,
    }
    tensors = {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            count = heads if "q_proj" in name else kv_heads
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).transpose(1, 2).flatten(0, 2)
        tensors[names.get_name(name, try_suffixes=(".weight",))] = tensor.float().numpy()
    return write_gguf(path, keys | tokenizer_keys(), tensors)
