"""Reading the heads of 512 tokens, beside transformers' eager pass: CPU seconds on one thread."""

import argparse
import time

import pandas as pd
import torch
from record import race, save
from transformers import AutoModelForCausalLM

from workbench import inside, models

MODELS = ("openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M")


def compare(name: str) -> dict[str, object]:
    ours = models.load_model(name)
    theirs = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    ids = ours.tokenize(models.default_texts()[0].content)[:512]
    started = time.process_time()
    heads = inside.read_heads(ours, ids).attention  # the first call also finds the trace points
    first = time.process_time() - started
    maps = theirs(ids[None], output_attentions=True).attentions
    gap = max(abs(heads[n] - each[0].numpy()).max() for n, each in enumerate(maps))
    runs = (lambda: inside.read_heads(ours, ids)), lambda: theirs(ids[None], use_cache=False)
    times = race(*runs, 5, time.process_time)
    return {"model": name, **times, "first_ratio": first / times["peer_s"], "largest_gap": gap}


argparse.ArgumentParser(description=__doc__).parse_args()
torch.set_num_threads(1)
with torch.no_grad():
    save(pd.DataFrame(map(compare, MODELS)), "heads-speed")
