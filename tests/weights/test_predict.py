"""`predict` and `allocate`, against the closed form, brute force and the measured KL."""

import copy
import gc
import itertools
import weakref
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from builders import FIXTURES, TINY_LLAMA, edit_config, edit_tensors

from workbench import InputError, WorkbenchWarning, models, weights
from workbench.models.scorer import Scorer
from workbench.weights import (
    Awq,
    Fp8,
    Ggml,
    Gptq,
    Hadamard,
    LowRank,
    Nf4,
    Nvfp4,
    Recipe,
    Rounding,
    SearchedGgml,
    allocate,
    predict,
)
from workbench.weights.calibration.windows import draw, draw_unseen
from workbench.weights.engine import Engine
from workbench.weights.lab import costs
from workbench.weights.lab.allocate import Candidates
from workbench.weights.lab.measure import Runner
from workbench.weights.lab.predict import costs_of
from workbench.weights.lab.routing import Importance, _harm

FITTED, UNSEEN = sorted((FIXTURES / "sampled").glob("*.txt"))
BITS = [Rounding(bits) for bits in (3, 4, 5, 6)]


@dataclass
class Shrunk(weights.Codec):
    """A reader's own: every weight off by the same share, in a byte for each."""

    share: float

    def encode(self, matrix):
        return (matrix.weight * (1 - self.share)).numpy().tobytes()

    def decode(self, data, shape):
        return np.frombuffer(data, np.float32).reshape(shape)


class Bytes(weights.Codec):
    """Another, with no dataclass and no hint."""

    def __init__(self, levels):
        self._levels = levels

    def encode(self, matrix):
        step = matrix.weight.abs().max() / self._levels
        return step.numpy().tobytes() + (matrix.weight / step).round().char().numpy().tobytes()

    def decode(self, data, shape):
        return np.frombuffer(data, np.int8, offset=4).reshape(shape) * np.frombuffer(data, "f4", 1)


def calibrated(model, **options):
    options = {"window": 256, "windows": 8, "sensitivity": True} | options
    return weights.calibrate(model, "*", text=FITTED, blend=0, **options)


def scorer_of(model):
    text = models.Text.read(UNSEEN)
    return Scorer.on(model, [text], 256, 6).against(model, keep=True)


@pytest.fixture(scope="module")
def calibration(model):
    return calibrated(model)


@pytest.fixture(scope="module")
def measured(model, calibration):
    scorer = scorer_of(model)
    return lambda recipe: scorer.score(weights.what_if(model, recipe, None, calibration).model)[
        "kl"
    ]


@pytest.fixture(scope="module")
def moe(bundled):
    model = models.load_model(bundled)
    return model, calibrated(model)


def test_an_own_codec_costs_what_the_formula_says(model, calibration):
    name = "model.layers.2.mlp.up_proj.weight"
    change, stats = 0.01 * model.matrix(name).double(), calibration.inputs[name]
    expected = torch.einsum(
        "i,ij,jk,ik", stats.sensitivity.double(), change, stats.covariance.double(), change
    )
    found = predict(model, {name: Shrunk(0.01)}, calibration)
    assert found.kl == pytest.approx(float(expected) / 2, rel=1e-3)
    assert found.nbytes == model.nbytes + 2 * change.numel()
    assert found.table.matrix.tolist() == list(model.matrices)
    assert found.table.set_index("matrix").error[name] == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize(
    "recipe",
    [
        {"*": Rounding(5)},
        {"self_attn": Rounding(4), "mlp": Rounding(3), "layers.0": None},
        {"mlp": Gptq(3), "layers.3.self_attn.o_proj": LowRank(48, whiten=True)},
    ],
)
def test_the_prediction_is_near_the_measured_kl(model, calibration, measured, recipe):
    assert 1 / 1.5 < predict(model, recipe, calibration).kl / measured(recipe) < 1.5


@pytest.mark.parametrize(
    "codec",
    [
        *(Rounding(3, 48), Rounding(4, "tensor"), Gptq(4), Nf4(), Fp8(), Nvfp4(), Ggml("Q5_1")),
        *(SearchedGgml("IQ4_NL"), Awq(Hadamard(Rounding(4)), 0.5)),
    ],
    ids=lambda codec: codec.label,
)
def test_sampled_rows_give_the_exact_bytes_and_nearly_the_kl(model, calibration, codec):
    recipe = {"embed_tokens": codec}
    found, real = (
        predict(model, recipe, calibration),
        weights.what_if(model, recipe, None, calibration),
    )
    assert found.nbytes == real.model_bytes
    name = "model.embed_tokens.weight"
    whole = costs_of(model, calibration).of_change(name, real.model.matrix(name))
    assert found.kl == pytest.approx(whole, rel=0.15)


