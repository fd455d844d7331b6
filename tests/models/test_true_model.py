"""The model that runs is the one that was given, by whichever way it is loaded."""

import json

import pytest
import tokenizers
import torch
import transformers
from builders import TINY_LLAMA, edit_config, edit_tensors, load_shards
from family_builders import (
    EXPERTS,
    GRANITE,
    WORDS,
    byte_level,
    converted_sentencepiece,
    edit_json,
    miniature,
    qwen,
    sample_text,
)

from workbench import InputError, WorkbenchWarning, convert, ggufio, models, step35
from workbench.models.load import load_paged
from workbench.weights import wbk

TOKENS = torch.arange(5, 40)
QUICK = {"window": 64, "windows": 2, "prompts": ()}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def check_every_loader(source, wanted):
    paged = load_paged(models.open_checkpoint(source), torch.device("cpu"))
    for model in (models.load_model(source), paged):
        torch.testing.assert_close(model.logits(TOKENS), wanted, atol=2e-4, rtol=0)


def as_transformers(folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return module(TOKENS[None]).logits[0].detach()


def test_a_head_of_its_own_outweighs_the_flag(folder, tmp_path):
    def train_head(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table + 0.02 * torch.randn_like(table)

    edit_tensors(folder, train_head)
    wanted = as_transformers(folder)
    for source in (folder, convert.to_gguf(folder, tmp_path / "a.gguf", "f32").paths[0]):
        check_every_loader(source, wanted)
    torch.testing.assert_close(step35.load(folder)(TOKENS[None])[0], wanted, atol=2e-4, rtol=0)
    file = wbk.compress(folder, tmp_path / "a.wbk", data_free=True)
    check_every_loader(file, as_transformers(wbk.restore(file.path, tmp_path / "back").folder))


def test_gemma_4s_head_is_not_tied_to_its_larger_table_for_layers(tmp_path):
    sizes = {"head_dim": 16, "global_head_dim": 16, "vocab_size_per_layer_input": 1056}
    module = miniature(tmp_path, "gemma4_text", byte_level(), sizes)
    check_every_loader(tmp_path, module(TOKENS[None]).logits[0])


@pytest.mark.parametrize("prefix", ["", "_orig_mod.model.", "module.model."])
def test_a_prefix_of_the_names_changes_nothing(prefix, tmp_path):
    module = miniature(tmp_path, "mixtral", byte_level(), EXPERTS | {"tie_word_embeddings": True})
    edit_tensors(tmp_path, lambda t: t.update({prefix + k[6:]: t.pop(k) for k in list(t)}))
    for source in (tmp_path, convert.to_gguf(tmp_path, tmp_path / "a.gguf", "f32").paths[0]):
        check_every_loader(source, module(TOKENS[None]).logits[0])


def test_an_unknown_prefix_is_shown(folder, tmp_path):
    edit_tensors(folder, lambda t: t.update({f"student.{k}": t.pop(k) for k in list(t)}))
    with pytest.raises(InputError, match=r"is missing; it has student\.model\."):
        convert.to_gguf(folder, tmp_path / "a.gguf")


def test_granite_saves_from_the_graph_as_it_was_stored(tmp_path):
    miniature(tmp_path / "a", "granitemoe", byte_level(), EXPERTS | GRANITE)
    saved = models.load_model(step35.load(tmp_path / "a")).save(tmp_path / "b")
    torch.testing.assert_close(load_shards(saved), load_shards(tmp_path / "a"))


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("pasted", [{"rope_scaling": YARN}, {"rope_theta": 1e4}])
def test_rope_that_is_stated_twice_and_differently_is_refused(pasted, folder, tmp_path):
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 1e6}, **pasted)
    for load in (models.load_model, step35.load, lambda m: convert.to_gguf(m, tmp_path / "a.gguf")):
        with pytest.raises(InputError, match=f"{next(iter(pasted))} .* rope_parameters"):
            load(folder)
    edit_config(folder, rope_theta=1e6)
    file = convert.to_gguf(folder, tmp_path / "a.gguf", "f32")
    check_every_loader(file.paths[0], as_transformers(folder))


