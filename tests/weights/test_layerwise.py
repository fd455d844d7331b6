"""Working a layer at a time: within a memory, after a kill, and from a saved calibration."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from builders import TINY_LLAMA, edit_tensors
from miniatures import HEAD, miniature

from workbench import InputError, models, weights
from workbench.cli import main
from workbench.core import memory
from workbench.models import paging, stages
from workbench.models.load import load_paged
from workbench.weights import wbk
from workbench.weights.calibration.layerwise import Layerwise
from workbench.weights.quantize.steps import Rounder

TEXT = models.Text("code", models.default_texts("calibration")[1].content[:6000])
QUICK = {"calibration": TEXT, "blend": 0, "settings": wbk.Settings(calibration_tokens=768)}


@pytest.fixture(autouse=True)
def a_stage_for_each_layer(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)


def counted(monkeypatch, owner, name, fail_at=None):
    calls, real = [], getattr(owner, name)

    def call(*arguments):
        calls.append(1)
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)
    return calls


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "STAGE_WEIGHTS", 1)
        windows, matrices = (
            counted(patch, Layerwise, "_record"),
            counted(patch, Rounder, "encode"),
        )
        file = wbk.compress(TINY_LLAMA, tmp_path_factory.mktemp("whole") / "a.wbk", **QUICK)
    return file.path.read_bytes(), {"_record": len(windows), "encode": len(matrices)}


@pytest.mark.parametrize(
    ("owner", "step", "done", "again"), [(Layerwise, "_record", 10, 1), (Rounder, "encode", 20, 0)]
)
def test_a_stopped_run_goes_on_and_gives_the_same_bytes(
    owner, step, done, again, unbroken, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counted(patch, owner, step, done + 1)
        wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["a.wbk.work"]
    calls = counted(monkeypatch, owner, step)
    assert wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", **QUICK).path.read_bytes() == unbroken[0]
    # Done again: the one window of an unfinished layer.
    assert len(calls) == unbroken[1][step] - done + again
    assert [path.name for path in tmp_path.iterdir()] == ["a.wbk"]


def test_windows_with_no_gradient_skip_the_head_and_leave_its_scale(tmp_path, monkeypatch):
    miniature("llama", tmp_path)
    monkeypatch.setattr("workbench.weights.calibration.layerwise._ENOUGH_TOKENS", 0)
    reading = {"text": TEXT, "blend": 0, "window": 64, "windows": 16, "sensitivity": True}
    names = ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"]
    up, head = map(weights.calibrate(tmp_path, names, **reading).inputs.get, names)
    assert (up.tokens, head.tokens) == (1024, 512)
    # After a norm with unit weights every input has |x|² = 32, and the tokens' weights average 1.
    assert [stats.covariance.trace() for stats in (up, head)] == pytest.approx([32, 32], rel=0.1)


def test_a_killed_command_goes_on_and_says_where_its_work_is(tmp_path, capsys, monkeypatch):
    command = ["compress", str(TINY_LLAMA), str(tmp_path / "a.wbk"), "--method", "data-free"]
    script = (
        "import itertools, os, sys; from workbench import cli; count = itertools.count()\n"
        "def tenth(e, _): e == 'os.rename' and next(count) == 9 and os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(tenth)\n"
        "cli.main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-B", "-c", script, *command]).returncode == -9
    assert main(command) == 0
    assert re.search(
        r"going on from the work in .*a\.wbk\.work, .* about \d+ MB", capsys.readouterr().err
    )
    whole = wbk.compress(TINY_LLAMA, tmp_path / "b.wbk", data_free=True)
    assert (tmp_path / "a.wbk").read_bytes() == whole.path.read_bytes()


def stopped(folder, out, monkeypatch, step=(Layerwise, "_record", 7), **options):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counted(patch, *step)
        wbk.compress(folder, out, **QUICK | options)
    return {path: path.read_bytes() for path in out.with_suffix(".wbk.work").glob("*/*")}


@pytest.mark.parametrize("change", ["model", "text", "seed", "settings"])
def test_other_settings_neither_reuse_nor_delete_the_work(change, folder, tmp_path, monkeypatch):
    earlier = stopped(folder, tmp_path / "a.wbk", monkeypatch)
    if change == "model":
        edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].add_(0.01))
    options = {
        "text": {"calibration": models.Text("code", TEXT.content[1:])},
        "seed": {"seed": 1},
        "settings": {"settings": wbk.Settings(calibration_tokens=768, weighted_share=0)},
    }.get(change, {})
    rerun, fresh = (wbk.compress(folder, tmp_path / n, **QUICK | options) for n in ("a.wbk", "b"))
    assert rerun.path.read_bytes() == fresh.path.read_bytes()
    left = {path: path.read_bytes() for path in tmp_path.glob("a.wbk.work/*/*")}
    assert left == earlier != {}


@pytest.mark.parametrize("step", [(Layerwise, "_record", 8), (Rounder, "encode", 20)])
@pytest.mark.parametrize("every", [1, 3])
def test_damaged_work_is_done_again(step, every, unbroken, tmp_path, monkeypatch):
    work = stopped(TINY_LLAMA, tmp_path / "a.wbk", monkeypatch, step)
    for path in sorted(work)[::every]:
        data = bytearray(work[path])
        data[len(data) // 2] ^= 64
        path.write_bytes(data)
    assert wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", **QUICK).path.read_bytes() == unbroken[0]


def test_joined_stages_give_the_same_file_in_fewer_runs(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.weights.calibration.layerwise._JOINED_STAGES", 10**9)
    calls = counted(monkeypatch, Layerwise, "_record")
    assert wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", **QUICK).path.read_bytes() == unbroken[0]
    assert 5 * len(calls) == unbroken[1]["_record"]


def test_a_folder_in_the_way_is_left_alone_and_a_full_disk_is_found_first(tmp_path, monkeypatch):
    (tmp_path / "a.wbk.work").mkdir()
    (tmp_path / "a.wbk.work/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds something else"):
        wbk.compress(TINY_LLAMA, tmp_path / "a.wbk")
    assert (tmp_path / "a.wbk.work/notes.txt").read_text() == "mine"
    full = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match=r"work in progress: needs .* the disk has 1,000,000 free"):
        wbk.compress(TINY_LLAMA, tmp_path / "b.wbk")
    assert not (tmp_path / "b.wbk.work").exists()


def test_a_seed_draws_other_windows(tmp_path):
    first, again, other = (
        wbk.Encoder(TINY_LLAMA, seed=seed, **QUICK)
        .engine.calibration.inputs["model.layers.0.self_attn.q_proj.weight"]
        .covariance
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and (first - other).norm() > 0.05 * first.norm()


def test_experts_in_several_passes_give_the_same_file(tmp_path, monkeypatch):
    miniature("mixtral", tmp_path / "model")
    calls = counted(monkeypatch, Layerwise, "_record")
    roomy = wbk.compress(tmp_path / "model", tmp_path / "a.wbk", bits=6, **QUICK)
    windows = len(calls) // 3
    monkeypatch.setattr(memory.Allowance, "room", lambda *_: 0)
    tight = wbk.compress(tmp_path / "model", tmp_path / "b.wbk", bits=6, **QUICK)
    assert len(calls) == (3 + 1 + 2 * 4) * windows
    assert tight.path.read_bytes() == roomy.path.read_bytes()


@pytest.mark.parametrize("source", [TINY_LLAMA, models.sample_model()], ids=["llama", "step35"])
def test_a_paged_model_holds_no_more_than_a_run_of_rows(source, monkeypatch):
    monkeypatch.setattr(paging, "VALUES_AT_ONCE", 20_000)
    checkpoint, tokens, sizes = models.open_checkpoint(source), torch.arange(1, 9), []
    read = paging.Pager.rows
    monkeypatch.setattr(
        paging.Pager, "rows", lambda *a: sizes.append((found := read(*a)).numel()) or found
    )
    model = load_paged(checkpoint, torch.device("cpu"))
    torch.testing.assert_close(
        model.logits(tokens), models.load_model(source).logits(tokens), atol=1e-4, rtol=0
    )
    held = [p for p in model.module.parameters() if not isinstance(p, paging.Paged)]
    assert max(sizes) <= 20_000 and {p.ndim for p in held} == {1}
    model.keep(10**9)
    model.logits(tokens)
    sizes.clear()
    model.logits(tokens)
    assert len(sizes) == 1  # the lookup of its tokens


def test_layers_that_share_keys_are_one_stage(tmp_path):
    config = HEAD | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "intermediate_size": [48] * 4,
    }
    config |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "laurel_rank": 8}
    config |= {"vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 8}
    miniature("gemma3n_text", tmp_path, **config, activation_sparsity_pattern=[0.0] * 4)
    assert len(stages.Stages(models.load_model(tmp_path)).spans()) == 1


def test_too_little_memory_is_refused_with_the_least(tmp_path, capsys):
    for command in (
        ["compress", str(TINY_LLAMA), str(tmp_path / "a.wbk")],
        ["evaluate", str(TINY_LLAMA)],
    ):
        assert main([*command, "--memory", "50MB"]) == 1
        assert re.search(
            r"needs at least [\d.]+ [MG]B of memory, but 50 MB is allowed", capsys.readouterr().err
        )
    assert not list(tmp_path.iterdir())


def test_a_model_too_large_to_load_is_refused_by_its_size(monkeypatch):
    monkeypatch.setattr(memory, "free", lambda: 10**6)
    with pytest.raises(InputError, match=r"parameters as float32: needs at least .* is free"):
        models.load_model(TINY_LLAMA)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "900", "memory.current": "500", "memory.stat": "anon 1\ninactive_file 70"},
        {
            "memory/memory.limit_in_bytes": "900",
            "memory/memory.usage_in_bytes": "500",
            "memory/memory.stat": "total_inactive_file 70",
        },
    ],
)
def test_a_containers_limit_counts(files, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "_GROUP_ROOT", tmp_path)
    assert memory.free() == 470


def test_a_dry_run_writes_nothing_and_knows_the_disk(tmp_path, capsys):
    assert main(["compress", str(TINY_LLAMA), str(tmp_path / "a.wbk"), "--dry-run"]) == 0
    assert re.match(
        r"at least .* of memory, .* of disk .* 0 MB to download", capsys.readouterr().out
    )
    assert not list(tmp_path.iterdir())
    encoder = wbk.Encoder(TINY_LLAMA, **QUICK)
    encoder.write(tmp_path / "a.wbk")
    used = sum(encoder.engine.cache.sizes().values()) + (tmp_path / "a.wbk").stat().st_size
    assert 1 / 1.5 < encoder.needs(tmp_path / "a.wbk").disk / used < 1.5


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("a.gguf", ["--size", "4"], "out of reach"),
        ("a.gguf", ["--type", "Q4_K_M"], "is a mix of types"),
        ("a.gguf", [], "give one of"),
        ("a.gguf", ["--bits", "6", "--template", "no.gguf"], "no.gguf"),
        ("a.gguf", ["--bits", "6", "--memory", "50MB"], "needs at least"),
        ("a.wbk", ["--size", "4"], "too small"),
        ("taken.wbk", [], "holds something else"),
    ],
)
def test_a_dry_run_refuses_what_the_real_one_does(name, flags, cause, tmp_path, capsys):
    (tmp_path / "taken.wbk.work").write_text("mine")
    for dry in (["--dry-run"], []):
        assert main(["compress", str(TINY_LLAMA), str(tmp_path / name), *flags, *dry]) == 1
        assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["taken.wbk.work"]


def test_a_dry_run_refuses_a_family_that_has_no_gguf(tmp_path, capsys):
    miniature("bloom", tmp_path / "model")
    command = ["compress", str(tmp_path / "model"), "--bits", "8", "--dry-run"]
    assert [main([*command, str(tmp_path / name)]) for name in ("a.wbk", "a.gguf")] == [0, 1]
    assert "--template" in capsys.readouterr().err


def test_a_scheduler_gives_the_serial_bytes(tmp_path):
    from distributed import LocalCluster

    weights.calibrate(TINY_LLAMA, "*", text=TEXT, windows=3, sensitivity=True).save(
        saved := tmp_path / "a.calibration"
    )
    options = ["--calibration", str(saved)]
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        spread = [*options, "--scheduler", cluster.scheduler_address]
        assert main(["compress", str(TINY_LLAMA), str(tmp_path / "a.wbk"), *spread]) == 0
        assert len(cluster.scheduler.task_prefixes["do_tasks"].state_counts) > 0
    assert main(["compress", str(TINY_LLAMA), str(tmp_path / "b.wbk"), *options]) == 0
    assert (tmp_path / "a.wbk").read_bytes() == (tmp_path / "b.wbk").read_bytes()
