"""How long llama.cpp takes for each weight of each block type while it generates, on one thread.

The choice of types weighs these times. llama.cpp must be on PATH, and the machine idle.
"""

import json
import math
import subprocess
import tempfile
from pathlib import Path
from statistics import median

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


def nanoseconds(kind: str, path: Path) -> float:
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
    options = "-p", "0", "-n", "4", "-t", "1", "-r", "25", "-o", "json"
    printed = subprocess.run(["llama-bench", "-m", path, *options], capture_output=True, check=True)
    return median(json.loads(printed.stdout)[0]["samples_ns"]) / 4 / sum(sizes.values())


with tempfile.TemporaryDirectory() as scratch:
    rows = [(kind, nanoseconds(kind, Path(scratch, "a.gguf"))) for kind in (*FORMATS, "F16")]
save(pd.DataFrame(rows, columns=["type", "ns_per_weight"]), "type-speed")
