"""Our GGUF and .wbk files beside llama-quantize's, judged by llama-perplexity.

Both sides calibrate on the default texts, and run on one thread. Finished steps are kept in the
cache folder, so a stopped run goes on where it was. Its rows join the stored table. A file's
`seconds` leave out the calibration, and the work that it shares with an earlier file of ours.
llama.cpp must be on PATH.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from record import add, save
from scoring import mgsm, python_source

from workbench import Study, convert, models, weights
from workbench.models.load import load_paged
from workbench.weights.calibration.windows import default_tokens, draw

WINDOW, MEMORY = 512, "4GB"


def cpu_seconds() -> float:
    """Of this process and its children: unlike the clock, other work hardly moves it."""
    return sum(os.times()[:4])


def once(step: str, work, *inputs) -> dict:
    """What `work` returned and the seconds it took, from the cache if it has run before."""
    record = folder / f"{step}.json"
    if not record.exists():
        started = cpu_seconds()
        found = work(*inputs) or {}
        record.write_text(json.dumps(found | {"seconds": cpu_seconds() - started}))
        print(step, record.read_text()[:200], flush=True)
    return json.loads(record.read_text())


def llama(tool: str, *options: object) -> str:
    command = [f"llama-{tool}", *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def reading(model: Path, text: Path) -> tuple[object, ...]:
    return "-m", model, "-f", text, "-c", WINDOW, "-b", WINDOW, "-t", 1, "--no-escape"


@cache
def study() -> Study:
    calibration = weights.Calibration.load(folder / "calibration.safetensors")
    return Study(arguments.model, folder / "study", calibration, memory=MEMORY)


def peak() -> dict:
    return {"peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}


def calibrate() -> dict:
    """It is saved, so that it outlasts a change to the encoder."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        calibration = Study(arguments.model, scratch, memory=MEMORY).calibration
        calibration.save(folder / "calibration.safetensors")
    return peak()


def prepare() -> None:
    """The unquantized file, the texts to score, and the very windows that we calibrated on."""
    if not original.exists():
        convert.to_gguf(arguments.model, original, "f32")
    model = load_paged(models.open_checkpoint(arguments.model), torch.device("cpu"))
    sample = draw(model, models.default_texts("calibration"), WINDOW, default_tokens(model))
    wiki = (arguments.wikitext / "wiki.test.raw").read_text(encoding="utf-8")
    contents = {
        "calibration": "".join(model.tokenizer.decode(ids) for _, ids in sample.windows),
        "wiki": wiki[: 10 * WINDOW * arguments.chunks],
        "code": python_source().content,
        **{code: mgsm(arguments.mgsm, code).content for code in languages},
    }
    for name, content in contents.items():
        (folder / f"{name}.txt").write_text(content, encoding="utf-8")


def imatrix() -> None:
    options = "-o", folder / "imatrix.gguf", "--no-ppl", "--parse-special"
    llama("imatrix", *reading(original, folder / "calibration.txt"), *options)


def perplexity(model: Path, text: str) -> dict | None:
    base = "--chunks", arguments.chunks, "--kl-divergence-base", folder / f"{text}.logits"
    if model == original:
        llama("perplexity", *reading(model, folder / f"{text}.txt"), *base)
        return None
    # llama.cpp may drop its last lines as it exits, so we read the last chunk's running means.
    output = llama("perplexity", *reading(model, folder / f"{text}.txt"), *base, "--kl-divergence")
    row = re.search(rf"^ +{arguments.chunks} .*%$", output, re.M)[0].replace("±", "").split()
    return {"kl": float(row[5]), "kl_se": float(row[6]), "top1_agreement": float(row[10]) / 100}


def on_chat(model: Path, text: str) -> dict:
    """Our own scorer, since llama-perplexity reads a template's special tokens as plain text."""
    chat = models.default_texts()[2]
    scores = models.evaluate(model, arguments.model, text=chat, windows=4, prompts=()).scores
    return scores.loc[0, ["kl", "kl_se", "top1_agreement"]].to_dict()


def rival(setting: str, path: Path) -> dict:
    kind, _, embedding = setting.partition("+")
    options = ("--token-embedding-type", embedding.lower()) if embedding else ()
    llama("quantize", "--imatrix", folder / "imatrix.gguf", *options, original, path, kind, 1)
    return {"bytes": path.stat().st_size}


def ours(size: int, path: Path) -> dict:
    return {"bytes": study().write(path, size=size, score=False).nbytes} | peak()


