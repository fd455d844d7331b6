import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import gguf
import numpy as np
import pytest
import torch
from builders import edit_config, edit_tensors, finish_gguf, llama_as_gguf, save_with_tokenizer
from safetensors.torch import load_file, save_file

from workbench import InputError, WorkbenchWarning, models

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"
TOKENS = torch.arange(1, 40)


@pytest.fixture
def sharded(model, tmp_path):
    return save_with_tokenizer(model.module, tmp_path / "sharded", max_shard_size="500KB")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_float_type_is_read_exactly(tmp_path, dtype):
    weight = torch.randn(5, 7).to(dtype)
    save_file(
        {"w": weight, "norm": torch.ones(7), "ids": torch.ones(2, 2).long()},
        tmp_path / "a.safetensors",
    )
    checkpoint = models.open_checkpoint(tmp_path / "a.safetensors")
    assert checkpoint.select() == ["w"]
    assert checkpoint.tensor("w").dtype == dtype
    assert torch.equal(checkpoint.matrix("w"), weight.float())
    assert checkpoint.table().set_index("name").nbytes["w"] == weight.nbytes


def test_shards_give_the_same_model(model, sharded):
    assert len(models.open_checkpoint(sharded).files) > 2
    assert torch.equal(models.load_model(sharded).logits(TOKENS), model.logits(TOKENS))


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(sharded, indexed):
    lost = sorted(sharded.glob("*.safetensors"))[-1]
    lost.unlink()
    if not indexed:
        (sharded / "model.safetensors.index.json").unlink()
    with pytest.raises(InputError, match=f"shard {lost.name} is missing"):
        models.open_checkpoint(sharded)


def test_an_index_cannot_point_outside_its_folder(sharded):
    index = {"weight_map": {"w": "../other.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="not a file name in this folder"):
        models.open_checkpoint(sharded)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_embedding_counts_once_under_either_name(model, folder, names):
    def rename(tensors):
        embedding = tensors.pop(EMBEDDING)
        tensors.update({name: embedding.clone() for name in names})

    edit_tensors(folder, rename)
    checkpoint = models.open_checkpoint(folder)
    assert checkpoint.parameters == model.module.num_parameters()
    assert checkpoint.select("lm_head") == checkpoint.select("embed_tokens") == names[:1]
    assert checkpoint.find("lm_head").kind == "embedding"
    assert torch.equal(models.load_model(folder).logits(TOKENS), model.logits(TOKENS))


def test_an_untied_head_is_kept(folder):
    edit_config(folder, tie_word_embeddings=False)
    edit_tensors(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}))
    assert models.open_checkpoint(folder).find(HEAD).kind == "head"


def test_conv1d_is_turned_to_outputs_by_inputs_even_without_a_config(gpt2_folder, tmp_path):
    stored = load_file(gpt2_folder / "model.safetensors")
    save_file(stored, tmp_path / "bare.safetensors")
    name = "transformer.h.0.attn.c_proj.weight"
    for source in (gpt2_folder, tmp_path / "bare.safetensors"):
        checkpoint = models.open_checkpoint(source)
        assert torch.equal(checkpoint.matrix(name), stored[name].T)
        assert checkpoint.matrix("wte").shape == (1024, 32)


def test_stacked_experts_are_separate_matrices(moe_folder):
    name = "model.layers.0.mlp.experts.gate_up_proj"
    checkpoint = models.open_checkpoint(moe_folder)
    assert checkpoint.select(name) == [f"{name}.expert_{number}" for number in range(8)]
    stack = load_file(moe_folder / "model.safetensors")[name]
    assert torch.equal(checkpoint.matrix(f"{name}.expert_3"), stack[3])


def test_patterns(model):
    assert len(model.select()) == 4 * 7
    assert len(model.select(["layers.[01].mlp", "layers.3.*.?_proj"])) == 2 * 3 + 4
    with pytest.raises(InputError, match=f"nothing matches.*near names: {UP}"):
        model.select("layers.1.mlp.upp_proj")
    with pytest.raises(InputError, match="fits 4 matrices"):
        model.matrix("up_proj")


