"""`~` is the home folder in every path, read or written."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from builders import ROOT, TINY_LLAMA

from workbench import InputError, convert, ggufio, lab, link, models, tokenizer, weights
from workbench.core import display
from workbench.core.files import atomic_file, read_text
from workbench.weights import genesis, wbk

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    yield home
    assert not list(elsewhere.iterdir())


def test_texts_tables_and_notebooks(home):
    display.write_csv(pd.DataFrame({"text": ["one", "two"]}), "~/a.csv")
    pd.DataFrame({"text": ["one", "two"]}).to_parquet(home / "a.parquet")
    for name in ("~/a.csv", Path("~/a.parquet")):
        assert models.Text.read(name).content == "one\n\ntwo"
    lab.copy_notebooks("~/lab")[0].write_text("my edits")
    assert lab.copy_notebooks("~/lab")[0].read_text() == "my edits"
    assert (home / "lab" / "00-tour.ipynb").is_file()


def test_packets_and_capsules(home):
    link.save(link.split(b"payload"), "~/packets")
    link.save(link.split(b"payload"), "~/one.packets", single_file=True)
    with pytest.warns(match="only with their manifest"):
        link.save_chirp28(b"payload", "~/chirps")
    for name in ("~/packets", "~/one.packets", "~/chirps"):
        assert link.receive(name) == b"payload"
    with pytest.raises(InputError, match="already exists"):
        link.save(link.split(b"other"), "~/packets")
    tokenizer.pack(TINY_LLAMA).save("~/a.capsule")
    tokenizer.unpack("~/a.capsule").save("~/unpacked")
    assert tokenizer.read_files(home / "unpacked") == tokenizer.read_files(TINY_LLAMA)


def test_gguf_files(home):
    convert.to_gguf(TINY_LLAMA, "~/a.gguf")
    ggufio.set_key("~/a.gguf", "mine", 1, out="~/b.gguf")
    ggufio.set_key("~/b.gguf", "mine", 2, out="~/b.gguf")
    assert list(ggufio.diff("~/a.gguf", "~/b.gguf")["name"]) == ["mine"]
    assert ggufio.open_gguf(home / "b.gguf").keys["mine"] == 2


def test_compressed_models_and_journals(home, model):
    shutil.copy(FIXTURES / "wbk-v1" / "model.wbk", home)
    shutil.copy(FIXTURES / "genesis" / "plain.genesis", home)
    assert wbk.read("~/model.wbk").path == home / "model.wbk"
    assert wbk.restore("~/model.wbk", "~/restored").folder == home / "restored"
    assert genesis.read("~/plain.genesis").path == home / "plain.genesis"
    for _ in range(2):
        weights.sweep(weights.Matrix(torch.randn(8, 32)), weights.Rounding(4), journal="~/journal")
    assert len(list(home.glob("journal/*/*"))) == 2


def test_an_input_is_still_kept_from_being_replaced(home):
    (home / "a.txt").write_text("mine")
    with pytest.raises(InputError, match="input's own"), atomic_file("~/a.txt", home / "a.txt"):
        pass


def test_a_file_may_still_be_named_with_a_tilde():
    for name in ("./~", "~no-such-user"):
        with atomic_file(name) as file:
            file.write(b"here")
        assert Path(name).read_text() == read_text(name) == "here"
        Path(name).unlink()
