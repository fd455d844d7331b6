"""Each family to GGUF and back, beside transformers and llama.cpp."""

import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from builders import (
    FIXTURES,
    STEP35,
    TINY_LLAMA,
    edit_config,
    llama_logits,
    llama_tokens,
    program,
    tokenizer_keys,
)
from builders import write_gguf as write_theirs
from family_builders import (
    MINIATURES,
    PROMPT,
    YARN,
    byte_level,
    converted_once,
    edit_json,
    miniature,
    sample_text,
    tokenizer_of,
)

from workbench import InputError, WorkbenchWarning, convert, ggufio, models, step35
from workbench.checkpoints.tokenizers import stop_ids
from workbench.convert.converting import gguf_contents
from workbench.families.registry import unpacked
from workbench.ggufio.pretokenizers import STOP_TOKENS
from workbench.ggufio.writer import write_gguf

GLM = FIXTURES / "glm-dsa"
each_family = pytest.mark.parametrize("family", MINIATURES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    def build(family, folder):
        model_type, _, tokenizer, config = MINIATURES[family]
        return miniature(folder, model_type, tokenizer, config)

    return converted_once(build, tmp_path_factory)


@pytest.mark.peer
@each_family
def test_llama_cpp_gives_the_ids_and_logits_of_transformers(family, made):
    folder, module, path = made(family)
    tokenizer, text = tokenizer_of(folder), sample_text()
    assert llama_tokens(path, text) == tokenizer(text)["input_ids"]
    awkward = f"  {text[-60:]}{tokenizer.eos_token}after {tokenizer.eos_token} it"
    assert llama_tokens(path, awkward) == tokenizer_of(path)(awkward)["input_ids"]
    expected = module(torch.tensor([tokenizer(PROMPT)["input_ids"]])).logits[0, -1]
    tolerance = 5e-3 if family == "gpt2" else 1e-4  # llama.cpp looks GELU up in 16 bits
    torch.testing.assert_close(llama_logits(path, PROMPT), expected, atol=tolerance, rtol=0)


@each_family
def test_a_file_reads_back_as_its_source(family, made, out):
    folder, module, path = made(family)
    source, file = models.open_checkpoint(folder), models.open_checkpoint(path)
    assert file.keys["general.architecture"] == MINIATURES[family][1]
    assert file.keys["general.name"] == family
    assert file.parameters - 8 * (family == "llama3") == source.parameters  # less rope_freqs
    back = unpacked(file)
    assert back.matrices.keys() == source.matrices.keys()
    assert all(torch.equal(back.tensor(name), source.tensor(name)) for name in source.tensors)
    assert all(torch.equal(back.matrix(name), source.matrix(name)) for name in source.matrices)
    model, text = models.load_model(path), sample_text()
    assert model.tokenizer(text)["input_ids"] == tokenizer_of(folder)(text)["input_ids"]
    assert model.tokenizer.decode(model.tokenize(text)) == text
    tokens = model.tokenize(text)[:100]
    torch.testing.assert_close(
        model.logits(tokens), module(tokens[None]).logits[0], atol=1e-4, rtol=0
    )
    again = convert.to_gguf(path, out, "f32")
    assert ggufio.diff(path, again).name.tolist() == []


def test_glm_reads_back_without_its_idle_tensors(tmp_path, out):
    folder = shutil.copytree(GLM, tmp_path / "glm")
    edit_config(folder, index_topk_pattern="FSF")
    convert.to_gguf(folder, out, "f32")
    model, arrays = models.load_model(out), np.load(GLM / "expected.npz")
    assert model.config["indexer_types"] == ["full", "shared", "full"]
    assert model.tokenize(str(arrays["text"])).tolist() == arrays["input_ids"].tolist()
    logits = model.logits(torch.tensor(arrays["input_ids"]))
    torch.testing.assert_close(logits, torch.tensor(arrays["logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_experts_saved_fused_give_the_same_file(family, made, tmp_path, out):
    model_type, _, tokenizer, config = MINIATURES[family]
    miniature(tmp_path / family, model_type, tokenizer, config, save_original_format=False)
    assert ggufio.diff(made(family)[2], convert.to_gguf(tmp_path / family, out, "f32")).empty


@pytest.mark.parametrize("family", [*MINIATURES, "glm"])
def test_rows_and_sizes_are_told_exactly(family, made, out):
    checkpoint = models.open_checkpoint(GLM if family == "glm" else made(family)[0])
    contents = gguf_contents(checkpoint)
    told = set()
    for name, tensor in contents.tensors.items():
        if parts := contents.rows(name):
            whole = torch.cat([piece.reshape(-1, tensor.shape[-1]) for piece in tensor.pieces()])
            rebuilt = torch.cat([checkpoint.matrix(p.matrix)[p.rows] * p.scale for p in parts])
            assert torch.equal(rebuilt, whole.float()), name
            told |= {part.matrix for part in parts}
    assert told == set(checkpoint.matrices)
    types = contents.plain_types("q8_0") | {"token_embd.weight": "Q4_0"}
    table = next(iter(contents.tensors["token_embd.weight"].pieces())).float().numpy()
    blocks = gguf.quantize(table, gguf.GGMLQuantizationType.Q4_0).tobytes()
    contents.write(out, types, {"token_embd.weight": [blocks[:99], blocks[99:]]}.get)
    assert out.stat().st_size == contents.nbytes(types)
    assert gguf.GGUFReader(out).tensors[0].data.tobytes() == blocks
    with pytest.raises(InputError, match=r"token_embd\.weight has 99 bytes"):
        contents.write(out, types, {"token_embd.weight": [blocks[:99]]}.get)


@pytest.mark.peer
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_a_quantized_and_split_file_of_llama_cpps_runs(family, made, out):
    subprocess.run(
        [program("llama-quantize"), made(family)[2], out, "Q8_0", "1"],
        check=True,
        capture_output=True,
    )
    split = [program("llama-gguf-split"), "--split-max-tensors", "9", out, out.with_name("part")]
    subprocess.run(split, check=True, capture_output=True)
    part = sorted(out.parent.glob("part-*"))[1]
    scores = models.evaluate(part, made(family)[0], windows=4, prompts=()).scores
    assert scores.kl.between(1e-7, 0.02).all()


@pytest.mark.parametrize("family", ["llama2", "llama3", "granitemoe"])
def test_the_graph_runs_scaled_rope_and_gguf_files(family, made):
    folder, module, path = made(family)
    tokens = torch.arange(100)[None]
    for source in (folder, path):
        torch.testing.assert_close(
            step35.load(source)(tokens), module(tokens).logits, atol=1e-4, rtol=0
        )


def test_another_architecture_runs_through_transformers_with_our_tokenizer(tmp_path, out):
    module = miniature(tmp_path / "model", "starcoder2", byte_level(), {"vocab_size": 1024})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.STARCODER2, 2)
    tensors = {
        names.get_name(name, (".weight", ".bias")): tensor.numpy()
        for name, tensor in module.state_dict().items()
    }
    sizes = {
        "block_count": 2,
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 96,
    }
    sizes |= {
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_epsilon": 1e-5,
        "rope.freq_base": 1e4,
    }
    keys = {"general.architecture": "starcoder2"} | {f"starcoder2.{k}": v for k, v in sizes.items()}
    model = models.load_model(write_theirs(out, keys | tokenizer_keys(pre="starcoder"), tensors))
    tokens = model.tokenize(PROMPT)
    assert tokenizer_of(out).tokenize(" 1") == ["Ġ", "1"] != tokenizer_of(TINY_LLAMA).tokenize(" 1")
    torch.testing.assert_close(model.logits(tokens), module(tokens[None]).logits[0])
    with pytest.raises(InputError, match="'martian' is not implemented"):
        tokenizer_of(write_theirs(out, keys | tokenizer_keys(pre="martian"), tensors))
    tensors["rope_freqs.weight"] = np.full(8, 2, "f4")
    with pytest.raises(InputError, match=r"rope_freqs\.weight is not implemented for 'starcoder2'"):
        models.load_model(write_theirs(out, keys | tokenizer_keys(), tensors))


def test_a_lone_tokenizer_model_cuts_as_sentencepiece_does(made):
    folder, text = made("llama2")[0], sample_text()
    theirs = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert tokenizer_of(folder)(text)["input_ids"] == theirs.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob = False is not implemented"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"rope_parameters": {"rope_type": "llama3"}}, "'llama3' is not implemented"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("llama3", {"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not implemented"),
        ("gpt2", {"activation_function": "relu"}, "'relu' is not implemented"),
        ("mixtral", {"num_local_experts": 10**9}, "but the config implies"),
        ("mixtral", {"num_hidden_layers": 1}, r"layers\.1\..* is not implemented"),
        ("granitemoe", {"residual_multiplier": 0}, "residual_multiplier is 0"),
    ],
)
def test_what_llama_cpp_would_run_otherwise_is_refused(
    family, config, message, made, tmp_path, out
):
    folder = shutil.copytree(made(family)[0], tmp_path / "model")
    edit_config(folder, **config)
    with pytest.raises(InputError, match=message):
        convert.to_gguf(folder, out)


def test_a_sliding_window_becomes_the_context(made, tmp_path, out):
    folder = shutil.copytree(made("mistral")[0], tmp_path / "model")
    edit_config(folder, sliding_window=64)
    with pytest.warns(WorkbenchWarning, match="ignores its sliding window"):
        assert convert.to_gguf(folder, out).keys["llama.context_length"] == 64


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.dimension_count", 8, "rope.dimension_count = 8 is not implemented"),
        ("llama.rope.scaling.type", "longrope", "'longrope' is not implemented"),
        ("llama.attention.causal", False, "attention.causal"),
        ("llama.block_count", 1, r"blk\.1\..* is not implemented"),
        ("llama.feed_forward_length", 4_000_000_000, "but the config implies"),
        ("tokenizer.ggml.pre", "martian", "pre-tokenizer 'martian' is not implemented"),
        ("tokenizer.ggml.eos_token_id", 9999, "eos_token_id is 9,999"),
    ],
)
def test_a_file_that_we_would_run_otherwise_is_refused(key, value, message, made, out):
    ggufio.set_key(made("llama3")[2], key, value, out=out)
    with pytest.raises(InputError, match=rf"out\.gguf: .*{message}"):
        models.load_model(out)


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("llama3", "llama.rope.freq_base"),
        ("granitemoe", "granitemoe.residual_scale"),
        (None, "step35.rope.freq_base"),
        (None, "step35.expert_weights_scale"),
    ],
)
def test_a_missing_key_that_changes_the_logits_warns(family, key, made, out):
    ggufio.remove_key(made(family)[2] if family else STEP35 / "flash-like.gguf", key, out=out)
    with pytest.warns(WorkbenchWarning, match=f"{key.split('.', 1)[1]} is missing"):
        step35.load(out)


