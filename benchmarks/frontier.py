"""KL against bytes for a whole model as .wbk; on GPT-2, beside every rival.

Calibrates on 32 windows of wiki.valid.raw. Scores 8 of wiki.test.raw and 4 of Python source.
For GPT-2, llama-imatrix and llama-quantize must be on PATH.
"""

import argparse
import math
import tempfile
from pathlib import Path

import llama_quants
import pandas as pd
import torch
from record import save
from scoring import LowRankWithin, Scorer

from workbench import models, weights
from workbench.models.texts import as_texts
from workbench.models.windows import cut_windows
from workbench.weights import wbk

GPT2 = "openai-community/gpt2"
QUANTS = ("IQ2_M", "IQ3_S", "IQ4_XS", "Q4_K_M")


def note(scope: str, method: str, setting: str, nbytes: int, changed: models.Model) -> None:
    blocks = sum(math.prod(model.matrices[name].shape) for name in model.select())
    bits = 8 * nbytes / (blocks if scope == "blocks" else model.parameters)
    head = {"scope": scope, "method": method, "setting": setting, "bytes": nbytes}
    rows.extend(head | {"bits_per_weight": bits} | row for row in scorer(changed))
    print(pd.DataFrame(rows[-2:]).iloc[:, :7].to_string(header=False), flush=True)


def ours_on_blocks(label: str, budget: int) -> None:
    names, shelf = encoder.checkpoint.select(), encoder.job.shelf
    fitted = encoder.fit(
        names, budget, lambda coded: sum(c.listing.sizes[0] for c in coded.values())
    )
    coded = {name: shelf.read(each.key) for name, each in fitted.items()}
    decode = weights.EntropyCoded().decode
    decoded = {name: decode(coded[name], model.find(name).shape) for name in names}
    nbytes = sum(map(len, coded.values()))
    note("blocks", ".wbk", f"bytes of {label}", nbytes, model.with_matrices(decoded))


def llama_imatrix() -> None:
    llama_quants.write_gpt2(model, GPT2, source)
    windows = cut_windows(model, *as_texts(calibration, "calibration"), 512, 32)
    text = "".join(model.tokenizer.decode(window.tokens) for window in windows)
    llama_quants.imatrix(source, text, importance, threads)


def llama_cpp() -> None:
    for kind in QUANTS:
        for q8 in (False, True):
            file = models.open_checkpoint(
                llama_quants.quantize(source, importance, kind, q8, threads)
            )
            decoded = {name: file.matrix(llama_quants.gguf_name(name)) for name in model.matrices}
            # Tensors only: the GGUF's own tokenizer, 1.8 MB, is not held against it.
            method = "llama.cpp" + ", Q8_0 embedding" * q8
            note("whole", method, kind, file.nbytes, model.with_matrices(decoded))
        nbytes = sum(file.matrices[name].nbytes for name in file.select())
        blocks = model.with_matrices({name: decoded[name] for name in model.select()})
        note("blocks", "llama.cpp", kind, nbytes, blocks)
        ours_on_blocks(kind, nbytes)


def other_families() -> None:
    inputs = weights.calibrate(model, text=calibration, windows=32)
    for codec in [
        *(LowRankWithin(bits, 4, whiten) for whiten in (False, True) for bits in (3, 5)),
        *(kind(bits, 64) for kind in (weights.Rounding, weights.Gptq) for bits in (3, 4, 5)),
    ]:
        result = weights.what_if(model, codec, calibration=inputs)
        note("blocks", codec.method, codec.setting, result.nbytes, result.model)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder of WikiText-2")
parser.add_argument("--model", default=GPT2)
parser.add_argument("--bits", type=float, nargs="+", default=[3.5, 2, 2.5, 3, 4.5])
arguments = parser.parse_args()
calibration, threads, rows = arguments.wikitext / "wiki.valid.raw", torch.get_num_threads(), []
label = arguments.model.rpartition("/")[2].lower()

with tempfile.TemporaryDirectory() as folder:
    scratch, checkpoint = Path(folder), models.open_checkpoint(arguments.model)
    source, importance = scratch / "gpt2.gguf", scratch / "imatrix.gguf"
    encoder, model = wbk.Encoder(checkpoint, calibration=calibration), models.load_model(checkpoint)
    scorer = Scorer(model, arguments.wikitext)
    for bits in arguments.bits:
        file = encoder.write(scratch / "model.wbk", bits=bits)
        note("whole", ".wbk", f"{bits:g} bits", file.nbytes, models.load_model(file))
    if arguments.model == GPT2:
        file = encoder.write(file.path, size=60_000_000)
        note("whole", ".wbk", "60 MB", file.nbytes, models.load_model(file))
        llama_imatrix()
        llama_cpp()
        other_families()
save(pd.DataFrame(rows), f"frontier-{label}")
