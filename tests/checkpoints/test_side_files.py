"""What we write holds what a model needs, and nothing else of its author's."""

import json
import shutil
from dataclasses import replace

import pytest
from builders import FIXTURES, TINY_LLAMA, edit_config

from workbench import InputError, WorkbenchWarning, convert, models, tokenizer, weights
from workbench.checkpoints import wbk_layout
from workbench.cli import main
from workbench.weights import genesis, wbk

PRIVATE = [
    *("train.jsonl", "launch.sh", "train.log", "trainer_state.json", "notes.md", "modeling.py"),
    *("tokenizer_corpus.json", "chat_template.py", "deepspeed_config.json", "license_keys.csv"),
]
NEEDED = ["LICENSE", "README.md", "chat_template.jinja", "preprocessor_config.json"]
TEXT = models.Text("code", models.default_texts("calibration")[1].content[:3000])


@pytest.fixture
def run(folder):
    for name in (*PRIVATE, ".env"):
        (folder / name).write_text("SECRET")
    for name in NEEDED:
        (folder / name).write_text("{}")
    (folder / "logs").mkdir()
    return folder


def names(folder):
    return {path.name for path in folder.iterdir() if "safetensors" not in path.name}


def test_every_writer_takes_only_known_files_and_the_command_names_the_rest(run, tmp_path, capsys):
    assert main(["compress", str(run), str(tmp_path / "a.wbk"), "--method", "data-free"]) == 0
    said = capsys.readouterr().err
    assert all(name in said for name in (*PRIVATE, "logs/")) and "LICENSE" not in said
    genesis.compress(run, tmp_path / "a.genesis", rank=4)
    for written in (
        wbk.restore(tmp_path / "a.wbk", tmp_path / "wbk").folder,
        genesis.restore(tmp_path / "a.genesis", tmp_path / "genesis", base=run).folder,
        models.load_model(run).save(tmp_path / "saved"),
    ):
        assert names(written) == names(TINY_LLAMA) | {*NEEDED}
    assert b"SECRET" not in b"".join(tokenizer.unpack(tokenizer.pack(run)).values())


def test_an_earlier_file_opens_whole_but_passes_nothing_private_on(tmp_path):
    file = wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", data_free=True)
    capsule = tokenizer.pack({**tokenizer.read_files(TINY_LLAMA), "train.log": b"SECRET"}).data
    chunks = wbk_layout.assemble(replace(file.manifest, tokenizer=capsule), file.pieces())
    (old := tmp_path / "old.wbk").write_bytes(b"".join(chunks))
    assert wbk.read(old).side_files()["train.log"] == b"SECRET"
    assert "train.log" in names(wbk.restore(old, tmp_path / "back").folder)
    wbk.compress(old, tmp_path / "again.wbk", data_free=True)
    weights.heal(old, tmp_path / "healed.wbk", teacher=TINY_LLAMA, steps=12)
    for name in ("again.wbk", "healed.wbk"):
        assert wbk.read(tmp_path / name).side_files().keys() == names(TINY_LLAMA)


def test_a_delta_capsule_still_finds_its_base_among_other_files(run):
    pinned = {p.name: p.read_bytes() for p in run.iterdir() if p.name[:5] in ("token", "chat_")}
    capsule = tokenizer.pack(FIXTURES / "capsule/source", base=pinned)
    assert tokenizer.unpack(capsule, base=run) == tokenizer.read_files(FIXTURES / "capsule/source")


@pytest.mark.parametrize("name", ["README.md", "chat_template.jinja", "additional_chat_templates"])
def test_no_link_leads_out_of_the_folder(name, folder, tmp_path):
    (outside := tmp_path / "home").mkdir()
    (outside / "key.jinja").write_text("---\nlicense: SECRET\n---\n")
    (folder / name).symlink_to(outside / "key.jinja" if "." in name else outside)
    with pytest.warns(WorkbenchWarning, match=f"{name}.* is a link that leads out"):
        packed = wbk.compress(folder, tmp_path / "a.wbk", data_free=True).side_files()
    with pytest.warns(WorkbenchWarning, match=f"{name}.* is a link that leads out"):
        convert.to_gguf(folder, tmp_path / "a.gguf")
    assert b"SECRET" not in b"".join([*packed.values(), (tmp_path / "a.gguf").read_bytes()])


def test_a_linked_tokenizer_runs_but_is_written_only_from_the_hubs_cache(folder, tmp_path):
    for place in ("elsewhere", "models--a--b/blobs"):
        (tmp_path / place).mkdir(parents=True)
        shutil.copy(TINY_LLAMA / "tokenizer.json", tmp_path / place)
    (link := folder / "tokenizer.json").unlink()
    link.symlink_to(tmp_path / "elsewhere/tokenizer.json")
    assert len(models.load_model(folder).tokenize("words"))
    for write in (lambda: wbk.Encoder(folder), lambda: tokenizer.pack(folder)):
        with pytest.raises(InputError, match=r"tokenizer\.json is a link that leads out"):
            write()
    link.unlink()
    link.symlink_to(tmp_path / "models--a--b/blobs/tokenizer.json")
    assert "tokenizer.json" in wbk.compress(folder, tmp_path / "a.wbk", data_free=True).side_files()


@pytest.mark.parametrize("path", ["/home/someone/runs/base", r"C:\Users\someone\base"])
def test_no_output_holds_a_path_or_the_calibration_text(path, tmp_path):
    home = shutil.copytree(TINY_LLAMA, tmp_path / "someone" / "tuned")
    edit_config(home, _name_or_path=path, mask_token="/a/b")
    (home / "README.md").write_text(f"base_model: /home/someone/base2\nA fine-tune of {path}.")
    (home / "NOTICE.txt").write_text(TEXT.content)
    packed = wbk.compress(home, tmp_path / "a.wbk", calibration=home / "NOTICE.txt").side_files()
    config = json.loads(packed["config.json"])
    assert (config["_name_or_path"], config["mask_token"]) == ("base", "/a/b")
    assert (
        packed["README.md"] == b"base_model: base2\nA fine-tune of base."
        and "NOTICE.txt" not in packed
    )
    weights.calibrate(home, "layers.0", text=home / "NOTICE.txt").save(tmp_path / "a.calibration")
    file = convert.to_gguf(home, home / "a.gguf")
    scores = models.evaluate(home / "a.gguf", home, windows=1, window=32, prompts=())
    outputs = [(tmp_path / "a.calibration").read_bytes(), file.paths[0].read_bytes()]
    outputs += [file.to_json().encode(), scores.to_json().encode()]
    for source in (home, home / "a.gguf"):
        saved = models.load_model(source).save(tmp_path / source.stem)
        outputs += [each.read_bytes() for each in saved.iterdir()]
    assert not any(b"someone" in data for data in outputs)
