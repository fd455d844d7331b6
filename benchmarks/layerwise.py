"""Peak memory, disk and time of `workbench compress` to .wbk, beside what --dry-run expects.

Each run is the real command on one thread, timed in CPU seconds. It adds a row to its table.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import torch
from record import add
from scoring import python_source

from workbench import models
from workbench.checkpoints.shards import Pending, write_tensors
from workbench.core.files import bundled
from workbench.models.load import implied_by

# Vocabulary, width, feed-forward width, heads and key-value heads, and whether the head is tied.
SHAPES = {
    "llama-3-8b": (128256, 4096, 14336, 32, 8, False),
    "smollm2-1.7b": (49152, 2048, 8192, 32, 32, True),
    "small": (4096, 1024, 4096, 8, 8, True),
}
UNITS = {"MB": 1, "GB": 1000}


def random_llama(shape: str, layers: int, folder: Path) -> Path:
    vocabulary, width, inner, heads, kv_heads, tied = SHAPES[shape]
    config = {
        **{"model_type": "llama", "vocab_size": vocabulary, "hidden_size": width},
        **{"intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads},
        **{"num_key_value_heads": kv_heads, "tie_word_embeddings": tied},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for path in models.sample_model().glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)

    def rows(size: tuple[int, ...]):
        for count in torch.arange(size[0]).split(4096):
            yield torch.randn(len(count), *size[1:]) / 50 + (len(size) == 1)

    infos = implied_by(shape, config).tensors.values()
    with (folder / "model.safetensors").open("wb") as file:
        tensors = [Pending(i.name, i.shape, torch.bfloat16, partial(rows, i.shape)) for i in infos]
        write_tensors(file, tensors, {"format": "pt"})
    return folder


def watch(command: list[str], folder: Path, kill_at: float | None = None) -> dict[str, float]:
    """The kernel's own peak of the process, and the most that `folder` held."""
    child, peak, disk = psutil.Popen(command, env=ENVIRONMENT, cwd=arguments.code), 0, 0
    while (ended := os.wait4(child.pid, os.WNOHANG))[0] == 0:
        # A child's ru_maxrss starts from its parent's size; this does not.
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text()):
            peak = int(found[1]) * 1024
        sizes = subprocess.run(["du", "-sb", folder], capture_output=True, text=True).stdout
        disk = max(disk, int(sizes.split()[0]))
        if kill_at and sum(child.cpu_times()[:2]) > kill_at:
            child.kill()
        time.sleep(0.5)
    if ended[1] and not kill_at:
        sys.exit(f"{command} failed")
    return {"peak_mb": peak / 1e6, "disk_mb": disk / 1e6, "cpu_s": sum(ended[2][:2])}


def expected(command: list[str]) -> dict[str, float]:
    printed = subprocess.check_output([*command, "--dry-run"], env=ENVIRONMENT, text=True)
    found = re.findall(r"([\d,.]+) (MB|GB)", printed)
    least, disk, _ = (float(number.replace(",", "")) * UNITS[unit] for number, unit in found)
    return {"least_mb": least, "expected_disk_mb": disk}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help=f"a hub id, or {' or '.join(SHAPES)} with random weights")
parser.add_argument("--layers", type=int, default=32, help="of a random model")
parser.add_argument("--memory", help="such as 2GB")
parser.add_argument("--wikitext", type=Path, help="its folder: calibrate on it alone, and score")
parser.add_argument("--short", action="store_true", help="calibrate on 3,500 characters of code")
parser.add_argument("--kill", type=float, help="also kill a run at this share, and time the rest")
parser.add_argument("--code", type=Path, help="run the checkout in this folder, such as a release")
arguments = parser.parse_args()
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(arguments.code or bundled())}

with tempfile.TemporaryDirectory() as temporary:
    scratch, source = Path(temporary), arguments.model
    row = {
        "model": source,
        "code": "release" if arguments.code else "this",
        "memory": arguments.memory,
    }
    if source in SHAPES:
        row["layers"] = arguments.layers
        source = random_llama(source, arguments.layers, scratch / "model")
    out = scratch / "out/model.wbk"
    out.parent.mkdir()
    command = [
        sys.executable,
        "-m",
        "workbench",
        "compress",
        str(source),
        str(out),
        "--bits",
        "3.5",
    ]
    if arguments.memory:
        command += ["--memory", arguments.memory]
    if arguments.short:
        (scratch / "short.txt").write_text(models.default_texts("calibration")[1].content[:3500])
        command += ["--calibration", str(scratch / "short.txt")]
    if arguments.wikitext:
        command += ["--calibration", str(arguments.wikitext / "wiki.valid.raw")]
    if arguments.short or arguments.wikitext:
        command += ["--blend", "0"]
    row["calibration"] = "short" if arguments.short else "wiki" if arguments.wikitext else "default"
    row |= ({} if arguments.code else expected(command)) | watch(command, out.parent)
    if arguments.kill:
        whole = out.read_bytes()
        watch(command, out.parent, arguments.kill * row["cpu_s"])
        row |= {"resumed_s": watch(command, out.parent)["cpu_s"], "same": out.read_bytes() == whole}
    if arguments.wikitext:
        for label, text, count in [
            ("wiki", arguments.wikitext / "wiki.test.raw", 8),
            ("code", python_source(), 4),
        ]:
            scores = models.evaluate(out, source, text=text, windows=count, prompts=()).scores
            row[f"kl_{label}"] = scores.kl[0]

add(pd.DataFrame([row]), "layerwise", ["model", "layers", "code", "memory", "calibration"])
