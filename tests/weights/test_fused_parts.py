"""The query, key and value parts of a fused matrix, against what each family puts in its cache."""

import pytest
import torch
from miniatures import miniature

from workbench import InputError, Study, models, weights
from workbench.weights import Gptq, LowRank, Recipe, Rounding

IDS = torch.arange(1, 20)
FUSED = {
    **{kind: (kind, {}) for kind in ("gpt2", "gpt_neox", "bloom", "falcon", "phi3", "persimmon")},
    "falcon in groups": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon by head": ("falcon", {"multi_query": False}),
    "mpt": ("mpt", {}),
}


@pytest.mark.parametrize("case", FUSED)
def test_a_part_changes_only_what_it_is_named_for(tmp_path, case):
    kind, config = FUSED[case]
    miniature(kind, tmp_path, **config)
    model, points = models.load_model(tmp_path), ("kq_soft_max-0", "Kcur_pos-0", "Vcur-0")
    before = model.trace(IDS, *points)
    for part, expected in {"query": (1, 0, 0), "key": (1, 1, 0), "value": (0, 0, 1)}.items():
        after = weights.what_if(model, Rounding(2), part).model.trace(IDS, *points)
        assert tuple(not torch.equal(before[point], after[point]) for point in points) == expected


@pytest.fixture
def neox(tmp_path):
    miniature("gpt_neox", tmp_path / "model").half().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_later_lines_win_by_part_and_the_bytes_are_those_of_the_parts(neox):
    recipe = Recipe({"query_key_value": Rounding(4), "key": LowRank(4), "layers.1.*.query": None})
    changed = weights.what_if(neox, recipe)
    nbytes = 3 * 8 + 1  # each part's count, and the kept part's type
    for part, codec in {"query": None, "key": LowRank(4), "value": Rounding(4)}.items():
        matrix = weights.load_matrix(neox, f"layers.1.*.{part}")
        trip = codec and weights.round_trip(matrix, codec)
        now = weights.load_matrix(changed.model, f"layers.1.*.{part}").weight
        assert torch.equal(now, trip.decoded if trip else matrix.weight) and matrix.shape == (
            32,
            32,
        )
        nbytes += len(trip.data) if trip else 2 * 32 * 32
    assert changed.table["bytes"][1] == nbytes
    assert set((recipe | {"attention": Rounding(5)}).codecs(neox).values()) == {Rounding(5)}
    assert len(list(weights.load_matrices(neox, ["value", "layers.0.mlp"]))) == 4


def test_parts_are_predicted_measured_fixed_and_saved(neox, tmp_path):
    study = Study(neox, tmp_path / "study", tokens=1024, windows=2)
    recipe = Recipe({"value": Gptq(4), "key": Rounding(6)})
    predicted, measured = study.predict(recipe), study.measure(recipe)
    assert (
        predicted.nbytes == measured.model_bytes[0] and 0.5 < predicted.kl / measured.kl.mean() < 2
    )
    size = predicted.nbytes // 2
    assert (
        study.predict(study.allocate([Rounding(4), Rounding(8)], size, fixed=recipe)).nbytes <= size
    )
    (by_matrix := Recipe.of(recipe.codecs(neox))).save(tmp_path / "r.json")
    assert Recipe.load(tmp_path / "r.json") == by_matrix


def test_a_gguf_refuses_parts_that_differ_and_a_wrong_part_is_named(gpt2_folder, tmp_path):
    with pytest.raises(InputError, match="its parts cannot differ"):
        Study(gpt2_folder, tmp_path / "s").write(
            tmp_path / "a.gguf", recipe={"key": weights.Ggml("Q8_0")}
        )
    with pytest.raises(InputError, match=r"mlp\.key"):
        weights.what_if(gpt2_folder, Rounding(4), "mlp.key")
