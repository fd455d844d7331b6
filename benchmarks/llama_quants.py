"""GPT-2 through llama.cpp's own quantizer, and back into a model that we can score."""

import subprocess
from pathlib import Path

import gguf

from workbench import models, tokenizer

_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 64)


def gguf_name(name: str) -> str:
    return _NAMES.get_name(name, try_suffixes=(".weight", ".bias"))


def write_gpt2(model: models.Model, source: str, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    files = tokenizer.read_files(source)
    vocabulary = files.json("vocab.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(files.text("merges.txt").splitlines()[1:])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    for name in model.tensors:
        values = model.matrix(name) if name in model.matrices else model.tensor(name)
        writer.add_tensor(gguf_name(name), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def imatrix(model: Path, text: str, out: Path, threads: int) -> None:
    out.with_suffix(".txt").write_text(text, encoding="utf-8")
    options = ("-c", 512, "-b", 512, "-t", threads, "--no-ppl")
    run("llama-imatrix", "-m", model, "-f", out.with_suffix(".txt"), "-o", out, *options)


def quantize(model: Path, importance: Path, kind: str, q8_embeddings: bool, threads: int) -> Path:
    out = model.with_name(f"{kind}.gguf")
    options = ("--token-embedding-type", "q8_0") * q8_embeddings
    run("llama-quantize", "--imatrix", importance, *options, model, out, kind, threads)
    return out
