"""A 512-token forward pass on our graph, beside transformers: CPU seconds on one thread."""

import argparse
import time

import pandas as pd
import torch
from record import race, save
from transformers import AutoModelForCausalLM

from workbench import models, step35

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUTING = ("ffn_moe_logits", "ffn_moe_probs*", "ffn_moe_topk", "ffn_moe_weights*")


def tokens_for(graph: step35.Step35) -> torch.Tensor:
    return models.load_model(graph).tokenize(models.default_texts()[0].content)[None, :512]


def tracing(label: str, graph: step35.Step35, *keep: str, rounds: int) -> dict[str, object]:
    tokens = tokens_for(graph)
    runs = (lambda: graph(tokens, trace=step35.Trace(*keep))), lambda: graph(tokens)
    times = race(*runs, rounds, time.process_time)
    return {"task": f"{label}: traced, over untraced", "target": 1.1} | times


def compare(name: str) -> list[dict[str, object]]:
    graph, label = step35.load(name), name.partition("/")[2]
    theirs, tokens = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        tokens_for(graph),
    )
    gap = float((graph(tokens) - theirs(tokens).logits).abs().max())
    runs = (lambda: graph(tokens)), lambda: theirs(tokens, use_cache=False)
    times = race(*runs, 5, time.process_time)
    row = {"task": f"{label}: over transformers", "target": 1.25, **times, "largest_logit_gap": gap}
    return [row, tracing(label, graph, *ROUTING, rounds=3)] if name == GRANITE else [row]


argparse.ArgumentParser(description=__doc__).parse_args()
torch.set_num_threads(1)
with torch.no_grad():
    bundled = tracing("bundled", step35.load(), "attn_gate_sigmoid", *ROUTING, rounds=31)
    save(pd.DataFrame([*compare(SMOLLM2), *compare(GRANITE), bundled]), "graph-speed")
