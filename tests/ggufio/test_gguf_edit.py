"""Files are written by the `gguf` package, and our edits are read back by it."""

import json
import random
import signal
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from builders import program, step35_with_tokenizer, write_gguf

from workbench import InputError, WorkbenchWarning, ggufio, plots, widgets
from workbench.cli import main
from workbench.ggufio.header import read_header

MASK = "tokenizer.ggml.mask_token_id"
TENSORS = {
    "a": np.arange(15, dtype="f4").reshape(3, 5),
    "b": np.ones(64, "f2"),
    "c": np.ones(16, "f4"),
}
KEYS = {
    "general.architecture": "dflash",
    "general.name": "<b>$\\x$\x1b",
    "dflash.mask_token_id": 2,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "é", "[MASK]"],
}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "a.gguf", KEYS, TENSORS)


def their_keys(path):
    fields = gguf.GGUFReader(path).fields
    return {key: b"".join(map(bytes, f.parts)) for key, f in fields.items() if key[:5] != "GGUF."}


def assert_tensors_intact(*paths):
    found = {t.name: t.data.tobytes() for path in paths for t in gguf.GGUFReader(path).tensors}
    assert found == {name: tensor.tobytes() for name, tensor in TENSORS.items()}


def split_model(folder):
    split = {"split.count": 3, "split.tensors.count": 3}
    return [
        write_gguf(
            folder / f"m-0000{n + 1}-of-00003.gguf",
            ({"general.architecture": "dflash"} if n else KEYS) | split | {"split.no": n},
            {name: TENSORS[name]},
        )
        for n, name in enumerate(TENSORS)
    ]


def test_tables_json_and_the_map_agree_with_the_package(path, capsys):
    file, theirs = ggufio.open_gguf(path), gguf.GGUFReader(path)
    assert dict(file.keys) == KEYS
    rows = file.tensor_table()[["name", "shape", "bytes", "start"]].to_numpy().tolist()
    assert rows == [[t.name, t.data.shape, t.n_bytes, t.data_offset] for t in theirs.tensors]
    spans = file.byte_map()
    assert [*spans.start, path.stat().st_size] == [0, *spans["bytes"].cumsum()]
    assert "<b>" not in file._repr_html_()
    assert main(["gguf", "show", str(path)]) == 0 and "\x1b" not in capsys.readouterr().out
    assert main(["gguf", "show", str(path), "--json"]) == 0
    assert {k: v["value"] for k, v in json.loads(capsys.readouterr().out)["keys"].items()} == KEYS


@pytest.mark.parametrize("alignment", [32, 64, 256])
def test_tensors_survive_every_header_length(alignment, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", KEYS, TENSORS, alignment)
    original, keys = path.read_bytes(), their_keys(path)
    for length in range(alignment + 1):
        ggufio.set_key(path, "note", "x" * length)
        assert_tensors_intact(path)
    assert list(their_keys(path).items())[:-1] == list(keys.items())
    ggufio.remove_key(path, "note")
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("text", "kind", "value", "their_type"),
    [
        *(("200", k, 200, f"UINT{k[1:]}") for k in ("u8", "u16", "u32", "u64")),
        *(("-3", k, -3, f"INT{k[1:]}") for k in ("i8", "i16", "i32", "i64")),
        ("2", "float64", 2.0, "FLOAT64"),
        ("12", "string", "12", "STRING"),
        ("[1, 2]", "[u16]", [1, 2], "ARRAY UINT16"),
        ("7", None, 7, "UINT32"),
        ("0.5", None, 0.5, "FLOAT32"),
        ("true", None, True, "BOOL"),
        ("{{ x }}", None, "{{ x }}", "STRING"),
        ('["é", ""]', None, ["é", ""], "ARRAY STRING"),
    ],
)
def test_a_key_of_any_type(path, text, kind, value, their_type):
    assert main(["gguf", "set", str(path), "k", text, *(["--type", kind] if kind else [])]) == 0
    field = gguf.GGUFReader(path).fields["k"]
    assert (field.contents(), " ".join(t.name for t in field.types)) == (value, their_type)


def test_nested_empty_and_undecodable_values_are_kept(path):
    ggufio.set_key(path, "nested", [[1], [], [2, 3]])
    ggufio.set_key(path, "empty", [], "[string]")
    path.write_bytes(path.read_bytes().replace("é".encode(), b"\xff\xfe"))
    keys = ggufio.set_key(path, "general.name", "new").keys
    assert (keys["nested"], keys["empty"]) == ([[1], [], [2, 3]], [])
    assert b"\xff\xfe" in path.read_bytes()


