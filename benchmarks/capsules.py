"""Capsule sizes and times on real tokenizers, beside stock compressors and the original scheme."""

import argparse
import gzip
import json
import lzma
import multiprocessing
import random
import resource
import time
import warnings
from collections.abc import Callable

import brotli
import pandas as pd
import pyppmd
import zstandard
from record import save

from workbench import InputError, tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TOKENIZERS = [
    "openai-community/gpt2",
    SMOLLM2,
    "FacebookAI/roberta-base",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai/whisper-tiny",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
PEERS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.compress,
    "xz": lambda data: lzma.compress(data, preset=9 | lzma.PRESET_EXTREME),
    "zstd": zstandard.ZstdCompressor(22).compress,
    "brotli": brotli.compress,
    "ppmd": lambda data: pyppmd.compress(data, max_order=6, mem_size=256 << 20),
}


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def compare(name: str) -> dict[str, object]:
    files = tokenizer.read_files(name)
    capsule, pack_s = timed(tokenizer.pack, files)
    unpacked, unpack_s = timed(tokenizer.unpack, capsule)
    assert unpacked == files
    _, xz_s = timed(PEERS["xz"], b"".join(files.values()))
    try:
        with warnings.catch_warnings(action="ignore"):
            original = len(tokenizer.pack(files, legacy=True).data)
    except InputError:
        original = None
    # The peers get tokenizer.json alone, which favours them.
    peers = {peer: len(compress(files["tokenizer.json"])) for peer, compress in PEERS.items()}
    sizes = {"files": files.nbytes, **peers, "original": original, "capsule": len(capsule.data)}
    ratios = {"pack_over_xz_time": pack_s / xz_s, "unpack_over_xz_time": unpack_s / xz_s}
    return {"tokenizer": name, **sizes, "over_xz": len(capsule.data) / peers["xz"], **ratios}


def synthetic(size: int) -> dict[str, object]:
    """A BPE whose merges favour early tokens, as real ones do."""
    rng, tokens, merges = random.Random(0), [chr(code) for code in range(256, 512)], []
    ids = {token: number for number, token in enumerate(tokens)}
    while len(tokens) < size:
        left, right = (tokens[int(len(tokens) ** rng.random() ** 0.5) - 1] for _ in range(2))
        if len(left + right) <= 16 and ids.setdefault(left + right, len(tokens)) == len(tokens):
            tokens.append(left + right)
            merges.append([left, right])
    text = json.dumps({"model": {"vocab": ids, "merges": merges}}, ensure_ascii=False)
    _, seconds = timed(tokenizer.pack, {"tokenizer.json": text.encode()})
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "tokens": size,
        "pack_us_per_token": 1e6 * seconds / size,
        "peak_kb_per_token": peak_kb / size,
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with multiprocessing.Pool(1, maxtasksperchild=1) as fresh:
        save(pd.DataFrame(fresh.map(synthetic, [50_000, 150_000, 500_000], 1)), "capsule-scaling")
    delta = tokenizer.pack(f"{SMOLLM2}-Instruct", base=SMOLLM2)
    rows = [*map(compare, TOKENIZERS)]
    label = f"{SMOLLM2}-Instruct, against its base"
    rows.append({"tokenizer": label, "files": delta.source_bytes, "capsule": len(delta.data)})
    save(pd.DataFrame(rows).convert_dtypes(), "capsules")
