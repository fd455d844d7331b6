"""Recipes: which line wins, their files, and the studies that take them."""

import inspect
import json
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from builders import FIXTURES, TINY_LLAMA

from workbench import InputError, weights
from workbench.weights import (
    Awq,
    Corrected,
    EntropyCoded,
    Fp8,
    Ggml,
    Gptq,
    Hadamard,
    KeptOutliers,
    LowRank,
    Nf4,
    Nvfp4,
    Pruned,
    Recipe,
    Rounding,
    SearchedGgml,
    wbk,
)

MIXED = Recipe({"self_attn": Rounding(4), "mlp": Rounding(3), "layers.0": None})
GOLDEN = Recipe(
    {
        "*": Rounding(8, "row"),
        ("q_proj", "k_proj"): Corrected(Gptq(3, 64), LowRank(4, 8, whiten=True)),
        "v_proj": Awq(Hadamard(KeptOutliers(Nf4(32), 0.01), seed=3), alpha=0.5),
        "o_proj": EntropyCoded(2.5, settings=wbk.Settings(trellis=False)),
        "gate_proj": Pruned("2:4", 4, using="covariance"),
        "up_proj": SearchedGgml("IQ4_NL", "variances"),
        "down_proj": Ggml("MXFP4"),
        "layers.1.mlp": Fp8("E5M2"),
        "layers.2.mlp": Nvfp4(),
        "layers.0": None,
    },
    name="every codec",
)


@dataclass
class Scaled(weights.Codec):
    base: weights.Codec
    factors: tuple = (1.0,)

    def encode(self, matrix):
        return self.base.encode(matrix)

    def decode(self, data, shape):
        return self.base.decode(data, shape) * self.factors[0]


def test_a_later_line_wins_and_none_keeps_the_original(model):
    result = weights.what_if(model, MIXED)
    for name in model.matrices:
        bits = 4 if "self_attn" in name else 3
        if "layers.0." in name or "layers" not in name:
            expected = model.matrix(name)
        else:
            expected = weights.round_trip(weights.load_matrix(model, name), Rounding(bits)).decoded
        assert torch.equal(result.model.matrix(name), expected), name
    assert len(result.table) == 21
    assert MIXED.table(model)["matrices"].tolist() == [12, 9, 7]
    kept = sum(
        2 * model.tensor(n).numel() for n in model.tensors if n not in set(result.table.matrix)
    )
    assert result.model_bytes == kept + result.nbytes


def test_order_matters_and_a_repeated_line_moves_to_the_end(model):
    again = MIXED | {"mlp": Rounding(2)}
    assert list(again) == ["self_attn", "layers.0", "mlp"]
    assert again.codecs(model)["model.layers.0.mlp.up_proj.weight"] == Rounding(2)
    assert Recipe(reversed(list(MIXED.items()))) != MIXED


def test_select_narrows_a_recipe_and_one_that_changes_nothing_runs(model):
    assert len(weights.what_if(model, dict(MIXED), "layers.1").table) == 7
    same = weights.what_if(model, Recipe({"*": None}))
    assert (same.nbytes, same.model_bytes) == (0, model.nbytes)
    assert "no matrix is changed" in repr(same)


def test_a_line_that_matches_nothing_names_its_neighbours(model):
    typo = Recipe({"mlp": Rounding(4), "layers.1.self_atn": None})
    matrices = weights.load_matrices(model, "layers.2")
    for run, first in (
        (weights.what_if, model),
        (weights.compare, model),
        (weights.sweep, matrices),
    ):
        with pytest.raises(InputError, match=r"'layers.1.self_atn'; near names: .*1.self_attn"):
            run(first, typo)


@pytest.mark.parametrize("lines", ["a.json", {"mlp": 4}, {"mlp": Rounding}, {3: None}, {(): None}])
def test_bad_lines_are_refused_at_once(lines):
    with pytest.raises(InputError):
        Recipe(lines)


def test_compare_takes_recipes_beside_codecs_and_encodes_each_pair_once(model):
    calls = []

    class Counted(Rounding):
        def encode(self, matrix):
            calls.append(matrix.name)
            return super().encode(matrix)

    rows = [Recipe({"layers": Counted(4)}, "all"), Recipe({"mlp": Counted(4)}), Rounding(4)]
    table = weights.compare(model, rows, window=32, windows=1).groupby("text").get_group("prose")
    everything, part, codec = table.to_dict("records")
    assert len(calls) == 28
    assert (everything["setting"], everything["kl"]) == ("all", codec["kl"])
    assert part["bytes"] < codec["bytes"] and part["model_bytes"] > codec["model_bytes"]
    alone = weights.compare(model, Rounding(4), "mlp", window=32, windows=1)
    assert part["kl"] == alone.kl[0]


def test_sweep_gives_a_recipe_the_rows_of_its_codecs(model, tmp_path):
    def matrices():
        return weights.load_matrices(model, ["layers.0.mlp.up_proj", "layers.1.*.[uq]*"])

    plain = weights.sweep(matrices(), [Rounding(3), Rounding(4)])
    for _ in range(2):  # the second time from the journal
        table = weights.sweep(matrices(), [Rounding(8), MIXED], journal=tmp_path)
        ours = table[table.recipe == MIXED.label].drop(columns="recipe")
        pd.testing.assert_frame_equal(ours.set_axis([2, 5]), plain.loc[[2, 5]])


