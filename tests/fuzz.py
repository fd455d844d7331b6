"""Feed each parser mutated files, under caps on memory and time: python tests/fuzz.py [COUNT]

Half the mutants of a checksummed format get their checksums mended, to reach the code behind.
"""

import json
import lzma
import random
import resource
import signal
import struct
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import psutil
import torch
from builders import FIXTURES, STEP35

from workbench import InputError, ggufio, link, tokenizer
from workbench.checkpoints import wbk_layout as layout
from workbench.weights import genesis, wbk

MOST_SECONDS, SPARE_BYTES = 20, 3_000_000_000
EXTREMES = [b"\xff" * 8, bytes(8), b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x80", b"\1"]


def mutate(rng, data, reach=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([64, reach or len(data)])) or 1)
        span, kind = rng.randint(1, 16), rng.random()
        if kind < 0.4 and data:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 0.8:
            new = rng.choice([*EXTREMES, rng.randbytes(span)])
            data[at : at + len(new)] = new
        elif kind < 0.95:
            data[at : at + span] = rng.choice([b"", data[at : at + span] * 2])
        else:
            del data[at:]
    return bytes(data)


def fuzz_genesis(rng, path):
    data = (FIXTURES / "genesis/residual.genesis").read_bytes()
    while True:
        path.write_bytes(mutate(rng, data))
        yield lambda: list(map((file := genesis.read(path)).tensor, file.entries)), None


def fuzz_gguf(rng, path):
    data = (STEP35 / "q8-mixed.gguf").read_bytes()
    header = ggufio.open_gguf(STEP35 / "q8-mixed.gguf").tensor_table()["start"].min()
    while True:
        path.write_bytes(mutate(rng, data, header))
        yield lambda: ((file := ggufio.open_gguf(path)).to_json(), repr(file), file.check()), None


def fuzz_capsules(rng, path):
    paths = sorted((FIXTURES / "capsule-v1").glob("[!d]*.capsule"))
    cases = [(data := p.read_bytes(), tokenizer.unpack(data)) for p in paths]
    while True:
        data, files = rng.choice(cases)
        body = mutate(rng, data[:-4])
        path.write_bytes(body + rng.choice([data[-4:], zlib.crc32(body).to_bytes(4)]))
        yield lambda: tokenizer.unpack(path), files


def fuzz_original_capsules(rng, path):
    data = (FIXTURES / "capsule/tokenizer.capsule").read_bytes()
    files, inflated = tokenizer.unpack(data), zlib.decompress(data)
    while True:
        mended = rng.random() < 0.5
        path.write_bytes(zlib.compress(mutate(rng, inflated)) if mended else mutate(rng, data))
        yield lambda: tokenizer.unpack(path), None if mended else files


def fuzz_packets(rng, path):
    payload = rng.randbytes(600)
    transfers = [list(link.split(payload, code=c, packet_size=51, parity=2)) for c in ("xor", "rs")]
    while True:
        packets = list(rng.choice(transfers))
        for number in rng.sample(range(len(packets)), rng.randint(1, 3)):
            body = mutate(rng, packets[number][:-3])
            ends = [packets[number][-3:], zlib.crc32(body).to_bytes(4)[1:]]
            packets[number] = (body + rng.choice(ends)).ljust(51)[:51]
        data = b"\0WBP\1" + struct.pack(">H", 51) + b"".join(packets)
        path.write_bytes(rng.choice([data, mutate(rng, data)]))
        yield lambda: link.receive(path), payload


def fuzz_wbk(rng, path):
    def whole():
        file = wbk.read(path)
        tensors = {name: file.tensor(name).flatten().tolist() for name in file.tensors}
        return tensors, file.config, file.manifest.tokenizer

    path.write_bytes(data := (FIXTURES / "wbk-v2/model.wbk").read_bytes())
    right, file = whole(), wbk.read(path)
    contents, pieces = file.manifest, file.pieces()
    _, _, manifest, capsule, *parts = layout.assemble(contents, pieces)
    text, weights = lzma.decompress(manifest, **layout._LZMA), b"".join(parts)
    while True:
        kind = rng.random()
        if kind < 0.5:
            path.write_bytes(mutate(rng, data))
        elif kind < 0.75:
            first, *rest = pieces[name := rng.choice(list(pieces))]
            changed = layout.Piece((mutate(rng, first.parts[0]), *first.parts[1:]), first.ranks)
            path.write_bytes(b"".join(layout.assemble(contents, pieces | {name: [changed, *rest]})))
        else:
            changed = json.dumps(mutate_json(rng, json.loads(text))).encode()
            packed = lzma.compress(changed, **layout._LZMA)
            header = layout._header("2", packed, len(capsule), len(weights))
            path.write_bytes(struct.pack("<Q", len(header)) + header + packed + capsule + weights)
        yield whole, right if kind < 0.5 else None


def mutate_json(rng, value):
    if isinstance(value, list | dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_json(rng, value[key])
        return value
    return rng.choice([None, -1, 0, 1, 7, 2**31, 2**70, 1.5, "", "I8", "exact", [], {}, [[]], True])


def fuzz(mutants, count, path):
    """How many were refused. Anything but a refusal or the right result is raised."""
    refused = 0
    for _, (parse, right) in zip(range(count), mutants(random.Random(0), path), strict=False):
        signal.alarm(MOST_SECONDS)
        try:
            result = parse()
        except InputError:
            refused += 1
        else:
            assert right is None or result == right, "a wrong result was accepted"
    signal.alarm(0)
    return refused


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    torch.set_num_threads(1)
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    warnings.simplefilter("ignore")
    formats = {k[5:]: function for k, function in list(globals().items()) if k[:5] == "fuzz_"}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[2:] or formats:
            refused = fuzz(formats[name], count, Path(scratch, "mutant"))
            print(f"{name}: {refused} of {count} refused", flush=True)
