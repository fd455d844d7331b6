"""Rounded activations and caches, against hooks and caches written with torch's own quantizers."""

import copy

import family_builders
import gguf
import numpy as np
import pytest
import torch
import transformers
from builders import TINY_LLAMA, llama_logits
from miniatures import miniature
from torch import nn

from workbench import InputError, Study, convert, models, step35, weights, widgets
from workbench.weights import (
    ByChannel,
    Fp8,
    Gptq,
    Hadamard,
    KeptFirst,
    Matrix,
    MinMax,
    Recipe,
    Rounding,
    Smoothed,
)
from workbench.weights.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore:.*saves nothing")
IDS = torch.randint(1, 1000, (24,), generator=torch.Generator().manual_seed(0))
TEXT = {"text": models.default_texts()[:2], "window": 32, "windows": 2}


def integers(x, bits, width=None):
    """Torch's quantizer, with the step that puts each group's largest value on the lowest level."""
    groups, half = x.reshape(-1, width or x.numel()), 2 ** (bits - 1)
    steps = (groups.gather(1, groups.abs().argmax(1, True)) / -half).bfloat16().float()
    zeros = torch.zeros(len(groups), dtype=torch.int32)
    rounded = torch.fake_quantize_per_channel_affine(
        groups * steps.sign(), steps.abs()[:, 0], zeros, 0, -half, half - 1
    )
    return (rounded * steps.sign()).view(x.shape)


def e4m3(x):
    """The nearest of the format's values, from its definition, with one scale for the tensor."""
    sizes = [m / 8 * 2.0**-6 for m in range(8)]
    sizes += [(1 + m / 8) * 2.0 ** (e - 7) for e in range(1, 16) for m in range(8)][:-1]
    grid = torch.tensor(sizes) * (x.abs().max() / 448)
    return grid[(x.abs()[..., None] - grid).abs().argmin(-1)] * x.sign()


def rotation(width):
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    signs = torch.tensor(np.random.default_rng(0).choice([-1.0, 1.0], width)).float()
    return signs[:, None] * matrix / width**0.5


def min_max(x, bits):
    least = x.amin(-1, True).half().float()
    step = ((x.amax(-1, True) - least) / (2**bits - 1)).half().float()
    return least + step * ((x - least) / step).round().clamp(0, 2**bits - 1)


@pytest.fixture
def llama(tmp_path):
    theirs = miniature("llama", tmp_path, intermediate_size=64).requires_grad_(False)
    return models.load_model(tmp_path), theirs


def assert_same(model, recipe, expected, original):
    """Rounding is discontinuous, so a rare tie may go the other way. Its own effect is far more."""
    logits = weights.what_if(model, recipe).model.logits(IDS)
    assert (logits - expected).norm() < 0.01 * (expected - original).norm()


@pytest.mark.parametrize(
    ("codec", "peer"),
    [
        (Rounding(5, "row"), lambda x: integers(x, 5, x.shape[-1])),
        (Rounding(6, "tensor"), lambda x: integers(x, 6)),
        (Rounding(4, 16), lambda x: integers(x, 4, 16)),
        (Fp8(group="tensor"), e4m3),
        (
            KeptFirst(Rounding(5, "tensor"), 2),
            lambda x: torch.cat([x[:, :2], integers(x[:, 2:], 5)], 1),
        ),
    ],
    ids=lambda each: getattr(each, "label", ""),
)
def test_inputs_are_rounded_as_by_a_hook(llama, codec, peer):
    model, theirs = llama
    for name, module in theirs.named_modules():
        if ".mlp." in name and isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, x: peer(x[0]))
    recipe = Recipe(activations={"mlp": codec})
    assert_same(model, recipe, theirs(IDS[None]).logits[0], model.logits(IDS))


@pytest.mark.parametrize("side", ["weights", "inputs", "both"])
def test_a_rotation_on_either_side_is_an_integer_product_in_the_rotated_basis(llama, side):
    model, theirs = llama
    for layer in theirs.model.layers:
        down, turn = layer.mlp.down_proj, rotation(64)
        down.weight.copy_(integers(down.weight @ turn, 5, 64))
        down.register_forward_pre_hook(lambda _, x, turn=turn: integers(x[0] @ turn, 4, 64))
    own = {"weights": Rounding(5, "row"), "inputs": Rounding(4, "row")}
    own = {k: Hadamard(codec) if side in (k, "both") else codec for k, codec in own.items()}
    recipe = Recipe({"down_proj": own["weights"]}, activations={"down_proj": own["inputs"]})
    assert_same(model, recipe, theirs(IDS[None]).logits[0], model.logits(IDS))


