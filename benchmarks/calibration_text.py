"""How the text and the number of tokens that a method is calibrated on change a whole model's KL.

Each combination is scored on WikiText-2, Python source and MGSM, and joins the stored table.
"""

import argparse
import tempfile
import time
from itertools import product
from pathlib import Path

import pandas as pd
from record import add
from scoring import Scorer, mgsm, python_source, wiki

from workbench import convert, models, weights

TEXTS = {
    "default": lambda: None,
    "Python": lambda: python_source("difflib", "configparser", "tarfile"),
    "WikiText": lambda: wiki(arguments.wikitext, "valid"),
    "short WikiText": lambda: models.Text("wiki", wiki(arguments.wikitext, "valid").content[:9500]),
}


def changed(method: str, scratch: str, **options: object) -> tuple[models.Model, int]:
    """The model after `method`, and how many tokens it was calibrated on."""
    if method == "rounding":
        return weights.what_if(model, weights.Rounding(4)).model, 0
    is_file = method != "GPTQ"
    found = weights.calibrate(model, "*" if is_file else None, sensitivity=is_file, **options)
    tokens = max(stats.tokens for stats in found.inputs.values())
    if not is_file:
        return weights.what_if(model, weights.Gptq(4), calibration=found).model, tokens
    path = Path(scratch, f"model{method}")
    if method == ".wbk":
        weights.wbk.compress(arguments.model, path, bits=3.5, calibration=found)
    else:
        convert.compress(arguments.model, path, bits=5.35, calibration=found, score=False)
    return models.load_model(path), tokens


parser = argparse.ArgumentParser(description=__doc__)
option = parser.add_argument
option("wikitext", type=Path, help="the folder of WikiText-2")
option("mgsm", type=Path, help="the folder of MGSM")
option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
option("--method", nargs="+", default=["GPTQ"], choices=["rounding", "GPTQ", ".wbk", ".gguf"])
option("--text", nargs="+", default=["default"], choices=TEXTS)
option("--tokens", nargs="+", type=int, default=[None])
option("--blend", nargs="+", type=float, default=[0.0])
option("--languages", nargs="*", default=["de", "ru", "zh"])
arguments = parser.parse_args()
model = models.load_model(arguments.model)
languages = [mgsm(arguments.mgsm, language) for language in arguments.languages]
scorer = Scorer(model, arguments.wikitext, languages)
runs = product(arguments.method, arguments.text, arguments.tokens, arguments.blend)
for method, text, tokens, blend in dict.fromkeys(
    (run[0], "none", None, 0.0) if run[0] == "rounding" else run for run in runs
):
    started = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        options = {"text": TEXTS.get(text, list)(), "tokens": tokens, "blend": blend}
        result, read = changed(method, scratch, **options)
        head = {"model": model.name.rpartition("/")[2], "method": method, "calibration": text}
        head |= {"tokens": read, "blend": blend}
        table = pd.DataFrame(head | row for row in scorer(result))
    table = table.drop(columns=["uniform_kl", "protocol", "top1_agreement"])
    add(table, "calibration-text", [*head, "text"])
    print(f"{time.process_time() - started:.0f} s", flush=True)
