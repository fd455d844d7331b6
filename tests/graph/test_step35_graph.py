"""The graph against llama.cpp's stored numbers, transformers, and cases worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import STEP35, TINY_LLAMA, save_with_tokenizer

from workbench import InputError, step35

GGUF_FIXTURES = ["flash-like", "bare-softmax-longrope", "q8-mixed"]


def golden(name):
    data = {key: torch.tensor(value) for key, value in np.load(STEP35 / f"{name}.npz").items()}
    return data["tokens"][None], data


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs.to(ours.dtype), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", GGUF_FIXTURES)
def test_logits_and_every_trace_point_equal_llama_cpps(name):
    model, (tokens, expected) = step35.load(STEP35 / f"{name}.gguf"), golden(name)
    trace = model.trace(tokens, "*")
    assert list(trace) == model.config.trace_points()
    points = [key for key in expected if "-" in key or key == "result_norm"]
    assert len(points) > 50
    for point in points:
        close(trace[point][0], expected[point])
    close(trace["result_output"][0], expected["logits"])
    assert torch.equal(model(tokens), trace["result_output"])


def test_longrope_follows_the_allocated_context():
    path, (tokens, expected) = STEP35 / f"{GGUF_FIXTURES[1]}.gguf", golden(GGUF_FIXTURES[1])
    close(step35.load(path, context=257)(tokens)[0], expected["logits_ctx512"])
    with pytest.raises(InputError, match="load it with context=264"):
        step35.load(path, context=200)(tokens.repeat(1, 11))


def test_the_hub_layout_equals_transformers():
    tokens, expected = golden("hf-tiny/expected")
    close(step35.load(STEP35 / "hf-tiny")(tokens)[0], expected["logits"])


def test_control_vectors_and_lora_equal_llama_cpps(flash):
    tokens, expected = golden("flash-like")
    lora = step35.Lora(STEP35 / "flash-like.lora.gguf", float(expected["lora_scale"]))
    close(lora.apply(flash)(tokens)[0], expected["logits_lora"])
    half = step35.Steer(expected["cvec"], 0.5)
    close(half.apply(half.apply(flash))(tokens)[0], expected["logits_cvec"])
    close(flash(tokens)[0], expected["logits"])


def test_llama_runs_on_the_graph(model):
    tokens = torch.randint(1024, (256,))
    close(step35.load(TINY_LLAMA)(tokens[None])[0], model.logits(tokens))


def test_granite_runs_on_the_graph(tmp_path):
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

    config = GraniteMoeConfig(
        **{"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3},
        **{"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4},
        logits_scaling=2.0,
        tie_word_embeddings=True,
    )
    theirs, tokens = GraniteMoeForCausalLM(config).eval(), torch.randint(1024, (2, 30))
    close(step35.load(save_with_tokenizer(theirs, tmp_path))(tokens), theirs(tokens).logits)


@pytest.mark.parametrize("name", GGUF_FIXTURES)
@pytest.mark.parametrize("pieces", [[1] * 20, [3, 9, 1, 7]])
def test_cached_batched_and_plain_runs_agree(name, pieces):
    model, cache = step35.load(STEP35 / f"{name}.gguf"), step35.Cache()
    tokens = torch.randint(80, (3, 20))
    cached = [model(part, cache=cache) for part in tokens.split(pieces, 1)]
    close(torch.cat(cached, 1), torch.cat([model(row[None]) for row in tokens]))


def test_attention_in_strips_equals_attention_at_once(flash):
    tokens, cache = torch.randint(96, (2, 300)), step35.Cache()
    whole = flash.trace(tokens, "kq_soft_max", "result_output")["result_output"]
    close(flash(tokens), whole)
    close(torch.cat([flash(part, cache=cache) for part in tokens.split([20, 280], 1)], 1), whole)


def test_a_failed_run_leaves_the_cache_usable(flash):
    tokens, cache = torch.randint(96, (1, 12)), step35.Cache()
    flash(tokens[:, :8], cache=cache)
    with pytest.raises(InputError, match=r"edit of l_out-3 must return a \[1, 4, 32\]"):
        flash(tokens[:, 8:], cache=cache, edits={"l_out-3": lambda x: None})
    close(flash(tokens[:, 8:], cache=cache), flash(tokens)[:, 8:])


def test_generation_is_greedy_or_seeded_and_stops(flash):
    whole = prompt = torch.randint(96, (2, 4))
    for _ in range(10):
        whole = torch.cat([whole, flash(whole)[:, -1:].argmax(-1)], 1)
    assert torch.equal(flash.generate(prompt, 10), whole[:, 4:])
    first, again, other = (flash.generate(prompt, 10, temperature=1, seed=s) for s in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    stop = int(whole[0, 4])
    assert flash.generate(prompt[:1], 10, stop=stop).tolist() == [[stop]]
    assert (flash.generate(prompt, 10, stop=stop)[0] == stop).all()


def test_gradients_equal_finite_differences():
    model = step35.load(STEP35 / "flash-like.gguf", dtype="float64")
    tokens, probe = torch.randint(96, (2, 9)), torch.randn(2, 9, 96)
    (model(tokens) * probe).sum().backward()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):  # it only chooses
            assert weight.grad is None
            continue
        step = 1e-7 * torch.randn_like(weight)
        ahead, behind = (model.replace(tensors={name: weight.data + s}) for s in (step, -step))
        change = ((ahead(tokens) - behind(tokens)) * probe).sum().item() / 2
        assert change == pytest.approx((weight.grad * step).sum().item(), rel=1e-3), name


def test_bfloat16_keeps_routers_precise(flash):
    model = step35.load(STEP35 / "flash-like.gguf", dtype=torch.bfloat16)
    tokens, _ = golden("flash-like")
    trace = model.trace(tokens, "ffn_moe_logits-2", "result_output")
    assert [value.dtype for value in trace.values()] == [torch.float32, torch.bfloat16]
    assert (trace["result_output"] - flash(tokens)).abs().median() < 0.05


def routed(flash, logits, bias, **settings):
    """The routing stages of layer 2 for one token with these logits; two experts are hidden."""
    model = flash.replace(
        replace(flash.config, **settings),
        tensors={"blk.2.exp_probs_b.bias": torch.tensor([*bias, -9.0, -9.0])},
        edits={"ffn_moe_logits-2": lambda _: torch.tensor([[[*logits, -99.0, -99.0]]])},
    )
    return step35.read_routes(model, torch.tensor([0])).decision(2)[:4]


def test_the_bias_changes_the_choice_and_stays_out_of_the_weight(flash):
    scores = torch.tensor([0.8, 0.6, 0.4, 0.2])
    table = routed(flash, scores.logit().tolist(), [0, 0, 0, 0.5], route_scale=1.0)
    assert table.logit.tolist() == pytest.approx(scores.logit().tolist())
    assert table.score.tolist() == pytest.approx([0.8, 0.6, 0.4, 0.2])
    assert table.biased_score.tolist() == pytest.approx([0.8, 0.6, 0.4, 0.7])
    assert table.choice.fillna(0).tolist() == [1, 0, 0, 2]
    assert table.weight.fillna(0).tolist() == pytest.approx([0.8, 0, 0, 0.2])


def test_softmax_after_selection_and_the_floor_under_the_sum(flash):
    after = routed(flash, np.log([3, 1, 0.9, 0.9]), [0] * 4, gating="softmax after selection")
    assert after.weight[:2].tolist() == pytest.approx([3 * 0.75, 3 * 0.25])
    tiny = routed(flash, [-20.0, -20.0, -30.0, -30.0], [0] * 4)
    assert tiny.weight[:2].tolist() == pytest.approx([3 * np.exp(-20) * 2**14] * 2)


def test_an_edit_at_any_point_changes_what_follows_and_nothing_else(flash):
    tokens = torch.randint(96, (1, 8))
    plain, points = flash.trace(tokens, "*"), flash.config.trace_points()
    for point in (p for p in points if "-" not in p or p.endswith("-3")):
        trace = step35.Trace("*")
        logits = flash(tokens, trace=trace, edits={point: lambda x: x.roll(1, 1)})
        assert torch.equal(trace[point], plain[point].roll(1, 1)), point
        assert all(torch.equal(trace[p], plain[p]) for p in points[: points.index(point)]), point
        assert not torch.allclose(logits, plain["result_output"]), point
        close(flash(tokens, edits={point: lambda x: x}), plain["result_output"])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([1, 2], r"\[batch, time\]"),
        ([[0.5]], "token ids"),
        ([[96]], "0 to 95"),
        ([[-1]], "0 to 95"),
    ],
)
def test_bad_tokens_are_refused(flash, tokens, message):
    with pytest.raises(InputError, match=message):
        flash(torch.tensor(tokens))


def test_an_unknown_trace_point_lists_near_names(flash):
    with pytest.raises(InputError, match=r"'attn_gate_sigmod-1'; near names: attn_gate_sigmoid-1"):
        flash.trace(torch.tensor([[0]]), "attn_gate_sigmod-1")
