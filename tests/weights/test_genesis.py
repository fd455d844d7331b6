import json
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from builders import FIXTURES, TINY_LLAMA, edit_tensors, load_shards
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from workbench import InputError, WorkbenchWarning, weights
from workbench.weights import genesis

GOLDEN = FIXTURES / "genesis"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
SAMPLE = TINY_LLAMA
EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.3.mlp.up_proj.weight"
TOKENS = torch.arange(1, 40)

each_fixture = pytest.mark.parametrize("stem", ["plain", "residual"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.genesis"


@each_fixture
def test_fixtures_decode_to_1e6(stem):
    file, facts = genesis.read(GOLDEN / f"{stem}.genesis"), EXPECTED[f"{stem}.genesis"]
    for key in ("label", "hidden", "heads", "kv_heads", "ffn", "blocks", "vocab"):
        assert getattr(file.header, key) == facts[key]
    assert file.header.energy == pytest.approx(facts["energy"])
    listed = [[r["name"], *r["shape"], r["rank"], r["residual_rank"]] for r in facts["records"]]
    assert file.table().iloc[:, :5].to_numpy().tolist() == listed
    for name, expected in load_file(GOLDEN / f"{stem}.expected.safetensors").items():
        torch.testing.assert_close(file.tensor(name), expected, atol=1e-6, rtol=0)


@each_fixture
def test_fixtures_are_rewritten_byte_for_byte(stem, out):
    file = genesis.read(GOLDEN / f"{stem}.genesis")
    genesis.write(out, file.header, file)
    assert out.read_bytes() == file.path.read_bytes()


@each_fixture
def test_placeholders_give_the_original_dead_layout(stem, tmp_path):
    with pytest.warns(WorkbenchWarning, match="dead"):
        genesis.restore(GOLDEN / f"{stem}.genesis", tmp_path, placeholders=True)
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == names
    shards = [load_file(tmp_path / name) for name in names]
    matrices, prefix = load_file(GOLDEN / f"{stem}.expected.safetensors"), "model.language_model"
    for record in EXPECTED[f"{stem}.genesis"]["records"]:
        found = shards[record["shard"] - 1].pop(record["name"])
        torch.testing.assert_close(
            found, matrices[record["name"]].bfloat16(), atol=1e-6, rtol=2**-7
        )
    assert [len(shard) for shard in shards] == [1 + 48 * 5, 2 + 2 * 5]
    assert not any(tensor.any() for shard in shards for tensor in shard.values())
    assert shards[0][f"{prefix}.embed_tokens.weight"].shape == (96, 16)
    assert shards[0][f"{prefix}.layers.47.pre_feedforward_layernorm.weight"].shape == (16,)
    assert shards[1][f"{prefix}.layers.48.layer_scalar"].shape == (1,)
    assert shards[1]["model.embed_vision.embedding_projection.bias"].shape == (16,)


def test_without_a_base_the_matrices_are_written_and_the_rest_is_named(tmp_path):
    with pytest.warns(WorkbenchWarning, match="missing: embeddings, norms"):
        genesis.restore(GOLDEN / "residual.genesis", tmp_path, dtype="float32")
    expected = load_file(GOLDEN / "residual.expected.safetensors")
    torch.testing.assert_close(load_shards(tmp_path), expected, atol=1e-6, rtol=0)


def test_the_encoder_follows_the_original_recipe(tmp_path, out):
    tensors = {
        "layers.0.mlp.up_proj.weight": torch.randn(400, 300),
        "layers.0.self_attn.q_proj.weight": torch.randn(200, 300),
        "lm_head.weight": torch.randn(10, 300),
        "zero.weight": torch.zeros(200, 200),
        "embed_tokens.weight": torch.randn(10, 300),
        "norm.weight": torch.ones(300),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.warns(WorkbenchWarning, match="1 of 4 matrices are at or past"):
        file = genesis.compress(tmp_path / "a.safetensors", out)
    assert list(file.entries) == list(tensors)[:4]
    for record, rank in zip(file, [128, 64, 10, 64], strict=True):
        u, values, vh = np.linalg.svd(tensors[record.name].double().numpy(), full_matrices=False)
        main = record.main
        for side, stored, scale in ((u, main.u, main.u_scale), (vh.T, main.v, main.v_scale)):
            factor = np.abs(side[:, :rank] * np.sqrt(values[:rank]))
            assert scale == pytest.approx(factor.max() / 127 or 1e-9, rel=1e-5)
            assert np.abs(factor / scale - stored.abs().numpy()).max() <= 0.501


@pytest.mark.filterwarnings("ignore::workbench.core.errors.WorkbenchWarning")
def test_random_matrices_come_back_near_the_floor_and_a_residual_helps(tmp_path, out):
    rng = random.Random(0)
    for _ in range(25):
        weight = torch.randn(rng.randint(1, 40), rng.randint(1, 40)) * 10 ** rng.uniform(-6, 6)
        rank, values = rng.randint(1, 45), torch.linalg.svdvals(weight.double())
        save_file({"é<$": weight}, tmp_path / "a.safetensors")
        for residual in (0, 3):
            file = genesis.compress(
                tmp_path / "a.safetensors", out, rank=rank, residual_rank=residual
            )
            excess = (file.tensor("é<$") - weight).norm() - values[rank + residual :].norm()
            assert -1e-5 < excess / weight.norm() < 0.03


def test_energy_targets_pick_the_least_rank_per_kind(out):
    file = genesis.compress(SAMPLE, out, energy=(0.5, 0.7, 1, 1))
    assert file.header.energy == pytest.approx((0.5, 0.7, 1, 1))
    assert (file.header.hidden, file.header.kv_heads, file.header.vocab) == (96, 1, 1024)
    for name, weight in load_file(SAMPLE / "model.safetensors").items():
        if "proj" in name:
            energy = torch.linalg.svdvals(weight.double()).square().cumsum(0)
            target = (0.7 if "mlp" in name else 0.5) * energy[-1]
            assert file.entries[name].rank == (energy < target).sum() + 1


@pytest.mark.parametrize("residual_rank", [0, 2])
def test_size_and_bits_are_met_and_never_exceeded(out, residual_rank):
    genesis.compress(SAMPLE, out, size=150_000, residual_rank=residual_rank)
    assert 149_800 < out.stat().st_size <= 150_000
    assert (
        2.99
        < genesis.compress(SAMPLE, out, bits=3, residual_rank=residual_rank).bits_per_weight
        <= 3
    )


@pytest.mark.parametrize("rank", [384, 500])
def test_ranks_past_break_even_report_real_bytes_and_warn(tmp_path, out, rank):
    save_file({"w": torch.randn(768, 768).bfloat16()}, tmp_path / "a.safetensors")
    with pytest.warns(WorkbenchWarning, match="saves nothing"):
        file = genesis.compress(tmp_path / "a.safetensors", out, rank=rank)
    assert file.nbytes == out.stat().st_size == 86 + 24 + rank * 1536


@pytest.mark.parametrize("source", ["folder", "gpt2_folder", "moe_folder"])
def test_a_restored_checkpoint_is_sharded_complete_and_loads_in_transformers(
    source, request, tmp_path, out
):
    base, restored = request.getfixturevalue(source), tmp_path / "restored"
    file = genesis.compress(base, out, rank=3, residual_rank=2)
    report = genesis.restore(out, restored, base=base, dtype="float32", shard_bytes=100_000)
    module, loading = AutoModelForCausalLM.from_pretrained(restored, output_loading_info=True)
    assert not any(loading.values()) and module.dtype == torch.float32
    assert report.shards == len(list(restored.glob("*.safetensors"))) > 1
    assert report.nbytes == sum(path.stat().st_size for path in restored.iterdir())
    expected = {name: tensor.float() for name, tensor in load_shards(base).items()}
    for name in file.entries:
        stack, _, expert = name.partition(".expert_")
        original = expected[stack][int(expert)] if expert else expected[stack]
        floor = torch.linalg.svdvals(original)[5:].norm()
        assert (file.tensor(name) - original).norm() < floor + 0.01 * original.norm()
        original.copy_(file.tensor(name))
    torch.testing.assert_close(load_shards(restored), expected, atol=0, rtol=0)


def test_a_new_process_gets_the_same_logits(model, tmp_path, out):
    file = genesis.compress(SAMPLE, out, rank=20)
    genesis.restore(out, tmp_path / "restored", base=SAMPLE)
    script = (
        "import torch, transformers as t; from safetensors.torch import save_file\n"
        "m = t.AutoModelForCausalLM.from_pretrained('restored', dtype=torch.float32)\n"
        "save_file({'logits': m(torch.arange(1, 40)[None]).logits[0]}, 'logits')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    here = model.with_matrices({name: file.tensor(name).bfloat16() for name in file.entries})
    torch.testing.assert_close(load_file(tmp_path / "logits")["logits"], here.logits(TOKENS))


@pytest.mark.parametrize("names", [[EMBEDDING], ["lm_head.weight"], [EMBEDDING, "lm_head.weight"]])
def test_a_tied_embedding_is_stored_once_and_tied_again(folder, tmp_path, out, names):
    embedding = load_file(SAMPLE / "model.safetensors")[EMBEDDING]
    edit_tensors(
        folder, lambda t: (t.pop(EMBEDDING), t.update({n: embedding.clone() for n in names}))
    )
    assert len(genesis.compress(folder, out, rank=8).entries) == 28
    file = genesis.compress(folder, out, rank=8, select=["embed_tokens", "lm_head"])
    assert list(file.entries) == names[:1]
    genesis.restore(out, tmp_path / "restored", base=folder)
    assert len(load_shards(tmp_path / "restored")) == len(load_shards(SAMPLE))
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "restored")
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert torch.equal(module.lm_head.weight, file.tensor(names[0]).bfloat16())


def test_whitening_a_conv1d_file_matches_the_codec(gpt2_folder, out):
    name = "transformer.h.1.attn.c_proj.weight"
    calibration = weights.calibrate(gpt2_folder, name)
    file = genesis.compress(gpt2_folder, out, rank=4, select=name, calibration=calibration)
    matrix = weights.load_matrix(gpt2_folder, name, calibration)
    expected = matrix.factors(whiten=True).product(4)
    assert (file.tensor(name).T - expected).norm() < 0.02 * expected.norm()
    assert (matrix.factors().product(4) - expected).norm() > 0.2 * expected.norm()


def patched(data, offset, layout, *values):
    return data[:offset] + struct.pack(layout, *values) + data[offset + struct.calcsize(layout) :]


SHAPE_AT = 86 + 2 + len(EXPECTED["plain.genesis"]["records"][0]["name"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a .genesis file"),
        (lambda data: b"GGUF" + data[4:], "not a .genesis file"),
        (lambda data: patched(data, 4, ">H", 12), "version 12 is not supported"),
        (lambda data: data[:50], "the header needs 36 more bytes"),
        (lambda data: data[:-10], "needs 9 more bytes"),
        (lambda data: data + b"xy", "2 bytes follow"),
        (lambda data: patched(data, 82, ">I", 2**32 - 1), "4,294,967,295 records"),
        (lambda data: patched(data, SHAPE_AT, ">II", 10**6, 10**6), "impossible size"),
        (lambda data: patched(data, SHAPE_AT + 8, ">I", 2**31), "cut short"),
        (lambda data: patched(data, SHAPE_AT + 12, ">f", float("nan")), "NaN or infinite scale"),
        (
            lambda data: patched(data, data.index(b"up_proj.weight") + 26, ">ff", 1e30, 1e30),
            "NaN or infinite values",
        ),
        (lambda data: data.replace(b"layers.4.", b"layers.0."), "twice"),
        (lambda data: patched(data, 58, ">I", 2**31), "impossible sizes"),
    ],
)
def test_a_bad_file_gets_its_cause_and_leaves_nothing(tmp_path, out, damage, message):
    out.write_bytes(damage((GOLDEN / "plain.genesis").read_bytes()))
    with pytest.raises(InputError, match=f"a.genesis: .*{message}"):
        genesis.restore(out, tmp_path / "restored", placeholders=True)
    assert list(tmp_path.iterdir()) == [out]


def test_a_mutated_file_decodes_or_is_refused(out):
    clean, rng, refused = (GOLDEN / "residual.genesis").read_bytes(), random.Random(0), 0
    for _ in range(300):
        out.write_bytes(patched(clean, rng.randrange(600), "B", rng.randrange(256)))
        try:
            file = genesis.read(out)
            assert all(file.tensor(name).isfinite().all() for name in file.entries)
        except InputError:
            refused += 1
    assert 20 < refused < 300


def test_a_nan_weight_is_named_and_the_old_file_survives(folder, tmp_path, out):
    edit_tensors(folder, lambda tensors: tensors[UP][0, 0].fill_(float("nan")))
    out.write_bytes(b"earlier work")
    with pytest.raises(InputError, match=UP):
        genesis.compress(folder, out, rank=4)
    assert out.read_bytes() == b"earlier work"
    assert sorted(tmp_path.iterdir()) == [out, folder]


def test_a_wrong_base_or_a_used_folder_is_refused(folder, gpt2_folder, tmp_path, out):
    genesis.compress(folder, out, rank=4)
    with pytest.raises(InputError, match="already exists"):
        genesis.restore(out, folder, base=folder)
    with pytest.raises(InputError, match=r"is not the base.*has no"):
        genesis.restore(out, tmp_path / "new", base=gpt2_folder)
    edit_tensors(folder, lambda tensors: tensors.update({UP: torch.ones(96, 256)}))
    with pytest.raises(InputError, match=r"is not the base.*shape"):
        genesis.restore(out, tmp_path / "new", base=folder)
