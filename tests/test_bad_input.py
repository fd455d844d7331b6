"""Mutated files for every parser, and a kill or a full disk for every writer."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from builders import FIXTURES, ROOT, STEP35, TINY_LLAMA

from workbench import link
from workbench.weights import genesis, wbk

CAPSULE = FIXTURES / "capsule-v1/byte-level.capsule"
QUICK_HEAL = ["--teacher", TINY_LLAMA, "--steps", 1]
WRITERS = [
    ["compress", TINY_LLAMA, "old.genesis", "--rank", 8],
    ["compress", TINY_LLAMA, "old.wbk", "--method", "data-free"],
    ["heal", "../a.wbk", "old.wbk", *QUICK_HEAL],
    ["restore", "../a.genesis", "new", "--base", TINY_LLAMA],
    ["restore", "../a.wbk", "new"],
    ["tokenizer", "pack", TINY_LLAMA, "old.capsule"],
    ["tokenizer", "unpack", CAPSULE, "new"],
    ["packets", "split", CAPSULE, "old.bin", "--single-file"],
    ["packets", "split", CAPSULE, "new", "--packet-size", 2000],
    ["packets", "join", "../packets", "old.bin"],
    ["gguf", "set", "old.gguf", "general.name", "new"],
    ["gguf", "convert", TINY_LLAMA, "old.gguf"],
    ["report", ".", "07", "--no-run"],
]
# Once its output is opened, the command may write only so much more: then it gets an error or,
# if it does not ignore SIGXFSZ, dies on the spot. Forking spares each run the imports.
STOPPED_HALFWAY = """
import json, os, resource, signal, sys
import transformers.models.llama.modeling_llama
from workbench import cli, convert, reports, weights
from workbench.core import files
staged = files._staged
def limited(path):
    if os.path.abspath(path).startswith(os.getcwd()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return staged(path)
files._staged = limited
for line in sys.stdin:
    folder, kill, command = json.loads(line)
    if not os.fork():
        os.chdir(folder)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sys.stderr = sys.stdout
        os._exit(cli.main(command))
    print("status", os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_mutated_files_give_the_right_result_or_a_refusal():
    printed = subprocess.check_output([sys.executable, ROOT / "tests/fuzz.py", "150"], text=True)
    refused = list(map(int, re.findall(r"(\d+) of 150", printed)))
    assert len(refused) == 6 and min(refused) > 30


@pytest.fixture(scope="module")
def stop_halfway(tmp_path_factory):
    inputs = tmp_path_factory.mktemp("writers")
    wbk.compress(TINY_LLAMA, inputs / "a.wbk", data_free=True)
    genesis.compress(TINY_LLAMA, inputs / "a.genesis", rank=4)
    link.save(link.split(bytes(5000)), inputs / "packets")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uBc", STOPPED_HALFWAY], **pipes) as runner:

        def run(command, kill):
            folder = Path(tempfile.mkdtemp(dir=inputs))
            for name in ("old.genesis", "old.wbk", "old.capsule", "old.bin", "07-packets.html"):
                (folder / name).write_text("earlier work")
            shutil.copy(STEP35 / "q8-mixed.gguf", folder / "old.gguf")
            before = {path: path.read_bytes() for path in folder.iterdir()}
            print(json.dumps([str(folder), kill, list(map(str, command))]), file=runner.stdin)
            runner.stdin.flush()
            lines = [runner.stdout.readline()]
            while lines[-1] and not lines[-1].startswith("status"):
                lines.append(runner.stdout.readline())
            assert {path: path.read_bytes() for path in before} == before
            # `compress` says where it keeps its work, and leaves that there to go on from.
            told = [line for line in lines if "the work in old.wbk.work" not in line]
            work = folder / "old.wbk.work"
            added = [path for path in folder.iterdir() if path not in (*before, work)]
            return told, [path.name for path in (*added, *work.rglob("*.partial"))]

        yield run


@pytest.mark.parametrize("command", WRITERS, ids=lambda command: " ".join(map(str, command))[:18])
def test_what_was_there_survives_a_full_disk_and_a_kill(command, stop_halfway):
    (message, status), added = stop_halfway(command, kill=False)
    assert "cannot write it" in message and status == "status 1\n" and not added
    (status,), added = stop_halfway(command, kill=True)
    (added,) = set(added) - {".old.gguf.lock"}  # unlocked by the kill, so it stops no later edit
    assert status == f"status {-signal.SIGXFSZ}\n" and added.endswith(".partial")