@pytest.mark.parametrize("whole_words", [True, False])
def test_tokenizer_json_outweighs_the_class_that_is_named(whole_words, folder, tmp_path):
    byte_level(WORDS.replace("DIGITS", r"\p{N}{1,3}"), whole_words=whole_words)(folder)
    bpe = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    edit_json(folder / "tokenizer.json", model=bpe | {"merges": bpe["merges"][:100]})
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    wanted = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(sample_text()).ids
    )
    file = convert.to_gguf(folder, tmp_path / "a.gguf")
    assert file.keys["tokenizer.ggml.pre"] == ("llama-bpe" if whole_words else "dbrx")
    for source in (folder, file.paths[0]):
        assert models.load_model(source).tokenize(sample_text()).tolist() == wanted


def test_the_post_processor_decides_the_start_token_as_in_transformers(folder):
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>", add_bos_token=True)
    with pytest.warns(WorkbenchWarning, match="add_bos_token, but the post_processor"):
        ours = models.load_model(folder).tokenizer
    assert ours("a").input_ids == transformers.AutoTokenizer.from_pretrained(folder)("a").input_ids


def test_an_ollama_blob_and_an_lfs_pointer_are_known(model, folder, tmp_path):
    blob = convert.to_gguf(folder, tmp_path / ("sha256-" + "5e" * 32), "f32").paths[0]
    check_every_loader(blob, model.logits(TOKENS))
    for name in ("tokenizer.json", "model.safetensors", "a.gguf", "a.wbk"):
        (folder / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
        with pytest.raises(InputError, match=f"{name}: is a Git LFS pointer"):
            models.load_model(folder / name if name[0] == "a" else folder)


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("tokenizer.ggml.add_bos_token", True, r"start token: <\|endoftext\|> against none"),
        ("tokenizer.chat_template", TEMPLATE.replace(":", " says"), "the chat template"),
    ],
)
def test_another_start_token_or_template_is_compared_and_named(key, value, said, folder, tmp_path):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    same = convert.to_gguf(folder, tmp_path / "same.gguf", "f32").paths[0]
    ggufio.set_key(same, key, value, out=tmp_path / "other.gguf")
    chats = [[{"role": "user", "content": line}] for line in sample_text().splitlines()[:20]]
    with pytest.warns(WorkbenchWarning, match=said):
        other = models.evaluate(tmp_path / "other.gguf", folder, text=chats, **QUICK)
    alike = models.evaluate(same, folder, text=chats, **QUICK)
    assert len(other.differences) == 1 and other.differences[0] in repr(other)
    assert not alike.differences and other.minus(alike).difference.abs().max() < 1e-6


def test_a_padded_vocabulary_is_compared_on_the_ids_that_both_have(folder):
    name = "model.embed_tokens.weight"
    edit_tensors(folder, lambda t: t.update({name: torch.cat([t[name], t[name][:64]])}))
    edit_config(folder, vocab_size=1088)
    for pair in ((folder, TINY_LLAMA), (TINY_LLAMA, folder)):
        with pytest.warns(WorkbenchWarning, match="size of the vocabulary"):
            scores = models.evaluate(*pair, **QUICK).scores
        assert scores.kl.max() < 1e-6 and scores.top1_agreement.min() == 1


@pytest.mark.parametrize(
    ("write", "odd", "said"),
    [(converted_sentencepiece, "</s>\n", "special tokens"), (qwen, " e\u0301 ", "NFC")],
)
def test_our_own_file_is_compared_where_llama_cpp_cuts_otherwise(write, odd, said, tmp_path):
    miniature(tmp_path, "llama", write, {})
    file = convert.to_gguf(tmp_path, tmp_path / "a.gguf", "f32").paths[0]
    text = models.Text("odd", sample_text().replace("\n\n", odd))
    with pytest.warns(WorkbenchWarning, match=said):
        assert models.evaluate(file, tmp_path, text=text, **QUICK).scores.kl[0] < 1e-6


def test_special_tokens_under_other_ids_are_not_compared(tmp_path):
    (first,) = json.loads((TINY_LLAMA / "tokenizer.json").read_bytes())["added_tokens"]
    for names in ("ab", "ba"):
        added = [first | {"id": n, "content": f"<{x}>"} for n, x in enumerate(names, 1024)]
        miniature(tmp_path / names, "llama", byte_level(added_tokens=[first, *added]), {})
    with pytest.raises(InputError, match="different tokenizers"):
        models.evaluate(tmp_path / "ab", tmp_path / "ba", **QUICK)
