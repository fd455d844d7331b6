"""Whatever transformers runs on text goes the whole way here. docs/models.md lists the families."""

import re
import warnings

import pytest
import torch
import transformers as T
from builders import ROOT, TINY_LLAMA, edit_config, load_shards
from miniatures import CAUSAL, FAMILIES, HEAD, miniature

from workbench import InputError, WorkbenchWarning, models, weights
from workbench.cli import main
from workbench.models import stages
from workbench.weights import genesis, wbk

TOKENS = torch.arange(1, 20)
TEXT = models.Text("code", models.default_texts("calibration")[1].content[:4000])
QUICK = wbk.Settings(calibration_tokens=256)
TOWERS = "vis|audio|projector"


def their_logits(kind, folder):
    module = FAMILIES[kind][0].from_pretrained(folder)
    return module(input_ids=TOKENS[None]).logits[0].detach()


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_scored_calibrated_compressed_and_restored(kind, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    miniature(kind, folder)
    model, stored = models.load_model(folder), models.open_checkpoint(folder)
    right = their_logits(kind, folder)
    torch.testing.assert_close(model.logits(TOKENS), right, atol=1e-4, rtol=0)
    names = [name for name in stored.matrices if not re.search(TOWERS, name)]
    assert all(torch.equal(model.matrix(name), stored.matrix(name)) for name in names)
    whole = weights.calibrate(model, names, text=TEXT, window=64, tokens=256, sensitivity=True)
    assert all(whole.inputs[name].tokens for name in names)

    # Read from disk, one layer at a time, it gives the statistics of the whole model in memory.
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)
    monkeypatch.setattr("workbench.models.windows.DEFAULT_WINDOW", 64)
    assert len(stages.Stages(model).spans()) == 3
    encoder = wbk.Encoder(folder, calibration=TEXT, settings=QUICK)
    for name in (name for name in names if stored.matrices[name].kind != "router"):
        for ours, plain in zip(
            *(vars(c.inputs[name]).values() for c in (encoder.engine.calibration, whole)),
            strict=True,
        ):
            gap = torch.as_tensor(ours - plain).abs().max()
            assert gap <= 0.03 * torch.as_tensor(plain).abs().max(), name

    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", WorkbenchWarning)
        file = encoder.write(tmp_path / "a.wbk", size=stored.parameters + 20_000)
        genesis.compress(folder, tmp_path / "a.genesis", rank=4, calibration=whole, select=names)
    idle = [str(warning.message) for warning in told if "saw no token" in str(warning.message)]
    assert len(idle) == (kind not in CAUSAL) and all(re.search(TOWERS, text) for text in idle)
    coded = [
        stored.matrices[n].shape
        for n in names
        if file.entries[stored.matrices[n].tensor].coding != "exact"
    ]
    assert file.manifest.calibrated == sum(rows * columns for rows, columns in coded)

    def error(logits):
        return float((logits - right).norm(dim=1).median() / right.norm(dim=1).median())

    back = wbk.restore(file.path, tmp_path / "back").folder
    assert load_shards(back).keys() == load_shards(folder).keys()
    assert 0 < error(their_logits(kind, back)) < 0.15
    blocks = [name for name in stored.select() if name in names]
    assert (
        0
        < error(weights.what_if(model, weights.Gptq(8), blocks, whole).model.logits(TOKENS))
        < 0.15
    )
    assert (
        models.evaluate(folder, model, text=TEXT, window=32, windows=1, sample_tokens=2).scores.kl[
            0
        ]
        < 1e-6
    )


def test_the_docs_list_every_tested_family():
    listed = re.findall(r"`(\w+)`", (ROOT / "docs/models.md").read_text(encoding="utf-8"))
    assert len(FAMILIES) >= 20 and not FAMILIES.keys() - listed


