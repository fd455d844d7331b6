"""Multiple-choice questions: against lm-evaluation-harness, a plain loop, and cases by hand."""

import hashlib
import json
import logging
import re

import numpy as np
import pandas as pd
import pytest
import torch
from builders import FIXTURES, TINY_LLAMA, llama_as_gguf, step35_with_tokenizer
from miniatures import FAMILIES, miniature
from transformers import AutoTokenizer

from workbench import InputError, WorkbenchWarning, models
from workbench.cli import main
from workbench.core import memory
from workbench.models import tasks, tasks_scoring
from workbench.weights import wbk

QUESTIONS = FIXTURES / "tasks" / "questions.jsonl"
HARNESS = json.loads((FIXTURES / "tasks" / "harness.json").read_text())
ROW = {"query": "import os\nimport", "choices": ["sys", "self"], "gold": 0}
# Queries of one length share a batch. Choices have one token, two, and more than a small window.
ROWS = [
    {"query": f"{word} the value of the name{tail}", "choices": choices, "gold": 1}
    for tail, choices in {
        "": ["is", "in"],
        " or": ["is not", "in", "if the"],
        " and the type of the file in the list": [
            "is",
            "to be in the list of the names",
            "a b",
            "x",
        ],
    }.items()
    for word in ("if", "in")
]
MAY_RUN_ALONE = ("mamba", "jamba", "bamba")  # transformers' caches do not continue these rightly


def write(folder, rows):
    path = folder / "task.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def task(tmp_path):
    return write(tmp_path, ROWS)


@pytest.fixture
def runs_alone(caplog):
    caplog.set_level(logging.INFO, "workbench")
    return lambda: "each choice runs alone" in caplog.text


def flat(result):
    return np.concatenate([*result.per_question["log_likelihoods"]])


def plain_loop(model, rows=ROWS):
    scores = []
    for row in rows:
        for choice in row["choices"]:
            ids = torch.cat([model.start_tokens, model.tokenize(f"{row['query']} {choice}")])
            first = len(model.start_tokens) + len(model.tokenize(row["query"]))
            odds = model.logits(ids[:-1]).log_softmax(-1)
            scores.append(sum(odds[n - 1, ids[n]].item() for n in range(first, len(ids))))
    return pytest.approx(scores, abs=2e-4)


def with_bos(model):
    options = {"bos_token": "<|endoftext|>", "add_bos_token": True}
    return models.Model(model.module, AutoTokenizer.from_pretrained(TINY_LLAMA, **options), "bos")


def answered(name, answers):
    """A result on questions whose right answer is always 0."""
    table = pd.DataFrame({"query": "q", "gold": 0, "answer": answers, "answer_norm": 0})
    protocol = {"task": "<b>{t}", "sha256": "0" * 64, "questions": len(table), "truncated": 0}
    protocol |= {"bos": False, "dtype": "float32"}
    return models.TaskEvaluation(name, protocol, table.assign(choices=[[*"abc"]] * len(table)))


@pytest.mark.parametrize("case", ["plain", "bos", "joined"])
def test_scores_are_those_of_the_harness(case, model):
    model, theirs = with_bos(model) if case == "bos" else model, HARNESS[case]
    with pytest.warns(WorkbenchWarning) as told:
        result = models.evaluate_task(model, QUESTIONS, delimiter="" if case == "joined" else " ")
    assert flat(result) == pytest.approx(np.concatenate(theirs["log_likelihoods"]), abs=2e-4)
    ours = result.scores.loc[0, ["accuracy", "accuracy_se", "accuracy_norm", "accuracy_norm_se"]]
    keys = "acc", "acc_stderr", "acc_norm", "acc_norm_stderr"
    assert [*ours] == pytest.approx([theirs[key] for key in keys])
    messages = "\n".join(str(warning.message) for warning in told)
    assert "loses its start, to fit 256 tokens, in rows 12" in messages
    assert ("a token spans query and choice" in messages) == (case == "joined")
    assert (result.protocol["truncated"], result.protocol["bos"]) == (1, case == "bos")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in FAMILIES),
        *((kind, {"sliding_window": 4}) for kind in ("mistral", "gemma2", "gpt_oss")),
        ("falcon", {"alibi": True}),
    ],
    ids=str,
)
def test_each_family_gives_what_a_plain_loop_does(kind, config, tmp_path, task, runs_alone):
    miniature(kind, folder := tmp_path / "model", **config)
    assert flat(models.evaluate_task(folder, task)) == plain_loop(models.load_model(folder))
    assert kind in MAY_RUN_ALONE or not runs_alone()


