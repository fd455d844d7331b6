"""Types that are copied from another GGUF, or chosen for speed; and matrices laid out anew."""

import subprocess

import gguf
import numpy as np
import pytest
import torch
from builders import program
from convert.test_calibrated import types_in
from convert.test_calibrated import wide as wide
from core.test_hub import hub as hub
from mock_hub import REPO

from workbench import InputError, WorkbenchWarning, convert, ggufio, models
from workbench.cli import main
from workbench.convert import block_types, speed
from workbench.convert.converting import gguf_contents
from workbench.convert.like import types_like

MIX = {"attn_q": "IQ3_S", "attn_k": "F16", "attn_v": "MXFP4", "ffn_gate_exps": "IQ2_XXS"}


def other_file(path, checkpoint, types=MIX, shapes=(), words=10, **writing):
    """A GGUF of zeros from the `gguf` package: Q6_K, but for `types`; a shape of None is absent."""
    contents = gguf_contents(checkpoint)
    writer, plain = gguf.GGUFWriter(path, "any", **writing), contents.plain_types("f16")
    writer.add_token_list([f"token {n}" for n in range(words)])
    for name, shape in ({n: t.shape for n, t in contents.tensors.items()} | dict(shapes)).items():
        wanted = "F32" if plain.get(name) == "F32" else types.get(name.split(".")[-2], "Q6_K")
        if shape:
            kind = gguf.GGMLQuantizationType[wanted]
            zeros = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
            writer.add_tensor(name, zeros, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


def errors(path, checkpoint):
    exact = models.open_checkpoint(
        convert.to_gguf(checkpoint, path.with_stem("f32"), "f32").paths[0]
    )
    ours = models.open_checkpoint(path)
    return {
        name: float((ours.tensor(name) - exact.tensor(name)).norm() / exact.tensor(name).norm())
        for name in exact.tensors
    }


def test_like_gives_each_tensor_its_type_even_where_two_are_cut_from_one(wide, tmp_path):
    other = other_file(tmp_path / "other.gguf", wide.checkpoint)
    file = wide.write(tmp_path / "a.gguf", like=other)
    assert types_in(file.path) == types_in(other) and set(MIX.values()) < {
        *types_in(other).values()
    }
    found = errors(file.path, wide.checkpoint)
    assert 0.2 < found["blk.0.ffn_gate_exps.weight"] < 0.6
    assert found["blk.0.ffn_up_exps.weight"] < 0.04 and found["blk.0.attn_k.weight"] < 1e-3
    scores = models.evaluate(file.path, wide.checkpoint, window=128, windows=8, prompts=()).scores
    assert list(file.scores.kl) == pytest.approx(list(scores.kl), rel=0.02)


@pytest.mark.peer
def test_the_command_gives_llama_quantizes_types_and_size(wide, tmp_path):
    exact = convert.to_gguf(wide.checkpoint, tmp_path / "f32.gguf", "f32").paths[0]
    command = [program("llama-quantize"), exact, other := tmp_path / "other.gguf", "IQ3_M"]
    subprocess.run(command, check=True, capture_output=True)
    wide.calibration.save(saved := tmp_path / "a.calibration")
    options = [tmp_path / "a.gguf", "--like", other, "--calibration", saved]
    assert not main(list(map(str, ["compress", wide.checkpoint.folder, *options])))
    assert types_in(options[0]) == types_in(other) and "IQ3_S" in types_in(other).values()
    assert options[0].stat().st_size == other.stat().st_size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"types": {"attn_q": "IQ1_S"}}, "attn_q.weight is IQ1_S; we write only IQ2_XXS"),
        ({"shapes": {"blk.0.attn_q.weight": None}}, "has no blk.0.attn_q.weight"),
        ({"shapes": {"blk.0.attn_q.weight": (3, 256)}}, r"another model: .* shape \(3, 256\)"),
    ],
)
def test_a_file_that_we_cannot_be_like_is_refused(wide, change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        wide.needs(tmp_path / "a.gguf", like=other_file(tmp_path / "b", wide.checkpoint, **change))


def test_joined_tensors_and_another_padding_are_still_this_model(wide, tmp_path):
    contents = gguf_contents(wide.checkpoint)
    rows, width = contents.tensors["token_embd.weight"].shape
    shapes = {f"blk.0.ffn_{part}_exps.weight": None for part in ("gate", "up")}
    shapes["blk.0.ffn_gate_up_exps.weight"] = (6, 512, width)
    shapes["token_embd.weight"] = (rows - 2, width)
    other = other_file(tmp_path / "b", wide.checkpoint, {"ffn_gate_up_exps": "IQ2_S"}, shapes)
    found = types_like(other, contents)
    assert found["blk.0.ffn_gate_exps.weight"] == found["blk.0.ffn_up_exps.weight"] == "IQ2_S"


def test_the_other_file_is_not_written_over(wide, tmp_path):
    other = other_file(tmp_path / "other.gguf", wide.checkpoint)
    with pytest.raises(InputError, match="the input's own files"):
        wide.write(other, like=other)


def test_a_tied_embedding_that_is_stored_twice_takes_the_heads_type(folder, tmp_path):
    contents = gguf_contents(checkpoint := models.open_checkpoint(folder))
    head = {"output.weight": contents.tensors["token_embd.weight"].shape}
    types = {name.split(".")[-2]: "Q4_0" for name in contents.tensors} | {"output": "Q8_0"}
    with pytest.warns(WorkbenchWarning, match="stores the tied embedding twice"):
        found = types_like(other_file(tmp_path / "b", checkpoint, types, head), contents)
    assert found["token_embd.weight"] == "Q8_0"


@pytest.mark.parametrize("ranges", [True, False])
def test_of_a_split_file_on_the_hub_only_the_headers_are_read(wide, hub, ranges, tmp_path):
    """The first header is longer than the first request."""
    large = {f"blk.{n}.other.weight": (2**14, 256) for n in range(3)}
    options = {"shapes": large, "words": 20_000, "split_max_tensors": 7}
    other_file(tmp_path / "m-IQ2_M.gguf", wide.checkpoint, **options)
    parts = sorted(tmp_path.glob("m-IQ2_M-*.gguf"))
    hub.revisions["main"], hub.ranges = {f"sub/{p.name}": p.read_bytes() for p in parts}, ranges
    with pytest.warns(WorkbenchWarning, match="is larger by tensors .* blk.0.other"):
        plan = wide.plan(like=f"{REPO}:IQ2_M")
    theirs = ggufio.open_gguf(parts[0]).tensors
    assert len(parts) > 1 and list(plan.type) == [theirs[name].type for name in plan.name]
    assert not ranges or hub.sent < sum(part.stat().st_size for part in parts) / 4


def test_what_the_hub_holds_under_that_name_may_be_no_gguf(wide, hub):
    hub.revisions["main"] = {"a.gguf": bytes(2**22)}
    with pytest.raises(InputError, match=f"^{REPO}/a.gguf: not a GGUF"):
        wide.plan(like=f"{REPO}/a.gguf")
    assert hub.sent < 2**20
    with pytest.raises(InputError, match=r"name one of its files.*a\.gguf"):
        wide.plan(like=REPO)


@pytest.mark.parametrize("tries_every_type", [False, True])
def test_a_slow_type_is_given_up_for_speed(wide, monkeypatch, tries_every_type):
    if tries_every_type:
        monkeypatch.setattr(block_types, "_SHARES", {})
        wide = convert.Encoder(wide.checkpoint, calibration=wide.calibration)
    with monkeypatch.context() as patched:
        patched.setattr(speed, "_SLACK", 100)
        free = wide.plan(bits=3.6)
    slow = free.query("type != 'F32'").groupby("type").weights.sum().idxmax()
    monkeypatch.setitem(speed.NANOSECONDS, slow, 5.0)
    monkeypatch.setattr(speed, "_UNUSUAL", (*speed._UNUSUAL, slow))
    fast = wide.plan(bits=3.6)
    assert fast.weights[fast.type == slow].sum() < free.weights[free.type == slow].sum() / 4
    assert fast.predicted_kl.sum() < 1.5 * free.predicted_kl.sum()
    if tries_every_type:  # priced by shares, the free choice can be a few per cent off the best
        assert fast.predicted_kl.sum() > free.predicted_kl.sum()


def test_a_token_reads_its_own_experts_and_the_head(wide):
    contents = gguf_contents(wide.checkpoint)
    read = {name: speed.weights_read(contents, name) for name in contents.tensors}
    assert read["blk.0.ffn_up_exps.weight"] == 2 * 256 * 256
    tables = [read[name] for name in ("token_embd.weight", "output.weight") if name in read]
    assert sum(tables) == torch.Size(contents.tensors["token_embd.weight"].shape).numel()