def test_a_weight_that_is_not_finite_is_named_only_when_read(folder):
    edit_tensors(folder, lambda tensors: tensors[UP][3, 4].fill_(float("inf")))
    checkpoint = models.open_checkpoint(folder)
    assert checkpoint.matrix("layers.0.mlp.up_proj").isfinite().all()
    for read in (lambda: checkpoint.matrix(UP), lambda: models.load_model(folder)):
        with pytest.raises(InputError, match=f"{UP} holds 1 NaN or infinite"):
            read()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 900_000), "model.safetensors: cut short"),
        (lambda f: (f / "model.safetensors").write_text("<html>"), "not safetensors"),
        (lambda f: (f / "model.safetensors").rename(f / "model.bin"), "pickles are never loaded"),
        (lambda f: (f / "config.json").write_text("{"), "config.json: not valid JSON"),
        (lambda f: (f / "config.json").unlink(), "without a config.json"),
        (lambda f: (f / "tokenizer.json").unlink(), "without a tokenizer.json"),
        (lambda f: edit_config(f, model_type="unheard-of"), "remote code is never run"),
        (lambda f: edit_config(f, quantization_config={}), "already quantized"),
        (lambda f: edit_config(f, intermediate_size=128), "config implies"),
        (lambda f: edit_config(f, intermediate_size=10**10), "config implies"),
        (lambda f: edit_config(f, num_hidden_layers=10**9), "config implies"),
        (lambda f: edit_tensors(f, lambda tensors: tensors.pop(UP)), f"lacks 1 tensors.*{UP}"),
    ],
)
def test_a_damaged_folder_gets_its_cause(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        models.load_model(folder)


def test_tensors_that_the_model_ignores_are_reported(folder):
    edit_config(folder, num_hidden_layers=3)
    with pytest.warns(WorkbenchWarning, match="no place for 9 tensors"):
        models.load_model(folder)


def test_json_saved_on_windows_gives_the_same_model(model, folder):
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert models.load_model(folder).generate("def f", 5) == model.generate("def f", 5)


def small_gguf(path, **options):
    kind = gguf.GGMLQuantizationType.Q4_0
    experts = gguf.quantize(np.random.default_rng(0).normal(size=(3, 4, 64)).astype("f4"), kind)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("token_embd.weight", np.ones((2, 64), "f2"))
    writer.add_tensor("blk.0.ffn_up_exps.weight", experts, raw_dtype=kind)
    writer.add_tensor("output_norm.weight", np.ones(64, "f4"))
    finish_gguf(writer)
    return torch.tensor(gguf.dequantize(experts, kind))


def test_gguf_is_dequantized_expert_by_expert(tmp_path):
    experts = small_gguf(tmp_path / "a.gguf")
    checkpoint = models.open_checkpoint(tmp_path / "a.gguf")
    assert torch.equal(checkpoint.tensor("blk.0.ffn_up_exps.weight"), experts)
    assert torch.equal(checkpoint.matrix("expert_2"), experts[2])
    assert checkpoint.find("expert_2").nbytes == 4 * 64 * 4.5 / 8
    assert checkpoint.tensor("output.weight").dtype == torch.float16


def test_one_part_of_a_split_gguf_opens_them_all(tmp_path):
    experts = small_gguf(tmp_path / "a.gguf", split_max_tensors=1)
    first, middle, last = sorted(tmp_path.glob("*.gguf"))
    assert models.open_checkpoint(last).matrix("expert_0").shape == experts[0].shape
    middle.unlink()
    with pytest.raises(InputError, match=middle.name):
        models.open_checkpoint(first)


def test_a_cut_gguf_says_what_is_missing(tmp_path):
    small_gguf(path := tmp_path / "a.gguf")
    os.truncate(path, path.stat().st_size - 40)
    with pytest.raises(InputError, match=r"40 more bytes, from output_norm\.weight"):
        models.open_checkpoint(path)


def test_a_mutated_gguf_opens_or_is_refused(tmp_path):
    small_gguf(path := tmp_path / "a.gguf")
    clean, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(clean)
        data[rng.randrange(350)] = rng.randrange(256)
        path.write_bytes(data)
        try:
            checkpoint = models.open_checkpoint(path)
            for name in checkpoint.matrices:
                checkpoint.matrix(name)
        except InputError:
            refused += 1
    assert 100 < refused < 500


def test_a_gguf_runs_like_its_source(model, tmp_path):
    result = models.evaluate(llama_as_gguf(tmp_path / "a.gguf"), model, windows=1, prompts=())
    assert result.scores.kl.max() < 1e-6


@pytest.mark.parametrize("name", ["./absent", "absent.safetensors", "a/b/c", "", "x" * 300 + "/."])
def test_an_absent_path_is_not_looked_up_on_the_hub(name):
    with pytest.raises(InputError, match="no such file or folder"):
        models.open_checkpoint(name)


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


@pytest.mark.parametrize(
    ("offline", "message"), [("0", "no such model"), ("1", "cannot be reached")]
)
def test_an_unknown_id_and_no_network_are_told_apart(tmp_path, offline, message):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": offline,
            "HF_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "workbench", "evaluate", "someone/absent"]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert line.startswith("workbench: someone/absent") and message in line
