import lzma

import pytest
import torch

from workbench import models, step35, weights
from workbench.weights import LowRank, Rounding, genesis

SAMPLE = models.sample_model()


def test_it_is_the_real_design_in_miniature(bundled):
    layers = bundled.config.table()
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) <= 10_000_000
    assert layers.heads.tolist() == [4, 6, 6, 6] * 2 and layers.gated.all()
    assert bundled.config.moe_layers == [2, 3, 4, 5, 6, 7] and bundled.config.experts == 16
    assert layers.expert_clamp.any() and layers.clamp.any()


@pytest.mark.parametrize("text", models.default_texts()[:3], ids=lambda text: text.name)
def test_it_beats_xz_on_english_that_it_never_saw(bundled, text):
    part = models.Text(text.name, text.content[:30_000])
    result = models.evaluate(bundled, text=part, windows=None, prompts=())
    bits = torch.tensor(result.scores.perplexity[0]).log2() * result.protocols[0].tokens
    assert bits < 8 * len(lzma.compress(part.content.encode(), preset=9 | lzma.PRESET_EXTREME))


def test_no_expert_is_dead_and_routes_differ_by_domain(bundled):
    table = step35.survey_routes(bundled).table()
    assert not table.idle_experts.any()
    assert (table.text_bits > 10 * table.text_bits_chance).all()


def test_the_matrix_lab_reaches_experts_under_the_checkpoints_names(bundled):
    model, checkpoint = models.load_model(bundled), models.open_checkpoint(SAMPLE)
    assert list(model.matrices) == list(checkpoint.matrices)
    name = "model.layers.3.moe.up_proj.weight.expert_5"
    reading = {"text": models.Text("prose", models.default_texts()[0].content), "windows": 2}
    calibration = weights.calibrate(model, "layers.3.moe.up_proj", blend=0, **reading)
    experts = step35.survey_routes(bundled, **reading).experts()
    assert calibration.table().tokens.tolist() == experts.picks[experts.layer == 3].tolist()
    result = weights.what_if(bundled, Rounding(2), name).model.module
    differs = result.get_parameter("blk.3.ffn_up_exps.weight") != checkpoint.tensor(name[:-9])
    assert differs.flatten(1).any(1).nonzero().tolist() == [[5]]
    matrix = weights.load_matrix(checkpoint, name, calibration)
    errors = weights.sweep(matrix, [LowRank(8), LowRank(8, whiten=True)]).output_error
    assert errors[1] < errors[0]


@pytest.mark.filterwarnings("ignore:.*break-even")
def test_it_survives_a_full_rank_genesis_round_trip(tmp_path):
    genesis.compress(SAMPLE, tmp_path / "a.genesis", rank=64, select=["layers.3.moe.up_proj"])
    genesis.restore(tmp_path / "a.genesis", tmp_path / "restored", base=SAMPLE)
    kl = models.evaluate(tmp_path / "restored", SAMPLE, windows=1, prompts=()).scores.kl
    assert (kl > 0).all() and (kl < 0.01).all()