def test_smoothing_equals_the_papers_scales_folded_into_the_norm(llama):
    model, theirs = llama
    layer, seen = theirs.model.layers[1], []
    norm, linears = layer.input_layernorm, [getattr(layer.self_attn, f"{x}_proj") for x in "qkv"]
    hook = norm.register_forward_hook(lambda *call: seen.append(call[2][0]))
    for _, tokens in Engine(model).planned_calibration.unseen:
        theirs(tokens[None])
    hook.remove()
    columns = torch.cat([linear.weight for linear in linears]).abs().amax(0)
    scales = (torch.cat(seen).abs().amax(0) ** 0.8 / columns**0.2).bfloat16().float()
    norm.weight /= scales
    for linear in linears:
        linear.weight.copy_(integers(linear.weight * scales, 6, 32))
        linear.register_forward_pre_hook(lambda _, x: integers(x[0], 5))
    qkv = "layers.1.*.[qkv]_proj"
    recipe = Recipe(
        {qkv: Rounding(6, "row")}, activations={qkv: Smoothed(Rounding(5, "tensor"), 0.8)}
    )
    assert_same(model, recipe, theirs(IDS[None]).logits[0], model.logits(IDS))


CACHES = {
    "per token": (Rounding(4, "row"), lambda k, v: (integers(k, 4, 8), integers(v, 4, 8))),
    "values": ({"values": MinMax(3, "row")}, lambda k, v: (k, min_max(v, 3))),
    "by channel": (
        {"keys": ByChannel(MinMax(3, 12))},
        lambda k, v: (min_max(k.mT.unflatten(-1, (2, 12)), 3).flatten(-2).mT, v),
    ),
    "rotated": (
        {"keys": Hadamard(Rounding(3))},
        lambda k, v: (integers(k @ rotation(8), 3, 8) @ rotation(8).T, v),
    ),
    "first exact": (
        {"keys": KeptFirst(Rounding(3), 4)},
        lambda k, v: (torch.cat([k[:, :, :4], integers(k[:, :, 4:], 3, 8)], 2), v),
    ),
}


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "bloom", "gpt_oss"])
@pytest.mark.parametrize("way", CACHES)
def test_the_cache_is_rounded_as_by_a_cache_class(tmp_path, kind, way):
    (cache, peer), theirs = CACHES[way], miniature(kind, tmp_path).requires_grad_(False)

    class Rounded(transformers.DynamicCache):
        def update(self, keys, values, *rest, **options):
            return super().update(*peer(keys, values), *rest, **options)

    model, expected = (
        models.load_model(tmp_path),
        theirs(IDS[None], cache=Rounded(config=theirs.config)),
    )
    assert_same(model, Recipe(cache=cache), expected.logits[0], model.logits(IDS))


@pytest.mark.peer
@pytest.mark.parametrize(("keys", "values"), [("Q4_0", None), (None, "Q4_0"), ("Q4_0", "Q5_0")])
def test_the_cache_is_rounded_as_by_llama_cpp(tmp_path, monkeypatch, keys, values):
    """It also rounds each query to 8 bits, and so agrees only to a small part of the effect."""
    monkeypatch.setenv("LLAMA_ATTN_ROT_DISABLE", "1")
    model_type, _, write_tokenizer, config = family_builders.MINIATURES["llama3"]
    config = config | {"head_dim": 32, "num_hidden_layers": 1}  # a head is one block, in any order
    family_builders.miniature(tmp_path / "model", model_type, write_tokenizer, config)
    convert.to_gguf(tmp_path / "model", path := tmp_path / "a.gguf", "f32")
    types = ["-fa", "on", "-ctk", (keys or "f16").lower(), "-ctv", (values or "f16").lower()]
    expected = llama_logits(path, family_builders.PROMPT, cache=types)
    model = models.load_model(tmp_path / "model")
    ids = torch.cat([model.start_tokens, model.tokenize(family_builders.PROMPT)])
    cache = {"keys": keys and weights.Ggml(keys), "values": values and weights.Ggml(values)}
    ours = weights.what_if(model, Recipe(cache=cache)).model.logits(ids)[-1]
    assert (ours - expected).norm() < 0.15 * (model.logits(ids)[-1] - expected).norm()