@pytest.fixture
def chatty(folder):
    """Its end tokens are in its configs alone, and it has two chat templates."""
    edit_json(folder / "tokenizer_config.json", eos_token=None)
    edit_json(folder / "generation_config.json", eos_token_id=[0, 700, 701])
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    return folder


def test_stop_tokens_and_every_chat_template_are_kept(chatty, out):
    convert.to_gguf(chatty, out)
    assert gguf.GGUFReader(out).fields["tokenizer.chat_templates"].contents() == ["tool_use"]
    tokenizer = tokenizer_of(out)
    assert stop_ids(models.open_checkpoint(out), tokenizer) == [0, 700, 701]
    assert tokenizer.chat_template == {
        "default": "{{ messages[0].content }}",
        "tool_use": "{{ tools }}",
    }
    edit_json(chatty / "generation_config.json", eos_token_id=[0, 700, 701, 702])
    with pytest.warns(WorkbenchWarning, match="no key left for the stop token"):
        convert.to_gguf(chatty, out)


def test_generation_ends_at_any_stop_token(model, folder):
    first, second = model.tokenize(model.generate("The", 8))[:2].tolist()
    edit_json(folder / "generation_config.json", eos_token_id=[0, second])
    assert models.load_model(folder).generate("The", 8) == model.tokenizer.decode([first, second])