@pytest.mark.parametrize("kind", ["step35", "gguf", "wbk"])
def test_each_kind_of_file_gives_what_a_plain_loop_does(kind, tmp_path, task, runs_alone):
    path = tmp_path / f"a.{'wbk' if kind == 'wbk' else 'gguf'}"
    if kind == "wbk":
        wbk.compress(TINY_LLAMA, path, bits=6, data_free=True)
    else:
        (step35_with_tokenizer if kind == "step35" else llama_as_gguf)(path)
    model = models.load_model(path)
    assert kind != "step35" or model.module.config.window < len(model.tokenize(ROWS[-1]["query"]))
    assert flat(models.evaluate_task(path, task)) == plain_loop(model)
    assert not runs_alone()


def test_rope_that_changes_within_a_choice_is_noticed(tmp_path, task, runs_alone):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    miniature("phi3", tmp_path / "m", rope_parameters=rope, original_max_position_embeddings=20)
    model = models.load_model(tmp_path / "m")
    assert flat(models.evaluate_task(model, task)) == plain_loop(model)
    assert runs_alone()


def test_a_model_with_no_cache_runs_each_choice_alone(model, task, monkeypatch, runs_alone):
    monkeypatch.delattr(type(model.backend), "branched")
    assert flat(models.evaluate_task(model, task)) == plain_loop(model)
    assert runs_alone()


def test_lasting_edits_act_on_each_choice_as_a_whole(model, task, runs_alone):
    edited = model.replace(edits={"l_out-1": lambda x: x - x.mean(1, keepdim=True)})
    assert flat(models.evaluate_task(edited, task)) == plain_loop(edited)
    assert not runs_alone()  # it was never tried


def test_a_query_is_read_once_for_all_its_choices(model, tmp_path):
    rows = [{"query": f"{n} is a name" * 6, "choices": [*"abcd"], "gold": 0} for n in range(8)]
    rows = [row | {"choices": [f"{c} or not" for c in row["choices"]]} for row in rows]
    read = []
    with model.module.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: read.append(ids[0].numel())
    ):
        models.evaluate_task(model, write(tmp_path, rows))
        ours = read.copy()
        plain_loop(model, rows)
    assert len(ours) == 3 and sum(ours) < 0.4 * (sum(read) - sum(ours))


def test_less_memory_gives_smaller_batches_and_the_same_scores(model, tmp_path, monkeypatch):
    rows = [ROWS[-1] | {"query": f"{n} {ROWS[-1]['query']}"} for n in range(10)]
    task, sizes, peaks, shared = write(tmp_path, rows), [], [], tasks_scoring._shared
    monkeypatch.setattr(tasks_scoring, "_shared", lambda m, b: sizes.append(len(b)) or shared(m, b))
    monkeypatch.setattr(memory.Allowance, "room", lambda _, n, *__: peaks.append(n) or 10**9)
    models.evaluate_task(TINY_LLAMA, task)
    roomy = sizes[-1]
    monkeypatch.setattr(memory.Allowance, "room", lambda _, n, *__: max(peaks[-1] - n, 0))
    assert flat(models.evaluate_task(TINY_LLAMA, task)) == plain_loop(model, rows)
    assert sizes[-1] < roomy
    with pytest.raises(InputError, match="needs at least"):
        models.evaluate_task(TINY_LLAMA, task, memory="1MB")


def test_all_models_get_the_tokens_of_the_reference(model, task):
    with pytest.warns(WorkbenchWarning, match="the start token"):
        result = models.evaluate_task(model, task, with_bos(model), versus=model)
    for each in (result, *result.others.values()):
        assert flat(each) == plain_loop(with_bos(model))


def test_models_with_other_tokenizers_meet_only_as_rivals(model, bundled, task):
    with pytest.raises(InputError, match="different tokenizers"):
        models.evaluate_task(model, task, bundled)
    result = models.evaluate_task(model, task, versus=bundled)
    assert flat(result) == plain_loop(model)
    assert flat(result.others["versus"]) == plain_loop(models.load_model(bundled))


def test_flips_and_differences_by_hand():
    ours, theirs = answered("a", [0, 1, 1, 1, 0, 2]), answered("b", [0, 0, 0, 2, 1, 2])
    row = ours.minus(theirs).iloc[0]
    shares = ["first", "second", "difference", "flips", "right_to_wrong", "wrong_to_right"]
    assert [*row[shares]] == pytest.approx(np.array([2, 3, -1, 4, 2, 1]) / 6)
    assert row.difference_se == pytest.approx((17 / 180) ** 0.5)
    margin = 1.96 * ((5 / 8 - 1 / 64) / 8) ** 0.5
    assert [row.low, row.high] == pytest.approx([-1 / 8 - margin, -1 / 8 + margin], abs=1e-4)
    assert ours.minus(theirs).loc[1, "flips"] == 0
    for other in (answered("b", [0, 0]), "b"):
        with pytest.raises(InputError, match=r"different questions|another result"):
            ours.minus(other)


