"""Tracing and editing through transformers, against its own outputs and against the graph."""

import copy
import math

import numpy as np
import pytest
import torch
from builders import TINY_LLAMA, edit_tensors
from miniatures import EXPERTS, FAMILIES, HEAD, miniature

from workbench import InputError, Study, convert, inside, models, notebook, step35, weights, widgets
from workbench.models.paging import Paged

IDS = torch.randint(1, 1000, (23,), generator=torch.Generator().manual_seed(0))
MORE = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "gpt_oss": {"sliding_window": 5},
    "mistral": {"sliding_window": 5},
    "xglm": {"ffn_dim": 48, "init_std": 0.2},
    "phimoe": EXPERTS | {"num_local_experts": 4},
    "olmoe": EXPERTS | {"num_experts": 4},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "glm4_moe": HEAD | EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
}
UNUSUAL = {
    "bitnet": {"num_key_value_heads": 4},  # a norm lies between its heads and their projection
    "bert": {"is_decoder": True},  # the projection is outside its attention module
    "modernbert-decoder": {"num_key_value_heads": 4},  # its head is named "decoder"
    "jetmoe": {"kv_channels": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "hrm_text": HEAD | {"num_key_value_heads": 4},
    "deepseek_v4": HEAD
    | EXPERTS
    | {"n_routed_experts": 4, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_topk": 8},
    "inkling_text": HEAD | EXPERTS | {"n_routed_experts": 4},
}
KINDS = [*dict.fromkeys([*FAMILIES, *MORE])]
ATTENDING = [kind for kind in KINDS if not kind.startswith("mamba")]
ROUTED = ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3", "jamba", "qwen3_next"]
ROUTED += ["llama4", "olmoe", "qwen2_moe", "glm4_moe", "phimoe"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Gives a miniature as we load it, as transformers built it with eager attention, and saved."""
    made = {}

    def family(kind):
        if kind not in made:
            config = (MORE | UNUSUAL).get(kind, {})
            theirs = miniature(kind, folder := tmp_path_factory.mktemp(kind), **config)
            theirs.config._attn_implementation = "eager"
            made[kind] = models.load_model(folder), theirs.requires_grad_(False), folder
        return made[kind]

    return family


@pytest.mark.parametrize("kind", ATTENDING)
def test_attention_is_transformers_own(family, kind):
    model, theirs, _ = family(kind)
    expected = [x for x in theirs(IDS[None], output_attentions=True).attentions if x is not None]
    heads = inside.read_heads(model, IDS)
    assert list(heads.attention) == model.layout.attention_layers
    for (layer, ours), wanted in zip(heads.attention.items(), expected, strict=True):
        np.testing.assert_allclose(ours, wanted[0], atol=1e-5)
        assert np.array_equal(heads.hidden(layer), (wanted[0] == 0).all(0))


@pytest.mark.parametrize("kind", KINDS)
def test_tracing_nothing_changes_no_logit_and_all_of_it_only_by_rounding(family, kind):
    model, _, _ = family(kind)
    before, plain = model.module.config.get_text_config()._attn_implementation, model.logits(IDS)
    assert torch.equal(model.logits(IDS, trace=inside.Trace()), plain)
    torch.testing.assert_close(model.logits(IDS, trace=(trace := inside.Trace("*"))), plain)
    assert set(trace) == set(model.layout.trace_points())
    with pytest.raises(ZeroDivisionError):
        model.logits(IDS, trace=trace, edits={"l_out-0": lambda _: 1 / 0})
    assert not any("forward" in vars(module) for module in model.module.modules())
    assert model.module.config.get_text_config()._attn_implementation == before
    assert torch.equal(model.logits(IDS), plain)


@pytest.mark.parametrize("kind", ROUTED)
def test_routes_are_transformers_own(family, kind):
    model, theirs, _ = family(kind)
    calls, routers = [], [m for m in theirs.modules() if "router" in type(m).__name__.lower()]
    hooks = [
        router.register_forward_hook(lambda *call: calls.append(call[2])) for router in routers
    ]
    output = theirs(IDS[None], output_router_logits=True)
    for hook in hooks:
        hook.remove()
    routes = inside.read_routes(model, IDS)
    for stages, own in zip(routes.stages.values(), calls, strict=True):
        logits, *rest = own[::-1] if kind == "llama4" else own
        np.testing.assert_allclose(stages.logits, logits, atol=1e-5)
        if kind == "llama4":
            assert np.array_equal(stages.used, rest[0] > 0)
            continue
        dense = torch.zeros_like(logits).scatter(1, rest[1], rest[0]).numpy()
        assert np.array_equal(stages.used, dense != 0)
        np.testing.assert_allclose(
            stages.weights, np.take_along_axis(dense, stages.choice, 1), 1e-4
        )
    if recorded := getattr(output, "router_logits", None):
        np.testing.assert_allclose(stages.logits, recorded[-1], atol=1e-5)
    assert len(routes.table()) == len(model.layout.moe_layers)


@pytest.mark.parametrize("kind", ATTENDING)
def test_shutting_a_head_equals_zeroing_its_output_columns(family, kind):
    model, _, _ = family(kind)
    roles = ("o_proj", "out_proj", "c_proj", "dense")
    layer = [n for n in model.select("1") if model.matrices[n].kind == "attention"]
    (name,) = [n for n in layer if n.split(".")[-2] in roles]
    weight = model.matrix(name)
    weight.view(len(weight), 4, -1)[:, 2] = 0
    effect = inside.what_if(model, IDS, inside.ShutHead(2, layer=1))
    expected = model.with_matrices({name: weight}).logits(IDS)
    torch.testing.assert_close(effect.model.logits(IDS), expected)
    assert effect.row()["kl"] > 1e-5


@pytest.mark.parametrize(
    ("kind", "role"), [("bitnet", "v_proj"), ("bert", "value"), ("modernbert-decoder", "v_proj")]
)
def test_shutting_a_head_equals_zeroing_its_values_whatever_follows_it(family, kind, role):
    model, theirs, _ = family(kind)
    theirs = copy.deepcopy(theirs)
    values = [module for name, module in theirs.named_modules() if name.endswith(role)][1]
    for parameter in values.parameters():
        parameter.view(4, -1)[2] = 0
    shut, expected = inside.ShutHead(2, layer=1).apply(model), theirs(IDS[None]).logits[0]
    torch.testing.assert_close(shut.logits(IDS), expected, atol=1e-4, rtol=0)
    assert (model.logits(IDS) - expected).abs().max() > 0.01


def test_a_projection_whose_rows_are_not_tokens_is_no_trace_point(family):
    assert not family("jetmoe")[0].layout.having("attn_out")
    assert family("bitnet")[0].layout.having("attn_out") == [0, 1]


@pytest.mark.parametrize("experts", [11, 12])
def test_a_router_as_wide_as_the_short_run_is_not_taken_for_attention(tmp_path, experts):
    miniature("qwen3_next", tmp_path, num_experts=experts)
    layout = models.load_model(tmp_path).layout
    assert (layout.heads, layout.moe_layers, layout.experts) == ((0, 4), [0, 1], experts)


@pytest.mark.parametrize(
    ("kind", "reason"), [("hrm_text", r"attends \d+ times"), ("deepseek_v4", "more than tokens")]
)
def test_attention_that_one_map_cannot_show_is_refused(family, capsys, kind, reason):
    model, _, _ = family(kind)
    with pytest.raises(InputError, match=f"{kind} cannot be traced: layer 0 .*{reason}"):
        inside.read_heads(model, IDS)
    assert not notebook.has(model, "attention")
    assert f"Skipped: {kind} cannot be traced" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ROUTED)
def test_an_expert_is_dropped_and_the_replay_brings_it_back(family, kind):
    model, _, _ = family(kind)
    before = inside.read_routes(model, IDS).at(1)
    busy = int(before.used.sum(0).argmax())
    dropped = inside.what_if(model, IDS, inside.DropExpert(busy, layer=1)).model
    assert not inside.read_routes(dropped, IDS).at(1).used[:, busy].any()
    drift = inside.drift(dropped, model, passage=IDS)
    assert np.array_equal(drift.flips[1], before.used[:, busy])
    row = drift.row()
    if kind == "phimoe":  # its weights come with its choice, so they are not the replayed experts'
        assert row["kl_weights_only"] < row["kl"] / 2
        return
    assert row["kl_weights_only"] < 1e-6 < row["kl"] == pytest.approx(row["kl_routes_only"], 1e-2)


@pytest.mark.parametrize(
    ("kind", "change", "config"),
    [
        ("qwen3_moe", inside.TopK(3), {"num_experts_per_tok": 3}),
        ("gpt_oss", inside.TopK(1), {"num_experts_per_tok": 1}),
        ("gpt_oss", inside.Window(9), {"sliding_window": 9}),
        ("mistral", inside.Window(2), {"sliding_window": 2}),
    ],
)
def test_a_setting_equals_the_model_built_with_it(family, tmp_path, kind, change, config):
    model, _, _ = family(kind)
    plain, built = model.logits(IDS), miniature(kind, tmp_path, **MORE.get(kind, {}) | config)
    changed = inside.what_if(model, IDS, change).model
    torch.testing.assert_close(changed.logits(IDS), built(IDS[None]).logits[0])
    assert torch.equal(model.logits(IDS), plain)
    with pytest.raises(InputError, match="only its weights can be saved"):
        changed.save(tmp_path / "saved")


def test_a_routers_bias_is_seen_and_taken_away(family, tmp_path):
    unbiased, _, _ = family("deepseek_v3")
    miniature("deepseek_v3", tmp_path)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    edit_tensors(tmp_path, lambda tensors: tensors[name].copy_(torch.tensor([0.3, 0, 0, -0.3])))
    model = models.load_model(tmp_path)
    changed = inside.what_if(model, IDS, inside.ZeroRouterBias()).model
    assert torch.equal(changed.logits(IDS), unbiased.logits(IDS))
    moved = [inside.read_routes(each, IDS).table().moved_by_bias[0] for each in (model, changed)]
    assert moved[0] > 0 == moved[1]


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5"])
def test_qwens_gates_are_the_sigmoid_of_half_its_query_projection(family, kind):
    model, theirs, _ = family(kind)
    seen, copied = [], copy.deepcopy(theirs)
    (query,) = [m for n, m in copied.named_modules() if n.endswith("self_attn.q_proj")]
    query.register_forward_hook(lambda *call: seen.append(call[2]))
    copied(IDS[None])
    heads = inside.read_heads(model, IDS)
    expected = seen[0].view(len(IDS), 4, 2, -1)[:, :, 1].sigmoid().mean(-1)
    np.testing.assert_allclose(heads.gates[1], expected, atol=1e-6)
    assert "Layers with none: 0" in repr(heads)
    changes = inside.ForceGate(0, head=3), inside.ShutHead(3)
    torch.testing.assert_close(*(inside.what_if(model, IDS, c).model.logits(IDS) for c in changes))


def test_the_layout_shows_what_a_family_has(family):
    def described(kind):
        return family(kind)[0].layout.table()[["attention", "experts"]].to_numpy().tolist()

    assert described("gpt_oss")[0] == ["sliding, 5, learnt sinks", "2 of 4"]
    assert described("qwen3_next") == [[x, "2 of 4 + shared"] for x in ("none", "full, gated")]
    assert described("deepseek_v3") == [["full", "none"], ["full", "2 of 4 + shared"]]
    assert family("deepseek_v3")[0].layout.cache_bytes == 2 * 2 * (16 + 4)  # its latent, and RoPE's


def test_a_learnt_sink_takes_what_the_closed_form_says(family):
    model, theirs, _ = family("gpt_oss")
    even = model.replace(edits={"Kcur_pos": torch.zeros_like})
    sinks = theirs.model.layers[1].self_attn.sinks.exp()[:, None]
    expected = (sinks / (sinks + torch.arange(1, len(IDS) + 1))).mean(1)
    table = inside.read_heads(even, IDS).table()
    np.testing.assert_allclose(table.learnt_sink[table.layer == 1], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("mamba", lambda m: inside.read_heads(m, IDS), "no layer with attention"),
        (
            "jamba",
            lambda m: inside.what_if(m, IDS, inside.ShutHead(0, layer=0)),
            "must be one of 1",
        ),
        ("gpt2", lambda m: inside.what_if(m, IDS, inside.Window(3)), "no sliding window"),
        ("gpt_neo", lambda m: inside.what_if(m, IDS, inside.Window(3)), "no sliding window"),
        ("gpt2", lambda m: inside.what_if(m, IDS, inside.Clamp(1)), "on the Step35 graph"),
        ("gpt2", lambda m: m.trace(IDS, "Qcur"), "trace points"),
        ("inkling_text", lambda m: inside.read_routes(m, IDS), "logits were not found"),
        ("mixtral", lambda m: inside.what_if(m, IDS, inside.TopK(5)), "4 experts are left"),
    ],
)
def test_what_a_family_lacks_is_refused(family, kind, call, message):
    with pytest.raises(InputError, match=message):
        call(family(kind)[0])


def both_backends_agree(source, passage, tolerance):
    ours, theirs = step35.load(source), models.load_model(source)
    assert not isinstance(theirs.module, step35.Step35)
    first, second = (inside.read_routes(each, passage) for each in (ours, theirs))
    for layer, stages in first.stages.items():
        assert np.array_equal(stages.used, second.at(layer).used)
        np.testing.assert_allclose(stages.weights, second.at(layer).weights, atol=tolerance)
    changes = inside.DropExpert(1, layer=0), inside.ShutHead(1), inside.TopK(3)
    kls = [inside.what_if(each, passage, *changes).tokens.kl for each in (ours, theirs)]
    np.testing.assert_allclose(*kls, atol=tolerance, rtol=1e-2)
    row = inside.drift(ours, theirs, passage=passage).row()
    assert max(row["kl"], row["attention_change"], row["route_flips"]) < tolerance


def test_granite_is_the_same_on_both_backends(family):
    both_backends_agree(family("granitemoe")[2], IDS, 1e-5)


@pytest.mark.hub
def test_the_real_granite_is_the_same_on_both_backends():
    passage = "Der schnelle braune Fuchs springt über den faulen Hund. 東京は大きい。"
    both_backends_agree("ibm-granite/granite-3.1-1b-a400m-instruct", passage, 1e-3)


def test_files_of_a_family_off_the_graph_are_read_and_compared(gpt2_folder, tmp_path):
    convert.to_gguf(gpt2_folder, tmp_path / "a.gguf", "f32")
    weights.wbk.compress(gpt2_folder, tmp_path / "a.wbk", bits=5, data_free=True)
    first, second = (inside.read_heads(x, "a b c") for x in (gpt2_folder, tmp_path / "a.gguf"))
    np.testing.assert_allclose(first.attention[1], second.attention[1], atol=1e-6)
    drift = inside.drift(tmp_path / "a.wbk", gpt2_folder, passage=IDS)
    loaded = inside.drift(*map(models.load_model, (tmp_path / "a.wbk", gpt2_folder)), passage=IDS)
    assert drift.row()["attention_change"] > 0 and math.isnan(drift.row()["route_flips"])
    np.testing.assert_allclose(drift.tokens.kl, loaded.tokens.kl, atol=1e-6)


def test_drift_keeps_no_more_than_one_copy_of_two_files(monkeypatch):
    from workbench.models import load

    opened, paged = [], load.load_paged
    monkeypatch.setattr(load, "load_paged", lambda *a: opened.append(paged(*a)) or opened[-1])
    inside.drift(TINY_LLAMA, TINY_LLAMA, passage=IDS)
    kept = sum(values.nbytes for model in opened for values in model._pager._kept.values())
    assert len(opened) == 2 and 0 < kept <= 4 * opened[0].parameters


@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3_moe"])
def test_a_studys_model_stays_on_disk_and_drifts_as_the_loaded_one(
    family, kind, tmp_path, monkeypatch
):
    monkeypatch.setattr("workbench.models.stages.STAGE_WEIGHTS", 0)
    model, _, folder = family(kind)
    study = Study(folder, tmp_path)
    lazy, whole = (
        study.apply(weights.Rounding(3)),
        weights.what_if(model, weights.Rounding(3)).model,
    )
    assert all(isinstance(p, Paged) for p in lazy.module.parameters() if p.ndim > 1)
    first, second = (
        inside.drift(lazy, study.model, passage=IDS),
        inside.drift(whole, model, passage=IDS),
    )
    assert (
        first.row() == pytest.approx(second.row(), rel=1e-3, nan_ok=True) and first.row()["kl"] > 0
    )


def test_a_studys_model_keeps_its_changes_when_it_is_changed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.models.stages.STAGE_WEIGHTS", 0)
    study, first = Study(TINY_LLAMA, tmp_path), weights.Rounding(2)
    options = {"text": models.default_texts()[0], "window": 32, "windows": 1}
    loaded, *paged = (weights.what_if(x, first, "mlp").model for x in (TINY_LLAMA, study.model))
    expected = weights.compare(loaded, weights.Rounding(4), "q_proj", **options)
    for model in (*paged, study.apply(first, "mlp")):
        found = weights.compare(model, weights.Rounding(4), "q_proj", **options)
        assert found.perplexity[0] == pytest.approx(expected.perplexity[0], rel=1e-3)
        name, rows = model.select("mlp")[0], torch.arange(3)
        assert torch.equal(model.rows(name, rows), loaded.rows(name, rows))


def test_the_explorers_change_a_model_of_any_family(family):
    model, text = family("qwen3_next")[0], "Return the sum of 東京"
    ungated = family("gpt_oss")[0]
    for explorer, subject, change in (
        (
            widgets.GateExplorer(model, text, head=1, gate="open"),
            model,
            inside.ForceGate(1, layer=1, head=1),
        ),
        (widgets.GateExplorer(ungated, text, gate="shut"), ungated, inside.ShutHead(0, layer=0)),
        (widgets.RouteExplorer(model, text, drop=2), model, inside.DropExpert(2, layer=0)),
    ):
        expected = inside.what_if(subject, text, change).tokens
        assert explorer.changes == [change] and expected.kl.max() > 0
        assert explorer.table().loss_after[1:].tolist() == expected.loss_after.tolist()
    dropped = inside.DropExpert(2).apply(model)
    assert widgets.DriftExplorer({"a": dropped}, reference=model).table().flips_0.any()
