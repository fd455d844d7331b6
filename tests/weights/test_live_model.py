import pytest
import torch

from workbench import InputError, WorkbenchWarning, models, weights
from workbench.weights import Corrected, LowRank, Rounding

CODE = models.Text("fitted", models.default_texts("calibration")[1].content[:3000])
TOKENS = torch.arange(1, 40)


def inputs_by_hook(model, module_name, tokens):
    seen = []
    module = model.module.get_submodule(module_name)
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model.module(tokens[None])
    return seen[0].flatten(0, -2)


def test_statistics_equal_those_seen_by_a_hook(model):
    calibration = weights.calibrate(model, "*", held_out=CODE, window=50, windows=1)
    for name in ("q_proj", "v_proj", "o_proj"):
        module = f"model.layers.1.self_attn.{name}"
        rows = inputs_by_hook(model, module, model.tokenize(CODE.content)[:50])
        stats = calibration.held_out[f"{module}.weight"]
        torch.testing.assert_close(stats.covariance, rows.T @ rows / 50)
    assert set(calibration.table().tokens) == {4 * 50}


def test_conv1d_statistics_apply_to_the_input_side(gpt2_folder):
    model, name = models.load_model(gpt2_folder), "transformer.h.0.attn.c_proj"
    model.module.transformer.h[0].attn.c_attn.bias[64 + 7] = 100  # value channel 7
    calibration = weights.calibrate(model, name, text=CODE, windows=1, blend=0)
    rows = inputs_by_hook(model, name, model.tokenize(CODE.content)[:64])
    changed = weights.what_if(model, LowRank(1, whiten=True), name, calibration)
    before, after = (m.module.get_submodule(name)(rows) for m in (model, changed.model))
    assert calibration.inputs[f"{name}.weight"].covariance.diagonal().argmax() == 7
    error = float((after - before).norm() / before.norm())
    assert error < 0.01
    assert changed.table.output_error[0] == pytest.approx(error, abs=1e-3)


def test_a_float16_activation_of_300_does_not_overflow(gpt2_folder):
    model = models.load_model(gpt2_folder)
    norm = model.module.half().transformer.h[1].ln_2
    norm.weight[3], norm.bias[3] = 0, 300
    (stats,) = weights.calibrate(model, "h.1.mlp.c_fc", held_out=CODE, windows=1).held_out.values()
    assert stats.covariance[3, 3] == 90_000
    assert weights.InputStats.of(torch.full((9, 2), 300.0).half()).covariance[0, 0] == 90_000


def test_one_nan_batch_in_four_stops_calibration_by_name(folder):
    model, factors = models.load_model(folder), iter([1, 1, float("nan"), 1])
    norm = model.module.model.layers[2].post_attention_layernorm
    norm.register_forward_hook(lambda _, __, output: output * next(factors))
    with pytest.raises(InputError, match=r"window 3 of fitted.*layers\.2\.mlp\.gate_proj"):
        weights.calibrate(model, text=CODE, window=32)


def test_an_idle_expert_is_shown_and_falls_back_openly(moe_folder):
    model = models.load_model(moe_folder)
    calibration = weights.calibrate(model, "experts", text=CODE, tokens=256)
    tokens = calibration.table().query("matrix.str.contains('down_proj')").tokens.tolist()
    assert tokens[5] == 0 and tokens.count(0) == 1 and sum(tokens) == 2 * 4 * 64
    with pytest.warns(WorkbenchWarning, match="2 matrices.*expert_5.*data-free"):
        codec = Corrected(Rounding(3), LowRank(2, whiten=True))
        result = weights.what_if(model, codec, "experts", calibration)
    assert (
        result.table[result.table.note != ""].matrix.str.endswith("expert_5").tolist() == [True] * 2
    )
    data_free = weights.what_if(model, Corrected(Rounding(3), LowRank(2)), "experts").model
    assert torch.equal(*(m.matrix("down_proj.expert_5") for m in (result.model, data_free)))
    assert not torch.equal(*(m.matrix("down_proj.expert_4") for m in (result.model, data_free)))


def test_output_error_is_scored_on_held_out_text(model):
    prose = models.Text("prose", models.default_texts()[0].content)
    name = "model.layers.1.mlp.down_proj"
    calibration = weights.calibrate(model, name, text=CODE, held_out=prose, window=64, windows=1)
    matrix = weights.load_matrix(model, name, calibration)
    trip = weights.round_trip(matrix, LowRank(16, whiten=True))
    rows = inputs_by_hook(model, name, model.tokenize(prose.content)[:64])
    error = (rows @ (trip.decoded - matrix.weight).T).norm() / (rows @ matrix.weight.T).norm()
    assert trip.row()["output_error"] == pytest.approx(float(error), rel=1e-4)
    assert trip.row()["scored_on"] == "held-out"
    with pytest.raises(InputError, match="is used for calibration"):
        weights.compare(model, Rounding(), name, calibration, text=CODE)


def test_what_if_changes_only_the_selection_of_only_the_copy(model):
    before = {name: model.tensor(name) for name in model.tensors}
    result = weights.what_if(model, Rounding(2), "layers.1.mlp")
    changed = [name for name in before if not torch.equal(result.model.tensor(name), before[name])]
    assert sorted(changed) == model.select("layers.1.mlp")
    assert all(torch.equal(model.tensor(name), tensor) for name, tensor in before.items())
    assert (result.nbytes, result.bits_per_weight) == (3 * 96 * 256 * 2.5 / 8, 2.5)
    again = weights.what_if(model, Rounding(2), "layers.1.mlp")
    assert torch.equal(again.model.logits(TOKENS), result.model.logits(TOKENS))
    assert not torch.equal(model.logits(TOKENS), result.model.logits(TOKENS))


def test_a_changed_embedding_counts_once_and_stays_tied(model):
    result = weights.what_if(model, Rounding(4), ["embed_tokens", "lm_head"])
    assert result.weights == 1024 * 96
    assert result.model.module.lm_head.weight is result.model.module.model.embed_tokens.weight


def test_what_if_warns_when_nothing_is_saved(model):
    with pytest.warns(WorkbenchWarning, match="saves nothing"):
        weights.what_if(model, LowRank(48), "q_proj")


def test_compare_agrees_with_evaluate_and_ranks_the_methods(model):
    calibration = weights.calibrate(model)
    codecs = [Rounding(8), Rounding(3), LowRank(16, whiten=True), LowRank(16)]
    table = weights.compare(model, codecs, calibration=calibration, windows=1)
    alone = models.evaluate(weights.what_if(model, codecs[1]).model, model, windows=1, prompts=())
    assert table[table.setting == "3 bits"].kl.tolist() == alone.scores.kl.tolist()
    for _, rows in table.groupby("text"):
        assert rows.kl.is_monotonic_increasing
    dead = model.with_matrices({"lm_head": torch.zeros(1024, 96)})
    chance = models.evaluate(dead, model, windows=1, prompts=()).scores.kl
    assert table.uniform_kl[:4].tolist() == pytest.approx(chance.tolist(), rel=1e-4)
