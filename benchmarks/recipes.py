"""Predicted against measured KL for varied recipes, and `allocate` against uniform rounding."""

import argparse
import hashlib
import json
import random
import time
import warnings
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from record import race, save

from workbench import WorkbenchWarning, models, weights
from workbench.checkpoints.names import layer_and_role
from workbench.models.scorer import Scorer
from workbench.models.texts import NAMES
from workbench.weights import (
    Awq,
    Corrected,
    EntropyCoded,
    Gptq,
    Hadamard,
    KeptOutliers,
    LowRank,
    Nf4,
    Nvfp4,
    Pruned,
    Recipe,
    Rounding,
    SearchedGgml,
)
from workbench.weights.lab.what_if import Bench

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("cache", type=Path, help="keeps the calibration and each finished score")
parser.add_argument("--model", help="default: the bundled model")
parser.add_argument("--each", type=int, default=6, help="recipes in each of five ranges of KL")
parser.add_argument("--windows", type=int, default=2, help="of 256 tokens, for each text")
arguments = parser.parse_args()
warnings.simplefilter("ignore", WorkbenchWarning)

model = models.load_model(arguments.model or models.sample_model())
name = Path(arguments.model or "sample-model").name.lower()
saved, scored = arguments.cache / f"{name}.calibration", arguments.cache / f"{name}.json"
if not saved.exists():
    weights.calibrate(model, "*", sensitivity=True).save(saved)
calibration = weights.Calibration.load(saved)

texts = [*models.default_texts(), models.Text.read(arguments.wikitext / "wiki.test.raw")]
scorers = {
    key: Scorer.on(model, [text], 256, arguments.windows).against(model, keep=True)
    for key, text in zip((*NAMES, "wiki"), texts, strict=True)
}
bench, known = Bench(model, calibration), json.loads(scored.read_text()) if scored.exists() else {}


def names(*kinds, layer=None):
    return tuple(
        info.name
        for info in model.matrices.values()
        if info.kind in kinds and layer in (None, layer_and_role(info.name)[0])
    )


attention, feed_forward = names("attention"), names("feed-forward")
blocks, tokens = attention + feed_forward, names("embedding", "head")
depth = 1 + max(layer_and_role(matrix)[0] for matrix in blocks)
width = min(model.matrices[feed_forward[0]].shape)
BROAD = [*(Rounding(bits) for bits in (2, 3, 4, 5, 6)), Nf4(), None]
NARROW = [
    *(Rounding(2), Rounding(3, "row"), Gptq(2), Gptq(3), Nvfp4(), SearchedGgml("IQ4_NL")),
    *(Hadamard(Rounding(3)), Awq(Rounding(3), 0.5), KeptOutliers(Rounding(3)), EntropyCoded(2.5)),
    *(LowRank(width // 2, whiten=True), Corrected(Rounding(2), LowRank(width // 16))),
    *(Pruned(0.3), Pruned("2:4", using="covariance"), None),
]


def drawn(luck):
    """A codec for each part of the model, then another for the attention or the rest of a layer."""
    lines = {part: luck.choice(BROAD) for part in (attention, feed_forward)}
    lines[tokens] = luck.choice([None, None, Rounding(6), Rounding(5)])
    about = [*map(label, lines.values())]
    layer = luck.choice([0, depth // 3, 2 * depth // 3, depth - 1])
    kind, codec = luck.choice(["attention", "feed-forward"]), luck.choice(NARROW)
    if luck.random() < 0.3:  # that line alone
        lines, about = {}, []
    lines[names(kind, layer=layer)] = codec
    return Recipe(lines, "; ".join([*about, f"layer {layer}'s {kind}: {label(codec)}"]))


def label(codec):
    if type(codec) is Rounding and codec.group == 32:
        return codec.setting
    return codec.label if codec else "original"


def varied():
    """The first drawn in each range of predicted KL. Nothing is measured to choose them."""
    luck, edges = random.Random(0), np.geomspace(0.006, 0.45, 6)
    ranges = [{} for _ in edges[1:]]
    for tried in count():
        if tried > 1000 or all(len(found) == arguments.each for found in ranges):
            return [recipe for found in ranges for recipe in found.values()]
        recipe = drawn(luck)
        place = edges.searchsorted(weights.predict(model, recipe, calibration).kl) - 1
        if 0 <= place < len(ranges) and len(ranges[place]) < arguments.each:
            ranges[place][recipe.name] = recipe


def row(recipe, group):
    codecs = recipe.codecs(model)
    key = hashlib.sha256(repr((codecs, arguments.windows)).encode()).hexdigest()
    if key not in known:
        result = bench.apply(codecs, recipe.name)
        scores = {f"kl_{key}": s.score(result.model)["kl"] for key, s in scorers.items()}
        known[key] = {"bytes": result.model_bytes, **scores}
        scored.write_text(json.dumps(known))
    found, scores = weights.predict(model, recipe, calibration), known[key]
    assert found.nbytes == scores["bytes"]
    kl = np.mean([scores[f"kl_{name}"] for name in NAMES])
    print(f"{time.process_time():5.0f} s  {found.kl:.4f}  {kl:.4f}  {recipe.name}", flush=True)
    return {
        "group": group,
        "recipe": recipe.name,
        "predicted_kl": found.kl,
        "routing_kl": found.table["routing_kl"].sum(),
        "kl": kl,
        **scores,
    }


usual = {"attention 4 bits, feed-forward 3": {attention: Rounding(4), feed_forward: Rounding(3)}}
usual["all blocks by GPTQ, 4 bits"] = {blocks: Gptq(4)}
recipes = [*(Recipe(lines, title) for title, lines in usual.items()), *varied()]
rows = [row(recipe, "varied") for recipe in recipes]

bits = [Rounding(each) for each in range(2, 9)]
for scope, chosen in (("all matrices", blocks + tokens), ("blocks", blocks)):
    uniform = Recipe({chosen: Rounding(4)}, f"{scope}: uniform")
    size = weights.predict(model, uniform, calibration).nbytes
    rows.append(row(uniform, "uniform"))
    menus = {"rounding": bits, "GPTQ too": [*bits, *map(Gptq, (3, 4, 5, 6))]}
    for title, menu in list(menus.items())[: 1 + (scope == "blocks")]:
        best = weights.allocate(model, menu, calibration, size=size, select=chosen)
        rows.append(row(Recipe(best, f"{scope}: allocated from {title}"), "allocated"))
table = pd.DataFrame(rows)
save(
    table.assign(protocol="; ".join(str(s.protocols[0]) for s in scorers.values())),
    f"recipes-{name}",
)

# A recipe that names every matrix, against the changed model's half of a default evaluation.
default = Scorer.on(model, models.default_texts(), None, 4)
speed = race(
    lambda: weights.predict(model, best, calibration),
    lambda: default.score(model),
    rounds=1,
    clock=time.process_time,
)
summary = []
for text in ("kl", "kl_wiki"):
    inside = table[(table["group"] != "allocated") & table[text].between(0.005, 0.5)]
    ratios = inside["predicted_kl"] / inside[text]
    summary.append(
        {
            "against": text,
            "recipes": len(inside),
            "within_1.5": int(ratios.between(1 / 1.5, 1.5).sum()),
            "spearman": inside["predicted_kl"].rank().corr(inside[text].rank()),
            **{f"ratio_{how}": ratios.agg(how) for how in ("min", "median", "max")},
            "predict_s": speed["ours_s"],
            "evaluate_s": speed["peer_s"],
        }
    )
save(pd.DataFrame(summary), f"recipes-{name}-summary")
