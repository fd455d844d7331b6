"""A changed model, saved, and opened again by transformers."""

import json

import pytest
import torch
import transformers
from builders import TINY_LLAMA, llama_as_gguf, load_shards
from miniatures import miniature

from workbench import InputError, models, step35, weights
from workbench.weights import Rounding

TOKENS = torch.arange(5, 25)


def check_opens(changed, folder):
    module = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer("def f(x):")["input_ids"] == changed.tokenizer("def f(x):")["input_ids"]
    with torch.no_grad():
        logits = module(TOKENS[None]).logits[0]
    torch.testing.assert_close(logits, changed.logits(TOKENS), atol=2e-4, rtol=1e-4)


def rounded(model):
    changed = weights.what_if(model, Rounding(3), "*").model
    assert (changed.logits(TOKENS) - model.logits(TOKENS)).abs().max() > 0.01
    return changed


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_transformers_opens_it_under_the_original_names(family, tmp_path):
    miniature(family, tmp_path / "original")
    changed = rounded(models.load_model(tmp_path / "original"))
    check_opens(changed, folder := changed.save(tmp_path / "changed"))
    assert load_shards(folder).keys() == load_shards(tmp_path / "original").keys()


@pytest.mark.parametrize("source", ["graph", "gguf", "bare module"])
def test_so_it_does_whatever_the_model_came_from(source, model, tmp_path):
    loaders = {
        "graph": lambda: models.load_model(step35.load(TINY_LLAMA)),
        "gguf": lambda: models.load_model(llama_as_gguf(tmp_path / "a.gguf")),
        "bare module": lambda: models.Model(model.module, model.tokenizer),
    }
    changed = rounded(loaders[source]())
    check_opens(changed, changed.save(tmp_path / "changed"))


def test_an_unchanged_step35_saves_as_it_was_stored(bundled, tmp_path):
    folder = models.load_model(bundled).save(tmp_path / "same", dtype="bfloat16")
    saved, original = load_shards(folder), load_shards(models.sample_model())
    assert saved.keys() == original.keys()
    for name, tensor in original.items():  # a norm's gain runs as 1 + the stored value
        torch.testing.assert_close(saved[name], tensor.bfloat16(), atol=1e-7, rtol=0)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"


def test_what_a_folder_cannot_hold_or_take_is_refused(bundled, model, tmp_path):
    edited = bundled.replace(edits={"result_norm": lambda value: 2 * value})
    with pytest.raises(InputError, match="not its edits"):
        models.load_model(edited).save(tmp_path / "a")
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(InputError, match="not an empty folder"):
        model.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
