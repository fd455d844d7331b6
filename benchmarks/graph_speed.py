"""A 512-token forward pass on our graph, beside transformers and llama.cpp (on PATH)."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import torch
from record import race, save
from transformers import AutoModelForCausalLM

from workbench import convert, models, step35

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUTING = ("ffn_moe_logits", "ffn_moe_probs*", "ffn_moe_topk", "ffn_moe_weights*")


def tokens_for(graph: step35.Step35) -> torch.Tensor:
    return models.load_model(graph).tokenize(models.default_texts()[0].content)[None, :512]


def llama_cpp_seconds(name: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        path = convert.to_gguf(name, Path(scratch, "model.gguf"), "f32").paths[0]
        options = ["-p", "512", "-n", "0", "-t", str(torch.get_num_threads()), "-o", "json"]
        (result,) = json.loads(subprocess.check_output(["llama-bench", "-m", path, *options]))
    return result["avg_ns"] / 1e9


def tracing(label: str, graph: step35.Step35, *keep: str, rounds: int) -> dict[str, object]:
    tokens = tokens_for(graph)
    times = race(lambda: graph(tokens, trace=step35.Trace(*keep)), lambda: graph(tokens), rounds)
    return {"task": f"{label}: traced, over untraced", "target": 1.1} | times


def compare(name: str) -> list[dict[str, object]]:
    graph, label = step35.load(name), name.partition("/")[2]
    theirs, tokens = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        tokens_for(graph),
    )
    gap = float((graph(tokens) - theirs(tokens).logits).abs().max())
    times = race(lambda: graph(tokens), lambda: theirs(tokens, use_cache=False), rounds=25)
    rows = [
        {"task": f"{label}: over transformers", "target": 1.0, **times, "largest_logit_gap": gap}
    ]
    if name == GRANITE:
        return [*rows, tracing(label, graph, *ROUTING, rounds=5)]
    # llama-bench computes logits for the last token only, so we do the same.
    ours = race(lambda: graph(tokens, last_only=True), lambda: None)["ours_s"]
    peer = llama_cpp_seconds(name)
    return [
        *rows,
        {"task": f"{label}: over llama.cpp", "ours_s": ours, "peer_s": peer, "ratio": ours / peer},
    ]


argparse.ArgumentParser(description=__doc__).parse_args()
with torch.no_grad():
    bundled = tracing("bundled", step35.load(), "attn_gate_sigmoid", *ROUTING, rounds=101)
    save(pd.DataFrame([*compare(SMOLLM2), *compare(GRANITE), bundled]), "graph-speed")
