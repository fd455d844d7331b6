"""Data as people have it gives the score of the same words typed plainly."""

import bz2
import copy
import gzip
import json
import lzma

import pandas as pd
import pyarrow
import pytest
from builders import STEP35

from workbench import InputError, WorkbenchWarning, models
from workbench.cli import main
from workbench.models import text_files
from workbench.models.texts import Text

PAIRS = [(f"Что такое {n} + 1?", f"Es ist {n + 1}.") for n in range(12)]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ '' + m.content }}\n{% endfor %}"
PLAIN = "".join(f"<user>{question}\n<assistant>{answer}\n" for question, answer in PAIRS)


def turns(question, answer, role="role", content="content", names=("user", "assistant")):
    return [{role: who, content: what} for who, what in zip(names, (question, answer), strict=True)]


def parts(words):
    return [{"type": "text", "text": words[:4]}, {"type": "text", "text": words[4:]}]


SHAPES = {
    "bare": turns,
    "messages": lambda q, a: {"id": "x", "messages": turns(q, a)},
    "as a string": lambda q, a: {"messages": json.dumps(turns(q, a))},
    "parts": lambda q, a: {"messages": turns(parts(q), parts(a))},
    "sharegpt": lambda q, a: {
        "id": "x",
        "conversations": turns(q, a, "from", "value", ("human", "gpt")),
    },
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def arrow(rows, path):
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(str(path), table.schema) as stream:
        stream.write_table(table)


SAVERS = {
    "a.jsonl": lambda rows, path: path.write_bytes(jsonl(rows)),
    "a.json": lambda rows, path: path.write_text(json.dumps(rows, indent=2)),
    "wrapped.json": lambda rows, path: path.write_text(
        json.dumps({"v": 1, "data": rows}, indent=2)
    ),
    "a.json.gz": lambda rows, path: path.write_bytes(gzip.compress(jsonl(rows))),
    "a.jsonl.bz2": lambda rows, path: path.write_bytes(bz2.compress(jsonl(rows))),
    "a.jsonl.zst": lambda rows, path: path.write_bytes(pyarrow.compress(jsonl(rows), "zstd")),
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "a.arrow": arrow,
}


def with_template(model, template):
    changed = copy.copy(model)
    changed.tokenizer = copy.deepcopy(model.tokenizer)
    changed.tokenizer.chat_template = template
    return changed


def tokens(model, text):
    scored = models.evaluate(model, text=text, window=32, windows=None, prompts=())
    return scored.per_token[0].token.tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_chat_in_every_container(shape, model, tmp_path):
    chatty, rows = with_template(model, TEMPLATE), [SHAPES[shape](*pair) for pair in PAIRS]
    given = [rows, iter(rows), pd.Series(rows)]
    for name in ["a.jsonl", "a.json", "a.json.gz"] if shape == "bare" else SAVERS:
        SAVERS[name](rows, tmp_path / name)
        given.append(tmp_path / name)
    given += [] if shape == "bare" else [pd.read_parquet(tmp_path / "a.parquet")]
    wanted = tokens(model, Text("plain", PLAIN))
    for text in given:
        assert tokens(chatty, text) == wanted, text


def test_one_conversation_needs_no_list_around_it(model, tmp_path):
    chatty, whole = with_template(model, TEMPLATE), [m for pair in PAIRS for m in turns(*pair)]
    (tmp_path / "a.json").write_text(json.dumps({"messages": whole}, indent=2))
    for text in (whole, {"messages": whole}, tmp_path / "a.json"):
        assert tokens(chatty, text) == tokens(model, Text("plain", PLAIN))


def test_a_template_that_reads_only_parts_gets_parts(model):
    inner = "{% for part in m.content %}{{ part.text }}{% endfor %}{{ '' }}"
    picky = with_template(model, TEMPLATE.replace("{{ '' + m.content }}", inner))
    assert tokens(picky, [turns(*pair) for pair in PAIRS]) == tokens(model, Text("plain", PLAIN))


TOOL = {"type": "function", "function": {"name": "add", "description": "Adds two numbers."}}
CALL = {"name": "add", "arguments": '{"b": 2, "a": 1}'}
CALLS = {
    "openai": {
        "tools": [TOOL],
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]},
            {"role": "tool", "content": "3"},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([TOOL]),
        "system": "Be brief.",
        "conversations": [
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "3"},
        ],
    },
}


