"""How long llama.cpp takes for each weight of each block type while it generates, on one thread.

The choice of types weighs these times. llama.cpp must be on PATH, and the machine idle.
"""

import json
import math
import subprocess
import tempfile
from pathlib import Path

import gguf
import pandas as pd
import torch
from record import save

from workbench import models, weights
from workbench.coding.ggml import FORMATS
from workbench.convert.converting import gguf_contents

contents = gguf_contents(models.open_checkpoint("openai-community/gpt2"))
plain = contents.plain_types("q8_0")
sizes = {
    name: math.prod(contents.tensors[name].shape)
    for name, kind in plain.items()
    if kind == "Q8_0" and name != "position_embd.weight"
}
noise = weights.Matrix(torch.randn(48, 256) / 50)


def write(kind: str, path: Path) -> None:
    """The values do not matter, so a few blocks are repeated."""
    if kind == "F16":
        data = noise.weight.half().numpy().tobytes()
    else:
        data = weights.SearchedGgml(kind, "weights").encode(noise)
    block, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]

    def blocks(name: str) -> list[bytes] | None:
        size = sizes.get(name, 0) // block * nbytes
        return [(data * (size // len(data) + 1))[:size]] if size else None

    contents.write(
        path, plain | dict.fromkeys(sizes, kind) | {"position_embd.weight": "F32"}, blocks
    )


def nanoseconds(path: Path) -> float:
    options = "-p", "0", "-n", "2", "-t", "1", "-r", "6", "-o", "json"
    printed = subprocess.run(["llama-bench", "-m", path, *options], capture_output=True, check=True)
    return min(json.loads(printed.stdout)[0]["samples_ns"]) / 2 / sum(sizes.values())


with tempfile.TemporaryDirectory() as scratch:
    paths = {kind: Path(scratch, f"{kind}.gguf") for kind in (*FORMATS, "F16")}
    for kind, path in paths.items():
        write(kind, path)
    # The types take turns, and each keeps its best round.
    rounds = [(kind, nanoseconds(path)) for _ in range(6) for kind, path in paths.items()]
table = pd.DataFrame(rounds, columns=["type", "ns_per_weight"])
save(table.groupby("type", sort=False).min().reset_index(), "type-speed")