def test_the_verdict_names_a_winner_only_if_the_interval_does():
    good, bad = answered("a", [0] * 30), answered("b", [1] * 10 + [0] * 20)
    assert good.verdict(bad).startswith("a is more accurate than b: 100.0% against 66.7%")
    assert bad.verdict(good).startswith("b is less accurate than a")
    assert "too close to call" in answered("a", [0] * 3).verdict(answered("b", [1] * 3))


@pytest.mark.parametrize(("count", "gains", "losses"), [(20, 0.1, 0.01), (2376, 0.02, 0.03)])
def test_the_interval_holds_the_truth_95_times_in_100(count, gains, losses):
    draws = np.random.default_rng(0).multinomial(count, [gains, losses, 1 - gains - losses], 4000)
    low, high = np.array([tasks.paired_interval(up, down, count) for up, down, _ in draws]).T
    assert ((low <= gains - losses) & (gains - losses <= high)).mean() > 0.94


def test_names_stay_text_in_html():
    result = answered("<i>", [0, 1])
    html = models.TaskEvaluation("<i>", result.protocol, result.per_question, {"versus": result})
    assert not re.search("<[bi]>", html._repr_html_()) and "&lt;b&gt;{t}" in html._repr_html_()


def test_a_bom_line_endings_and_blank_lines_change_no_score(model, task):
    expected = models.evaluate_task(model, task)
    task.write_bytes(b"\xef\xbb\xbf" + task.read_bytes().replace(b"\n", b"\r\n \r\n"))
    result = models.evaluate_task(model, task)
    assert [*flat(result)] == [*flat(expected)] and not result.minus(expected)["flips"].any()
    assert [*result.per_question["row"]] == [1, 3, 5, 7, 9, 11]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *((ROW | {"gold": gold}, "gold must be") for gold in (2, -1, "A", "0", True, 0.5, None)),
        *((ROW | {"choices": c}, "choices must be") for c in ([], ["a"], "ab", {"text": "a"})),
        *((ROW | {"choices": ["a", c]}, "choice 1 must be") for c in ("", " ", 3, "\ud800")),
        (ROW | {"query": ""}, "query must be"),
        ({"question": "a"}, "has no 'query'"),
        ([1], "expected a JSON object"),
    ],
)
def test_a_bad_row_is_named_before_a_model_is_opened(row, message, tmp_path):
    with pytest.raises(InputError, match=f"task.jsonl: row 2: {message}"):
        models.evaluate_task(tmp_path / "no model", write(tmp_path, [ROW, row]))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "holds no question"),
        ([ROW, ROW | {"choices": ["a", "b " * 300]}], "row 2: choice 1 is longer than the context"),
        ([ROW | {"query": "import o", "choices": ["s", "x"]}], "row 1: choice 0 merges with"),
    ],
)
def test_what_cannot_be_scored_is_refused(rows, message, model, tmp_path):
    with pytest.raises(InputError, match=message):
        models.evaluate_task(model, write(tmp_path, rows), delimiter="")


def test_the_command_prints_json_with_no_path(tmp_path, capsys):
    task, name = write(tmp_path, [ROW | {"choices": ["sys", "self", "x", "y"]}]), str(TINY_LLAMA)
    options = "--reference", name, "--versus", name, "--memory", "64GB", "--device", "cpu"
    assert main(["evaluate", name, "--task", str(task), *options, "--json"]) == 0
    record = json.loads(out := capsys.readouterr().out)
    assert (record["accuracy"], record["accuracy_se"], record["chance"]) == (1, None, 0.25)
    assert record["protocol"]["sha256"] == hashlib.sha256(task.read_bytes()).hexdigest()
    assert [each["role"] for each in record["comparisons"]] == ["versus", "reference"]
    assert record["comparisons"][1]["differences"][0]["flips"] == 0
    assert str(tmp_path) not in out and name not in out
    assert main(["evaluate", name, "--task", str(task), *options[:2]]) == 0
    assert "too close to call" in capsys.readouterr().out.splitlines()[0]


@pytest.mark.parametrize(
    "flag",
    [
        "--text a",
        "--column a",
        "--window 8",
        "--windows 4",
        "--windows all",
        "--stride 2",
        "--answers-only",
    ],
)
def test_flags_for_texts_are_refused_with_a_task(flag, task, capsys):
    assert main(["evaluate", str(TINY_LLAMA), "--task", str(task), *flag.split()]) == 1
    assert f"{flag.split()[0]} is for texts" in capsys.readouterr().err
