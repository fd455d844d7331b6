"""What-ifs and diagnostics, against other routes to the same number."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from builders import TINY_LLAMA
from matplotlib.figure import Figure

from workbench import InputError, plots, step35, widgets
from workbench.inside.routes import LayerRoutes

IDS = torch.randint(96, (20,), generator=torch.Generator().manual_seed(0))
NASTY = r"Pay $\frac$ <b>now</b> or $6."


def changed(model, *changes):
    return step35.what_if(model, IDS, *changes).model


def test_shutting_a_gate_equals_zeroing_that_heads_output_columns(flash):
    weight = flash.get_parameter("blk.1.attn_output.weight").clone()
    weight[:, 32:48] = 0
    expected = flash.replace(tensors={"blk.1.attn_output.weight": weight})(IDS[None])
    shut = changed(flash, step35.ForceGate(0, layer=1, head=2))
    torch.testing.assert_close(shut(IDS[None]), expected)
    trace = changed(flash, step35.ForceGate(1)).trace(IDS[None], "attn_out-4", "attn_gated-4")
    assert torch.equal(*trace.values())


def test_routing_changes_do_what_they_say(flash):
    before = step35.read_routes(flash, IDS)
    busy = int(before.at(2).choice[0, 0])
    dropped = step35.read_routes(changed(flash, step35.DropExpert(busy, layer=2)), IDS).at(2)
    assert (dropped.used < before.at(2).used).any(0).nonzero()[0].tolist() == [busy]
    assert not dropped.used[:, busy].any()
    unbiased = step35.read_routes(changed(flash, step35.ZeroRouterBias()), IDS)
    assert not unbiased.table().moved_by_bias.any()
    assert before.at(2).moved_by_bias.sum() == (before.at(2).used > unbiased.at(2).used).sum() > 0
    assert step35.read_routes(changed(flash, step35.TopK(5)), IDS).at(4).choice.shape == (20, 5)


def test_a_window_and_a_clamp_take_effect(flash):
    heads = step35.read_heads(changed(flash, step35.Window(3)), IDS)
    assert (heads.attention[1][0, 10] > 0).nonzero()[0].tolist() == [8, 9, 10]
    assert (heads.attention[0][0, 10] > 0).sum() == 11
    tight = changed(flash, step35.Clamp(0), step35.Clamp(0.5, layer=0))
    trace = tight.trace(IDS[None], "ffn_gate-0", "ffn_up-0")
    hits = (trace["ffn_gate-0"] * trace["ffn_gate-0"].sigmoid() > 0.5) | (
        trace["ffn_up-0"].abs() > 0.5
    )
    clamps = step35.read_routes(tight, IDS).clamps
    assert clamps[["layer", "part", "hits"]].to_numpy().tolist() == [[0, "dense", int(hits.sum())]]


def test_an_effect_reports_the_loss_and_top_tokens_and_leaves_the_model_alone(flash):
    before = flash(IDS[None])[0]
    effect = step35.what_if(flash, IDS, step35.TopK(1), step35.Edit("Vcur-0", torch.Tensor.zero_))
    after = effect.model(IDS[None])[0]
    losses = [float(torch.nn.functional.cross_entropy(x[:-1], IDS[1:])) for x in (before, after)]
    assert [effect.row()[key] for key in ("loss_before", "loss_after")] == pytest.approx(losses)
    best = effect.next_tokens.nlargest(1, "after").iloc[0]
    assert best.next_token == f"<{after[-1].argmax()}>"
    assert best.after == pytest.approx(float(after[-1].softmax(-1).max()))
    assert torch.equal(flash(IDS[None])[0], before)
    assert step35.what_if(flash, IDS).row()["kl"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([step35.ForceGate(2)], "between 0 and 1"),
        ([step35.ForceGate(0, layer=0, head=4)], "head must be one of 0, 1, 2, 3"),
        ([step35.DropExpert(0, layer=0)], "a layer with experts must be one of 2, 3, 4"),
        ([step35.DropExpert(0), step35.TopK(6)], "5 experts are left"),
        ([step35.TopK(0)], "top_k must be"),
        ([step35.Window(0)], "window must be"),
        ([step35.Clamp(math.nan)], "0 or more"),
        ([step35.Steer(torch.ones(5, 32), layer=0)], "must be one of 1, 2, 3, 4"),
        ([step35.Steer(torch.ones(32))], r"shape \(5, 32\)"),
        ([step35.TopK], "need a Change"),
    ],
)
def test_an_impossible_change_is_refused(flash, changes, message):
    with pytest.raises(InputError, match=message):
        changed(flash, *changes)


def test_even_attention_scores_exactly_chance_on_the_first_token(flash):
    table = step35.read_heads(
        changed(flash, step35.Edit("Qcur_pos", torch.zeros_like)), IDS
    ).table()
    np.testing.assert_allclose(table.first_token, table.first_token_chance, rtol=1e-5)
    assert table.first_token_chance[table.sliding].iloc[0] == pytest.approx(77 / 240)


def routes_of(choice, texts):
    choice = np.array(choice)
    even = np.full((len(choice), choice.max() + 2), 0.5)
    stages = LayerRoutes(even * 0, even, even, choice, np.ones(choice.shape), choice + 1.0)
    tokens = pd.DataFrame({"text": list(texts), "token": "x"})
    tokens["position"] = tokens.groupby("text").cumcount()
    return step35.Routes(tokens, {0: stages}, pd.DataFrame())


def test_routing_figures_on_a_case_worked_by_hand():
    routes = routes_of([[0], [0], [1], [1], [2], [3], [2], [3]], "aaaabbbb")
    row = routes.table().iloc[0]
    assert (row.idle_experts, row.load_entropy, row.text_bits) == (1, 2, 1)
    assert row.router_entropy == pytest.approx(math.log2(5))
    assert (row.repeat_rate, row.repeat_rate_chance) == pytest.approx((2 / 6, 1 / 3))
    assert (row.smallest_norm, row.largest_norm) == (1 / 2.5, 4 / 2.5)
    assert routes.by_text(0).loc["b"].tolist() == [0, 0, 0.5, 0.5, 0]


def test_a_random_router_with_uneven_load_scores_chance():
    rng = np.random.default_rng(0)
    choice = (rng.gumbel(size=(20000, 6)) + np.linspace(0, 1, 6)).argsort(1)[:, -2:]
    routes = routes_of(choice, "a" * 10000 + "b" * 10000)
    row = routes.table().iloc[0]
    assert row.repeat_rate == pytest.approx(row.repeat_rate_chance, abs=0.01)
    assert row.text_bits < 4 * row.text_bits_chance < 0.001
    assert np.nanmax(np.abs(routes.coactivation(0).to_numpy() - 1)) < 0.15
    paired = routes_of([[0, 1], [2, 3]] * 5, "a" * 10).coactivation(0)
    assert (paired[0][1], paired[0][2]) == pytest.approx((3, 0))


def test_a_model_without_gates_or_experts_says_so():
    heads = step35.read_heads(TINY_LLAMA, "two words")
    assert heads.table().gate_mean.isna().all()
    with pytest.raises(InputError, match="no attention gates"):
        plots.gate_map(heads)
    with pytest.raises(InputError, match="no layer with experts"):
        step35.read_routes(TINY_LLAMA, "two words")


@pytest.mark.parametrize("passage", [NASTY, torch.arange(512)])
def test_every_view_draws_and_is_a_raster_at_512_tokens(bundled, passage):
    heads, routes = step35.read_heads(bundled, passage), step35.read_routes(bundled, passage)
    views = {
        plots.gate_map: [heads],
        plots.gate_distribution: [heads],
        plots.attention_map: [heads, 1, 0],
        plots.first_token: [heads],
        plots.loss_change: [step35.what_if(bundled, passage, step35.TopK(1))],
        plots.route_map: [routes],
        plots.decision: [routes, 2],
        plots.expert_load: [routes.experts()],
        plots.specialisation: [routes, 2],
        plots.coactivation: [routes, 2],
        plots.by_layer: [routes.table(), "repeat_rate"],
        plots.expert_health: [routes.table()],
    }
    drawn = {view: view(*given, ax=Figure().subplots()) for view, given in views.items()}
    for ax in drawn.values():
        ax.figure.draw_without_rendering()
        assert ax.get_xlabel() and ax.get_ylabel() and len(ax.get_children()) < 300
    assert np.array_equal(drawn[plots.gate_map].images[0].get_array()[4:10], heads.gates[1].T)


def test_tokens_stay_text_in_html(bundled):
    routes = step35.read_routes(bundled, NASTY)
    assert "".join(routes.tokens.token) == NASTY
    assert "&lt;" in routes.colored(2)._repr_html_()


def test_explorers_show_the_what_if_that_their_controls_describe(bundled):
    gates = widgets.GateExplorer(bundled, NASTY, layer=1, head=5, gate="shut")
    gates.controls["layer"].value = 4
    assert gates.controls["head"].value == 3  # the last of this layer's
    gates.controls["at"].value = "layer 4, head 3"
    assert gates.changes == [step35.ForceGate(0.0, layer=4, head=3)]
    routes = widgets.RouteExplorer(bundled, NASTY, token=12, drop=3)
    routes.controls["passage"].value = ""
    assert "need one passage of" in routes.status.value
    routes.controls["passage"].value = "A short one"
    expected = step35.what_if(bundled, "A short one", step35.DropExpert(3, layer=2)).tokens
    assert routes.table().loss_after[1:].tolist() == expected.loss_after.tolist()
    assert routes.status.value == ""


def test_a_lone_id_is_a_passage_of_one_token(flash):
    assert step35.read_heads(flash, IDS[0]).tokens == [f"<{IDS[0]}>"]
