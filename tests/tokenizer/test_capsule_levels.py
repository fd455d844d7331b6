"""The original scheme, against the original encoder's files."""

import json
import random
import zlib

import pytest
from builders import FIXTURES
from tokenizer_builders import TEXTS, files_of, trained

from workbench import InputError, WorkbenchWarning, tokenizer
from workbench.cli import main
from workbench.core import hub
from workbench.tokenizer import levels

FOLDER = FIXTURES / "capsule"
SOURCE, ABSOLUTE, REFERENCE = (
    FOLDER / name for name in ("source", "tokenizer.capsule", "tokenizer-ref.capsule")
)
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())


def both_layers(data):
    inner = zlib.decompress(data)
    end = 8 + int.from_bytes(inner[4:8])
    return inner[:4], zlib.decompress(inner[8:end]), inner[end:]


def test_we_write_the_original_capsules(tmp_path):
    assert main(["tokenizer", "pack", str(SOURCE), str(tmp_path / "a"), "--legacy"]) == 0
    assert both_layers((tmp_path / "a").read_bytes()) == both_layers(ABSOLUTE.read_bytes())
    with pytest.warns(WorkbenchWarning, match="only the name"):
        named = tokenizer.pack(SOURCE, base=EXPECTED["reference"], legacy=True)
    assert zlib.decompress(named.data) == zlib.decompress(REFERENCE.read_bytes())


def test_we_read_the_original_capsule():
    files, source = tokenizer.unpack(ABSOLUTE), tokenizer.read_files(SOURCE)
    for case in EXPECTED["encodings"]:
        assert files.load().encode(case["text"]).ids == case["ids"]
    for name in ("vocab.json", "tokenizer_config.json"):
        assert files.json(name) == source.json(name)
    assert files["merges.txt"].splitlines() == source["merges.txt"].splitlines()[1:]


def test_a_named_tokenizer_is_fetched_only_on_request(monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "download", lambda name, _: asked.append(name) or SOURCE)
    with pytest.raises(InputError, match=r"only the name 'example/tiny-bpe'.*--fetch"):
        tokenizer.unpack(REFERENCE)
    with pytest.raises(InputError, match=r"only the name '\.\./x'"):
        tokenizer.unpack(zlib.compress(b"\xc5TK\2\0\4../x"), fetch=True)
    for options, fetched in [({"base": SOURCE}, []), ({"fetch": True}, ["example/tiny-bpe"])]:
        with pytest.warns(WorkbenchWarning, match="cannot be checked"):
            assert tokenizer.unpack(REFERENCE, **options) == tokenizer.read_files(SOURCE)
        assert asked == fetched


def test_each_level_has_an_inverse_and_hash_merges_survive():
    first = levels.raw_files({"tokenizer.json": trained("byte-level").encode()})
    level = levels.pull_settings(first)
    assert b"\n# #\n" in level.parts["merges"]
    original, rebuilt = (levels.files_of(x).load() for x in (first, levels.restore_settings(level)))
    assert rebuilt.encode(TEXTS[1]).ids == original.encode(TEXTS[1]).ids
    for step, inverse in [
        (levels.pair_merges, levels.spell_merges),
        (levels.front_code, levels.expand_vocabulary),
        (levels.deflate, levels.inflate),
    ]:
        assert inverse(step(level)) == level
        level = step(level)
    assert levels.depacketize(levels.packetize(level)).data == level.data
    named = levels.refer(first, "a/b")
    assert levels.resolve(levels.inflate(levels.deflate(named)), first.parts) == first


def test_front_coding_by_hand():
    model = {"vocab": {"a": 0, "ab": 1, "abc": 2, "b": 3}, "merges": ["a b"]}
    level = levels.front_code(
        levels.pair_merges(levels.pull_settings(levels.raw_files(files_of(model))))
    )
    assert level.parts["vocabulary"] == b"\0\0\0\4\0\0\0\x0c" + b"\0\1a\1\1b\2\1c\0\1b"
    assert level.parts["merges"] == b"\0\0\0\1" + b"\0\0\0\0\0\3"


def test_ids_past_the_original_limit_are_kept():
    vocabulary = {f"{number:x}": number for number in range(250_000)}
    capsule = tokenizer.pack(files_of({"vocab": vocabulary, "merges": ["1 0"]}), legacy=True)
    assert tokenizer.unpack(capsule).json("vocab.json") == vocabulary


def test_the_level_table_counts_real_bytes():
    table = tokenizer.level_table(SOURCE)
    files, original = tokenizer.read_files(SOURCE), tokenizer.pack(SOURCE, legacy=True)
    assert table["bytes"][[0, 4, 8]].tolist() == [files.nbytes, len(original.data), 28 * 255]
    assert table["merges"][2] == 4 + 6 * EXPECTED["merges"]
    assert (table.iloc[:, 4:].sum(axis=1) == table["bytes"]).all()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"type": "WordPiece"}, "only BPE, not WordPiece"),
        ({"vocab": {"a": 0, "b": 2}}, "a gap or a repeat at 1"),
        ({"merges": [["a b", "a"]]}, "a merge of 'a b'"),
        ({"merges": ["a z"]}, "a merge of 'z'"),
        ({"future": 1}, "no place for the field 'future'"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused(model, reason):
    with pytest.raises(InputError, match=reason):
        tokenizer.pack(files_of({"vocab": {"a": 0, "a b": 1}, "merges": []} | model), legacy=True)


def test_files_that_the_layout_leaves_out_are_named():
    with pytest.warns(WorkbenchWarning, match=r"only in chat_template\.jinja$"):
        tokenizer.pack({**tokenizer.read_files(SOURCE), "chat_template.jinja": b"x"}, legacy=True)


def test_the_original_encoders_overcount_is_read_and_damage_is_refused():
    inner, rng = zlib.decompress(ABSOLUTE.read_bytes()), random.Random(0)
    assert tokenizer.unpack(zlib.compress(inner[:-6]))["merges.txt"].count(b"\n") == 742
    for bad in (ABSOLUTE.read_bytes()[:-9], zlib.compress(inner[:-1]), b"", b"{}"):
        with pytest.raises(InputError):
            tokenizer.unpack(bad)
    refused = 0
    for _ in range(300):
        data = bytearray(inner)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            tokenizer.unpack(zlib.compress(data, 1))
        except InputError:
            refused += 1
    assert refused > 100
