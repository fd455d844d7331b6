"""Peak memory of `workbench compress` and `restore`, against the budget for a streaming tool."""

import argparse
import math
import tempfile
from pathlib import Path

import pandas as pd
from record import peak, save

from workbench import models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B")
model = parser.parse_args().model
checkpoint = models.open_checkpoint(model)
largest_mb = max(4 * math.prod(info.shape) for info in checkpoint.tensors.values()) / 1e6

with tempfile.TemporaryDirectory() as scratch:
    file, folder = Path(scratch, "model.genesis"), Path(scratch, "restored")
    rows = [
        {"task": "compress", **peak("compress", model, file)},
        {"task": "restore --base", **peak("restore", file, folder, "--base", model)},
    ]
    shards = [file.stat().st_size, max(path.stat().st_size for path in folder.iterdir())]

table = pd.DataFrame(rows).assign(model=model, checkpoint_mb=checkpoint.nbytes / 1e6)
table["budget_mb"] = [1000 + shard / 1e6 + 4 * largest_mb for shard in shards]
save(table.assign(ratio=table.peak_mb / table.budget_mb), "memory")