def test_a_mean_in_the_heads_inputs_is_not_taken_for_a_risk(model, folder):
    name, weight = "lm_head.weight", torch.randn(model.matrix("model.embed_tokens.weight").shape)
    edit_config(folder, tie_word_embeddings=False)
    edit_tensors(folder, lambda tensors: tensors.update({name: weight}))
    seen, unseen = torch.randn(2, 4000, weight.shape[1]) + 30
    stats = replace(weights.InputStats.of(seen), sensitivity=torch.ones(len(weight)))
    calibration = replace(calibrated(folder, windows=1), inputs={name: stats})
    codec, matrix = Gptq(4), weights.Matrix(weight, inputs=stats)
    change = weight - codec.decode(codec.encode(matrix), matrix.shape)
    found = costs.Costs(Engine(folder, calibration=calibration), corrected=0).of({name: codec})
    real = float((change @ unseen.T).square().mean(1).sum()) / 2
    assert found[name].kl == pytest.approx(real, rel=0.35)


def test_each_pair_is_costed_once_and_light_matrices_need_no_run(model, calibration, monkeypatch):
    monkeypatch.setattr(Runner, "per_token", lambda *_: pytest.fail("it ran"))
    calls, cost = [], costs._cost
    monkeypatch.setattr(costs, "_cost", lambda *given: calls.append(1) or cost(*given))
    first = predict(model, {"layers.1": Shrunk(0.02)}, calibration)
    predict(model, {"layers.1.mlp": Shrunk(0.02), "layers.2.mlp": Shrunk(0.02)}, calibration)
    assert len(calls) == 7 + 3
    assert predict(TINY_LLAMA, {"layers.1": Shrunk(0.02)}, calibration).kl == first.kl


@pytest.mark.parametrize("codec", [Rounding(4), Rounding(5), Gptq(4), Gptq(3)], ids=repr)
def test_a_heavy_matrix_is_corrected_by_measuring(model, calibration, measured, codec):
    name = "model.layers.1.mlp.down_proj.weight"
    wrong = replace(
        calibration.inputs[name], sensitivity=100 * calibration.inputs[name].sensitivity
    )
    misled = replace(calibration, inputs={**calibration.inputs, name: wrong})
    found = predict(model, {name: codec}, misled)
    assert 1 / 1.5 < found.kl / measured({name: codec}) < 1.5
    assert found.table.set_index("matrix").correction[name] < 0.02


def test_attention_under_a_fitted_codec_is_corrected_by_role(model, calibration, measured):
    inputs = {
        name: replace(stats, sensitivity=stats.sensitivity / (10 if "v_proj" in name else 1))
        for name, stats in calibration.inputs.items()
    }
    misled, recipe = replace(calibration, inputs=inputs), {"layers.1.self_attn.v_proj": Gptq(3)}
    assert 1 / 1.5 < predict(model, recipe, misled).kl / measured(recipe) < 1.5
    assert (predict(model, {"v_proj": Rounding(4)}, misled).table.correction == 1).all()


def test_a_large_term_that_leads_a_recipe_is_measured_with_its_own_codec(
    model, calibration, measured
):
    recipe = {"layers.0.mlp.down_proj": LowRank(4)}
    with pytest.warns(WorkbenchWarning, match="too harsh") as warned:
        found = predict(model, recipe, calibration)
    assert warned[0].filename == __file__
    uncorrected = (found.table.kl / found.table.correction).sum()
    assert abs(np.log(found.kl / measured(recipe))) < 0.25 < abs(np.log(uncorrected / found.kl))


def test_a_mixture_of_experts_is_predicted_on_texts_of_unequal_harm():
    model = models.open_checkpoint(models.sample_model())
    names = tuple(name for name, info in model.matrices.items() if info.kind != "router")
    calibration = weights.calibrate(models.sample_model(), "*", sensitivity=True)
    found = predict(model, {names: Rounding(4)}, calibration)
    scores = weights.compare(model, {names: Rounding(4)}, window=256, windows=2)
    assert 1 / 1.3 < found.kl / scores.kl.mean() < 1.3


