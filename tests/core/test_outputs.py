import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from builders import STEP35, TINY_LLAMA

from workbench import InputError, ggufio, link, reports, tokenizer
from workbench.cli import main
from workbench.core import files
from workbench.core.files import atomic_file, check_output


def test_no_name_for_an_input_is_an_output(folder, tmp_path):
    (folder / "LICENSE").write_text("terms")
    (folder / "extra").mkdir()
    (folder / "extra/tools.jinja").write_text("{{ x }}")
    (tmp_path / "elsewhere.json").write_text("{}")
    (folder / "linked.json").symlink_to(tmp_path / "elsewhere.json")
    (tmp_path / "soft.wbk").symlink_to(folder / "config.json")
    (tmp_path / "hard.gguf").hardlink_to(folder / "model.safetensors")
    inside = [folder / name for name in ("LICENSE", "extra/tools.jinja", "extra/../config.json")]
    for out in (*inside, *(tmp_path / n for n in ("elsewhere.json", "soft.wbk", "hard.gguf"))):
        check_output(out, None, "someone/model", "x" * 300)
        with pytest.raises(InputError, match="input's own files"):
            check_output(out, folder)


def test_an_earlier_output_beside_the_model_is_rewritten_unless_it_is_an_input(folder):
    for data in (b"first", b"second"):
        with atomic_file(folder / "small.wbk", folder) as file:
            file.write(data)
    assert (folder / "small.wbk").read_bytes() == b"second"
    with pytest.raises(InputError, match="input's own files"):
        check_output(folder / "small.wbk", folder, folder / "small.wbk")


def protected(path):
    path.write_text("kept")
    path.chmod(0o444)


def cached(place):
    def make(path):
        (blob := path.parent / place).parent.mkdir(parents=True)
        blob.write_text("kept")
        path.symlink_to(blob)

    return make


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (protected, "write-protected"),
        (os.mkfifo, "a device or a pipe"),
        (os.mkdir, "is a folder"),
        (cached("models--a--b/blobs/1234"), "hub's cache"),
        (cached("blobs/ab/" + "ab" * 32), "hub's cache"),
    ],
)
def test_every_writer_leaves_alone_what_is_not_its_to_replace(make, message, tmp_path):
    make(out := tmp_path / "07-packets.html")
    before = out.stat()
    writers = [
        lambda: tokenizer.Capsule(b"x", {}, 1).save(out),
        lambda: link.save([b"x"], out, single_file=True),
        lambda: ggufio.set_key(STEP35 / "q8-mixed.gguf", "k", 1, out=out),
        lambda: reports.report(tmp_path, "07"),
    ]
    for write in writers:
        with pytest.raises(InputError, match=message):
            write()
    assert out.stat() == before


def test_an_output_below_a_file_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file is not a folder"):
        check_output(tmp_path / "file/deeper/out.wbk")


def test_commands_keep_their_inputs(folder, tmp_path, capsys):
    link.save(link.split(b"x" * 500), packets := tmp_path / "packets")
    gguf = shutil.copy(STEP35 / "q8-mixed.gguf", tmp_path)
    value = folder / "config.json"
    for command in (
        ["tokenizer", "pack", folder, folder / "model.safetensors"],
        ["tokenizer", "pack", TINY_LLAMA, value, "--base", folder],
        ["packets", "join", packets, packets / "packet_0.bin"],
        ["packets", "split", value, value, "--single-file"],
        ["gguf", "set", gguf, "k", value, "--from-file", "--out", value],
    ):
        assert main(list(map(str, command))) == 1
        assert "input's own files" in capsys.readouterr().err
    with pytest.raises(InputError, match="input's own files"):
        tokenizer.pack(folder).save(folder / "model.safetensors")


def test_edits_at_once_all_land_or_are_refused(tmp_path, monkeypatch):
    path = shutil.copy(STEP35 / "q8-mixed.gguf", tmp_path / "m.gguf")
    names = [f"key{number}" for number in range(8)]
    monkeypatch.setattr(files, "_LOCK_SECONDS", 60)
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda name: ggufio.set_key(path, name, 1), names))
    assert set(names) < set(ggufio.open_gguf(path).keys) and list(tmp_path.iterdir()) == [path]
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0)
    with files.locked(path), pytest.raises(InputError, match="another edit of it is under way"):
        ggufio.remove_key(path, "key0")


def test_names_reach_the_terminal_as_text(tmp_path, capsys, monkeypatch):
    link.save(link.split(b"x"), tmp_path / "packets")
    assert main(["packets", "join", str(tmp_path / "packets"), str(tmp_path / "a\x1b[31m\nb")]) == 0
    assert capsys.readouterr().out.endswith("a\\x1b[31m\\nb: 1 bytes\n")
    monkeypatch.setattr(link, "save", lambda *_, **__: print("any\x1b]0;\x07\r\x9b\udcff\noutput"))
    main(["packets", "split", __file__, str(tmp_path / "new")])
    assert capsys.readouterr().out.startswith("any\\x1b]0;\\x07\\r\\x9b\\udcff\noutput\n")
    with pytest.raises(SystemExit):
        main(["gguf", "show", "a", "b\x1b[2J"])
    assert "b\\x1b[2J" in capsys.readouterr().err
