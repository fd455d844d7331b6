"""A recipe of llama.cpp's types, as a GGUF file."""

import gguf
import pytest
import torch
from builders import TINY_LLAMA, llama_logits

from workbench import InputError, WorkbenchWarning, convert, models, weights
from workbench.cli import main
from workbench.weights import Ggml, Recipe, Rounding, SearchedGgml

RECIPE = Recipe(
    {
        "self_attn": SearchedGgml("Q5_0"),
        "mlp": SearchedGgml("IQ4_NL", using="variances"),
        "down_proj": Ggml("MXFP4"),
        "layers.0": None,
    }
)


@pytest.fixture(scope="module")
def calibration(model):
    return weights.calibrate(model, "*", window=128, sensitivity=True)


def test_the_command_writes_the_weights_that_what_if_tried(model, calibration, tmp_path):
    RECIPE.save(tmp_path / "r.json")
    calibration.save(saved := tmp_path / "a.calibration")
    options = ["--recipe", tmp_path / "r.json", "--calibration", saved]
    assert not main(list(map(str, ["compress", TINY_LLAMA, tmp_path / "a.gguf", *options])))
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    parts = ("blk.0.attn_q", "blk.1.attn_q", "blk.1.ffn_up", "blk.1.ffn_down", "token_embd")
    assert [types[f"{part}.weight"] for part in parts] == [
        "BF16",
        "Q5_0",
        "IQ4_NL",
        "MXFP4",
        "BF16",
    ]
    tried = weights.what_if(model, RECIPE, calibration=calibration).model
    written = models.load_model(tmp_path / "a.gguf")
    for name in model.matrices:
        assert torch.equal(written.matrix(name), tried.matrix(name)), name


def test_the_plan_is_the_prediction_before_its_corrections(model, calibration):
    plan = convert.Encoder(TINY_LLAMA, calibration=calibration).plan(recipe=RECIPE)
    predicted = weights.predict(model, RECIPE, calibration)
    uncorrected = predicted.table.kl / predicted.table.correction
    assert plan.predicted_kl.sum() == pytest.approx(uncorrected.sum())
    assert plan[plan.type != "F32"].bytes.sum() == predicted.table.bytes.sum()


@pytest.mark.peer
def test_llama_cpp_runs_it(model, calibration, tmp_path):
    path, prompt = tmp_path / "a.gguf", "def main(arguments):"
    convert.compress(TINY_LLAMA, path, recipe=RECIPE, calibration=calibration, score=False)
    tried = weights.what_if(model, RECIPE, calibration=calibration).model
    theirs, tokens = llama_logits(path, prompt), model.tokenize(prompt)
    off = [(theirs - each.logits(tokens)[-1]).norm() for each in (tried, model)]
    assert off[0] < off[1] / 3


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ({"self_attn": Rounding(4)}, r"no type for rounding.*\.save\(folder\)"),
        ({"self_attn": SearchedGgml("Q4_K")}, "Q4_K needs rows that are a multiple of 256"),
        ({"expert_3": Ggml("Q4_0")}, "one type for all of blk.2.ffn_.*expert_3 has llama.cpp"),
        ({"self_atn": Ggml("Q4_0")}, "near names"),
    ],
)
def test_a_recipe_that_gguf_cannot_hold_is_refused_first(lines, message, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.weights.engine.Engine._plan", lambda *_: pytest.fail("it began"))
    with pytest.raises(InputError, match=message):
        convert.compress(models.sample_model(), tmp_path / "a.gguf", recipe=lines)
    assert not any(tmp_path.iterdir())


def test_routers_that_must_stay_are_named(tmp_path):
    with pytest.raises(WorkbenchWarning, match=r"6 of the recipe's matrices, such as .*moe.gate"):
        convert.compress(models.sample_model(), tmp_path / "a.gguf", recipe={"*": Ggml("Q8_0")})
