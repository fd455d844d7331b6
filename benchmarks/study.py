"""A study's CPU time for each measurement, over one plain transformers pass on its tokens."""

import argparse
import tempfile
import time

import pandas as pd
import torch
from record import race, save
from transformers import AutoModelForCausalLM

from workbench import Study, models
from workbench.checkpoints.names import layer_and_role
from workbench.models.scorer import Scorer
from workbench.weights import Rounding

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
arguments = parser.parse_args()
torch.set_num_threads(1)
peer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)


def plain_pass():
    with torch.no_grad():
        for window in windows:
            peer(window.tokens[None], use_cache=False)


with tempfile.TemporaryDirectory() as folder:
    study = Study(arguments.model, folder, text=models.default_texts()[0], windows=4)
    windows = Scorer.on(study.model, study.text, None, 4).windows
    layers = {name: layer_and_role(name)[0] for name in study.source.select()}
    late = tuple(name for name, layer in layers.items() if layer == max(layers.values()) - 2)
    bits, other_bits = iter((3, 5, 6)), iter((2, 7, 8))  # so that no matrix is coded already
    work = {
        "the first recipe, with the original's pass": (lambda: study.measure(Rounding(4)), 1),
        "a new recipe for all blocks": (lambda: study.measure(Rounding(next(bits))), 3),
        "the third layer from last": (lambda: study.measure({late: Rounding(next(other_bits))}), 3),
        "reopening, and a measured recipe": (lambda: Study.open(folder).measure(Rounding(4)), 3),
    }
    plain_pass()
    rows = [
        {"work": title} | race(task, plain_pass, rounds, time.process_time)
        for title, (task, rounds) in work.items()
    ]
save(pd.DataFrame(rows).assign(tokens=sum(len(window.tokens) for window in windows)), "study")
