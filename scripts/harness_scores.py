"""Store lm-evaluation-harness's scores for the tests' questions. Needs `pip install lm-eval`.

With a model and a JSONL file as arguments, print its scores for those instead.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import lm_eval
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer

FOLDER = Path(__file__).parent.parent / "tests" / "fixtures" / "tasks"


def scores(model, questions, delimiter=" ", **options):
    task = {"task": "local", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": str(questions)}, "output_type": "multiple_choice"}
    task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    task |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
    runner = HFLM(str(model), device="cpu", dtype="float32", **options)
    found = lm_eval.simple_evaluate(runner, tasks=[task | {"target_delimiter": delimiter}])
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    keys = ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr")
    return {key: found["results"]["local"][f"{key},none"] for key in keys} | {
        "log_likelihoods": [[round(pair[0], 5) for pair in s["filtered_resps"]] for s in samples]
    }


if len(sys.argv) > 1:
    print(json.dumps(scores(*sys.argv[1:])))
else:
    inputs = FOLDER.parent / "tiny-llama", FOLDER / "questions.jsonl"
    record = {"version": version("lm-eval"), "plain": scores(*inputs)}
    bos = AutoTokenizer.from_pretrained(inputs[0], bos_token="<|endoftext|>", add_bos_token=True)
    record |= {"bos": scores(*inputs, tokenizer=bos), "joined": scores(*inputs, "")}
    (FOLDER / "harness.json").write_text(json.dumps(record) + "\n")
