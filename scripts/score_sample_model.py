"""Score the bundled model on its held-out documents: python scripts/score_sample_model.py"""

import lzma
import math

import pandas as pd
from sample_corpus import corpus

from workbench import models, step35
from workbench.core import display
from workbench.core.files import bundled

graph = step35.load()
texts = [models.Text(name, "".join(parts), "held out") for name, parts in corpus()[1].items()]
result = models.evaluate(graph, text=texts, windows=None, stride=256, prompts=())
scores = pd.DataFrame(
    {
        "text": text.name,
        "bytes": len(data := text.content.encode()),
        "bits_per_byte": math.log2(perplexity) * protocol.tokens / len(data),
        "xz_bits_per_byte": 8
        * len(lzma.compress(data, preset=9 | lzma.PRESET_EXTREME))
        / len(data),
        "protocol": str(protocol),
    }
    for text, perplexity, protocol in zip(
        texts, result.scores["perplexity"], result.protocols, strict=True
    )
)
routes = step35.survey_routes(graph, text=texts, windows=16)
passages = (models.load_model(graph).tokenize(text.content)[:512] for text in texts)
heads = pd.concat(step35.read_heads(graph, passage).table() for passage in passages)
tables = {
    "scores": scores,
    "routing": routes.table(),
    "clamps": routes.clamps,
    "gates": heads.drop(columns="head").groupby(["layer", "sliding"], as_index=False).mean(),
}
for name, table in tables.items():
    print(table.drop(columns="protocol", errors="ignore").to_string(index=False))
    display.write_csv(table, bundled("data", "results", f"sample-model-{name}.csv"))
