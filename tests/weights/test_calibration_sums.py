"""Calibration's sums against closed forms, on a model wider than one strip of a covariance."""

import pytest
import torch
from builders import save_with_tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

from workbench import models, weights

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
    monkeypatch.setattr("workbench.weights.calibration.calibrate._SINK_SHARE", 0)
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