def test_a_template_comes_from_a_file_as_windows_saves_it(path, tmp_path):
    (tmp_path / "t").write_text("{{ a }}\né\n", encoding="utf-8-sig", newline="\r\n")
    path.chmod(0o600)
    arguments = [str(path), "tokenizer.chat_template", str(tmp_path / "t"), "--from-file"]
    assert main(["gguf", "set", *arguments, "-o", str(path)]) == 0
    assert ggufio.open_gguf(path).keys["tokenizer.chat_template"] == "{{ a }}\né\n"
    assert path.stat().st_mode & 0o777 == 0o600
    assert_tensors_intact(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["set", "dflash.mask_token_id", "-1"], "-1 is not a valid u32"),
        (["set", "dflash.mask_token_id", "1.5"], "not a valid u32"),
        (["set", "k", "maybe", "--type", "bool"], "not a valid bool"),
        (["set", "k", "1e39", "--type", "f32"], "not a valid f32"),
        (["set", "k", "1", "--type", "u7"], "type must be one of"),
        (["set", "k", "[]"], "cannot tell the type"),
        (["set", "general.alignment", "64"], "would corrupt"),
        (["set", "split.count", "2"], "would corrupt"),
        (["remove", "general.nam"], "near names: general.name"),
        (["add-mask-token", "--id", "3"], "beyond the vocabulary of 3"),
    ],
)
def test_a_bad_edit_changes_nothing(path, arguments, message, capsys):
    before = path.read_bytes()
    assert main(["gguf", arguments[0], str(path), *arguments[1:]]) == 1
    assert message in capsys.readouterr().err
    assert [p.read_bytes() for p in path.parent.iterdir()] == [before]


def test_a_tensor_type_from_the_future_shows_and_survives_an_edit(path):
    entry = b"b" + struct.pack("<IQ", 1, 64)
    path.write_bytes(path.read_bytes().replace(entry + b"\1", entry + b"\xc8"))
    assert ggufio.set_key(path, "k", 1).tensor_table().type[1] == "type 200"
    path.write_bytes(path.read_bytes().replace(entry + b"\xc8", entry + b"\1"))
    assert_tensors_intact(path)


def test_a_cut_file_shows_its_keys_and_what_is_missing(path, capsys):
    path.write_bytes(path.read_bytes()[:-40])
    assert main(["gguf", "show", str(path)]) == 1
    printed = capsys.readouterr()
    assert "dflash.mask_token_id" in printed.out and "needs 40 more bytes, from c on" in printed.err
    with pytest.raises(InputError, match="cut short"):
        ggufio.set_key(path, "k", 1)


def test_a_header_that_ends_anywhere_is_called_cut_short(tmp_path):
    """On those words, `--like` asks the hub for more of the file."""
    keys = KEYS | {"tokenizer.ggml.tokens": ["a"] * 400}  # more entries than bytes before them
    whole = (path := write_gguf(tmp_path / "a.gguf", keys, TENSORS)).read_bytes()
    for end in range(4, whole.index(TENSORS["a"].tobytes()) - 32):  # padding is under 32 bytes
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match="cut short"):
            read_header(path)


def test_a_split_model_is_one_model(path, tmp_path):
    parts = split_model(tmp_path)
    assert ggufio.diff(parts[2], path).empty
    copy = ggufio.set_key(parts[1], "k", 1, out=tmp_path / "copy.gguf")
    assert_tensors_intact(*copy.paths)
    assert ggufio.diff(parts[0], copy).name.tolist() == ["k"]
    ggufio.set_key(parts[1], "k", 1)
    assert "k" in their_keys(parts[0]) and "k" not in their_keys(parts[1])
    parts[1].unlink()
    with pytest.raises(InputError, match=r"m-00002-of-00003\.gguf is missing"):
        ggufio.open_gguf(parts[0])
    with pytest.raises(
        InputError, match=r"one of 3 parts, and lone-00001-of-00003\.gguf is missing"
    ):
        ggufio.open_gguf(parts[0].rename(tmp_path / "lone.gguf"))


