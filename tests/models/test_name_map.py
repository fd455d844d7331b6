"""A matrix has the checkpoint's name, whatever loading does to it."""

import pytest
import torch
import transformers
from builders import TINY_LLAMA, edit_tensors, save_with_tokenizer

from workbench import InputError, models, step35, weights
from workbench.cli import main

TOKENS = torch.arange(1, 30)
SMALL = {
    **{"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3},
    **{"num_local_experts": 4, "max_position_embeddings": 64},
}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "tie_word_embeddings": True}


def saved(kind, folder, **config):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **config)
    return save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), folder)


@pytest.mark.parametrize(
    ("kind", "config", "load"),
    [("mixtral", {}, models.load_model), ("granitemoe", GRANITE, step35.load)],
    ids=["fused by transformers", "split and scaled by the graph"],
)
def test_reading_and_changing_a_matrix_is_as_on_disk(kind, config, load, tmp_path):
    folder = saved(kind, tmp_path, **config)
    stored, model = models.open_checkpoint(folder), models.load_model(load(folder))
    assert stored.matrices.keys() <= model.matrices.keys()
    for name in stored.matrices:
        torch.testing.assert_close(model.matrix(name), stored.matrix(name))
    new = {name: torch.randn(info.shape) / 3 for name, info in stored.matrices.items()}
    changed = model.with_matrices(new)

    def replace(tensors):
        for name, info in stored.matrices.items():
            info.view(tensors[info.tensor]).copy_(new[name])

    edit_tensors(folder, replace)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS[None]).logits[0]
    torch.testing.assert_close(changed.logits(TOKENS), theirs.detach(), atol=1e-3, rtol=0)


def test_statistics_do_not_depend_on_the_backend(tmp_path):
    folder = saved("granitemoe", tmp_path, **GRANITE)
    ours, theirs = (
        weights.calibrate(source, windows=1, sensitivity=True).inputs
        for source in (step35.load(folder), folder)
    )
    for name, stats in theirs.items():
        # Sensitivities are scaled to the covariance: only their product, the KL of noise, is fixed.
        harms = [each.sensitivity * each.covariance.diag().mean() for each in (ours[name], stats)]
        torch.testing.assert_close(*harms, rtol=0.001, atol=1e-9)


def test_experts_with_equal_rows_keep_their_own_statistics(tmp_path):
    folder = saved("mixtral", tmp_path / "model")
    edit_tensors(folder, lambda t: [v[0].zero_() for k, v in t.items() if ".experts." in k])
    calibration = weights.calibrate(folder, "layers.0", windows=1)
    tokens = [stats.tokens for name, stats in calibration.inputs.items() if ".w3." in name]
    assert len(set(tokens)) == 4 and sum(tokens) == 4 * 2 * 64
    options = ["--method", "whitened", "--rank", "4", "--select", "experts"]
    assert main(["compress", str(folder), str(tmp_path / "a.genesis"), *options]) == 0


def test_the_modules_own_names_are_refused(tmp_path):
    model = models.load_model(saved("mixtral", tmp_path))
    graph = models.load_model(step35.load(TINY_LLAMA))
    for source, name in ((model, "experts.gate_up_proj"), (graph, "blk.1.attn_q.weight")):
        for read in (source.select, source.matrix, source.tensor):
            with pytest.raises(InputError, match=name):
                read(name)
    assert graph.select("lm_head") == ["model.embed_tokens.weight"]