def test_corrections_are_measured_on_tokens_that_no_codec_saw(model):
    for texts in ([models.Text.read(FITTED)], models.default_texts("calibration")):
        for tokens in (1024, 16_384):
            read = draw(model, texts, 128, tokens).windows
            seen = {tuple(run) for _, ids in read for run in ids.unfold(0, 12, 1).tolist()}
            unseen = [ids for _, ids in draw_unseen(model, texts, read)]
            runs = [tuple(run) in seen for ids in unseen for run in ids.unfold(0, 12, 1).tolist()]
            assert len(runs) > 400 and np.mean(runs) < 0.1


@pytest.mark.hub
def test_pythias_late_attention_is_predicted_within_a_factor_of_two():
    model, name = "EleutherAI/pythia-160m", "layers.10.attention.query_key_value"
    calibration = weights.calibrate(model, name, window=256, windows=2, sensitivity=True)
    found = predict(model, {name: Rounding(4)}, calibration)
    measured = weights.compare(model, {name: Rounding(4)}, window=256, windows=1).kl.mean()
    assert (
        0.5 < found.kl / measured < 2 < (found.table.kl / found.table.correction).sum() / measured
    )


def test_kept_costs_never_serve_another_codec_or_other_weights(model, calibration):
    def kl(model, codec):
        return predict(model, codec, calibration, "layers.1.mlp.up_proj").kl

    before = kl(model, codec := Shrunk(0.03))
    codec.share = 0.06
    assert kl(model, codec) == pytest.approx(4 * before, rel=1e-3)
    assert kl(model, Bytes(100)) < kl(model, Bytes(10)) / 20  # their labels are the same
    edited = models.Model(copy.deepcopy(model.module), model.tokenizer)
    assert kl(edited, Shrunk(0.03)) == before
    edited.module.model.layers[1].mlp.up_proj.weight.data.mul_(3)
    assert kl(edited, Shrunk(0.03)) == pytest.approx(9 * before, rel=1e-3)


def test_kept_costs_keep_neither_the_model_nor_the_calibration_alive(model, calibration):
    other, copied = model.with_matrices({}), replace(calibration)
    predict(other, Rounding(4), copied, "layers.0")
    module, stats = weakref.ref(other.module), weakref.ref(copied)
    del other, copied
    gc.collect()
    assert module() is None and stats() is None


def test_a_harsh_recipe_says_so(model, calibration):
    assert not predict(model, Rounding(4), calibration).caveats
    for recipe, why in (
        ({"*": Rounding(2, "row")}, "above 0.5"),
        ({"layers.2.mlp.up_proj": LowRank(1)}, "up_proj"),
    ):
        with pytest.warns(WorkbenchWarning, match=f"too harsh.*{why}"):
            found = predict(model, recipe, calibration)
        assert found.too_harsh and "too harsh" in repr(found)


def test_a_calibration_that_will_not_do_is_refused(model):
    plain = weights.calibrate(model, "mlp", window=128, windows=4)
    with pytest.raises(InputError, match="without sensitivity=True"):
        predict(model, {"mlp": Rounding(4)}, plain)
    with pytest.raises(InputError, match=r'does not cover .*self_attn.*"\*"'):
        predict(model, Rounding(4), plain)


def test_tokens_that_change_expert_are_counted(moe):
    model, calibration = moe
    scorer = scorer_of(model)
    for recipe in ({"self_attn": Rounding(5)}, {"moe.gate": Rounding(4)}):
        found = predict(model, recipe, calibration)
        real = scorer.score(weights.what_if(model, recipe).model)["kl"]
        assert 1 / 1.5 < found.kl / real < 1.5
        assert found.kl - found.table.routing_kl.sum() < real / 2
    assert not predict(model, {"lm_head": Rounding(4)}, calibration).table.routing_kl.any()


@pytest.mark.parametrize(("experts", "chosen"), [(16, 2), (64, 8)])
def test_the_share_that_swaps_agrees_with_a_simulation(experts, chosen):
    logits, noise = torch.randn(20_000, experts), 0.02
    before, after = (
        values.topk(chosen).indices.sort().values
        for values in (logits, logits + noise * torch.randn_like(logits))
    )
    # With these importances, one swap does a harm of 1.
    stack = [Importance(chosen / 2 / experts, 0, 100 * chosen)] * experts
    swapped = float((before != after).any(1).float().mean())
    assert noise * _harm([stack], 100 * experts) == pytest.approx(swapped, rel=0.2)


