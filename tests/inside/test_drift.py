import numpy as np
import pytest
import torch
from builders import TINY_LLAMA

from workbench import InputError, models, step35, weights

OPTIONS = {"text": models.default_texts()[0], "window": 96, "windows": 1}


def test_a_model_does_not_drift_from_itself(bundled):
    row = step35.drift(bundled, bundled, **OPTIONS).row()
    assert row.pop("route_flips_chance") > 0.5
    assert max(row.values()) < 1e-6


def test_a_change_of_routes_alone_is_all_undone_by_the_replay(bundled):
    bias = bundled.get_parameter("blk.7.exp_probs_b.bias").detach().clone()
    bias[3] = -1e9
    drift = step35.drift(
        bundled.replace(tensors={"blk.7.exp_probs_b.bias": bias}), bundled, **OPTIONS
    )
    used = step35.survey_routes(bundled, **OPTIONS).at(7).used[:, 3]
    assert used.any() and np.array_equal(drift.flips[7], used)
    last, row = drift.layers.iloc[7], drift.row()
    assert last.route_flips == pytest.approx(used.mean() / 2) and last.starved_experts == 1
    assert (
        row["kl_weights_only"] < 1e-6 < row["kl"] == pytest.approx(row["kl_routes_only"], rel=0.01)
    )
    assert row["gate_drift"] == row["attention_change"] == 0
    assert repr(drift.colored(7)).count("[1]") == used.sum()


def test_gate_drift_and_kl_agree_with_the_other_views(bundled):
    rounded = weights.what_if(bundled, weights.Rounding(3)).model
    drift, ids = (
        step35.drift(rounded, bundled, **OPTIONS),
        rounded.tokenize(OPTIONS["text"].content),
    )
    old, new = (step35.read_heads(model, ids[:96]) for model in (bundled, rounded))
    assert drift.layers.gate_drift[5] == pytest.approx(abs(old.gates[5] - new.gates[5]).mean())
    overlap = np.minimum(old.attention[2], new.attention[2]).sum(-1).mean()
    assert drift.layers.attention_change[2] == pytest.approx(1 - overlap, abs=1e-5)
    scores = models.evaluate(rounded, bundled, prompts=(), **OPTIONS).scores
    assert drift.tokens.kl[:-1].mean() == pytest.approx(scores.kl[0], rel=0.01)


def test_a_dense_model_drifts_only_in_attention_and_another_shape_is_refused(bundled):
    dense = step35.load(TINY_LLAMA)
    row = step35.drift(weights.what_if(dense, weights.Rounding(3)).model, dense, **OPTIONS).row()
    assert row["attention_change"] > 0 and torch.tensor(row["route_flips"]).isnan()
    with pytest.raises(InputError, match="not built alike"):
        step35.drift(dense, bundled)
