"""A study against plain transformers, across kernels, and within its limits."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pandas as pd
import pytest
import torch
from builders import FIXTURES, TINY_LLAMA, edit_tensors
from miniatures import miniature

from workbench import InputError, Study, WorkbenchWarning, convert, models, weights
from workbench.models import stages
from workbench.models.windows import cut_windows
from workbench.weights import Gptq, Recipe, Rounding, SearchedGgml
from workbench.weights.calibration.layerwise import Layerwise
from workbench.weights.lab import coded

FITTED, UNSEEN = sorted((FIXTURES / "sampled").glob("*.txt"))
QUICK = {"calibration": FITTED, "blend": 0, "tokens": 1024, "text": UNSEEN, "window": 64}
MIXED = Recipe({"self_attn": Rounding(5), "mlp": Gptq(3), "layers.0": None}, "mixed")


@pytest.fixture(autouse=True)
def a_stage_for_each_layer(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)


@pytest.fixture
def study(tmp_path):
    return Study(TINY_LLAMA, tmp_path / "study", **QUICK)


def forbid(monkeypatch, *names):
    steps = {
        "running": (stages.Stages, "run"),
        "calibrating": (Layerwise, "_record"),
        "coding": (coded, "_encode"),
    }
    for name in names:
        monkeypatch.setattr(*steps[name], lambda *_, name=name: pytest.fail(f"it is {name}"))


@pytest.mark.parametrize(
    "recipe",
    [
        {"*": Rounding(4)},
        {"layers.2.mlp.up_proj": Rounding(2)},
        {"embed_tokens": Rounding(3)},
        MIXED,
    ],
    ids=["all", "late", "embedding", "mixed"],
)
def test_a_measurement_is_what_transformers_gives(study, recipe):
    from transformers import AutoModelForCausalLM

    original, changed = (
        AutoModelForCausalLM.from_pretrained(TINY_LLAMA, dtype=torch.float32) for _ in "ab"
    )
    nbytes = sum(2 * parameter.numel() for parameter in original.parameters())
    for name, codec in Recipe(recipe).codecs(TINY_LLAMA).items():
        trip = weights.round_trip(weights.load_matrix(TINY_LLAMA, name, study.calibration), codec)
        changed.get_parameter(name).data = trip.decoded
        nbytes += len(trip.data) - 2 * trip.decoded.numel()
    text = models.Text("whole", models.Text.read(UNSEEN).content[:400])
    tokens = study.model.tokenize(text.content)[None]
    with torch.no_grad():
        p, q = (each(tokens).logits[0, :-1].log_softmax(-1) for each in (original, changed))
    row = study.measure(recipe, text=text, window=tokens.shape[1], windows=1).iloc[0]
    assert row.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    assert row.uniform_kl == pytest.approx(
        float((p.exp() * p).sum(-1).mean() + torch.tensor(p.shape[1]).log()), rel=1e-3
    )
    assert row.model_bytes == nbytes


def test_rows_are_paired_with_a_baseline_on_each_text(study):
    model, content = models.load_model(TINY_LLAMA), models.Text.read(UNSEEN).content
    texts = [models.Text("a", content[:1500]), models.Text("b", content[1500:3000])]
    codecs, protocol = [Rounding(3), Rounding(5)], {"text": texts, "window": 32, "windows": 3}

    @torch.no_grad()
    def by_window(codec, text):
        changed = weights.what_if(model, codec, "mlp").model
        tokens = torch.stack([each.tokens for each in cut_windows(model, text, 32, 3, None)])
        p, q = (m.module(tokens).logits[:, :-1].double().log_softmax(-1) for m in (model, changed))
        loss = -q.gather(2, tokens[:, 1:, None])
        return {"kl": (p.exp() * (p - q)).sum(-1).mean(1), "loss": loss.mean((1, 2))}

    table = study.measure(codecs, select="mlp", baseline=Rounding(5), **protocol)
    for row, (codec, text) in zip(table.to_dict("records"), product(codecs, texts), strict=True):
        own, base = by_window(codec, text), by_window(Rounding(5), text)
        for score in ("kl", "loss"):
            gaps = own[score] - base[score]
            found = row[f"{score}_difference"], row[f"{score}_difference_se"]
            assert found == pytest.approx((float(gaps.mean()), float(gaps.std()) / 3**0.5), 1e-2)
    same = weights.compare(model, codecs[0], "mlp", baseline={"*": Rounding(5)}, **protocol)
    assert same.kl_difference.tolist() == pytest.approx(table.kl_difference[:2].tolist(), 1e-3)
    plain = study.measure(codecs, select="mlp", **protocol)
    assert table.loc[:, :"protocol"].equals(plain)
    unchanged = study.measure(codecs, select="mlp", baseline=Recipe(), **protocol)
    assert unchanged.kl_difference.tolist() == pytest.approx(plain.kl.tolist(), abs=1e-6)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gemma2", "jamba", "gpt_neox", "llava"])
def test_other_families_are_measured_as_they_are_in_memory(kind, tmp_path, gpt2_folder):
    source = gpt2_folder if kind == "gpt2" else tmp_path / "model"
    if kind != "gpt2":
        miniature(kind, source)
    study, model = Study(source, tmp_path / "study", **QUICK), models.load_model(source)
    for select in (
        "*",
        [name for name in model.select() if "language" in name or kind != "llava"][-1],
    ):
        changed = weights.what_if(model, Rounding(3), select).model
        right = models.evaluate(changed, model, text=UNSEEN, window=64, prompts=()).scores
        found = study.measure(Rounding(3), select=select)
        assert found.kl[0] == pytest.approx(right.kl[0], rel=0.01) and right.kl[0] > 0


def test_a_late_change_runs_only_the_late_layers_and_nothing_is_calibrated(study, monkeypatch):
    forbid(monkeypatch, "calibrating")
    study.measure(Rounding(4))
    spans, run = set(), stages.Stages.run
    monkeypatch.setattr(stages.Stages, "run", lambda *a: spans.add(a[1]) or run(*a))
    study.measure({"layers.3.mlp": Rounding(3)})
    assert spans == {(3, 4), (4, 5)}


def test_another_kernel_does_nothing_twice_and_can_pair_the_results(study, tmp_path, monkeypatch):
    def work(study):
        best = study.allocate([Rounding(3), Gptq(3), Rounding(6)], bits=5)
        files = [study.write(tmp_path / name, bits=7) for name in ("a.gguf", "a.wbk")]
        stored = [file.path.read_bytes() for file in files]
        return best, study.predict(MIXED).kl, study.measure(MIXED, [best, Rounding(4)]), stored

    first = work(study)
    forbid(monkeypatch, "calibrating", "coding")
    monkeypatch.setattr("workbench.weights.lab.measure.score_window", lambda *_: pytest.fail("ran"))
    monkeypatch.setattr("workbench.weights.wbk._encode", lambda *_: pytest.fail("coded"))
    again = Study.open(study.folder)
    second = work(again)
    assert first[:2] == second[:2] and first[3] == second[3]
    pd.testing.assert_frame_equal(first[2], second[2])
    assert again.table().setting.tolist() == ["a.gguf"] * 4 + first[2].setting.tolist()

    forbid(monkeypatch, "running")
    fresh = Study.open(study.folder)
    paired = fresh.evaluate(MIXED).minus(fresh.evaluate(Rounding(4))).set_index("score").loc["kl"]
    assert paired.difference == pytest.approx(first[2].kl[0] - first[2].kl[2])
    assert paired.difference_se > 0 and "model" not in vars(fresh)


def test_an_edited_codec_or_another_calibration_is_measured_anew(study):
    class Mine(weights.Codec):
        bits = 2

        def encode(self, matrix):
            return Rounding(self.bits).encode(matrix)

        def decode(self, data, shape):
            return Rounding(self.bits).decode(data, shape)

    for Mine.bits in (2, 6):
        mine, same = study.measure(Mine(), Rounding(Mine.bits)).kl
        assert mine == same
        assert study.predict(Mine(), "k_proj").kl == study.predict(Rounding(Mine.bits), "k_proj").kl
    before, other = study.measure(Gptq(3)).kl[0], Study.open(study.folder, tokens=512)
    assert other.measure(Gptq(3)).kl[0] != before and len(other.table()) == 6


def test_other_weights_are_refused(folder, tmp_path):
    study, model = Study(folder, tmp_path / "a", **QUICK), models.load_model(folder)
    in_memory = Study(model, tmp_path / "b", **QUICK)
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].add_(0.01))
    model.module.model.norm.weight.data.add_(0.01)
    for each in (study, in_memory):
        with pytest.raises(InputError, match="its weights have changed"):
            each.measure(Rounding(4))
    with pytest.raises(InputError, match="choose another folder"):
        Study.open(study.folder)
    with pytest.raises(InputError, match="give it as `model`"):
        Study.open(in_memory.folder)


def test_a_hook_on_a_live_model_is_noticed():
    model = models.load_model(TINY_LLAMA)
    calibration = weights.calibrate(model, "mlp", window=64, windows=1)
    options = {"select": "mlp", "calibration": calibration, "text": UNSEEN, "window": 64}
    before = weights.compare(model, Rounding(3), **options).kl[0]
    model.module.model.norm.register_forward_hook(lambda _, __, output: output / 2)
    assert weights.compare(model, Rounding(3), **options).kl[0] < before / 2


def test_the_folder_stays_within_its_limit_and_keeps_every_result(study, tmp_path):
    recipes = [MIXED, *(Rounding(bits) for bits in range(2, 9))]
    right = study.measure(recipes)
    small = Study(TINY_LLAMA, tmp_path / "small", **QUICK, disk="2MB")
    pd.testing.assert_frame_equal(small.measure(recipes), right)
    assert sum(path.stat().st_size for path in small.folder.glob("*/*")) <= 2e6 < study.nbytes / 2
    assert len(small.table()) == len(recipes) and "of at most 2 MB" in repr(small)
    with pytest.raises(InputError, match="raise `disk`"):
        Study.open(study.folder, disk="200kB", seed=1).predict(MIXED)


def test_damage_anywhere_is_mended(study):
    right = study.measure(MIXED), study.predict(MIXED).kl
    for path in study.folder.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    again = Study.open(study.folder)
    with pytest.warns(WorkbenchWarning, match="1 results were damaged"):
        assert again.table().empty
    pd.testing.assert_frame_equal(again.measure(MIXED), right[0])
    assert again.predict(MIXED).kl == right[1]


def test_a_study_writes_what_the_commands_do(study, tmp_path):
    reading = {key: QUICK[key] for key in ("calibration", "blend")}
    with ThreadPoolExecutor(2) as executor:
        ours = Study.open(study.folder, executor=executor).write(tmp_path / "a.gguf", bits=7)
    theirs = convert.compress(TINY_LLAMA, tmp_path / "b.gguf", bits=7, tokens=1024, **reading)
    assert ours.path.read_bytes() == theirs.path.read_bytes()
    settings = weights.wbk.Settings(calibration_tokens=1024)
    theirs = weights.wbk.compress(TINY_LLAMA, tmp_path / "b.wbk", settings=settings, **reading)
    assert study.write(tmp_path / "a.wbk").path.read_bytes() == theirs.path.read_bytes()
    recipe = study.allocate([SearchedGgml("IQ4_NL"), SearchedGgml("Q8_0")], "400kB")
    file = study.write(tmp_path / "c.gguf", recipe=recipe, score=False)
    scores = models.evaluate(file.path, TINY_LLAMA, text=UNSEEN, window=64, prompts=()).scores
    assert study.measure(recipe).kl[0] == pytest.approx(scores.kl[0], rel=1e-3)


def test_bad_requests_are_refused_before_any_work(study, tmp_path, monkeypatch):
    forbid(monkeypatch, "calibrating", "coding")
    (tmp_path / "notes.txt").write_text("mine")
    for request, message in [
        (lambda: Study(TINY_LLAMA, tmp_path), "holds something else"),
        (lambda: Study.open(tmp_path), "is not a study"),
        (lambda: Study.open(study.folder, text=FITTED), "flatter"),
        (lambda: study.measure(MIXED, text=FITTED), "flatter"),
        (lambda: study.measure(MIXED, window=10**6), "reads at most"),
        (lambda: study.measure(), "empty"),
        (lambda: study.predict({"mpl": Rounding(4)}), "near names"),
        (lambda: study.allocate([Rounding(4)]), "one of size and bits"),
        (lambda: study.write(tmp_path / "a.bin", bits=6), "must end in"),
        (lambda: study.write(tmp_path / "a.wbk", recipe=MIXED), "not recipe"),
        (lambda: study.write(tmp_path / "a.gguf", recipe=MIXED), "no type for rounding"),
        (lambda: convert.Encoder(study, seed=1), "takes no seed"),
    ]:
        with pytest.raises(InputError, match=message):
            request()


def test_its_record_names_the_model_texts_and_versions_and_is_checked(study):
    record = json.loads(text := (study.folder / "study.json").read_text())
    assert record["text"][0]["sha256"] == models.Text.read(UNSEEN).sha256
    assert record["settings"]["seed"] == 0 and record["versions"]["torch"] == torch.__version__
    assert f'"{TINY_LLAMA}"' not in text
    for edit, message in [
        (('"seed": 0', '"seed": 1'), "checksum"),
        (('on": 1', 'on": 2'), "version 2"),
    ]:
        (study.folder / "study.json").write_text(text.replace(*edit))
        with pytest.raises(InputError, match=message):
            Study.open(study.folder)


def test_a_study_of_version_1_opens_with_its_results(tmp_path):
    shutil.copytree(TINY_LLAMA, tmp_path / TINY_LLAMA.name)
    study = Study.open(shutil.copytree(FIXTURES / "study-v1", tmp_path / "study"))
    stored = study.table()
    assert stored.setting.tolist() == ["4 bits", "mixed"] and (study.seed, study.windows) == (3, 2)
    now = study.measure(Rounding(4))
    assert stored.kl[0] == pytest.approx(now.kl[0], rel=1e-3)
    assert (stored.protocol[0], stored.model_bytes[0]) == (now.protocol[0], now.model_bytes[0])


@pytest.mark.hub
def test_a_hub_model_is_reopened_at_its_revision(tmp_path):
    Study(name := "HuggingFaceTB/SmolLM2-135M", tmp_path)
    revision = json.loads((tmp_path / "study.json").read_text())["model"]["revision"]
    assert len(revision) == 40 and Study.open(tmp_path).source.name == f"{name}@{revision}"
