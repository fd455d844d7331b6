"""A byte-level BPE tokenizer as GGUF keys. What llama.cpp would cut otherwise is refused."""

import json
from collections.abc import Mapping
from typing import Any

from workbench.core.errors import InputError
from workbench.ggufio.pretokenizers import GPT2_SPLIT, PRE_TOKENIZERS

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "mask": "mask"}


def tokenizer_keys(
    tokenizer: Any, size: int, *, named: Mapping[str, str] | None = None, prefer: str | None = None
) -> dict[str, Any]:
    """For a transformers tokenizer, filled up to `size`. `named` gives further roles by token."""
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model = whole["model"]
    if model["type"] != "BPE":
        raise InputError(f"a {model['type']} tokenizer is not supported, only byte-level BPE")
    for option in ("byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise InputError(f"a tokenizer with {option} is not supported")
    if normalizers := _steps(whole["normalizer"], "normalizers"):
        raise InputError(f"the tokenizer's normalizer {normalizers[0]['type']} is not supported")
    entries = {number: (token, _NORMAL) for token, number in model["vocab"].items()}
    for added in whole["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            raise InputError(
                f"lstrip, rstrip or single_word on {added['content']!r} is not supported"
            )
        entries[added["id"]] = added["content"], _CONTROL if added["special"] else _USER_DEFINED
    if max(entries) >= size:
        raise InputError(
            f"the tokenizer has id {max(entries):,}, but the model has {size:,} embeddings"
        )
    tokens, kinds = zip(*(entries.get(n, (f"[PAD{n}]", _UNUSED)) for n in range(size)), strict=True)
    ids = {token: number for number, token in enumerate(tokens)}
    spelled = {role: getattr(tokenizer, f"{name}_token") for role, name in _ROLES.items()}
    spelled |= {role: token for role, token in (named or {}).items() if token in ids}
    keys = {
        "model": "gpt2",
        "pre": _pre_tokenizer(whole["pre_tokenizer"], bool(model.get("ignore_merges")), prefer),
        "tokens": list(tokens),
        "token_type": list(kinds),
        "merges": [" ".join(pair) for pair in model["merges"]],
        **{f"{role}_token_id": ids[token] for role, token in spelled.items() if token in ids},
    }
    plain, wrapped = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    if wrapped not in (plain, [keys.get("bos_token_id"), *plain]) and not named:
        raise InputError(
            "a tokenizer that adds more than a BOS token to each text is not supported"
        )
    if not named:  # GLM's chat template spells out its own start
        keys["add_bos_token"] = wrapped != plain
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer)


def _templates(tokenizer: Any) -> dict[str, Any]:
    given = tokenizer.chat_template or {}
    by_name = given if isinstance(given, dict) else {"default": given}
    return {
        "tokenizer.chat_template" + f".{name}" * (name != "default"): template
        for name, template in by_name.items()
    }


def _steps(step: dict[str, Any] | None, inner: str) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [leaf for child in step[inner] for leaf in _steps(child, inner)]


def _pre_tokenizer(described: dict[str, Any] | None, whole_words: bool, prefer: str | None) -> str:
    steps = _steps(described, "pretokenizers")
    splits: list[str | None] = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                splits += [GPT2_SPLIT] * step["use_regex"]
            case {"type": "Digits", "individual_digits": True}:
                splits.append(r"\p{N}")
            case {
                "type": "Split",
                "behavior": "Isolated",
                "invert": False,
                "pattern": {"Regex": text},
            }:
                splits.append(text.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                splits.append(None)
    fitting = [
        name
        for name, pre in PRE_TOKENIZERS.items()
        if list(pre.splits) == splits and (pre.whole_words == whole_words or name == prefer)
    ]
    if not fitting or steps[-1]["type"] != "ByteLevel":
        raise InputError(
            f"pre-tokenizer {json.dumps(described)[:300]} with ignore_merges {whole_words} is none "
            f"of those supported: {', '.join(PRE_TOKENIZERS)}"
        )
    return prefer if prefer in fitting else fitting[0]
