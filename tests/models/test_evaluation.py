import json
import math
import re

import numpy as np
import pytest
import torch
from builders import edit_tensors
from tokenizers import normalizers

from workbench import InputError, models, weights
from workbench.models.windows import window_spans

PROSE = models.Text("prose", models.default_texts()[0].content[:1500])


def score(model, reference=None, **options):
    return models.evaluate(
        model, reference, **{"text": PROSE, "prompts": (), "window": 64} | options
    )


@pytest.mark.parametrize("stride", [64, 24])
def test_perplexity_equals_transformers_own_loss(model, stride):
    tokens, total, count, done = model.tokenize(PROSE.content), 0.0, 0, 0
    for start in range(0, len(tokens), stride):
        window = tokens[None, start : start + 64]
        labels = window.clone()
        labels[:, : max(done - start, 1)] = -100
        scored = int((labels != -100).sum())
        total += float(model.module(window, labels=labels).loss) * scored
        count, done = count + scored, start + 64
        if done >= len(tokens):
            break
    result = score(model, windows=None, stride=stride)
    assert result.scores.perplexity[0] == pytest.approx(math.exp(total / count), rel=1e-5)
    assert result.protocols[0].tokens == count


def test_kl_and_its_spread_equal_torchs(model):
    changed = weights.what_if(model, weights.Rounding(3)).model
    tokens = model.tokenize(PROSE.content)[:100]
    p, q = (
        torch.distributions.Categorical(logits=m.module(tokens[None]).logits[0, :-1])
        for m in (model, changed)
    )
    kl, loss = torch.distributions.kl_divergence(p, q).numpy(), -q.log_prob(tokens[1:])
    row = score(changed, model, window=100, windows=1).scores.iloc[0]
    assert [row.kl, row.kl_p50, row.kl_p99] == pytest.approx(
        [kl.mean(), *np.percentile(kl, [50, 99])], rel=1e-3
    )
    assert row.top1_agreement == pytest.approx(float((p.mode == q.mode).double().mean()))
    assert row.perplexity_se == pytest.approx(
        float(loss.mean().exp() * loss.std()) / 99**0.5, rel=1e-4
    )


def test_a_dead_model_scores_the_size_of_its_vocabulary(folder):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].zero_())
    assert score(folder).scores.perplexity[0] == pytest.approx(1024, rel=1e-4)


def test_samples_are_greedy_and_side_by_side(model):
    tokens = model.tokenize("def add(")
    for _ in range(6):
        tokens = torch.cat([tokens, model.logits(tokens)[-1:].argmax(-1)])
    result = score(model, model, prompts=["def add("], sample_tokens=6)
    sample = result.samples.iloc[0]
    assert sample.prompt + sample.model == model.tokenizer.decode(tokens)
    assert sample.reference == sample.model
    assert (result.scores.kl[0], result.scores.top1_agreement[0]) == (0, 1)


def test_windows_cover_each_token_at_most_once():
    rng = np.random.default_rng(0)
    for _ in range(300):
        length = int(rng.integers(2, 20))
        tokens, stride = length + int(rng.integers(0, 60)), int(rng.integers(1, length + 1))
        for count in (None, 3):
            spans = window_spans(tokens, length, count, stride)
            scored = [token for _, first, stop in spans for token in range(first, stop)]
            assert scored == sorted(set(scored)) and scored[-1] < tokens
            if count is None and stride < length:
                assert scored == list(range(1, tokens))


def test_a_tokenizer_that_wants_bos_gets_it_in_every_window(folder):
    model = models.load_model(folder)
    model.tokenizer.bos_token, model.tokenizer.add_bos_token = "<|endoftext|>", True
    window = torch.cat([torch.tensor([0]), model.tokenize(PROSE.content)[:63]])[None]
    result = score(model, windows=1)
    assert result.protocols[0].bos
    expected = model.module(window, labels=window).loss.exp()
    assert result.scores.perplexity[0] == pytest.approx(float(expected), rel=1e-5)


def test_crlf_and_a_bom_do_not_change_the_score(model, tmp_path):
    path = tmp_path / "mine.txt"
    path.write_bytes(b"\xef\xbb\xbf" + PROSE.content.replace("\n", "\r\n").encode())
    clean, windows = score(model, windows=None), score(model, text=path, windows=None)
    assert windows.scores.perplexity[0] == clean.scores.perplexity[0]
    assert windows.protocols[0].sha256 == clean.protocols[0].sha256


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A short text.", r"too short: \d tokens"),
        (b"", "too short"),
        ("é".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unusable_text_gets_its_cause(model, tmp_path, content, message):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"mine.txt: {message}"):
        score(model, text=tmp_path / "mine.txt")


@pytest.mark.parametrize(
    "options", [{"window": 1}, {"window": 9999}, {"windows": 0}, {"stride": 65}]
)
def test_impossible_protocols_are_refused(model, options):
    with pytest.raises(InputError, match=str(*options.values())):
        score(model, **options)


def test_models_with_different_tokenizers_are_not_compared(model, folder):
    other = models.load_model(folder)
    other.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(InputError, match="different tokenizers"):
        score(other, model)


def test_the_result_carries_its_protocol_and_keeps_text_as_text(model):
    result = score(model, text=models.Text("<b>mine", PROSE.content), prompts=["<script>"])
    (record,) = json.loads(result.to_json())["scores"]
    assert record["protocol"]["sha256"] == PROSE.sha256
    assert record["protocol"]["tokens"] == 4 * 63
    assert not re.search("<b>|<script>", result._repr_html_())
    assert "&lt;script&gt;" in result._repr_html_()