def test_both_backends_round_experts_inputs_and_the_cache_alike(tmp_path):
    miniature("granitemoe", tmp_path)
    inputs = {"input_linear": KeptFirst(Rounding(4, "tensor"), 3), "output_linear": Rounding(4)}
    recipe, model = Recipe(activations=inputs, cache=Rounding(5)), models.load_model(tmp_path)
    expected = weights.what_if(step35.load(tmp_path), recipe).model.logits(IDS)
    assert_same(model, recipe, expected, model.logits(IDS))


def test_experts_keep_the_windows_first_tokens_and_not_their_own(tmp_path):
    miniature("mixtral", tmp_path)
    model = models.load_model(tmp_path)
    recipe = Recipe(activations={"layers.1.*.experts": KeptFirst(Rounding(2), 3)})
    moved = (weights.what_if(model, recipe).model.logits(IDS) - model.logits(IDS)).norm(dim=1)
    assert moved[:3].max() < 1e-4 and moved[3:].min() > 1e-2


def test_min_max_is_llama_cpps_q4_1_but_for_ties():
    weight = torch.randn(64, 96) + 3
    kind = gguf.GGMLQuantizationType.Q4_1
    data = gguf.quants.quantize(weight.numpy(), kind)
    trip = weights.round_trip(Matrix(weight), MinMax(4))
    assert len(trip.data) == data.nbytes
    assert (abs(trip.decoded.numpy() - gguf.quants.dequantize(data, kind)) < 5e-3).mean() > 0.99


@pytest.mark.parametrize("seed", range(20))
def test_any_shape_comes_back_within_half_a_step(seed):
    rng = np.random.default_rng(seed)
    (rows, width), bits, group = (
        rng.integers(1, 40, 2),
        int(rng.integers(2, 9)),
        int(rng.integers(1, 20)),
    )
    x = torch.tensor(rng.normal(size=(rows, width)) * (seed % 5 > 0) + 8).float()
    step = (x.max() - x.min()) / (2**bits - 1)
    for codec in (
        base := MinMax(bits, group),
        ByChannel(base),
        KeptFirst(base, 3),
        MinMax(bits, "tensor"),
    ):
        decoded = codec.decode(codec.encode(Matrix(x)), x.shape)
        assert (decoded - x).abs().max() <= step / 2 + 0.01
        assert not isinstance(codec, KeptFirst) or torch.equal(decoded[:3], x[:3])


def test_a_study_measures_them_as_evaluate_does_and_counts_the_caches_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.models.stages.STAGE_WEIGHTS", 0)
    study, lines = Study(TINY_LLAMA, tmp_path, **TEXT), {"layers.3": Rounding(6)}
    recipes = [
        Recipe(lines),
        Recipe(lines, activations={"layers.1": Smoothed(Rounding(4, "tensor"))}),
        Recipe(lines, activations={"layers.1": Rounding(4, "tensor")}),
        Recipe(lines, cache={"keys": Rounding(4, "row")}),
    ]
    table = study.measure(recipes)
    assert table.kl.nunique() == 8 and table.setting.nunique() == 4
    for number, recipe in enumerate(recipes):
        whole = weights.what_if(TINY_LLAMA, recipe).model
        for model in (whole, study.apply(recipe)):
            scores = models.evaluate(model, TINY_LLAMA, prompts=(), **TEXT).scores
            np.testing.assert_allclose(table.kl[2 * number :][:2], scores.kl, rtol=0.02)
    config = whole.module.config
    heads, width = config.num_hidden_layers * config.num_key_value_heads, config.head_dim
    assert table.cache_bytes.dropna().tolist() == [heads * (width / 2 + 2 + 2 * width)] * 2
    assert "cached keys: rounding per row, 4 bits" in table.setting.iloc[-1]


@pytest.mark.parametrize(("kind", "select"), [("gpt2", "mlp"), ("mixtral", "experts")])
def test_a_fresh_study_measures_activations_alone_in_stages(tmp_path, monkeypatch, kind, select):
    monkeypatch.setattr("workbench.models.stages.STAGE_WEIGHTS", 0)
    miniature(kind, folder := tmp_path / "model")
    recipe = Recipe(activations={select: Rounding(4)})
    measured = Study(folder, tmp_path / "study", **TEXT).measure(recipe)
    whole = models.evaluate(weights.what_if(folder, recipe).model, folder, prompts=(), **TEXT)
    np.testing.assert_allclose(measured.kl, whole.scores.kl, rtol=0.02)


