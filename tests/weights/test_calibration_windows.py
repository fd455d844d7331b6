"""Which tokens a calibration reads, and how the results say so."""

import copy
import re
import warnings
from collections import Counter

import pytest
import torch
from builders import TINY_LLAMA

from workbench import InputError, convert, models, weights
from workbench.cli import main
from workbench.models.load import implied_by
from workbench.weights import genesis, wbk
from workbench.weights.calibration.windows import default_tokens, draw

DEFAULT = models.default_texts("calibration")
MINE = models.Text("mine", " ".join(f"Item {n} weighs {n * n % 97} kg." for n in range(4000)))
NAME = "model.layers.1.mlp.down_proj.weight"


def shares(sample):
    counts = Counter()
    for origin, ids in sample.windows:
        counts[origin.split()[-1]] += len(ids)
    return counts


@pytest.mark.parametrize("tokens", [40, 1000, 4096, 10_000])
def test_any_number_of_tokens_comes_evenly_from_the_four_texts(tokens, model):
    sample = draw(model, DEFAULT, 256, tokens)
    assert shares(sample) == dict.fromkeys(["prose", "code", "chat", "languages"], tokens // 4)
    assert max(len(ids) for _, ids in sample.windows) <= 256
    assert sample.summary == f"{tokens:,} tokens of the default texts"


def test_each_language_gets_its_share_of_the_tokens_however_badly_it_is_spelt(model):
    passages = DEFAULT[3].passages
    ids = torch.cat([ids for _, ids in draw(model, DEFAULT[3:], 256, 20 * len(passages)).windows])
    firsts, counts = (
        {p.kind: p.turns[0] for p in reversed(passages)},
        Counter(p.kind for p in passages),
    )
    wanted = [model.tokenize(firsts[kind])[: 20 * count] for kind, count in counts.items()]
    assert torch.equal(ids, torch.cat(wanted))


def test_a_seed_draws_other_passages_of_the_same_amount(model):
    first, again, other = (draw(model, DEFAULT, 256, 2048, seed=seed) for seed in (1, 1, 0))
    ids = [torch.cat([ids for _, ids in sample.windows]) for sample in (first, again, other)]
    assert torch.equal(ids[0], ids[1]) and not torch.equal(ids[0], ids[2])
    assert shares(first) == shares(other)


@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        ({"model_type": "llama", "intermediate_size": 1536}, 16_384),
        ({"model_type": "llama", "intermediate_size": 4864}, 24_576),
        ({"model_type": "llama", "intermediate_size": 14_336}, 32_768),
        ({"model_type": "mixtral", "intermediate_size": 512, "num_local_experts": 8}, 20_480),
    ],
)
def test_a_wider_model_or_rarer_experts_get_more_tokens(config, tokens):
    shape = {"hidden_size": 1024, "num_hidden_layers": 1, "num_experts_per_tok": 2}
    assert default_tokens(implied_by("model", config | shape)) == tokens


def test_an_error_at_the_first_token_is_kept_small(model):
    """Its values are read by every later token, however weak its inputs are."""
    name, options = "model.layers.2.mlp.down_proj.weight", {"window": 256, "windows": 1}
    quiet, inputs = copy.deepcopy(model.module), []

    def weaken(_, arguments):
        arguments[0][:, 0] *= 0.1
        inputs.append(arguments[0][0].clone())

    quiet.model.layers[2].mlp.down_proj.register_forward_pre_hook(weaken)
    text = models.Text("mine", DEFAULT[1].content[:2000])
    found = weights.calibrate(
        models.Model(quiet, model.tokenizer), name, text=text, blend=0, **options
    )
    first, rest = inputs[-1][0], inputs[-1][1:]
    added = 256 * found.inputs[name].covariance - rest.T @ rest
    wanted = torch.outer(first, first) / (first @ first) * 0.03 * inputs[-1].square().sum()
    assert (added - wanted).norm() < 1e-3 * wanted.norm()


