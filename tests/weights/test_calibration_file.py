"""A calibration that is saved: whole, checked, and only for its own model."""

import json
import random
import shutil
import zlib
from dataclasses import replace

import pytest
import torch
from builders import FIXTURES, TINY_LLAMA, edit_tensors
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from workbench import InputError, models, weights
from workbench.weights import Calibration, wbk

TEXT = models.Text("code", models.default_texts("calibration")[1].content[:6000])
GOLDEN = FIXTURES / "calibration-v1.calibration"


def test_a_saved_calibration_comes_back_whole_and_serves_only_its_model(moe_folder, tmp_path):
    held_out, path = models.default_texts()[0], tmp_path / "a.calibration"
    made = weights.calibrate(moe_folder, "*", text=TEXT, held_out=held_out, sensitivity=True)
    made.save(path)
    loaded = Calibration.load(path)
    for ours, theirs in ((loaded.inputs, made.inputs), (loaded.held_out, made.held_out)):
        assert list(ours) == list(theirs)
        for name, stats in theirs.items():
            torch.testing.assert_close(vars(ours[name]), vars(stats), atol=0, rtol=0)
    with pytest.raises(InputError, match="is used for calibration"):
        weights.compare(moe_folder, weights.Gptq(), calibration=loaded, text=TEXT)
    other = shutil.copytree(moe_folder, tmp_path / "other")
    edit_tensors(other, lambda t: t["model.layers.0.self_attn.v_proj.weight"].mul_(1.1))
    for use in (
        lambda: wbk.compress(other, tmp_path / "a.wbk", bits=8, calibration=loaded),
        lambda: weights.load_matrix(other, "v_proj", loaded),
    ):
        with pytest.raises(InputError, match=r"was made for .*v_proj\.weight .* other weights"):
            use()


@pytest.mark.parametrize(("version", "fingerprint"), [(1, 123), (2, [1.0, -2.0, 0.5, 4.0])])
def test_the_golden_calibration_still_opens(version, fingerprint):
    loaded = Calibration.load(FIXTURES / f"calibration-v{version}.calibration")
    stats = loaded.inputs["a"]
    assert stats.covariance.tolist() == [[4, 2, 0], [2, 5, 1], [0, 1, 6]] and stats.tokens == 7
    assert stats.sensitivity.tolist() == [0.5, 0.25] and loaded.inputs["idle"].is_empty
    assert torch.equal(loaded.inputs["b"].covariance, stats.covariance)
    assert loaded.held_out["a"].covariance.tolist() == torch.eye(3).tolist()
    assert loaded.fingerprints == {"a": fingerprint}
    assert loaded.hashes == (models.Text("", "words").sha256,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda about, _: about.update(version="3"), "version 3 is not supported"),
        (lambda about, _: about.pop("format"), "not a calibration"),
        (
            lambda about, _: about.update(manifest=about["manifest"].replace("[3,", "[99999,")),
            "corrupt",
        ),
        (lambda about, _: about.update(manifest=json.dumps({"groups": {}})), "corrupt"),
        (lambda _, tensors: tensors["0"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_damaged_calibration_is_refused(change, message, tmp_path):
    with safe_open(GOLDEN, "pt") as file:
        about, tensors = file.metadata(), {k: v.clone() for k, v in load_file(GOLDEN).items()}
    change(about, tensors)
    save_file(tensors, tmp_path / "a.calibration", about)
    with pytest.raises(InputError, match=rf"a\.calibration: .*{message}"):
        dict(Calibration.load(tmp_path / "a.calibration").inputs)


def contents(path):
    loaded = Calibration.load(path)
    groups = ({n: vars(s) for n, s in group.items()} for group in (loaded.inputs, loaded.held_out))
    return repr((loaded.model, loaded.texts, loaded.text_hashes, loaded.fingerprints, *groups))


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    Calibration.load(GOLDEN).save(path := tmp_path / "a.calibration")
    data, wanted, rng = path.read_bytes(), contents(path), random.Random(0)
    assert wanted == contents(GOLDEN)
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        with pytest.raises(InputError):
            contents(path)


TUNINGS = {
    "norm": lambda tensors: tensors["model.layers.2.input_layernorm.weight"].mul_(1.05),
    "embed_tokens": lambda tensors: tensors["model.embed_tokens.weight"][-1].normal_(0, 0.05),
}


@pytest.mark.parametrize("part", TUNINGS)
def test_a_tuned_norm_or_one_new_token_makes_another_model(part, folder, tmp_path):
    weights.calibrate(TINY_LLAMA, "*", text=TEXT, sensitivity=True).save(path := tmp_path / "a")
    edit_tensors(folder, TUNINGS[part])
    for use in (
        lambda: wbk.compress(folder, tmp_path / "a.wbk", calibration=Calibration.load(path)),
        lambda: weights.load_matrix(folder, "embed_tokens", Calibration.load(path)),
    ):
        with pytest.raises(InputError, match=f"{part}.* has other weights"):
            use()


def test_one_made_on_the_graph_serves_the_checkpoint(tmp_path):
    weights.calibrate(models.sample_model(), "layers.0", windows=1).save(path := tmp_path / "a")
    assert weights.load_matrix(models.sample_model(), "0.*.q_proj", Calibration.load(path)).inputs


def test_stored_fingerprints_of_both_versions_still_know_their_model():
    checkpoint, name = models.open_checkpoint(TINY_LLAMA), "model.layers.0.mlp.up_proj.weight"
    rows = checkpoint.tensor(name)[::16].view(torch.int16).numpy().tobytes()
    for stored in (zlib.crc32(rows), [-6.0505, -10.4787, -16.4425, 4.6339]):
        loaded = replace(Calibration.load(GOLDEN), fingerprints={name: stored})
        loaded.check_model(checkpoint, [name])
        with pytest.raises(InputError, match="other weights"):
            other = {name.replace(".0.", ".1."): stored}
            replace(loaded, fingerprints=other).check_model(checkpoint, [*other])
