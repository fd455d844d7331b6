"""Errors over windows, paired differences, and chats scored on their answers."""

import copy
import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from builders import TINY_LLAMA, edit_tensors

from workbench import InputError, models, weights
from workbench.cli import main
from workbench.models import Text
from workbench.models.scorer import standard_error
from workbench.models.windows import cut_windows

PROSE = Text("prose", models.default_texts()[0].content[:1500])
END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}" + END + "\n{% endfor %}"


def score(model, reference=None, **options):
    defaults = {"text": PROSE, "prompts": (), "window": 32, "windows": 6}
    return models.evaluate(model, reference, **defaults | options)


@pytest.fixture(scope="module")
def rounded(model):
    return [weights.what_if(model, weights.Rounding(bits)).model for bits in (3, 4)]


def by_window(result, column):
    return result.per_token[0].groupby("window")[column].mean()


def test_errors_are_the_spread_of_equal_windows_means(model, rounded):
    result = score(rounded[0], model)
    row, losses = result.scores.iloc[0], []
    for window in cut_windows(model, PROSE, 32, 6):
        losses.append(
            float(rounded[0].module(window.tokens[None], labels=window.tokens[None]).loss)
        )
    expected = row.perplexity * np.std(losses, ddof=1) / math.sqrt(6)
    assert row.perplexity_se == pytest.approx(expected, rel=1e-4)
    assert row.kl_se == pytest.approx(by_window(result, "kl").sem())
    assert "over tokens" not in repr(result) and "over tokens" in repr(score(model, windows=1))


def test_errors_match_the_spread_of_repeated_experiments_with_uneven_windows():
    rng, means, errors = np.random.default_rng(0), [], []
    for _ in range(400):
        windows = np.repeat(np.arange(30), rng.integers(1, 60, 30))
        values = pd.Series(rng.normal(size=30)[windows] + rng.normal(size=len(windows)))
        means.append(values.mean()), errors.append(standard_error(values, pd.Series(windows)))
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.1)
    assert values.sem() < np.std(means) / 3


def test_a_paired_difference_is_surer_than_either_score(model, rounded):
    first, second = (score(changed, model) for changed in rounded)
    table = first.minus(second).set_index("score")
    a, b = first.scores.iloc[0], second.scores.iloc[0]
    assert table.difference.to_dict() == pytest.approx(
        {
            "loss": math.log(a.perplexity / b.perplexity),
            "kl": a.kl - b.kl,
            "top1_agreement": a.top1_agreement - b.top1_agreement,
        }
    )
    gaps = by_window(first, "loss") - by_window(second, "loss")
    assert table.difference_se["loss"] == pytest.approx(gaps.sem())
    assert gaps.sem() < b.perplexity_se / b.perplexity / 2
    assert first.minus(score(model)).score.tolist() == ["loss"]


def test_only_results_on_the_same_tokens_and_reference_are_paired(model, rounded):
    first = score(rounded[0], model)
    for other, cause in [
        (score(model, model, text=Text("prose", PROSE.content[1:])), "different texts"),
        (score(model, model, windows=5), "windows differ"),
        (score(model, rounded[1]), "different references"),
        (model, "result of evaluate"),
    ]:
        with pytest.raises(InputError, match=cause):
            first.minus(other)


def chatting(model, template=TEMPLATE, **settings):
    changed = copy.copy(model)
    changed.tokenizer = copy.deepcopy(model.tokenizer)
    for name, value in {"chat_template": template, **settings}.items():
        setattr(changed.tokenizer, name, value)
    return changed


def turns(*said):
    return [{"role": ("user", "assistant")[n % 2], "content": s} for n, s in enumerate(said)]


def chats(*conversations):
    return Text("chats", "", conversations=tuple(map(json.dumps, conversations)), answers_only=True)


def scored_words(model, text, length=64, count=None, stride=None):
    windows = cut_windows(model, text, length, count, stride)
    return model.tokenizer.decode(torch.cat([window.targets for window in windows]))