@pytest.mark.parametrize(
    ("kind", "auto", "config", "why"),
    [
        ("bert", T.AutoModelForMaskedLM, {}, "bert is an encoder"),
        ("t5", T.AutoModelForSeq2SeqLM, {"d_ff": 32, "d_kv": 8}, "t5 is an encoder-decoder"),
        ("gemma3_text", None, HEAD | {"use_bidirectional_attention": True}, "it reads ahead"),
    ],
)
def test_a_model_that_is_not_causal_is_not_scored_and_is_coded_data_free(
    kind, auto, config, why, tmp_path
):
    miniature(kind, tmp_path / "model", auto, **config)
    with pytest.raises(InputError, match=why):
        models.evaluate(tmp_path / "model")
    with pytest.warns(WorkbenchWarning, match=f"{why}.*data-free"):
        assert "0 weights (0%) calibrated" in repr(
            wbk.compress(tmp_path / "model", tmp_path / "a.wbk", bits=8)
        )


def test_a_table_that_multiplies_nothing_is_kept_exactly(tmp_path):
    miniature("mamba", tmp_path / "model")
    name, stored = "backbone.layers.0.mixer.A_log", models.open_checkpoint(tmp_path / "model")
    file = wbk.compress(stored, tmp_path / "a.wbk", bits=6, data_free=True)
    assert name not in stored.matrices and torch.equal(file.tensor(name), stored.tensor(name))
    # The first release factored it, and such a file still restores.
    block = genesis.Block.of(weights.factorize(stored.tensor(name), 1))
    genesis.write(tmp_path / "a.genesis", genesis.Header(), [genesis.Record(name, block)])
    back = genesis.restore(tmp_path / "a.genesis", tmp_path / "back", base=stored).folder
    torch.testing.assert_close(load_shards(back)[name], stored.tensor(name), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "without a tokenizer"),
        (lambda folder: edit_config(folder, model_type="martian"), "no model of type 'martian'"),
        (lambda folder: edit_config(folder, num_hidden_layers=5), "lacks 9 tensors"),
    ],
)
def test_any_other_failure_to_load_is_an_error_that_names_the_way_round(
    damage, cause, folder, tmp_path
):
    damage(folder)
    with pytest.raises(InputError, match=f"{cause}.*--method data-free"):
        wbk.compress(folder, tmp_path / "a.wbk")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_adapter_is_sent_to_be_merged(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    with pytest.raises(InputError, match=r"is an adapter.*merge it"):
        models.open_checkpoint(folder)


def test_every_small_file_comes_back_byte_for_byte(folder, tmp_path):
    edit_config(folder, quantization_config=None)
    (folder / "additional_chat_templates").mkdir()
    files = {
        "LICENSE": b"\xef\xbb\xbfMIT\r\n",
        "preprocessor_config.json": b'{\r\n "size": 28}',
        "generation_config.json": b'{"b": 1,\r\n"a": 2}\r\n',
        "additional_chat_templates/tools.jinja": b"{{ tools }}",
        "tekken.json": b"{}",
        "spiece.model": bytes(range(256)),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    files |= {name: (folder / name).read_bytes() for name in ("config.json", "tokenizer.json")}
    wbk.compress(folder, tmp_path / "a.wbk", data_free=True)
    wbk.restore(tmp_path / "a.wbk", tmp_path / "back")
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files


@pytest.mark.parametrize(
    "content", [" the" * 20_000, TEXT.content[:700]], ids=["repetitive", "short"]
)
def test_a_poor_calibration_text_is_named_with_its_numbers(content, model):
    with pytest.warns(
        WorkbenchWarning,
        match=r"mine: too short or too repetitive.* tokens with .* up to 256 inputs",
    ):
        weights.calibrate(model, text=models.Text("mine", content), window=128, blend=0)


def test_every_calibration_file_is_used_and_no_input_is_replaced(tmp_path, capsys):
    options, file = [], tmp_path / "a.wbk"
    for text in models.default_texts("calibration"):
        (path := tmp_path / f"{text.name}.txt").write_text(text.content[:2000])
        options += ["--calibration", str(path)]
    assert main(["calibrate", str(TINY_LLAMA), str(tmp_path / "a.calibration"), *options]) == 0
    assert "of prose.txt and code.txt and chat.txt and languages.txt" in capsys.readouterr().out
    before = wbk.compress(TINY_LLAMA, file, data_free=True).path.read_bytes()
    with pytest.raises(InputError, match="one of the input's own files"):
        weights.heal(file, file, teacher=TINY_LLAMA)
    assert file.read_bytes() == before
