"""Limits, file systems and installs as people have them."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from builders import ROOT, TINY_LLAMA

from workbench import InputError, convert, models, weights
from workbench.cli import main
from workbench.core import jobs, memory
from workbench.core.cache import resuming
from workbench.core.files import atomic_folder
from workbench.weights import genesis, wbk


@pytest.mark.parametrize(
    ("listing", "folder", "files", "total"),
    [
        ("0::/slurm/job/step", "", ("memory.max", "memory.current"), ""),
        (
            "5:cpu:/other\n4:memory:/slurm/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_the_tightest_group_above_the_process_counts(
    listing, folder, files, total, tmp_path, monkeypatch
):
    for group, limit in {"slurm": 9000, "slurm/job": 1000, "slurm/job/step": "max"}.items():
        (place := tmp_path / folder / group).mkdir(parents=True)
        (place / files[0]).write_text(f"{limit}\n")
        (place / files[1]).write_text("900\n")
        (place / "memory.stat").write_text(f"{total}active_file 300\n{total}inactive_file 20\n")
    (tmp_path / "own").write_text(listing + "\n")
    monkeypatch.setattr(memory, "_GROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own", raising=False)
    assert memory.free() == 420


def test_a_read_only_install_with_no_home_compiles_without_a_cache(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "workbench", tmp_path / "workbench", ignore=ignored)
    for blocked in (package / "coding" / "__pycache__", tmp_path / "home"):
        blocked.touch()  # even root makes no folder where a file stands
    script = "from workbench.coding.trellis import next_state; print(next_state(0, 0))"
    options = {"cwd": tmp_path, "env": {"HOME": str(tmp_path / "home")}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", script], **options) == "0\n"


def test_work_is_removed_where_an_open_file_cannot_be(tmp_path, monkeypatch):
    unlink = os.unlink

    def as_on_windows(path, **options):
        if any(Path(file.path).name == Path(path).name for file in psutil.Process().open_files()):
            raise PermissionError(errno.EACCES, "in use")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", as_on_windows)
    with resuming(tmp_path / "a") as cache:
        cache.write("matrices/key", b"value")
    assert not list(tmp_path.iterdir())


def test_an_empty_folder_is_filled_in_place_or_left_empty(tmp_path):
    """Nothing can be renamed onto a mount point, nor onto any folder on Windows."""
    (target := tmp_path / "mounted").mkdir()
    inode = target.stat().st_ino
    with pytest.raises(KeyboardInterrupt), atomic_folder(target) as staging:
        (staging / "a").touch()
        raise KeyboardInterrupt
    assert not list(target.iterdir())
    with atomic_folder(target) as staging:
        (staging / "b").touch()
    assert target.stat().st_ino == inode and [path.name for path in target.iterdir()] == ["b"]


def test_a_cluster_that_cannot_work_is_refused_before_calibrating(tmp_path, monkeypatch, capsys):
    from distributed import LocalCluster

    monkeypatch.setattr(jobs, "_WORKER_SECONDS", 0.1, raising=False)
    monkeypatch.setattr(jobs, "__version__", "9.9", raising=False)
    monkeypatch.setattr(wbk, "compress", lambda *_, **__: pytest.fail("the work began"))
    options = {"host": "127.0.0.1", "dashboard_address": None}
    for workers, message in enumerate(["has no workers", "needs workbench 9.9"]):
        with LocalCluster(n_workers=workers, **options) as cluster:
            command = ["compress", TINY_LLAMA, tmp_path / "a.wbk", "--scheduler"]
            assert main([*map(str, command), cluster.scheduler_address]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("size", [3e5, "300kB", "0.3 M", "3e5", "292.96875KiB"])
def test_a_size_may_be_spelled_in_many_ways(size, tmp_path):
    out = tmp_path / "a.genesis"
    wanted = genesis.compress(TINY_LLAMA, tmp_path / "b.genesis", size=300_000).path.read_bytes()
    assert genesis.compress(TINY_LLAMA, out, size=size).path.read_bytes() == wanted
    assert main(["compress", str(TINY_LLAMA), str(out), "--size", str(size)]) == 0
    assert out.read_bytes() == wanted


def test_every_size_goes_through_the_one_parser(model, tmp_path):
    calibration = weights.calibrate(model, "*", sensitivity=True)
    for call in (
        lambda size: wbk.compress(TINY_LLAMA, tmp_path / "a.wbk", size=size),
        lambda size: convert.compress(TINY_LLAMA, tmp_path / "a.gguf", size=size),
        lambda size: weights.allocate(model, weights.Rounding(4), calibration, size=size),
    ):
        with pytest.raises(InputError, match="1,024"):
            call("1 KiB")
        for wrong in ("1,5 GB", "4 Gbit", -1, True, float("nan")):
            with pytest.raises(InputError, match="size must be bytes, such as"):
                call(wrong)
    with pytest.raises(InputError, match="but 52 MB is allowed"):
        models.evaluate(TINY_LLAMA, memory="50MiB")
