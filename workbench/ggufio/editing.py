"""Change one key. Every other key, the tensor table and the data keep their bytes.

A key gets the type that llama.cpp wants for it, since it refuses a file that has another.
"""

import inspect
import shutil
import struct
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import gguf

from workbench.core.errors import InputError, naming, no_match, warn
from workbench.core.files import StrPath, as_path, atomic_file, check_output, locked, reading
from workbench.core.progress import Bar
from workbench.ggufio import values
from workbench.ggufio.file import GgufFile, Keys, open_gguf, part_paths
from workbench.ggufio.header import DEFAULT_ALIGNMENT, MAGIC, GgufHeader, read_header
from workbench.ggufio.pretokenizers import loadable_name
from workbench.ggufio.values import VALUE_TYPES, infer_type, parse_type

MASK_KEY, DRAFT_MASK_KEY = "tokenizer.ggml.mask_token_id", "dflash.mask_token_id"
_CHUNK = 1 << 20
# A value for each kind of argument. An enum's member is also a whole number.
_SAMPLES = {"float": 1.0, "bool": True, "str": "a", "": gguf.PoolingType.MEAN}


def set_key(
    path: StrPath, key: str, value: Any, type: str | None = None, *, out: StrPath | None = None
) -> GgufFile:
    """Set or add a key, in `out` or in place.

    Its `type` is by default that which llama.cpp wants, or else the one that it has, or inferred.
    """
    file, value = open_gguf(path), values.plain(value)
    with naming(path):
        if not key:
            raise InputError("a key needs a name")
        record = values.encode_key(key, type_for(file.keys, key, value, type), value)
        if key == "general.name" and isinstance(value, str):
            name = loadable_name(value, file.keys.get("tokenizer.ggml.tokens", ()))
            if name != value and "tokenizer.ggml.tokens" in file.keys:
                raise InputError(
                    f"llama.cpp would take {value!r} for Phi-3, and fail to load it; try {name!r}"
                )
        if key == "general.alignment":
            _check_harmless(key, record == values.encode_key(key, "u32", file.parts[0].alignment))
        elif key.startswith("split."):
            _check_harmless(key, key == "split.count" and len(file.parts) == 1 and _is_one(value))
    return _edit(file, key, record, out)


def remove_key(path: StrPath, key: str, *, out: StrPath | None = None) -> GgufFile:
    file = open_gguf(path)
    if key not in file.keys:
        raise no_match(list(file.keys), key, str(path))
    with naming(path):
        if key == "general.alignment":
            _check_harmless(key, file.keys[key] == DEFAULT_ALIGNMENT)
        elif key.startswith("split."):
            _check_harmless(key, len(file.parts) == 1)
            if key == "split.tensors.count" and not _is_one(file.keys.get("split.count", 1)):
                raise InputError(f"remove split.count first: only {key} shows that it is whole")
    return _edit(file, key, b"", out)


def add_mask_token(
    path: StrPath, token_id: int | None = None, *, out: StrPath | None = None
) -> GgufFile:
    """Give llama.cpp a draft model's mask token: `token_id`, or else its dflash.mask_token_id."""
    keys = open_gguf(path).keys
    if token_id is None:
        token_id = keys.get(DRAFT_MASK_KEY, keys.get(MASK_KEY))
    size = keys.length("tokenizer.ggml.tokens") or keys.get(
        f"{keys.get('general.architecture')}.vocab_size"
    )
    with naming(path):
        if token_id is None:
            raise InputError(f"has no {DRAFT_MASK_KEY}; give the id")
        if type(token_id := values.plain(token_id)) is not int or token_id < 0:
            raise InputError(f"the mask id {token_id!r:.40} is not a token id")
        if isinstance(size, int) and token_id >= size:
            raise InputError(
                f"the mask id {token_id:,} is beyond the vocabulary of {size:,} tokens"
            )
        if keys.get(MASK_KEY, token_id) != token_id:
            raise InputError(
                f"{MASK_KEY} is already {keys.preview(MASK_KEY)}, which conflicts with {token_id}; "
                "to replace it, set that key"
            )
    written = set_key(path, MASK_KEY, token_id, "u32", out=out)
    if keys.get("tokenizer.ggml.model", "none") == "none":
        warn(
            f'{path}: the mask id has no effect: llama.cpp ignores it when the tokenizer is "none"'
        )
    return written


def _is_one(split_count: object) -> bool:
    return type(split_count) is int and split_count in (0, 1)


def _check_harmless(key: str, harmless: bool) -> None:
    if not harmless:
        raise InputError(f"{key} says where the tensors lie, so changing it would corrupt them")


