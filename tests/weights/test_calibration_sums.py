"""Calibration's sums against closed forms, on a model wider than one strip of a covariance."""

import pytest
import torch
from builders import save_with_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from workbench import models, weights
from workbench.models.scorer import Scorer

TEXT = models.Text("code", models.default_texts("calibration")[1].content[:2000])
ALONE = {"text": TEXT, "blend": 0, "windows": 4}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 300, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=1024, num_hidden_layers=1, initializer_range=0.3, **sizes)
    folder = save_with_tokenizer(LlamaForCausalLM(config), tmp_path_factory.mktemp("wide"))
    return models.load_model(folder)


def test_a_wide_covariance_is_whole(wide, monkeypatch):
    monkeypatch.setattr("workbench.weights.engine._SINK_SHARE", 0)
    seen, layer = [], wide.module.model.layers[0].mlp.down_proj
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        (stats,) = weights.calibrate(wide, "down_proj", window=40, **ALONE).inputs.values()
    rows = torch.cat(seen)
    assert stats.tokens == len(rows) == 160
    torch.testing.assert_close(stats.covariance, rows.T @ rows / 160, atol=1e-4, rtol=1e-4)


def test_an_embeddings_rows_matter_as_often_as_their_tokens_occur(wide):
    seen, table = [], wide.module.model.embed_tokens
    with table.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        found = weights.calibrate(wide, "embed_tokens", window=40, sensitivity=True, **ALONE)
    (stats,) = found.inputs.values()
    torch.testing.assert_close(stats.sensitivity, torch.cat(seen).bincount(minlength=1024) / 160)


def test_weighting_tokens_moves_the_covariance_and_keeps_its_scale(wide):
    options = ALONE | {"window": 200, "windows": 1}
    (plain,), (weighted,) = (
        weights.calibrate(wide, "up_proj", sensitivity=on, **options).inputs.values()
        for on in (False, True)
    )
    # After a norm with unit weights every input has |x|² = 32, and the tokens' weights average 1.
    assert weighted.covariance.trace() == pytest.approx(32, rel=1e-3)
    assert (weighted.covariance - plain.covariance).norm() > 0.05 * plain.covariance.norm()


@pytest.mark.parametrize("enough", [10**9, 0], ids=["every gradient", "every other"])
def test_sensitivities_give_the_kl_of_noise_where_tokens_cancel(enough, model, monkeypatch):
    """Attention averages values, so errors in them cancel; token by token they would add up."""
    monkeypatch.setattr("workbench.weights.calibration.layerwise._ENOUGH_TOKENS", enough)
    text = models.Text("code", models.default_texts("calibration")[1].content[:12_000])
    reading = {"text": text, "window": 128, "windows": 32}
    found = weights.calibrate(model, "v_proj", blend=0, sensitivity=True, **reading)
    scorer = Scorer.on(model, [text], 128, 32).against(model, keep=True)
    for name, stats in found.inputs.items():
        weight, size = model.matrix(name), 0.02 * model.matrix(name).std()
        noisy = (
            model.with_matrices({name: weight + size * torch.randn_like(weight)}) for _ in "abcd"
        )
        measured = sum(scorer.score(each)["kl"] for each in noisy) / 4
        predicted = size**2 * stats.sensitivity.sum() * stats.covariance.trace() / 2
        assert stats.tokens == 4096 and float(predicted) == pytest.approx(measured, rel=0.2)
