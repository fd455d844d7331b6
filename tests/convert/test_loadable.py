"""Files that llama.cpp loads, with what their author said of them."""

import json
import shutil
import subprocess

import gguf
import pytest
import transformers
from builders import TINY_LLAMA, edit_tensors, llama_logits, llama_tokens, program
from family_builders import byte_level, edit_json, miniature

from workbench import InputError, WorkbenchWarning, convert, ggufio, models
from workbench.cli import main

CARD = "\ufeff---\r\nlicense: other\r\nlicense_name: own-1.0\r\ntags: [a]\r\n---\r\n# A model\r\n"
SAMPLING = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25}


@pytest.fixture
def published(tmp_path):
    folder = shutil.copytree(TINY_LLAMA, tmp_path / "Small-0.5M-Instruct")
    (folder / "README.md").write_bytes(CARD.encode())
    edit_json(folder / "generation_config.json", do_sample=True, **SAMPLING)
    return folder


def test_sampling_licence_and_size_label_are_carried(published, out, tmp_path):
    convert.to_gguf(published, out)
    for path in (out, convert.to_gguf(out, tmp_path / "again.gguf").paths[0]):
        fields = gguf.GGUFReader(path).fields
        found = {k[8:]: (f.types[0].name, f.contents()) for k, f in fields.items()}
        assert found.items() >= {
            "sampling.temp": ("FLOAT32", 1),
            "sampling.top_k": ("INT32", 20),
            "sampling.top_p": ("FLOAT32", 0.5),
            "sampling.penalty_repeat": ("FLOAT32", 1.25),
            "license": ("STRING", "other"),
            "license.name": ("STRING", "own-1.0"),
            "size_label": ("STRING", "0.5M"),
        }.items()  # fmt: skip
    assert convert.to_gguf(TINY_LLAMA, out).keys["general.size_label"] == "492K"


@pytest.mark.peer
def test_llama_cpp_samples_as_the_author_asks(published, out):
    convert.to_gguf(published, out)
    command = [program("llama-completion"), "-m", out, "-p", "a", "-n", "1", "-no-cnv"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert all(s in log for s in ("top_k = 20", "top_p = 0.500", "repeat_penalty = 1.250"))


@pytest.mark.peer
def test_no_name_stops_llama_cpp_from_loading_it(tmp_path, out):
    folder = shutil.copytree(TINY_LLAMA, tmp_path / "Delphi-3b-phi3")
    file = convert.to_gguf(folder, out, "f32")
    assert file.keys["general.name"] == "Delphi 3b-phi 3" and len(llama_tokens(out, "a")) == 1
    with pytest.raises(InputError, match="for Phi-3, and fail to load it"):
        ggufio.set_key(out, "general.name", "my-phi3")


@pytest.mark.peer
def test_a_file_that_is_named_phi_3_strips_spaces_as_in_llama_cpp(tmp_path, out):
    added = json.loads((TINY_LLAMA / "tokenizer.json").read_bytes())["added_tokens"]
    names = enumerate(["<unk>", "<s>", "</s>", "<|end|>"], 1024)
    added += [added[0] | {"id": number, "content": name} for number, name in names]
    miniature(tmp_path / "model", "llama", byte_level(added_tokens=added), {})
    convert.to_gguf(tmp_path / "model", out)
    ggufio.set_key(out, "general.name", "Phi-3")
    text = "a<|end|>  b<s>  c</s>\nd"
    assert models.load_model(out).tokenize(text).tolist() == llama_tokens(out, text)


@pytest.mark.peer
def test_a_token_past_the_embeddings_or_one_that_strips_is_no_obstacle(folder, out):
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    loaded.add_special_tokens({"pad_token": "<pad>"})
    loaded.save_pretrained(folder)
    first, pad = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[first | {"lstrip": True}, pad])
    with pytest.warns(WorkbenchWarning) as said:
        keys = convert.to_gguf(folder, out, "f32").keys
    assert "'<pad>': past" in str(said[0].message) and "lstrip" in str(said[1].message)
    assert "tokenizer.ggml.padding_token_id" not in keys and len(llama_logits(out, "a")) == 1024


@pytest.mark.parametrize("value", [7e4, 1e30])
def test_a_weight_that_no_type_holds_is_named_before_calibrating(value, folder):
    edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][-1, 0].fill_(value))
    with pytest.raises(InputError, match=r"embed_tokens\.weight holds .* too large"):
        convert.Encoder(folder)


EDITS = {
    "llama.rope.scaling.factor": ("4", "f32"),
    "llama.rope.freq_base": ("500000", "f32"),
    "llama.rope.scaling.finetuned": ("1", "bool"),
    "llama.attention.head_count_kv": ("[1, 1, 1, 1]", "[u32]"),
    "general.version": ("2", "string"),
    "general.sampling.top_k": ("5", "i32"),
}


def test_an_edit_takes_the_type_that_llama_cpp_needs(out):
    convert.to_gguf(TINY_LLAMA, out)
    ggufio.remove_key(out, "llama.rope.freq_base")
    for key, (value, kind) in EDITS.items():
        assert main(["gguf", "set", str(out), key, value]) == 0
        assert ggufio.open_gguf(out).keys.type(key) == kind
    for value, kind, message in [(4, "u32", "needs .* as f32, not u32"), ("x", None, "valid f32")]:
        with pytest.raises(InputError, match=message):
            ggufio.set_key(out, "llama.rope.freq_base", value, kind)


@pytest.mark.peer
def test_llama_cpp_loads_the_edited_file_and_runs_it_as_we_do(out):
    convert.to_gguf(TINY_LLAMA, out, "f32")
    ggufio.set_key(out, "llama.rope.scaling.factor", 4)
    model, prompt = models.load_model(out), "def add(first, second):"
    assert (model.logits(model.tokenize(prompt))[-1] - llama_logits(out, prompt)).abs().max() < 1e-3