def _edit(file: GgufFile, key: str, record: bytes, out: StrPath | None) -> GgufFile:
    file.check()
    targets = file.paths
    if out is not None:
        targets = part_paths(as_path(out), len(targets)) if len(targets) > 1 else [as_path(out)]
    if targets[0].resolve() != file.paths[0].resolve():
        for target in targets:
            check_output(target, *file.paths)
        return _rewrite(file, key, record, targets)
    check_output(targets[0])
    with locked(targets[0]):
        # Opened again, since another edit may have landed in the meantime.
        return _rewrite(open_gguf(targets[0]), key, record, targets[:1])


def _rewrite(file: GgufFile, key: str, record: bytes, targets: list[Path]) -> GgufFile:
    """Put `record` in the place of the key, or after the last one. A part with no target stays."""
    first, *others = file.parts
    old = first.keys.get(key)
    start, stop = (old.start, old.stop) if old else (first.table_start, first.table_start)
    count = len(first.keys) - bool(old) + bool(record)
    with reading(first.path) as reader:
        header = reader.take(first.table_stop, "the header")
    preamble = MAGIC + struct.pack("<IQQ", first.version, len(first.tensors), count)
    edited = b"".join([preamble, header[len(preamble) : start], record, header[stop:]])
    if edited == header and targets[0].resolve() == first.path.resolve():
        return file
    # The part with the keys is opened first, and so appears last.
    with ExitStack() as stack:
        written = stack.enter_context(atomic_file(targets[0]))
        written.write(edited + bytes(-len(edited) % first.alignment))
        _copy(first.path, first.data_start, written)
        _read_back(written, edited, first)
        for part, target in zip(others, targets[1:], strict=False):
            _copy(part.path, 0, stack.enter_context(atomic_file(target)))
    return open_gguf(targets[0])


def _copy(path: Path, start: int, target: BinaryIO) -> None:
    with path.open("rb") as source:
        size = path.stat().st_size - source.seek(start)
        with Bar.wrapattr(source, "read", size, desc="copying") as counted:
            shutil.copyfileobj(counted, target, _CHUNK)
    target.flush()


def _read_back(written: BinaryIO, header: bytes, original: GgufHeader) -> None:
    def layout(part: GgufHeader) -> object:
        offsets = [(t.name, t.shape, t.type, t.start - part.data_start) for t in part.tensors]
        return offsets, max(part.size - part.data_start, 0)

    path = Path(written.name)
    with reading(path) as reader:
        same_header = reader.take(len(header), "the header") == header
    if not same_header or layout(read_header(path)) != layout(original):
        raise InputError(f"{original.path}: the edited file did not read back as written")


def usual_type(keys: Keys, key: str) -> str | None:
    """Return the key's own type if llama.cpp accepts it; else the one that it wants, if known."""
    held, accepted = keys.type(key) if key in keys else None, _accepted(keys, key)
    return held if held in accepted or not accepted else accepted[0]


def type_for(keys: Keys, key: str, value: Any, given: str | None) -> str:
    accepted = _accepted(keys, key)
    if given:
        if (kind := parse_type(given)) not in accepted and accepted:
            raise InputError(f"llama.cpp needs {key} as {accepted[0]}, not {kind}")
        return kind
    kind = usual_type(keys, key) or infer_type(value)
    shaped = f"[{kind.strip('[]')}]" if isinstance(value, list) else kind.strip("[]")
    return shaped if shaped in accepted else kind


def _accepted(keys: Keys, key: str) -> list[str]:
    """List the types that llama.cpp accepts, usual one first. Numbers may come per layer."""
    general = key.replace(f"{keys.get('general.architecture')}.", "{arch}.", 1)
    if not (usual := _known_types().get(general)) or not general.startswith("{arch}"):
        return [usual] if usual else []
    if usual in ("u32", "[i32]"):
        return [usual, "u32", "[u32]", "[i32]", "[bool]"]
    return [usual, "f32", "[f32]"] if "f32" in usual else [usual]


@cache
def _known_types() -> dict[str, str]:
    """Return each key's type, by recording what `gguf`'s writer would write: it has no table."""
    known: dict[str, str] = {}

    class Recorder(gguf.GGUFWriter):
        def add_key_value(self, key: str, val: Any, vtype: Any, sub_type: Any = None) -> None:
            is_array = vtype == gguf.GGUFValueType.ARRAY
            kind = (sub_type or gguf.GGUFValueType.get_type(val[0])) if is_array else vtype
            known[key] = f"[{VALUE_TYPES[kind]}]" if is_array else VALUE_TYPES[kind]

    for name, method in inspect.getmembers(Recorder(None, "{arch}"), inspect.ismethod):
        takes = [str(p.annotation) for p in inspect.signature(method).parameters.values()]
        if name.startswith("add_") and len(takes) == 1:
            first = takes[0].split("|")[0]
            sample = next(value for kind, value in _SAMPLES.items() if kind in first)
            with suppress(Exception):  # a few want something else, and write no plain key
                method([sample] if "[" in first else sample)
    return known
