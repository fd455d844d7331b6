"""What healing recovers on the bundled model, beside spending its bytes on finer rounding."""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from record import save

from workbench import models, weights
from workbench.weights import genesis, wbk


def note(start: str, step: str, path: Path) -> int:
    whole = path
    if path.suffix == ".genesis":
        whole = genesis.restore(path, path.with_suffix(""), base=source).folder
    result = models.evaluate(whole, original, text=models.default_texts()[:2], prompts=())
    head = {"start": start, "step": step, "bytes": path.stat().st_size}
    for score, protocol in zip(result.scores.to_dict("records"), result.protocols, strict=True):
        kept = {key: score[key] for key in ("text", "kl", "perplexity", "reference_perplexity")}
        rows.append(head | kept | {"protocol": str(protocol)})
    return head["bytes"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=models.sample_model())
source, rows = parser.parse_args().model, []
original, encoder = models.load_model(source), wbk.Encoder(source)
with tempfile.TemporaryDirectory() as scratch:
    for start in (".wbk, 2 bits", ".wbk, 3 bits", ".genesis, 4.5 bits"):
        suffix, bits = start.partition(",")[0], float(start.split()[1])
        before, after = Path(scratch, f"before{suffix}"), Path(scratch, f"after{suffix}")
        if suffix == ".wbk":
            encoder.write(before, bits=bits)
        else:
            genesis.compress(source, before, bits=bits, select=original.select())
        note(start, "as compressed", before)
        weights.heal(before, after, teacher=source)
        size = note(start, "healed by distillation", after)
        if start == ".wbk, 2 bits":
            weights.heal(before, after, text=models.default_texts("calibration"))
            note(start, "healed on plain text", after)
        if suffix == ".wbk":
            note(start, "finer rounding instead", encoder.write(after, size=size).path)
        else:
            finer = before.with_stem("finer")
            genesis.compress(source, finer, size=size, select=original.select())
            note(start, "higher rank instead", finer)
save(pd.DataFrame(rows), "healing")