def test_names_stay_text_in_html():
    page = Recipe({"<b>": None}, "<i>")._repr_html_()
    assert "<b>" not in page and "<i>" not in page and "&lt;b&gt;" in page


WITH_ACTIVATIONS = Recipe(
    {"mlp": Rounding(8, "row"), "query": weights.MinMax(6, 64)},
    "W8A8",
    activations={
        "mlp": weights.Smoothed(weights.KeptFirst(Rounding(8, "tensor"), 4), 0.8),
        ("layers.0", "layers.1"): None,
    },
    cache={"keys": weights.ByChannel(weights.MinMax(4)), "values": Hadamard(weights.Fp8())},
)


def test_the_golden_file_with_activations_opens_and_is_what_we_write(tmp_path):
    loaded = Recipe.load(path := FIXTURES / "recipe-v2.json")
    assert loaded == WITH_ACTIVATIONS and loaded.name == "W8A8"
    WITH_ACTIVATIONS.save(tmp_path / "r.json")
    assert (tmp_path / "r.json").read_bytes() == path.read_bytes()


def test_the_golden_file_opens():
    path = FIXTURES / "recipe-v1.json"
    loaded = Recipe.load(path)
    assert loaded == GOLDEN and loaded.name == "every codec"


def test_every_built_in_codec_is_saved_and_read_back(tmp_path):
    (recipe := GOLDEN | WITH_ACTIVATIONS).save(path := tmp_path / "r.json")
    assert Recipe.load(path) == recipe
    for name, kind in inspect.getmembers(weights, inspect.isclass):
        if issubclass(kind, weights.Codec) and kind is not weights.Codec:
            assert f'"{name}"' in path.read_text(), f"add {name} to this test"


def test_a_file_as_an_editor_saves_it_gives_the_same_recipe(tmp_path):
    stored = json.loads((FIXTURES / "recipe-v1.json").read_text())
    text = json.dumps(stored, indent=4, sort_keys=True).replace("\n", "\r\n")
    (path := tmp_path / "r.json").write_bytes(text.encode("utf-8-sig"))
    assert Recipe.load(path) == GOLDEN


def test_an_own_codec_is_read_only_when_its_class_is_handed_over(tmp_path):
    recipe = Recipe({"mlp": Hadamard(Scaled(Rounding(3), (0.5, 2.0)))})
    recipe.save(path := tmp_path / "r.json")
    with pytest.raises(InputError, match=r"line 1 .*Recipe.load\(path, codecs=\[Scaled\]\)"):
        Recipe.load(path)
    assert Recipe.load(path, codecs=[Scaled]) == recipe
    with pytest.raises(InputError, match=r"cannot save Scaled: its factors is tensor.*dataclass"):
        Recipe({"mlp": Scaled(Rounding(3), torch.ones(1))}).save(path)
    assert Recipe.load(path, codecs=[Scaled]) == recipe


def test_an_own_codec_never_passes_for_the_built_in_one_of_its_name(tmp_path):
    Recipe({"mlp": type("Rounding", (Rounding,), {})(3)}).save(path := tmp_path / "r.json")
    with pytest.raises(InputError, match="not a built-in codec"):
        Recipe.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3 is not supported"),
        ({"activation": []}, "no place for 'activation'"),
        ({"cache": {}}, '"cache" a list'),
        ({"cache": [{"select": "key", "codec": None}]}, "one of keys, values"),
        ({"format": None}, "not a recipe"),
        ({"lines": {}}, "a list"),
        ({"lines": [{"select": "mlp"}]}, 'line 1 .*"select" and "codec"'),
        ({"lines": [{"select": [1], "codec": None}]}, "a pattern"),
        ({"codec": {"Roundin": {}}}, "near names: Rounding"),
        ({"codec": {"pathlib.Path": {}}}, "nothing matches"),
        ({"codec": {"Settings": {}}}, '"codec" must be'),
        ({"codec": "Rounding"}, '"codec" must be'),
        ({"codec": {"Rounding": {"bit": 4}}}, "no argument 'bit', only bits, group"),
        ({"codec": {"Rounding": {"bits": 9}}}, "bits must be one of"),
        ({"codec": {"LowRank": {}}}, "missing .* 'rank'"),
        ({"codec": {"LowRank": {"rank": 2, "whiten": "no"}}}, "whiten must be a bool"),
        ({"codec": {"Hadamard": {"base": 4}}}, "base must be a Codec"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(change, message, tmp_path):
    if "codec" in change:
        change = {"lines": [{"select": "mlp", **change}]}
    stored = {"format": "workbench-recipe", "version": 1, "lines": []} | change
    (path := tmp_path / "r.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=f"r.json: .*{message}"):
        Recipe.load(path)


def test_a_recipe_resolves_on_a_checkpoint_as_on_its_model(model):
    recipe = MIXED | {"lm_head": Rounding(8)}
    assert recipe.codecs(TINY_LLAMA) == recipe.codecs(model)
    assert recipe.codecs(model)["model.embed_tokens.weight"] == Rounding(8)
