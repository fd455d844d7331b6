"""How many calibration tokens a matrix needs, by its width and its share of the tokens.

For each role in one layer: the squared output error of `Gptq(4)` over that of `Rounding(4)`, on 8
windows each of WikiText-2, Python source and MGSM. Of experts, the first eight are summed.
"""

import argparse
from pathlib import Path

import pandas as pd
from record import add
from scoring import mgsm, python_source, wiki

from workbench import models, weights
from workbench.checkpoints.names import layer_and_role, without_expert

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder of WikiText-2")
parser.add_argument("mgsm", type=Path, help="the folder of MGSM")
parser.add_argument("--model", help="default: the bundled model")
parser.add_argument("--layer", type=int, default=3)
parser.add_argument("--tokens", type=int, nargs="+", default=[2**n for n in range(10, 17)])
arguments = parser.parse_args()
model = models.load_model(arguments.model or models.sample_model())
infos = [
    info
    for info in map(model.find, model.select())
    if layer_and_role(info.name)[0] == arguments.layer and (info.expert or 0) < 8
]
names = [info.name for info in infos]
languages = "\n".join(mgsm(arguments.mgsm, code).content for code in ("de", "ru", "zh"))
judges = [wiki(arguments.wikitext), python_source(), models.Text("MGSM", languages)]
held_out = weights.calibrate(model, names, text=judges, windows=8, blend=0).inputs


def squared_error(name: str, codec: weights.Codec, calibration: weights.Calibration) -> float:
    weight = model.matrix(name)
    matrix = weights.Matrix(weight, inputs=calibration.inputs[name])
    error, stats = weights.round_trip(matrix, codec).decoded - weight, held_out[name]
    return stats.tokens * float((error @ stats.covariance.float() * error).sum())


for tokens in arguments.tokens:
    found = weights.calibrate(model, names, tokens=tokens)
    rows = pd.DataFrame(
        {
            "role": layer_and_role(without_expert(info.name))[1],
            "inputs": info.shape[1],
            "seen": found.inputs[info.name].tokens,
            "gptq": squared_error(info.name, weights.Gptq(4), found),
            "rounding": squared_error(info.name, weights.Rounding(4), found),
        }
        for info in infos
    )
    means = rows.groupby(["role", "inputs"], as_index=False).mean()
    table = means.assign(ratio=means.pop("gptq") / means.pop("rounding"), seen=means.seen.round())
    table.insert(0, "tokens", tokens)
    table.insert(0, "model", model.name.rpartition("/")[2])
    add(table, "calibration-width", ["model", "tokens", "role"])