def test_generating_gives_the_tokens_that_scoring_does(model):
    rounded = weights.what_if(model, Recipe(cache=KeptFirst(Rounding(2)))).model
    ids = start = torch.cat([model.start_tokens, model.tokenize("Return the")])
    for _ in range(8):
        ids = torch.cat([ids, rounded.logits(ids)[-1:].argmax(-1)])
    expected = model.tokenizer.decode(ids[len(start) :])
    assert rounded.generate("Return the", 8) == expected != model.generate("Return the", 8)


def test_joining_copying_and_comparing_keep_all_three_parts():
    first = Recipe({"mlp": Rounding(4)}, activations={"mlp": Rounding(8)}, cache=Rounding(4))
    joined = first | Recipe(activations={"layers.0": None}, cache={"keys": Fp8()})
    assert list(joined.activations) == ["mlp", "layers.0"]
    assert (first | Recipe(cache={"keys": None})).cache == {"values": Rounding(4)}
    assert joined.cache == {"keys": Fp8(), "values": Rounding(4)}
    assert (
        Recipe(first, "named")
        == first
        == copy.deepcopy(first)
        != first.weights
        == {"mlp": Rounding(4)}
    )
    assert first.table(TINY_LLAMA).to_numpy()[:, ::2].tolist() == [
        ["mlp", 12],
        ["inputs of mlp", 12],
        ["cache", 0],
    ]


@pytest.mark.parametrize("rounding", [{"cache": Rounding(4)}, {"activations": {"mlp": Fp8()}}])
def test_what_covers_only_weights_says_so_before_any_work(bundled, tmp_path, monkeypatch, rounding):
    monkeypatch.setattr(Engine, "calibration", property(lambda _: pytest.fail("calibrated")))
    recipe, study = Recipe(**rounding), Study(TINY_LLAMA, tmp_path / "study")
    for call in (
        lambda: study.predict(recipe),
        lambda: study.allocate(Rounding(4), bits=6, fixed=recipe),
        lambda: study.write(tmp_path / "a.gguf", recipe=recipe),
        lambda: convert.compress(TINY_LLAMA, tmp_path / "a.gguf", recipe=recipe),
        lambda: weights.sweep(weights.load_matrices(TINY_LLAMA), recipe),
        lambda: widgets.RecipeExplorer(study, codecs=[Rounding(4)], recipe=recipe),
        lambda: study.apply(recipe).save(tmp_path / "saved"),
    ):
        with pytest.raises(InputError, match=r"activations or (the )?cache"):
            call()
    with pytest.raises(InputError, match="no GGUF can hold"):
        convert.to_gguf(weights.what_if(bundled, recipe).model, tmp_path / "a.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["study"]


@pytest.mark.parametrize(
    ("kind", "recipe", "message"),
    [
        ("llama", lambda: Recipe(activations={"mlp": Gptq(4)}), "only weights take it"),
        ("llama", lambda: Recipe(activations=Rounding(8)), r"as in activations=\{"),
        ("gpt2", lambda: Recipe(activations={"wpe": Fp8()}), "no inputs to round"),
        ("llama", lambda: Recipe(cache={"key": Rounding(4)}), "one of keys, values"),
        ("llama", lambda: Recipe(cache=4), "need an instance of a Codec"),
        ("llama", lambda: Recipe(cache=Smoothed(Rounding(4))), "use ByChannel"),
        ("llama", lambda: Recipe({"mlp": Smoothed(Rounding(4))}), "for weights alone, use Awq"),
        (
            "llama",
            lambda: Recipe({"mlp": Hadamard(Fp8(), 1)}, activations={"mlp": Hadamard(Fp8())}),
            "must agree",
        ),
        ("mamba", lambda: Recipe(cache=Rounding(4)), "caches no keys"),
        ("mixtral", lambda: Recipe(activations={"w1": Fp8()}), "run as one product"),
        ("gpt2", lambda: Recipe(activations={"query": Fp8()}), "shares its inputs"),
    ],
)
def test_an_impossible_recipe_is_refused(tmp_path, kind, recipe, message):
    miniature(kind, tmp_path)
    with pytest.raises(InputError, match=message):
        weights.what_if(tmp_path, recipe())