@pytest.mark.parametrize("bos", [False, True])
def test_answers_score_as_transformers_own_assistant_mask_does(model, bos):
    tagged = TEMPLATE.replace(
        "{{ m.content }}" + END,
        "{% if m.role == 'user' %}{{ m.content }}END{% else %}{% generation %}{{ m.content }}END"
        "{% endgeneration %}{% endif %}{{ '' }}".replace("END", END),
    )
    start, settings = END * bos, {"bos_token": END, "add_bos_token": True} if bos else {}
    talks = [
        turns("Say yes", "yes", "Again", "yes, for the last time"),
        turns("1 + 1?", "It is 2."),
    ]
    losses = []
    for talk in talks:
        found = model.tokenizer.apply_chat_template(
            talk, chat_template=start + tagged, return_assistant_tokens_mask=True, return_dict=True
        )
        ids, mask = torch.tensor([found["input_ids"]]), torch.tensor([found["assistant_masks"]])
        loss = model.module(ids, labels=ids.masked_fill(mask == 0, -100)).loss
        losses += [float(loss)] * int(mask.sum())
    result = score(chatting(model, start + TEMPLATE, **settings), text=chats(*talks), window=100)
    assert result.scores.perplexity[0] == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)
    assert f"{len(losses)} tokens of answers scored in 2 x 100" in repr(result)


@pytest.mark.parametrize(
    ("written", "answers", "expected"),
    [
        ("{{ m.content }}", ["user", "naïve 東京 😀"], "usernaïve 東京 😀"),
        ("{{ m.content | trim }} " + END, ["  one\n", "two"], f"one {END}two {END}"),
        (
            "{{ m.content if loop.last else m.content.split('/')[-1] }}" + END,
            ["hm/one", "so/two"],
            f"one{END}so/two{END}",
        ),
        ("{{ m.content or 'a call' }}", [None, "two"], "two"),
        (
            "{{ m.content if m.content is string else m.content[0].text }}",
            [[{"type": "text", "text": "one"}], "two"],
            "onetwo",
        ),
    ],
    ids=["repeated", "trimmed", "thoughts dropped", "no words", "in parts"],
)
def test_answers_are_found_however_the_template_writes_them(model, written, answers, expected):
    template = "{% for m in messages %}<{{ m.role }}>\n" + written + "{{ '\n' }}{% endfor %}"
    text = chats(turns("user", answers[0], "two", answers[1]))
    assert scored_words(chatting(model, template), text, 128) == expected


def test_conversations_are_spaced_among_the_answered_and_a_long_one_goes_on(model):
    chatty = chatting(model)
    text = chats(turns("?"), *(turns("?", str(n)) for n in range(5)), turns("?", ""))
    assert scored_words(chatty, text, count=3) == f"0{END}2{END}4{END}"
    words = PROSE.content[:300]
    text = chats(turns(words, words))
    assert scored_words(chatty, text, 32, stride=16) == words + END
    assert all(len(window.targets) for window in cut_windows(chatty, text, 32, None))


def test_a_text_without_answers_is_refused(model):
    with pytest.raises(InputError, match="prose: is plain text"):
        score(model, answers_only=True)
    with pytest.raises(InputError, match="chats: has no answers"):
        score(chatting(model), text=chats(turns("Anyone?")))
    with pytest.raises(InputError, match="writes none of its answers"):
        score(chatting(model, "{{ messages[0].content }}"), text=chats(turns("Anyone?", "Yes")))


def test_the_command_pairs_two_models_on_answers(folder, tmp_path, capsys, monkeypatch):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    rows = [json.dumps({"messages": turns("Count", f"{n} and {n + 1}")}) for n in range(9)]
    (tmp_path / "chats.jsonl").write_text("\n".join(rows))
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["evaluate", str(folder), "--text", "~/chats.jsonl", "--answers-only", "--json"]
    assert main(command) == 0
    (row,) = json.loads(capsys.readouterr().out)["scores"]
    assert row["protocol"]["answers_only"] and row["protocol"]["windows"] == 4

    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].zero_())
    command = ["evaluate", str(folder), "--window", "32", "--versus"]
    assert main([*command, str(TINY_LLAMA), "--json"]) == 0
    record = json.loads((printed := capsys.readouterr()).out)
    assert "chat: is left out, since the chat templates differ" in printed.err
    paired = [row for row in record["versus"]["scores"] if row["text"] != "chat"]
    expected = [math.log(1024 / row["perplexity"]) for row in paired]
    assert [row["difference"] for row in record["differences"]] == pytest.approx(expected, rel=1e-4)
    assert main([*command, "./nowhere"]) != 0 and not capsys.readouterr().out
