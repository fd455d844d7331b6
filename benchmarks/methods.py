"""Score each codec on all block matrices of SmolLM2-135M at once, at about equal sizes."""

import argparse
from pathlib import Path

import pandas as pd
from record import save
from scoring import LowRankWithin, wiki

from workbench import models, results, weights
from workbench.weights import (
    Awq,
    Corrected,
    Fp8,
    Ggml,
    Gptq,
    Hadamard,
    KeptOutliers,
    LowRank,
    Nf4,
    Nvfp4,
    Pruned,
    Rounding,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("--missing", action="store_true", help="keep the stored rows, and add the rest")
arguments = parser.parse_args()

codecs = [
    *(LowRankWithin(budget, 4, whiten) for whiten in (False, True) for budget in (3, 4.5, 6)),
    *(Rounding(bits) for bits in (2, 3, 4, 6)),
    *(Gptq(bits) for bits in (2, 3, 4)),
    *(Corrected(Rounding(3), LowRank(rank, 4, whiten=True)) for rank in (16, 64)),
    *(Ggml(name) for name in ("MXFP4", "Q4_0")),
    *(Nf4(), Nvfp4(), Fp8()),
    *(Hadamard(Rounding(4)), Hadamard(Gptq(4)), Awq(Rounding(4)), KeptOutliers(Rounding(4))),
    *(
        Pruned(share, 6, using=using)
        for using in ("weights", "covariance")
        for share in (0.5, "2:4")
    ),
]
tables = [results.load("methods")] if arguments.missing else []
done = {key for table in tables for key in zip(table.method, table.setting, strict=True)}
codecs = [codec for codec in codecs if (codec.method, codec.setting) not in done]
model = models.load_model("HuggingFaceTB/SmolLM2-135M")
calibration = weights.calibrate(model)
texts = [*models.default_texts()[:2], wiki(arguments.wikitext)]
tables.append(weights.compare(model, codecs, calibration=calibration, text=texts, windows=2))
save(pd.concat(tables), "methods")
