import itertools
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from threading import get_ident

import pandas as pd
import pytest
import torch
from builders import FIXTURES, STEP35, TINY_LLAMA, edit_tensors, load_shards, save_with_tokenizer
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from workbench import InputError, WorkbenchWarning, convert, models, step35, tokenizer, weights
from workbench.checkpoints import wbk_layout
from workbench.weights import genesis, wbk
from workbench.weights.quantize.steps import Rounder

TEXTS = FIXTURES / "sampled"


def quick(source, windows=4):
    options = {"text": TEXTS / "calibration.txt", "windows": 2 * windows, "sensitivity": True}
    return wbk.Encoder(source, calibration=weights.calibrate(source, "*", **options))


def kl(changed, original):
    options = {"text": TEXTS / "evaluation.txt", "windows": 8, "prompts": ()}
    return models.evaluate(changed, original, **options).scores.kl.item()


@pytest.fixture(scope="module")
def encoder():
    return quick(TINY_LLAMA, 16)


@pytest.fixture(scope="module")
def file(encoder, tmp_path_factory):
    return encoder.write(tmp_path_factory.mktemp("wbk") / "tiny.wbk", bits=2.5)


def test_sizes_are_met_and_quality_falls_smoothly(encoder, model, tmp_path):
    scores = []
    for bits in (2, 3, 4, 5):
        written = encoder.write(tmp_path / "a.wbk", bits=bits)
        assert 0.99 * bits < 8 * written.path.stat().st_size / model.parameters <= bits
        assert written.table()["bytes"].sum() == written.path.stat().st_size
        scores.append(kl(written, model))
    # Theory says 4, once every weight gets bits and the KL is small; 2 bits is short of both.
    assert all(2.5 < worse / better < 7 for worse, better in itertools.pairwise(scores))
    assert 148_500 < encoder.write(tmp_path / "a.wbk", size=150_000).nbytes <= 150_000


def test_calibration_beats_data_free_coding_which_beats_q4_0(encoder, model, tmp_path):
    q4 = weights.what_if(model, weights.Ggml("Q4_0"), "*")
    free = wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", bits=4.5, data_free=True)
    calibrated = encoder.write(tmp_path / "b.wbk", bits=4.5)
    assert 1.5 * kl(calibrated, model) < kl(free, model) < kl(q4.model, model)


def test_transformers_opens_the_restored_folder_in_a_new_process(file, tmp_path):
    wbk.restore(file.path, tmp_path / "out")
    script = (
        "import sys, torch, transformers as t\n"
        "m = t.AutoModelForCausalLM.from_pretrained('out', dtype=torch.float32)\n"
        "assert m.lm_head.weight is m.model.embed_tokens.weight\n"
        "ids = t.AutoTokenizer.from_pretrained('out')('def f(x):', return_tensors='pt').input_ids\n"
        "torch.save((ids[0], m(ids).logits[0].detach()), 'logits.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    ids, logits = torch.load(tmp_path / "logits.pt")
    torch.testing.assert_close(models.load_model(file.path).logits(ids), logits)
    torch.testing.assert_close(step35.load(file.path)(ids[None])[0], logits, atol=1e-4, rtol=0)
    assert tokenizer.read_files(tmp_path / "out") == tokenizer.read_files(TINY_LLAMA)
    restored, original = load_shards(tmp_path / "out"), load_shards(TINY_LLAMA)
    assert {k: v.dtype for k, v in restored.items()} == {k: v.dtype for k, v in original.items()}
    assert all(torch.equal(restored[k], v) for k, v in original.items() if v.ndim == 1)


def test_it_is_safetensors_and_converts_to_gguf(file, tmp_path):
    with safe_open(file.path, "np") as opened:
        assert opened.metadata()["version"] == "2"
        assert tokenizer.unpack(opened.get_tensor("tokenizer").tobytes()).load()
    convert.to_gguf(file.path, tmp_path / "a.gguf", "f32")
    assert kl(tmp_path / "a.gguf", file.path) < 1e-6


@pytest.mark.parametrize("golden", ["wbk-v1", "wbk-v2"])
def test_the_golden_files_still_open_whole(golden, tmp_path):
    wbk.restore(FIXTURES / golden / "model.wbk", tmp_path / "out")
    expected = load_file(FIXTURES / golden / "expected.safetensors")
    torch.testing.assert_close(load_shards(tmp_path / "out"), expected, atol=1e-6, rtol=1e-6)
    assert tokenizer.read_files(tmp_path / "out") == tokenizer.read_files(TINY_LLAMA)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "gpt2"}