@pytest.mark.parametrize("shape", CALLS)
def test_tools_and_their_calls_reach_the_template_or_are_named(shape, model, tmp_path):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    template = "{{ tools | tojson }}" + TEMPLATE.replace("\n", calls + ";")
    plain = json.dumps([TOOL]) + '<system>Be brief.;<assistant>{"b": 2, "a": 1};<tool>3;'
    for name in ("a.jsonl", "a.parquet"):
        SAVERS[name]([CALLS[shape]] * 2, tmp_path / name)
        found = tokens(with_template(model, template), tmp_path / name)
        assert found == tokens(model, Text("plain", plain * 2))
    blind = with_template(model, TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.warns(
        WorkbenchWarning, match="list of tools, the calls of tools, what 'tool' says"
    ):
        tokens(blind, tmp_path / "a.jsonl")


def test_several_columns_follow_one_another(folder, tmp_path, capsys):
    rows = [{"instruction": q, "input": "Be brief.", "output": a} for q, a in PAIRS]
    SAVERS["a.json"](rows, path := tmp_path / "a.json")
    assert "1?\\n\\nBe brief." in Text.read(path).conversations[0]
    columns = ["--column", "instruction", "--column", "output", "--window", "32", "--json"]
    assert main(["evaluate", str(folder), "--text", str(path), *columns]) == 0
    plain = Text("plain", "\n\n".join(words for pair in PAIRS for words in pair))
    assert json.loads(capsys.readouterr().out)["scores"][0]["protocol"]["sha256"] == plain.sha256


def test_a_folder_is_its_files_in_order(tmp_path):
    (tmp_path / "b" / ".git").mkdir(parents=True)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    (tmp_path / "b" / "c.md.gz").write_bytes(gzip.compress(b"three"))
    (tmp_path / "b" / ".git" / "index").write_bytes(b"\0")
    (tmp_path / "d.jsonl").write_bytes(jsonl([{"text": "four"}]))
    assert Text.read(tmp_path).content == "one\ntwo\n\nthree\n\nfour"
    (tmp_path / "e.jsonl").write_bytes(jsonl([turns("a", "b")]))
    with pytest.raises(InputError, match=r"mixes plain text and chat messages, as of e\.jsonl"):
        Text.read(tmp_path)


PICTURE = {"type": "image_url", "image_url": {"url": "a.png"}}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", jsonl([{"source": "a"}, {"source": "b", "text": "c"}]), "row 1: has no 'text'"),
        ("a.jsonl", jsonl([turns([PICTURE], "a")]), "row 1: .*'image_url'; only text"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("imatrix.dat", (STEP35 / "q8-mixed.gguf").read_bytes(), "is GGUF, not text"),
        ("a.txt.xz", lzma.compress(b"words"), r"is binary.*\.gz"),
        ("a.txt.gz", gzip.compress(b"words" * 99)[:-9], "cut short, corrupt or not gzip"),
        ("a.txt.gz", gzip.compress(b"a" * 10**6), "more than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(name, data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 900_000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        Text.read(tmp_path / name)


def test_a_newcomers_arguments_work_or_are_refused(model):
    chatty = with_template(model, TEMPLATE + "{{ '<assistant>' * add_generation_prompt }}")
    answer = model.generate("<user>Hello\n<assistant>", 6)
    assert chatty.generate([{"role": "user", "content": "Hello"}], 6) == answer
    assert model.logits([1, 2, 3]).equal(model.logits(model.tokenize("a").new_tensor([1, 2, 3])))
    for call, message in [
        (lambda: model.generate([{"role": "user", "content": "Hello"}]), "no chat template"),
        (lambda: model.generate(["one", "two"]), "is not a message"),
        (lambda: model.logits([[1, 2], [3, 4]]), "one row of token ids"),
        (lambda: model.logits("Hello"), "one row of token ids"),
        (lambda: model.logits([1, 5000]), "no id 5000"),
        (lambda: model.tokenize(["a", "b"]), "one string"),
        (lambda: models.open_checkpoint(None), "need a path"),
        (lambda: models.evaluate(model, text=["Some words.", "And more."]), r"models\.Text\("),
        (lambda: models.evaluate(model, text=7), "neither text nor"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