@pytest.mark.peer
@pytest.mark.parametrize("absent", [(), ("<|tool_response>",)])  # which decides about </s>
def test_llama_cpp_stops_where_we_do(absent, chatty, out):
    whole = json.loads((chatty / "tokenizer.json").read_bytes())
    added = [
        whole["added_tokens"][0] | {"id": 1024 + n, "content": token}
        for n, token in enumerate(token for token in STOP_TOKENS[1:] if token not in absent)
    ]
    edit_json(chatty / "tokenizer.json", added_tokens=whole["added_tokens"] + added)
    miniature(chatty, "llama", lambda folder: None, {"eos_token_id": [0, 700, 701]})
    convert.to_gguf(chatty, out)
    command = [program("llama-tokenize"), "-m", out, "-p", "a"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    theirs = set(map(int, re.findall(r"EOG token += (\d+)", log)))
    ours = stop_ids(models.open_checkpoint(out), tokenizer_of(out))
    assert theirs == set(ours) >= {0, 700, 701, 1024}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokenizer_config.json", '{"eos_token": "a",}'),
        ("tokenizer_config.json", '{"eos_token": 5}'),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}'),
        ("special_tokens_map.json", "[]"),
        ("added_tokens.json", "{"),
        ("generation_config.json", '{"eos_token_id": "0"}'),
        ("tokenizer.json", '{"model": 3}'),
        ("tokenizer.json", "{"),
    ],
)
def test_broken_tokenizer_json_names_its_file(name, text, folder):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=name):
        tokenizer_of(folder)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M",
        "openai-community/gpt2",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
    ],
)
def test_real_tokenizers_give_llama_cpps_ids(name, out):
    # llama-tokenize reads no tensor.
    write_gguf(out, gguf_contents(models.open_checkpoint(name)).keys, {}, list)
    text = sample_text() + tokenizer_of(name).eos_token + " after"
    assert (
        llama_tokens(out, text)
        == tokenizer_of(name)(text)["input_ids"]
        == tokenizer_of(out)(text)["input_ids"]
    )
