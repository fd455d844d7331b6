"""Predicted against measured KL for varied recipes, and `allocate` against uniform rounding."""

import argparse
import random
import time
import warnings
from itertools import count, product
from pathlib import Path

import numpy as np
import pandas as pd
from record import save

from workbench import Study, WorkbenchWarning, models
from workbench.checkpoints.names import layer_and_role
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

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("cache", type=Path, help="holds a study of each model")
parser.add_argument("--model", help="default: the bundled model")
parser.add_argument("--each", type=int, default=6, help="recipes in each of five ranges of KL")
parser.add_argument(
    "--windows", type=int, default=1, help="of each text; twice that for one matrix"
)
arguments = parser.parse_args()
warnings.simplefilter("ignore", WorkbenchWarning)

source = arguments.model or models.sample_model()
name, wiki = Path(source).name, models.Text.read(arguments.wikitext / "wiki.test.raw")
texts = [*models.default_texts(), wiki]
study = Study(source, arguments.cache / name, text=texts, windows=arguments.windows)
model = models.open_checkpoint(source)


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


def random_recipe(luck):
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


def estimate(recipe):
    """The sum that `allocate` works with. `predict` would measure a term that leads it."""
    found = study.costs.options({name: [codec] for name, codec in recipe.codecs(model).items()})
    kl = np.array([found[name][0].kl if name in found else 0 for name in model.matrices])
    return study.costs.routing.whole(kl)


def varied():
    """The first drawn in each range of predicted KL. Nothing is measured to choose them."""
    luck, edges = random.Random(0), np.geomspace(0.006, 0.45, 6)
    ranges = [{} for _ in edges[1:]]
    for tried in count():
        if tried > 1000 or all(len(found) == arguments.each for found in ranges):
            return [recipe for found in ranges for recipe in found.values()]
        recipe = random_recipe(luck)
        place = edges.searchsorted(estimate(recipe)) - 1
        if 0 <= place < len(ranges) and len(ranges[place]) < arguments.each:
            ranges[place][recipe.name] = recipe


def row(recipe, group, **protocol):
    found, scores = study.predict(recipe), study.measure(recipe, **protocol)
    assert found.nbytes == scores.model_bytes[0]
    kls = dict(zip((*NAMES, "wiki"), scores.kl, strict=True))
    kl = np.mean([kls[name] for name in NAMES])
    print(f"{time.process_time():5.0f} s  {found.kl:.4f}  {kl:.4f}  {recipe.name}", flush=True)
    return {
        "group": group,
        "recipe": recipe.name,
        "predicted_kl": found.kl,
        "uncorrected_kl": (found.table["kl"] / found.table["correction"]).sum(),
        "routing_kl": found.table["routing_kl"].sum(),
        "kl": kl,
        "bytes": found.nbytes,
        **{f"kl_{key}": value for key, value in kls.items()},
        "protocol": "; ".join(scores.protocol),
    }


def heaviest(codec):
    """Of the twelve matrices that are predicted to suffer most, the ten that really do."""
    table = study.predict({blocks + tokens: codec}).table.nlargest(12, "kl")
    alone = [Recipe({matrix: codec}, matrix) for matrix in table["matrix"]]
    found = [row(each, f"alone, {codec.label}", windows=2 * arguments.windows) for each in alone]
    return sorted(found, key=lambda each: -each["kl"])[:10]


rows, bits = [], [Rounding(each) for each in range(2, 9)]
for scope, chosen in (("all matrices", blocks + tokens), ("blocks", blocks)):
    uniform = Recipe({chosen: Rounding(4)}, f"{scope}: uniform")
    rows.append(row(uniform, "uniform"))
    menus = {"rounding": bits, "GPTQ too": [*bits, *map(Gptq, (3, 4, 5, 6))]}
    for title, menu in list(menus.items())[: 1 + (scope == "blocks")]:
        best = study.allocate(menu, size=study.predict(uniform).nbytes, select=chosen)
        rows.append(row(Recipe(best, f"{scope}: allocated from {title}"), "allocated"))
rows += [*heaviest(Rounding(4)), *heaviest(Gptq(4))]

usual = {"attention 4 bits, feed-forward 3": {attention: Rounding(4), feed_forward: Rounding(3)}}
usual["all blocks by GPTQ, 4 bits"] = {blocks: Gptq(4)}
recipes = [*(Recipe(lines, title) for title, lines in usual.items()), *varied()]
table = pd.DataFrame(rows + [row(recipe, "varied") for recipe in recipes])
save(table, f"recipes-{name.lower()}")

summary, kinds = [], table["group"].replace({"uniform": "recipes", "varied": "recipes"})
for (kind, inside), text in product(table.groupby(kinds), ("kl", "kl_wiki")):
    ratios = inside["predicted_kl"] / inside[text]
    summary.append(
        {
            "kind": kind,
            "against": text,
            "count": len(inside),
            **{f"within_{n}": int(ratios.between(1 / n, n).sum()) for n in (1.5, 2)},
            "uncorrected_within_2": int(
                (inside["uncorrected_kl"] / inside[text]).between(0.5, 2).sum()
            ),
            "spearman": inside["predicted_kl"].rank().corr(inside[text].rank()),
            **{f"ratio_{how}": ratios.agg(how) for how in ("min", "median", "max")},
        }
    )
save(pd.DataFrame(summary), f"recipes-{name.lower()}-summary")
