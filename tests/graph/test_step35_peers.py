"""The graph beside a running llama.cpp, and beside transformers on real weights."""

import pytest
import torch
from builders import llama_logits, llama_tokens, step35_with_tokenizer, write_gguf

from workbench import models, step35
from workbench.ggufio.pretokenizers import PRE_TOKENIZERS

PROMPT = "def add(first, second): return first + second if first else None"


def assert_same_logits(graph, theirs):
    model = models.load_model(graph)
    torch.testing.assert_close(model.logits(model.tokenize(PROMPT))[-1], theirs, atol=1e-4, rtol=0)


@pytest.mark.peer
@pytest.mark.parametrize(
    "keys",
    [
        {"expert_gating_func": 3},
        {"expert_gating_func": 3, "expert_weights_norm": False},
        {"rope.scaling.factor": 4.0},
        {"rope.scaling.factor": 4.0, "rope.scaling.type": "none"},
        {
            "rope.dimension_count": 8,
            "rope.dimension_count_swa": 16,
            "rope.scaling.attn_factor": 1.3,
        },
    ],
    ids=str,
)
def test_settings_that_no_fixture_has_equal_llama_cpps(keys, tmp_path):
    path = step35_with_tokenizer(tmp_path / "a.gguf", {f"step35.{k}": v for k, v in keys.items()})
    assert_same_logits(step35.load(path), llama_logits(path, PROMPT))


@pytest.mark.peer
def test_a_control_vector_file_equals_llama_cpps(tmp_path):
    path = step35_with_tokenizer(tmp_path / "a.gguf")
    directions = {f"direction.{layer}": torch.randn(32).numpy() for layer in (1, 3)}
    vectors = write_gguf(tmp_path / "v.gguf", {"general.architecture": "controlvector"}, directions)
    theirs = llama_logits(path, PROMPT, "--control-vector", vectors)
    assert_same_logits(step35.Steer(vectors).apply(step35.load(path)), theirs)


@pytest.mark.hub
@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer_cuts_text_as_llama_cpp_does(pre, tmp_path):
    # GPT-2's merges cross digits and punctuation, so they show where text was cut.
    folder = models.open_checkpoint("openai-community/gpt2").folder
    path = step35_with_tokenizer(tmp_path / "a.gguf", folder=folder, pre=pre)
    text = "".join(text.content[:9000] for text in models.default_texts())
    text += "I'LL pay 1234567 or 3.14 in 2016...\n\n  naïve 你好, カタカナ (ok) 🙂  "
    text += "camelCase isn't a|b=`c` ~5 x~y ~~\n (~a) Привет… e\u0301te\u0301\n"
    assert step35.load(path).tokenizer(text)["input_ids"] == llama_tokens(path, text)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_real_weights_give_the_logits_of_transformers(name):
    from transformers import AutoModelForCausalLM

    model = models.load_model(step35.load(name))
    tokens = model.tokenize(models.default_texts()[0].content)[:128]
    ours = model.logits(tokens)
    del model
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens[None])
    torch.testing.assert_close(ours, theirs.logits[0], atol=1e-3, rtol=0)
