"""Opening, editing and converting GGUF files: time beside `gguf` and `cp`, and peak memory."""

import argparse
import json
import math
import random
import subprocess
import tempfile
from pathlib import Path

import gguf
import pandas as pd
import torch
from record import peak, race, save
from safetensors.torch import load_file, save_file

from workbench import ggufio, models

FIXTURE = Path(__file__).parent.parent / "tests/fixtures/glm-dsa"


def large_header(path: Path) -> Path:
    rng, writer = random.Random(0), gguf.GGUFWriter(path, "test")
    tokens = [rng.randbytes(rng.randrange(2, 7)).hex() for _ in range(155_000)]
    writer.add_token_list(tokens)
    writer.add_token_types([1] * len(tokens))
    writer.add_token_merges(
        [f"{token[:2]} {token[2:]}" for token in rng.choices(tokens, k=320_000)]
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def glm_with_experts(folder: Path, experts: int, hidden: int = 4096) -> Path:
    """The test fixture with more and wider experts, a shard for each."""
    folder.mkdir()
    config = json.loads((FIXTURE / "config.json").read_text())
    config |= {"n_routed_experts": experts, "moe_intermediate_size": hidden}
    (folder / "config.json").write_text(json.dumps(config))
    for file in FIXTURE.glob("tokenizer*"):
        (folder / file.name).write_bytes(file.read_bytes())
    rest = {k: v for k, v in load_file(FIXTURE / "model.safetensors").items() if "experts" not in k}
    shapes = {"gate": (hidden, 64), "up": (hidden, 64), "down": (64, hidden)}
    for layer in (1, 2):
        mlp = f"model.layers.{layer}.mlp"
        rest[f"{mlp}.gate.weight"] = torch.randn(experts, 64)
        rest[f"{mlp}.gate.e_score_correction_bias"] = torch.zeros(experts)
        for part in ("shared_experts", *(f"experts.{n}" for n in range(experts))):
            shard = {f"{mlp}.{part}.{k}_proj.weight": torch.randn(s) for k, s in shapes.items()}
            save_file(shard, folder / f"{layer}.{part}.safetensors")
    save_file(rest, folder / "rest.safetensors")
    return folder


def conversion(label: str, source: object, out: Path, kind: str) -> dict[str, object]:
    nbytes = models.open_checkpoint(source).nbytes
    used = peak("gguf", "convert", source, out, "--type", kind)
    largest = max(4 * math.prod(shape) for shape in ggufio.open_gguf(out).tensor_table()["shape"])
    return {
        "task": f"convert {label}",
        "input_mb": nbytes / 1e6,
        "largest_f32_mb": largest / 1e6,
    } | used


argparse.ArgumentParser(description=__doc__).parse_args()
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    header, big, copy = (
        large_header(scratch / "header.gguf"),
        scratch / "big.gguf",
        scratch / "copy",
    )
    memory = [
        conversion("the GLM-DSA fixture", FIXTURE, big, "bf16"),
        *(
            conversion(f"GLM-DSA, {n} experts", glm_with_experts(scratch / str(n), n), big, "bf16")
            for n in (16, 256)
        ),
        conversion("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M", big, "q8_0"),
        conversion("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B", big, "q8_0"),
    ]
    edit = {"task": "edit a key", "input_mb": big.stat().st_size / 1e6}
    memory.append(edit | peak("gguf", "set", big, "general.name", "edited", "-o", copy))
    copy_and_sync = [
        "sh",
        "-c",
        'cp --reflink=never "$0" "$1.new" && sync "$1.new" && mv "$1.new" "$1"',
    ]
    times = [
        {"task": "open 155,000 tokens and 320,000 merges, over GGUFReader", "target": 1 / 30}
        | race(lambda: ggufio.open_gguf(header).key_table(), lambda: gguf.GGUFReader(header), 3),
        {"task": f"edit a key of {edit['input_mb']:,.0f} MB, over cp and sync", "target": 1.3}
        | race(
            lambda: ggufio.set_key(big, "general.name", "edited", out=copy),
            lambda: subprocess.run([*copy_and_sync, big, copy], check=True),
            5,
        ),
    ]
save(pd.DataFrame(memory), "gguf-memory")
save(pd.DataFrame(times), "gguf-speed")