def test_diff_sees_types_late_entries_and_single_weights(path, tmp_path):
    keys = KEYS | {"tokenizer.ggml.tokens": ["a", "é", "[mask]"], "general.name": None}
    other = write_gguf(tmp_path / "b.gguf", keys, TENSORS | {"c": np.arange(16, dtype="f4")}, 64)
    ggufio.set_key(other, "dflash.mask_token_id", 2, "i32")
    changed = ["general.name", "dflash.mask_token_id", "tokenizer.ggml.tokens", "general.alignment"]
    assert ggufio.diff(path, other, data=False).name.tolist() == changed
    assert set(ggufio.diff(path, other).name) == {*changed, "c"}


def test_a_kill_halfway_leaves_the_old_file(path):
    script = (
        "import os, shutil, sys; from workbench import ggufio\n"
        "def die(a, b, _): b.write(a.read(9)); b.flush(); os.kill(os.getpid(), 9)\n"
        "shutil.copyfileobj = die\n"
        "ggufio.set_key(sys.argv[1], 'k', 1)"
    )
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_a_short_copy_is_caught_by_reading_back(path, monkeypatch):
    monkeypatch.setattr(
        "shutil.copyfileobj", lambda source, target, _: target.write(source.read(9))
    )
    with pytest.raises(InputError, match="did not read back"):
        ggufio.set_key(path, "k", 1)
    assert_tensors_intact(path)


def test_the_mask_token_is_copied_once_and_checked(path):
    before = their_keys(path)
    assert ggufio.add_mask_token(path).keys[MASK] == 2
    assert their_keys(path).items() > before.items()
    once = path.stat().st_ino
    assert ggufio.add_mask_token(path).paths[0].stat().st_ino == once
    with pytest.raises(InputError, match="already 2, which conflicts with 1"):
        ggufio.add_mask_token(path, 1)
    path.write_bytes(path.read_bytes().replace(MASK.encode() + b"\4", MASK.encode() + b"\5"))
    assert ggufio.open_gguf(path).keys.type(MASK) == "i32"
    ggufio.set_key(path, "tokenizer.ggml.model", "none")
    with pytest.warns(WorkbenchWarning, match="no effect"):
        assert ggufio.add_mask_token(path).keys.type(MASK) == "u32"
    ggufio.set_key(path, "dflash.mask_token_id", -1, "i32")
    with pytest.raises(InputError, match="-1 is not a token id"):
        ggufio.add_mask_token(path)


@pytest.mark.peer
def test_llama_cpp_then_sees_the_mask_token(tmp_path):
    path = step35_with_tokenizer(tmp_path / "a.gguf", {"dflash.mask_token_id": 77})

    def log():
        command = [program("llama-tokenize"), "-m", path, "-p", "x"]
        return subprocess.run(command, capture_output=True, check=True).stderr.decode(
            errors="replace"
        )

    assert "MASK token" not in log()
    ggufio.add_mask_token(path)
    assert "MASK token = 77" in " ".join(log().split())


def test_a_mutated_header_opens_or_is_refused(path):
    original, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(1500):
        data = bytearray(original[: rng.choice([None, rng.randrange(9, 500)])])
        data[rng.randrange(min(len(data), 420))] = rng.choice([0, 9, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            json.loads(ggufio.open_gguf(path).to_json())
        except InputError:
            refused += 1
    assert 500 < refused < 1400


def test_the_explorer_shows_the_bytes_of_its_item(path):
    explorer = widgets.GgufExplorer(path, "general.name")
    start = explorer.table().start.iloc[0]
    assert (
        path.read_bytes()[start : start + 9].hex(" ")
        in explorer.figure().axes[2].texts[0].get_text()
    )
    with pytest.raises(InputError, match="part must be one of 1"):
        plots.byte_map(ggufio.open_gguf(path).byte_map(), 2)


def test_a_whole_file_with_stale_split_keys_is_shown_and_mended(tmp_path, capsys):
    stale = {"split.no": 0, "split.count": 3, "split.tensors.count": len(TENSORS)}
    path = write_gguf(tmp_path / "joined.gguf", KEYS | stale, TENSORS)
    assert main(["gguf", "show", str(path)]) == 0
    assert "remove split.count" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"remove split\.count first"):
        ggufio.remove_key(path, "split.tensors.count")
    assert "split.count" not in ggufio.set_key(path, "split.count", 0, out=tmp_path / "b").summary()
    for key in stale:
        ggufio.remove_key(path, key)
    assert path.read_bytes() == write_gguf(tmp_path / "plain.gguf", KEYS, TENSORS).read_bytes()
    with pytest.raises(InputError, match="would corrupt"):
        ggufio.remove_key(split_model(tmp_path)[0], "split.count")
