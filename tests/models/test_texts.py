import copy
import json
import random

import pandas as pd
import pytest
import tokenizers
import torch
from tokenizer_builders import KINDS, trained

from workbench import InputError, models
from workbench.models import windows
from workbench.models.texts import Text
from workbench.models.windows import cut_windows, text_tokens

ROWS = ['He said "no, never";\nshe left.', "NA", "007", "naïve 信号 \u2028 😀", "x" * 200_000]
CHATS = [
    [{"role": "user", "content": f"What is {n} + 1?"}, {"role": "assistant", "content": f"{n + 1}"}]
    for n in range(40)
]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
SAVERS = {
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.JSON": lambda table, path: table.to_json(path, orient="records", indent=1),
    "lines.json": lambda t, path: t.to_json(path, orient="records", lines=True, force_ascii=False),
    "a.parquet": lambda table, path: table.to_parquet(path),
    "a.csv": lambda table, path: table.to_csv(path),
    "excel.csv": lambda table, path: table.to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_text(name, tmp_path):
    SAVERS[name](pd.DataFrame({"title": "t", "text": ROWS, "id": range(5)}), tmp_path / name)
    text = Text.read(tmp_path / name)
    assert text.content == "\n\n".join(ROWS) and text.path == tmp_path / name
    assert Text.read(tmp_path / name, "title").content == "\n\n".join("ttttt")
    with pytest.raises(InputError, match=f"{name}: has no column 'txt', only.*'title', 'text'"):
        Text.read(tmp_path / name, "txt")
    SAVERS[name](pd.DataFrame({"question": ROWS, "answer": ROWS}), tmp_path / name)
    with pytest.raises(InputError, match="'question', 'answer' with --column"):
        Text.read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "not valid JSON: .* at position"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "row 2: has no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', "row 2: 7 is neither text nor"),
        ("a.jsonl", '{"turns": [{"who": "human"}], "text": [{"who": "a"}]}', 'row 1: .* a "role"'),
        ("a.jsonl", '"a"\n' + json.dumps(CHATS[0]), "row 2: the column mixes"),
        ("a.jsonl", '{"text": null}\n', "has no row of text"),
        ("a.json", '{\n"text": "a"\n', "not valid JSON"),
        ("a.csv", "text\nwell, no", "not valid CSV: .*1 fields in line 2, saw 2"),
        ("a.csv", 'text\n"never closed\nb', "not valid CSV: unexpected end"),
        ("a.csv", "id,text\n1,a line\nbreak", "row 2: has fewer cells than the header"),
        ("a.csv", "A title,\nid,text\n1,a", "which column holds the text"),
        ("a.csv", "text,id\n,1\n  \n,2", "has no row of text"),
        ("a.csv", "text,text\na,b", "has two columns named 'text'"),
        ("a.parquet", "text", "cut short, corrupt or not Parquet"),
    ],
)
def test_a_bad_row_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: {message}"):
        Text.read(tmp_path / name)


def test_a_texts_name_is_printable(tmp_path):
    (path := tmp_path / "a\n\x1b.txt").write_text("words")
    assert Text.read(path).name == r"a\n\x1b.txt"


def with_tokenizer(model, **settings):
    changed = copy.copy(model)
    changed.tokenizer = copy.deepcopy(model.tokenizer)
    for name, value in settings.items():
        setattr(changed.tokenizer, name, value)
    return changed


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_chats_are_scored_as_the_template_writes_them(name, model, tmp_path):
    SAVERS[name](pd.DataFrame({"prompt": "p", "messages": CHATS}), path := tmp_path / name)
    by_hand = "".join(f"<user>What is {n} + 1?\n<assistant>{n + 1}\n" for n in range(40))
    chatty = with_tokenizer(model, chat_template=TEMPLATE)
    ours, plain = (
        models.evaluate(chatty, text=text, window=64, prompts=()).scores.perplexity[0]
        for text in (path, Text("by hand", by_hand))
    )
    assert ours == plain
    with pytest.raises(InputError, match=f"{name}: holds chat messages.*no chat template"):
        models.evaluate(model, text=path)
    strict = with_tokenizer(model, chat_template="{{ raise_exception('no users') }}")
    with pytest.raises(InputError, match="refuses conversation 1: no users"):
        models.evaluate(strict, text=path)


def test_a_template_does_not_double_the_bos(model):
    template = "{{ bos_token }}" + TEMPLATE
    chatty = with_tokenizer(model, bos_token="<|endoftext|>", add_bos_token=True)
    chatty.tokenizer.chat_template = template
    text = Text("chats", "", conversations=tuple(map(json.dumps, CHATS)))
    (window,) = cut_windows(chatty, text, 64, 1)
    assert chatty.tokenizer.decode(window.tokens).startswith("<|endoftext|><user>What is 0")


class Tokenizing:
    """As much of a model as cutting needs. It notes how much text it is given."""

    start_tokens = torch.zeros(0, dtype=torch.long)

    def __init__(self, kind):
        self.tokenizer, self.given = tokenizers.Tokenizer.from_str(trained(kind)), []

    def tokenize(self, text):
        self.given.append(len(text))
        ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        return torch.tensor(ids, dtype=torch.long)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(windows, "_PIECE", 400)
    rng, model = random.Random(0), Tokenizing(kind)
    odd = [
        "the",
        "tion",
        " ",
        "    ",
        "\n",
        "\n\n",
        "'s",
        "123",
        "e\u0301",
        "信号",
        "😀",
        "##",
        ".",
    ]
    contents = [text.content[:15_000] for text in models.default_texts()]
    contents += ["".join(rng.choices(odd, k=5000)), "".join(rng.choices("信号a", k=90)) + " "]
    for content in (*contents[:-1], contents[-1] * 50):
        assert torch.equal(text_tokens(model, Text("", content)), model.tokenize(content))
        model.given.pop()
    assert max(model.given) < 1000


def test_of_a_long_text_only_the_windows_are_tokenized():
    model = Tokenizing(next(iter(KINDS)))
    model.tokenizer.decoder = tokenizers.decoders.ByteLevel()
    text = Text("long", "".join(f"This is line {n} of many.\n" for n in range(100_000, 300_000)))
    cut = cut_windows(model, text, 64, 4)
    assert sum(model.given) < len(text.content) / 20
    for window, line in zip(cut, range(100_001, 300_000, 50_000), strict=True):
        words = model.tokenizer.decode(window.tokens.tolist())
        assert len(window.tokens) == 64 and f"line {line} of" in words and words in text.content