def like(setting: str, path: Path) -> dict:
    """Our values in the rival's types."""
    other = folder / f"llama-quantize-{setting}.gguf"
    return {"bytes": study().write(path, like=other, score=False).nbytes}


def wbk(bits: float, path: Path) -> dict:
    """Decoded into an unquantized GGUF, so that it meets the same judge."""
    if not (stored := path.with_suffix(".wbk")).exists():
        study().write(stored, bits=bits)
    convert.to_gguf(stored, path, "f16")
    return {"bytes": stored.stat().st_size}


def speed(path: Path) -> dict:
    """llama-bench's tokens a second, at their best of several short runs, on an idle machine."""
    options = "-p", 32, "-n", 4, "-t", 1, "-r", 4, "--no-warmup", "-o", "json"
    # Mapped, two files of the same types can differ by 7 %.
    prompt, written = json.loads(llama("bench", "-m", path, "--mmap", 0, *options))
    return {
        "prompt_tokens_s": max(prompt["samples_ts"]),
        "written_tokens_s": max(written["samples_ts"]),
    }


def race() -> pd.DataFrame:
    """The files take turns, and each keeps its best round."""
    rounds = [
        {"setting": setting, "method": method} | speed(folder / f"{method}-{setting}.gguf")
        for setting in arguments.bench
        for _ in range(arguments.rounds)
        for method in ("llama-quantize", "workbench")
    ]
    return pd.DataFrame(rounds).groupby(["setting", "method"], sort=False).max().reset_index()


def measure(method: str, setting: str, make, wanted: object, calibrating: dict) -> int:
    path = folder / f"{method.strip('.')}-{setting}.gguf"
    made = once(path.stem, make, wanted, path)
    for text in ("wiki", "code", *languages, *["chat"] * (setting in arguments.chat)):
        if text != "chat":
            once(f"base-{text}", perplexity, original, text)
        scores = once(f"{path.stem}-{text}", on_chat if text == "chat" else perplexity, path, text)
        head = {"method": method, "setting": setting, "text": text, "bytes": made["bytes"]}
        chunks = 4 if text == "chat" else arguments.chunks
        cost = {"seconds": made["seconds"], "calibrating_seconds": calibrating["seconds"]}
        if "peak_mb" in made:
            cost["peak_mb"] = max(made["peak_mb"], calibrating["peak_mb"])
        rows.append(head | scores | {"chunks": chunks} | cost)
    return made["bytes"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder of WikiText-2")
parser.add_argument("cache", type=Path, help="a folder with room for 20 bytes a weight")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, scored in each text")
parser.add_argument(
    "--rivals",
    nargs="*",
    default=["IQ3_S", "IQ4_XS", "Q4_K_M"],
    help="llama-quantize's types; IQ4_XS+Q5_0 also sets the embedding's",
)
parser.add_argument("--like", nargs="*", default=[], help="rivals whose types get our values too")
parser.add_argument("--wbk", type=float, nargs="*", default=[], help="bits per weight")
parser.add_argument("--bench", nargs="*", default=[], help="rivals to race in llama-bench")
parser.add_argument("--rounds", type=int, default=4, help="of that race")
parser.add_argument("--chat", nargs="*", default=[], help="rivals to meet on the default chats")
parser.add_argument("--mgsm", type=Path, help="its folder, to score German and Chinese")
parser.add_argument("--rivals-only", action="store_true", help="choose no types of our own")
arguments = parser.parse_args()
languages = ("de", "zh") if arguments.mgsm else ()
torch.set_num_threads(1)
label = arguments.model.rpartition("/")[2].lower()
folder, rows = arguments.cache / label, []
folder.mkdir(parents=True, exist_ok=True)
original = folder / "original.gguf"

is_ours = arguments.like or not arguments.rivals_only
calibrated = once("calibrate", calibrate) if is_ours else {}
once("prepare", prepare)
for setting in arguments.rivals:
    size = measure("llama-quantize", setting, rival, setting, once("imatrix", imatrix))
    if setting in arguments.like:
        measure("like", setting, like, setting, calibrated)
    if not arguments.rivals_only:
        measure("workbench", setting, ours, size, calibrated)
for bits in arguments.wbk:
    measure(".wbk", f"{bits:g}", wbk, bits, calibrated)
if is_ours:
    add(pd.DataFrame(rows), f"gguf-{label}", ["method", "setting", "text"])
if arguments.bench:
    save(race(), f"gguf-tokens-{label}")
