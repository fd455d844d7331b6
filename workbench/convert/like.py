"""Each tensor's type in another GGUF file of the same model. Only its header is read."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from workbench.coding.ggml import FORMATS
from workbench.convert.converting import GgufContents
from workbench.core.errors import InputError, listed, warn
from workbench.core.files import StrPath
from workbench.core.hub import fetch_starts, hub_name
from workbench.ggufio.file import open_gguf
from workbench.ggufio.header import StoredTensor, read_header

_WRITABLE = (*FORMATS, "MXFP4", "F16", "BF16", "F32")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_JOINED = {  # by some of llama.cpp's converters
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps"),
    **dict.fromkeys(("attn_qkv", "attn_gate"), "attn_qkv_gate"),
    **dict.fromkeys(("ssm_beta", "ssm_alpha"), "ssm_beta_alpha"),
}


def types_like(other: StrPath, contents: GgufContents) -> dict[str, str]:
    """Return the `other` file's type for each tensor that need not be F32."""
    theirs, plain = dict(_tensors_of(other)), contents.plain_types("f16")
    if _HEAD in theirs and _HEAD not in plain and _EMBEDDING in theirs:
        warn(f"{other}: stores the tied embedding twice; ours holds it once, in the head's type")
        theirs[_EMBEDDING] = theirs.pop(_HEAD)
    types = {}
    for name in (name for name, kind in plain.items() if kind != "F32"):
        if not (found := next((theirs[n] for n in _names(name) if n in theirs), None)):
            raise InputError(f"{other}: has no {name}, so it is not a GGUF of this model")
        shape = contents.tensors[name].shape
        # Converters pad the vocabulary differently.
        has_other_rows = name not in theirs or name.startswith(("token_embd", "output.", "per_"))
        if found.shape[-1] != shape[-1] or not (found.shape == shape or has_other_rows):
            raise InputError(
                f"{other}: is of another model: its {name} has shape {found.shape}, not {shape}"
            )
        if found.type not in _WRITABLE:
            raise InputError(
                f"{other}: its {name} is {found.type}; we write only {', '.join(_WRITABLE)}"
            )
        types[name] = found.type
    ours = {each for name in plain for each in _names(name)}
    if extra := [name for name, t in theirs.items() if name not in ours and len(t.shape) > 1]:
        warn(f"{other}: is larger by tensors that our file will not have: {listed(extra)}")
    return types


def _names(name: str) -> list[str]:
    """List a tensor's name, and those that it has in a file where it is joined or cut."""
    pairs = [*_JOINED.items(), *((whole, part) for part, whole in _JOINED.items())]
    return [name, *(name.replace(f".{a}.", f".{b}.") for a, b in pairs if f".{a}." in name)]


def _tensors_of(source: StrPath) -> Mapping[str, StoredTensor]:
    if not hub_name(source):
        return open_gguf(source).tensors
    with tempfile.TemporaryDirectory() as folder:
        return open_gguf(fetch_starts(str(source), Path(folder), read_header)).tensors