def test_every_flipped_bit_and_every_cut_is_caught(tmp_path):
    save_file({"w": torch.randn(12, 12), "b": torch.randn(3)}, tmp_path / "a.safetensors")
    path = tmp_path / "a.wbk"
    data = wbk.compress(
        tmp_path / "a.safetensors", path, size=600, data_free=True
    ).path.read_bytes()
    number = int.from_bytes(data)
    flips = [(number ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for damaged in [*flips, *(data[:cut] for cut in range(len(data))), data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"a\.wbk"):
            list(map(wbk.read(path).tensor, "wb"))


def test_one_tensor_is_read_without_the_rest_and_a_later_version_is_named(file, tmp_path):
    data, first = file.path.read_bytes(), next(iter(file.tensors))
    (tmp_path / "a.wbk").write_bytes(data[:-5000] + bytes(5000))
    assert torch.equal(wbk.read(tmp_path / "a.wbk").tensor(first), file.tensor(first))
    with pytest.raises(InputError, match="fails its checksum"):
        wbk.restore(tmp_path / "a.wbk", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    (tmp_path / "a.wbk").write_bytes(data.replace(b'"version":"2"', b'"version":"3"'))
    with pytest.raises(InputError, match="version 3 is not supported"):
        wbk.read(tmp_path / "a.wbk")


def test_a_file_of_any_tensors_is_coded_data_free(tmp_path):
    exact = {
        "ids": torch.arange(12).reshape(3, 4),
        "mask": torch.full((1, 1, 9, 9), -torch.inf).triu(),
        "flags": torch.tensor([True, False]),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 4),
        "zeros": torch.zeros(40, 40),
    }
    rounded = {"half": torch.randn(200, 90).half() * 1e4, "<b>": torch.randn(33, 300).double()}
    save_file(exact | rounded, tmp_path / "a.safetensors")
    with pytest.warns(WorkbenchWarning, match="data-free"):
        written = wbk.compress(tmp_path / "a.safetensors", tmp_path / "a.wbk", bits=6)
    torch.testing.assert_close({n: written.tensor(n) for n in exact}, exact, atol=0, rtol=0)
    for name, tensor in rounded.items():
        assert (written.tensor(name).double() - tensor).norm() < 0.03 * tensor.double().norm()


def test_conv1d_is_calibrated_on_its_input_side(gpt2_folder, tmp_path):
    calibrated = quick(gpt2_folder, 32).write(tmp_path / "a.wbk", bits=5)
    free = wbk.compress(gpt2_folder, tmp_path / "b.wbk", bits=5, data_free=True)
    assert kl(calibrated, gpt2_folder) < kl(free, gpt2_folder)


@pytest.mark.parametrize("fused", [True, False])
def test_experts_are_calibrated_one_by_one_and_an_idle_one_is_named(fused, moe_folder, tmp_path):
    module = models.load_model(moe_folder).module
    module = type(module).from_pretrained(moe_folder).requires_grad_(False)
    experts = module.model.layers[0].mlp.experts
    experts.gate_up_proj *= 8  # now the experts decide the output,
    experts.down_proj[3] /= 16  # all but number 3
    module.lm_head.weight *= 8
    folder = save_with_tokenizer(module, tmp_path / "model", save_original_format=not fused)
    with pytest.warns(WorkbenchWarning, match=r"^[23] matrices, such as .*expert(_5|s\.5)"):
        written = quick(folder).write(tmp_path / "a.wbk", bits=7)
    model = models.load_model(folder)
    zeros = {name: torch.zeros(model.find(name).shape) for name in model.select("experts")}
    assert kl(written, model) < kl(model.with_matrices(zeros), model) / 50
    ups = [name for name in zeros if "up_proj" in name]
    errors = [(written.matrix(n) - model.matrix(n)).norm() / model.matrix(n).norm() for n in ups]
    # Number 3 matters least, so it alone gets a coarse step. The idle one gets the usual step.
    assert len(errors) == 8 and errors.pop(3) > 4 * max(errors)


def test_bad_sources_and_sizes_are_refused(folder, encoder, tmp_path):
    with pytest.raises(InputError, match="is GGUF"):
        wbk.compress(STEP35 / "flash-like.gguf", tmp_path / "a.wbk")
    with pytest.raises(InputError, match="not both"):
        encoder.write(tmp_path / "a.wbk", size=10**5, bits=3)
    with pytest.raises(InputError, match="without sensitivity"):
        wbk.compress(folder, tmp_path / "a.wbk", calibration=weights.calibrate(folder, "*"))
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan))
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight holds"):
        wbk.compress(folder, tmp_path / "a.wbk")
    assert not (tmp_path / "a.wbk").exists()
    with pytest.warns(WorkbenchWarning, match="more would buy nothing"):
        encoder.write(tmp_path / "a.wbk", size=10**9)