def test_an_idle_expert_is_not_taken_to_be_free(moe_folder):
    model = models.load_model(moe_folder)
    found = predict(model, Rounding(3), calibrated(model, window=64), "experts")
    idle = found.table[found.table.matrix.str.endswith("expert_5")]
    assert len(idle) == 2 and (idle.kl > 0).all() and idle.kl.max() < found.table.kl.max() / 10
    assert "no calibration token reached 2" in found.caveats[0]


def test_error_budget_and_predict_agree(model, calibration):
    recipe = {"layers.1.mlp": Shrunk(0.1), "layers.2.mlp": Bytes(5)}
    with pytest.warns(WorkbenchWarning, match="saves nothing"):
        changed = weights.what_if(model, recipe).model
    budget = weights.error_budget(
        changed, model, "layer", windows=1, window=32, calibration=calibration
    )
    expected = predict(model, recipe, calibration).by("layer").set_index("layer").kl
    assert budget.kl_predicted.tolist() == pytest.approx(expected[budget.layer].tolist(), rel=1e-4)


def test_allocate_finds_what_brute_force_does(model, calibration):
    names = model.select(["layers.0.mlp", "layers.3.self_attn.v_proj"])
    codecs = [Rounding(3), LowRank(40, 8), Bytes(100), None]
    known, fixed = costs_of(model, calibration), Recipe({"layers.1": Rounding(5)})
    base = predict(model, fixed, calibration)
    tried = []
    for picks in itertools.product(codecs, repeat=len(names)):
        each = known.of({n: codec for n, codec in zip(names, picks, strict=True) if codec})
        saved = sum(model.matrices[n].nbytes - cost.nbytes for n, cost in each.items())
        tried.append((base.nbytes - saved, base.kl + sum(cost.kl for cost in each.values())))
    for size in np.linspace(min(tried)[0], max(tried)[0], 7).astype(int).tolist():
        recipe = allocate(model, codecs, calibration, size=size, fixed=fixed, select=names)
        found = predict(model, recipe, calibration)
        assert found.nbytes <= size
        assert found.kl == pytest.approx(min(kl for nbytes, kl in tried if nbytes <= size))
    for point in Candidates.of(known, codecs, fixed, names).frontier().itertuples():
        assert point.kl == pytest.approx(min(kl for nbytes, kl in tried if nbytes <= point.bytes))


def test_allocate_beats_uniform_rounding_around_fixed_lines(model, calibration, measured):
    uniform = {"*": Rounding(4)}
    size = predict(model, uniform, calibration).nbytes
    recipe = allocate(model, BITS, calibration, size=float(size))
    assert 0.99 * size < weights.what_if(model, recipe).model_bytes <= size
    assert measured(recipe) < measured(uniform) / 1.15
    fixed = Recipe({"layers.0": None, "layers.0.mlp": Rounding(8)})
    around = allocate(model, BITS, calibration, bits=6, fixed=fixed)
    assert around.codecs(model, "layers.0") == fixed.codecs(model)
    assert 5.9 < predict(model, around, calibration).bits_per_weight <= 6


def test_allocate_says_what_is_out_of_reach(model, calibration):
    for options, message in (
        ({"bits": 3}, "smallest recipe from these codecs takes .* 3.5"),
        ({"bits": 5, "fixed": {"mlp": None}}, "what is fixed"),
        ({}, "one of size and bits"),
        ({"size": "small"}, "size must be bytes"),
    ):
        with pytest.raises(InputError, match=message):
            allocate(model, BITS, calibration, **options)
    with pytest.raises(InputError, match="Q4_K needs rows"):
        allocate(model, [*BITS, SearchedGgml("Q4_K")], calibration, bits=15.9, select="q_proj")


def test_llama_cpps_types_are_allocated_a_stack_at_a_time(moe):
    model, calibration = moe
    recipe = allocate(model, [Ggml("Q4_0"), Ggml("Q8_0")], calibration, bits=6)
    table = predict(model, recipe, calibration).table
    assert table.groupby("tensor").codec.nunique().max() == 1
    assert table[table.role == "moe.down_proj"].codec.nunique() > 1
    assert set(table[table.role == "moe.gate"].codec) == {"original"}
