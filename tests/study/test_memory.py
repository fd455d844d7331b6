"""The least memory that is asked for is accepted, and is then not exceeded."""

import gc
import re
import subprocess
import sys

import pytest
import torch
from builders import TINY_LLAMA, save_with_tokenizer

from workbench import convert, models
from workbench.models.load import load_within
from workbench.models.probe import peak_bytes

SMALL = {"vocab_size": 1024, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}  # 0.5 GB as float32
CAPPED = {"vocab_size": 100_000, "intermediate_size": 64, "head_dim": 16}
STUDY = """
import sys, workbench
study = workbench.Study("model", "study", None, "text.txt", 1, sys.argv[-1], window=32)
study.measure(workbench.weights.Rounding(4))
"""
COMMAND = "import sys; from workbench.cli import main; sys.exit(main(sys.argv[1:]))"
REPORT = """
import atexit, pathlib
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
"""
BRIEF = "--calibration text.txt --blend 0 --tokens 512"
EXPLAIN = "--out out --text text.txt --windows 1"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("kind", "config", "script", "words"),
    [
        ("bloom", {}, COMMAND, "evaluate model --text text.txt --window 3072 --windows 1"),
        ("gemma2", CAPPED, COMMAND, f"calibrate model a.calibration {BRIEF}"),
        ("llama", {"intermediate_size": 64}, COMMAND, f"compress model a.gguf --bits 8 {BRIEF}"),
        ("llama", WIDE, STUDY, ""),
        ("llama", WIDE | {"num_hidden_layers": 2}, COMMAND, f"explain model a.gguf {EXPLAIN}"),
    ],
    ids=["long window", "capped logits", "gguf", "larger than memory", "explain"],
)
def test_the_peak_stays_within_the_least_that_is_asked(kind, config, script, words, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **SMALL | config, max_position_embeddings=4096)
    module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    save_with_tokenizer(module, tmp_path / "model")
    (tmp_path / "text.txt").write_text(models.default_texts()[0].content[:12_000])
    if words.startswith("explain"):
        convert.to_gguf(tmp_path / "model", tmp_path / "a.gguf", "q8_0")

    def run(memory):
        command = [sys.executable, "-c", REPORT + script, *words.split(), "--memory", memory]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    least, unit = re.search(r"needs at least ([\d.]+) ([MG])B", run("1MB").stderr).groups()
    done, allowed = run(f"{least}{unit}B"), float(least) * {"M": 1e6, "G": 1e9}[unit]
    assert done.returncode == 0, done.stderr
    peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", done.stdout)[1])
    assert allowed / 2 < peak <= allowed


def test_a_probe_counts_what_is_held_at_once_without_taking_it():
    def work():
        first = torch.ones(20_000, 20_000)
        for _ in range(3):
            second = (first * 2).exp_().T
        return second

    assert peak_bytes(work) == 1.25 * 3 * 4 * 20_000**2  # the last `second` outlives the product


def test_a_device_is_not_filled_to_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "buffers", lambda _: iter(()))  # they cannot move to meta
    (model,) = load_within([TINY_LLAMA], None, torch.device("meta"))
    layer = model.module.model.layers[0].mlp.up_proj
    assert layer(torch.empty(1, layer.in_features, device="meta")).is_meta
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    assert not [each for each in tensors if each.is_meta and each.shape == layer.weight.shape]