def test_a_dask_cluster_gives_the_serial_result(encoder, file, model, tmp_path):
    from distributed import Client

    matrices = list(weights.load_matrices(model, "layers.0", weights.calibrate(model, "layers.0")))
    codecs = [weights.Rounding(3), weights.Gptq(3), weights.EntropyCoded(3)]
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(**options) as client:
        spread = encoder.write(tmp_path / "a.wbk", bits=2.5, executor=client.get_executor())
        table = weights.sweep(matrices, codecs, executor=client.get_executor())
    assert spread.path.read_bytes() == file.path.read_bytes()
    pd.testing.assert_frame_equal(table, weights.sweep(matrices, codecs), rtol=0.02)


def test_the_error_budget_finds_the_one_damaged_role(model):
    slight = weights.what_if(model, weights.Rounding(7)).model
    table = weights.error_budget(
        weights.what_if(slight, weights.Rounding(2), "v_proj").model, model
    )
    worst = table.iloc[0]
    assert len(table) == 7 and worst.role == "self_attn.v_proj"
    assert worst.kl_alone == pytest.approx(worst.kl, rel=0.1)
    assert worst.kl_restored < worst.kl / 20


@pytest.mark.parametrize("kind", ["wbk", "genesis"])
def test_healing_helps_on_unseen_text_and_its_bytes_count(kind, file, model, tmp_path):
    before, after = tmp_path / f"a.{kind}", tmp_path / f"b.{kind}"
    if kind == "wbk":
        shutil.copy(file.path, before)
    else:
        genesis.compress(TINY_LLAMA, before, rank=16, residual_rank=1)
    table = weights.heal(before, after, teacher=TINY_LLAMA, steps=40).table
    assert list(table["bytes"]) == [before.stat().st_size, after.stat().st_size]
    assert table["bytes"][0] < table["bytes"][1] < 1.3 * table["bytes"][0]
    if kind == "genesis":
        before, after = (
            genesis.restore(path, path.with_suffix(""), base=TINY_LLAMA).folder
            for path in (before, after)
        )
    assert kl(after, model) < 0.97 * kl(before, model)
    scores = models.evaluate(after, TINY_LLAMA, window=128, windows=8, prompts=()).scores
    assert table.loc[1, "kl_" + scores.text].tolist() == pytest.approx(scores.kl.tolist())


def test_healing_with_no_teacher_learns_the_text(file, tmp_path):
    text = models.Text("a rhyme", "one two buckle my shoe, three four shut the door. " * 200)
    table = weights.heal(file.path, tmp_path / "a.wbk", text=text, steps=30, device="cpu").table
    assert table.perplexity[1] < table.perplexity[0] / 2


def test_threads_write_and_restore_the_same_bytes(tmp_path, monkeypatch):
    found, used, encode = [], [], Rounder.encode
    monkeypatch.setattr(Rounder, "encode", lambda *a: used.append(get_ident()) or encode(*a))
    for count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        file = wbk.compress(TINY_LLAMA, tmp_path / f"{count}.wbk", bits=3, data_free=True)
        (shard,) = wbk.restore(file.path, tmp_path / str(count)).folder.glob("*.safetensors")
        found.append((file.path.read_bytes(), shard.read_bytes()))
        assert (len(set(used)) > 1) == (count > 1)
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 10**6), "too few bytes"), ((30_000, 30_000), "too large for the")]
)
def test_a_false_shape_is_refused_before_it_is_filled(shape, message, file, tmp_path, monkeypatch):
    name = "model.layers.0.mlp.down_proj.weight"
    entries = [replace(e, shape=shape) if e.name == name else e for e in file.manifest.entries]
    lie = wbk_layout.assemble(replace(file.manifest, entries=entries), file.pieces())
    (tmp_path / "lie.wbk").write_bytes(b"".join(lie))
    monkeypatch.setattr("workbench.core.memory.free", lambda: 2 * 10**9)
    with pytest.raises(InputError, match=message):
        wbk.read(tmp_path / "lie.wbk").tensor(name)
