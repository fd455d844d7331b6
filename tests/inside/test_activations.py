"""`read_activations` and `token_kl`, against plain hooks and plain torch."""

import numpy as np
import pytest
import torch
from miniatures import miniature
from torch.nn import functional

from workbench import InputError, inside, models, plots, weights, widgets
from workbench.models.windows import cut_windows

IDS = torch.randint(1, 1000, (40,), generator=torch.Generator().manual_seed(0))
NASTY = r"Pay $\frac$ <b>now</b> in 東京."


def test_the_statistics_are_those_of_a_hook_over_all_windows(tmp_path):
    theirs, texts, seen = miniature("gpt_neox", tmp_path), models.default_texts()[:2], []
    theirs.gpt_neox.layers[1].mlp.dense_4h_to_h.register_forward_pre_hook(
        lambda _, x: seen.extend(x[0])
    )
    model = models.load_model(tmp_path)
    windows = [w.tokens for text in texts for w in cut_windows(model, text, 32, 2)]
    with torch.no_grad():
        theirs(torch.stack(windows))
    x, found = (
        torch.cat(seen).double(),
        inside.read_activations(tmp_path, texts, window=32, windows=2),
    )
    own, rms = found.of("layers.1.mlp.dense_4h_to_h"), x.square().mean(0).sqrt()
    np.testing.assert_allclose(own.rms, rms, rtol=1e-4)
    np.testing.assert_allclose(own.peak, x.abs().amax(0), rtol=1e-4)
    np.testing.assert_allclose(own.values, x[:, rms.topk(8).indices].T, atol=1e-4)
    row = found.table().set_index("matrix").loc["gpt_neox.layers.1.mlp.dense_4h_to_h.weight"]
    peaks = x.abs().amax(1)
    assert row["kurtosis"] == pytest.approx(
        float(((x - x.mean()) ** 4).mean() / x.var(correction=0) ** 2), 1e-4
    )
    assert row.channel_ratio == pytest.approx(float(rms.max() / np.median(rms)), 1e-4)
    assert row.token_ratio == pytest.approx(float(peaks.max() / np.median(peaks)), 1e-4)
    assert (row.channel, row.position, row.tokens) == (rms.argmax(), peaks.argmax() % 32, 128)
    shares = [inside.read_heads(model, ids).table().first_token for ids in windows]
    np.testing.assert_allclose(found.heads.first_token, np.mean(shares, 0), rtol=1e-4)
    assert found.massive.empty and "No massive activation" in repr(found)


def test_a_planted_massive_activation_is_found_with_its_token(model):
    def plant(x):
        x[:, 7, 5] = -5000
        return x

    found = inside.read_activations(model.replace(edits={"l_out-2": plant}), passage=IDS)
    assert found.massive[["layer", "position", "channel"]].to_numpy().tolist() == [
        [2, 7, 5],
        [3, 7, 5],
    ]
    assert found.massive.value.iloc[0] == -5000 and f"'<{IDS[7]}>'" in repr(found)
    assert plots.massive(found.stream).lines[1].get_ydata().max() > 1000


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "deepseek_v3", "bundled"])
def test_an_experts_inputs_are_put_with_the_tokens_that_it_got(bundled, tmp_path, kind):
    if kind != "bundled":
        miniature(kind, tmp_path)
    model = models.load_model(bundled if kind == "bundled" else tmp_path)
    layer = model.layout.moe_layers[-1]
    used, found = (
        inside.read_routes(model, IDS).at(layer).used,
        inside.read_activations(model, passage=IDS),
    )
    own = [model.matrices[name] for name in model.select(f"layers.{layer}")]
    (router,) = [found.of(info.name) for info in own if info.kind == "router"]
    expert = int(used.sum(0).argmax())
    first = [
        i
        for i in own
        if i.shape[1] == len(router.rms) and (i.expert == expert or f"experts.{expert}." in i.name)
    ]
    assert first and not used[:, expert].all()
    for info in first:
        expected = np.where(used[:, expert], router.token_peak, np.nan)
        np.testing.assert_allclose(found.of(info.name).token_peak, expected, rtol=1e-5)


def test_the_explorer_opens_on_the_worst_matrix_and_gives_its_numbers(model):
    found = inside.read_activations(model, passage=NASTY)
    worst = found.table().dropna(subset="layer").nlargest(1, "channel_ratio").iloc[0]
    explorer = widgets.ActivationExplorer(found)
    assert f"input {worst.channel} of {worst.matrix}" in str(explorer.caption)
    table = widgets.ActivationExplorer(found, "layers.2.mlp.down_proj").table()
    assert table.peak.tolist() == found.of("layers.2.mlp.down_proj").token_peak.tolist()
    explorer.figure().draw_without_rendering()


def test_token_kl_compares_two_families_that_share_a_tokenizer(model, tmp_path):
    theirs, ids = (
        miniature("gpt_neox", tmp_path),
        torch.cat([model.start_tokens, model.tokenize(NASTY)]),
    )
    log_q, log_p = (
        theirs(ids[None]).logits[0].detach().log_softmax(-1),
        model.logits(ids).log_softmax(-1),
    )
    expected = functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1)[:-1]
    found = inside.token_kl(tmp_path, model, NASTY)
    np.testing.assert_allclose(found.tokens.kl[1:], expected, rtol=1e-4)
    assert "".join(found.tokens.token) == NASTY and "<b>" not in found._repr_html_()
    for column, log in (("guesses", log_q), ("reference_guesses", log_p)):
        assert found.tokens[column][2].split(", '")[0].endswith(f" {log[1].max().exp():.0%}")
    assert found.worst(1).index[0] == expected.argmax() + 1


def test_token_kl_refuses_other_tokenizers(model, bundled):
    with pytest.raises(InputError, match="different tokenizers"):
        inside.token_kl(bundled, model, "The people of the United States")


def test_the_token_explorer_follows_its_passage_and_its_pick(model):
    rounded = {f"{n} bits": weights.what_if(model, weights.Rounding(n)).model for n in (2, 6)}
    explorer = widgets.TokenExplorer(rounded, model)
    explorer.controls["passage"].value, explorer.controls["model"].value = NASTY, "6 bits"
    expected = inside.token_kl(rounded["6 bits"], model, NASTY).tokens
    assert explorer.table().kl[1:].tolist() == expected.kl[1:].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: inside.token_kl(m, m, None), "need one passage"),
        (lambda m: inside.token_kl(m, m, NASTY).worst("2"), "count must be"),
        (lambda m: inside.token_kl(weights.Recipe(), m, NASTY), r"study\.apply"),
        (lambda m: inside.what_if(m, NASTY, inside.Edit("Vcur-0", 0.5)), "must be a function"),
        (lambda m: inside.read_activations(m, "The cat sat."), "give it as passage="),
        (lambda m: inside.read_activations(m, passage=NASTY, window=8), "read whole"),
    ],
)
def test_a_newcomers_mistake_is_named(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