@pytest.mark.hub
def test_gptq_beats_rounding_on_the_values_that_an_attention_sink_feeds():
    model = models.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    found = weights.calibrate(model, "v_proj", tokens=4096)
    codecs, prose = [weights.Gptq(4), weights.Rounding(4)], models.default_texts()[0]
    gptq, rounding = weights.compare(model, codecs, "v_proj", found, text=prose, window=256).kl
    assert gptq < rounding * 2 / 3


def test_calibrate_reads_what_compress_reads(model):
    ours, theirs = weights.calibrate(model, "*", sensitivity=True), convert.Encoder(TINY_LLAMA)
    assert ours.summary == theirs.calibration.summary
    found, wanted = ours.inputs[NAME], theirs.calibration.inputs[NAME]
    assert found.tokens == wanted.tokens
    assert (found.covariance - wanted.covariance).norm() < 0.02 * wanted.covariance.norm()


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        ({"tokens": 4096}, "3,072 tokens of mine, blended with 1,024 tokens of the default texts"),
        ({"tokens": 4096, "blend": 0}, "4,096 tokens of mine"),
        (
            {"windows": 3, "blend": 0.5},
            "768 tokens of mine, blended with 768 tokens of the default texts",
        ),
    ],
)
def test_a_text_of_ones_own_is_blended_and_the_file_says_so(options, summary, model, tmp_path):
    made = weights.calibrate(model, NAME, text=MINE, **options)
    assert made.inputs[NAME].tokens == sum(map(int, re.findall(r"\d+", summary.replace(",", ""))))
    assert (DEFAULT[0].sha256 in made.hashes) == ("blended" in summary)
    made.save(tmp_path / "a.calibration")
    assert repr(weights.Calibration.load(tmp_path / "a.calibration")).endswith(f"on {summary}")


def test_the_default_texts_fill_what_a_short_text_leaves(model):
    short = models.Text("short", model.tokenizer.decode(model.tokenize(MINE.content)[:600]))
    counts = shares(draw(model, [short], 256, 4096, blend=0.25))
    assert counts.pop("short") == 512 and set(counts.values()) == {896}


def test_a_blend_protects_other_text(model):
    def error(blend):
        options = {"text": MINE, "held_out": models.default_texts()[1], "tokens": 4096}
        with warnings.catch_warnings(action="ignore"):
            found = weights.calibrate(model, NAME, blend=blend, **options)
        matrix = weights.load_matrix(model, NAME, found)
        return weights.round_trip(matrix, weights.Gptq(3)).row()["output_error"]

    assert error(0.25) < 0.8 * error(0)


@pytest.mark.parametrize("name", ["a.wbk", "a.gguf", "a.genesis"])
def test_every_compress_says_what_it_read(name, tmp_path, capsys):
    (path := tmp_path / "mine.txt").write_text(MINE.content)
    tokens, half = (["--tokens", "2048"], "1,024") if name != "a.genesis" else ([], "8,192")
    command = ["compress", str(TINY_LLAMA), str(tmp_path / name), "--calibration", str(path)]
    assert main([*command, "--bits", "7", "--blend", "0.5", *tokens]) == 0
    printed = capsys.readouterr().out
    assert f"on {half} tokens of mine.txt, blended with {half} tokens of the default" in printed
    scored = ["prose", "code", "chat", "languages"] * name.endswith("gguf")
    assert re.findall(r"KL on held-out (\w+)", printed) == scored
    assert b"mine.txt" not in (tmp_path / name).read_bytes()


@pytest.mark.parametrize("blend", [1, -0.1, float("nan"), True, "half"])
def test_a_blend_is_a_share(blend, model, tmp_path):
    for call in (wbk.compress, genesis.compress):
        with pytest.raises(InputError, match="blend"):
            call(TINY_LLAMA, tmp_path / "a", calibration=MINE, blend=blend)


def test_options_that_would_be_ignored_are_refused(model, tmp_path, capsys):
    with pytest.raises(InputError, match="one of tokens and windows"):
        weights.calibrate(model, tokens=512, windows=2)
    assert main(["compress", str(TINY_LLAMA), str(tmp_path / "a.wbk"), "--blend", "0.5"]) != 0
    assert "--blend needs a text of your own" in capsys.readouterr().err
