import json

import pytest
from builders import FIXTURES, TINY_LLAMA

from workbench import lab
from workbench.cli import main
from workbench.weights import genesis

SAMPLE = str(TINY_LLAMA)


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_compress_restore_evaluate(capsys):
    def kl(method):
        assert main(["compress", SAMPLE, "a.genesis", "--size", "0.2MB", "--method", method]) == 0
        assert 199_000 < genesis.read("a.genesis").nbytes <= 200_000
        assert main(["restore", "a.genesis", method, "--base", SAMPLE]) == 0
        capsys.readouterr()
        assert main(["evaluate", method, "--reference", SAMPLE, "--json"]) == 0
        return [score["kl"] for score in json.loads(capsys.readouterr().out)["scores"]]

    assert all(0 < white < plain for white, plain in zip(kl("whitened"), kl("svd"), strict=True))


def test_compress_heal_and_restore_a_whole_model(capsys):
    assert main(["compress", SAMPLE, "a.wbk", "--size", "0.2MB", "--method", "data-free"]) == 0
    assert main(["heal", "a.wbk", "b.wbk", "--teacher", SAMPLE, "--steps", "20"]) == 0
    assert main(["restore", "b.wbk", "out", "--dtype", "float32"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "out", "--reference", "b.wbk", "--json"]) == 0
    assert {score["kl"] for score in json.loads(capsys.readouterr().out)["scores"]} == {0}


def test_a_warning_is_one_line(capsys):
    assert main(["restore", str(FIXTURES / "genesis/plain.genesis"), "out", "--placeholders"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("workbench: warning: out: this model is dead")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["compress", SAMPLE, "a.zip"],
            "a.zip: the output's name must end in .gguf, .wbk or .genesis",
        ),
        (["compress", SAMPLE, "a.genesis", "--rank", "0"], "rank must be"),
        (["compress", SAMPLE, "a.genesis", "--energy", "nan"], "energy must be"),
        (["compress", SAMPLE, "a.genesis", "--size", "1KB"], "too small"),
        (["compress", SAMPLE, "a.genesis", "--rank", "2", "--bits", "2"], "not rank and bits"),
        (["compress", SAMPLE, "a.genesis", "--select", "a\nb"], "near names"),
        (["compress", SAMPLE, "a.genesis", "--calibration", "no.txt"], "no.txt: cannot read it"),
        (["restore", "no.genesis", "out"], "no.genesis: cannot read it"),
        (["restore", f"{SAMPLE}/config.json", "out"], "config.json: not a .genesis file"),
        (["evaluate", f"{SAMPLE}/config.json"], "not a .safetensors, .gguf or .wbk"),
        (["compress", SAMPLE, "a.wbk", "--rank", "4"], "--rank is for .genesis files"),
        (["compress", SAMPLE, "a.wbk", "--method", "svd"], "one of entropy, data-free"),
        (["compress", SAMPLE, "a.wbk", "--size", "1KB"], "too small"),
        (["compress", SAMPLE, "a.wbk", "--bits", "nan"], "bits must be"),
        (["compress", SAMPLE, "a.wbk", "--device", "abacus"], "'abacus' cannot be used"),
        (["restore", "no.wbk", "out"], "no.wbk: cannot read it"),
        (["restore", "no.wbk", "out", "--base", SAMPLE], "takes no base"),
        (["heal", "no.wbk", "a.genesis"], "must end in .wbk"),
        (["heal", "no.genesis", "a.genesis"], "give its base"),
        (["heal", "no.wbk", "a.wbk"], "give the original model as the teacher, or a text"),
    ],
)
def test_bad_input_is_one_message_and_no_output(arguments, message, capsys, tmp_path):
    assert main(arguments) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line and not printed.out
    assert not list(tmp_path.iterdir())


def test_lab_copies_only_the_missing_notebooks(tmp_path):
    first, second, *_ = lab.copy_notebooks(tmp_path)
    first.write_text("my edits")
    second.unlink()
    lab.copy_notebooks(tmp_path)
    assert first.read_text() == "my edits"
    assert json.loads(second.read_bytes())["cells"]
