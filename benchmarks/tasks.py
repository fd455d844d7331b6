"""A file's accuracy beside its original's, or the time of `evaluate_task` beside a plain loop's.

The plain loop makes one forward pass for each choice, on a model that is in memory already. Our
time includes loading. Both are CPU seconds on one thread.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from record import save

from workbench import models

PARTS = 12


def plain_loop(model: models.Model, questions: pd.DataFrame) -> list[float]:
    scores, start = [], model.start_tokens
    for query, choices in zip(questions["query"], questions["choices"], strict=True):
        prefix = torch.cat([start, model.tokenize(query)])
        for choice in choices:
            tokens = torch.cat([start, model.tokenize(f"{query} {choice}")])
            logits = model.logits(tokens[:-1])[len(prefix) - 1 :]
            scores.append(
                logits.log_softmax(-1).gather(1, tokens[len(prefix) :, None]).sum().item()
            )
    return scores


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", type=Path, help="ARC-Easy as JSONL, with query, choices and gold")
parser.add_argument("file", type=Path, nargs="?", help="a compressed file; with none, time the two")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--parts", type=int, default=PARTS, help="of the 12 that the plain loop runs")
arguments = parser.parse_args()
torch.set_num_threads(1)

started = time.process_time()
original = models.evaluate_task(arguments.model, arguments.task)
ours_s, questions = time.process_time() - started, original.per_question
print(original, f"{ours_s:.1f} s", sep="\n", flush=True)

if arguments.file:
    compressed = models.evaluate_task(arguments.file, arguments.task)
    print(compressed, compressed.verdict(original), sep="\n")
    table = compressed.minus(original).rename(columns={"first": "file", "second": "original"})
    for column, result in {"file_se": compressed, "original_se": original}.items():
        table[column] = [result.scores.loc[0, f"{score}_se"] for score in table["score"]]
    table = table.assign(bytes=arguments.file.stat().st_size, questions=len(questions))
    save(table, "tasks")
else:
    model, plain_s, gap = models.load_model(arguments.model), 0.0, 0.0
    for number in range(arguments.parts):
        part, started = questions[number::PARTS], time.process_time()
        plain = plain_loop(model, part)
        plain_s += time.process_time() - started
        gap = max(gap, np.abs(np.concatenate([*part["log_likelihoods"]]) - plain).max())
        print(
            f"plain loop, {number + 1} of {PARTS} parts: {plain_s:.1f} s, gap {gap:.2g}", flush=True
        )
    plain_s *= PARTS / arguments.parts
    row = {
        "parts": arguments.parts,
        "questions": len(questions),
        "ours_s": ours_s,
        "plain_s": plain_s,
        "largest_gap": gap,
    }
    save(pd.DataFrame([row | {"ratio": ours_s / plain_s}]), "task-speed")
