"""A GGUF file's keys: its name, size label, licence, sampling, and BPE or SentencePiece tokenizer.

A tokenizer by which llama.cpp would cut text otherwise is refused.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer, stop_ids
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, first_line, listed, naming, warn
from workbench.core.files import clean_text, json_object, reading
from workbench.core.hub import public_name
from workbench.core.side_files import CARD
from workbench.families.plan import GgufPlan
from workbench.ggufio import open_gguf
from workbench.ggufio.pretokenizers import (
    GEMMA4_MARKUP,
    GPT2_SPLIT,
    PRE_TOKENIZERS,
    SPACE,
    loadable_name,
    stop_tokens,
)
from workbench.ggufio.values import encode_key

# Those that a file made from another GGUF takes over.
_COPIED = ("general.sampling.", "general.license", "general.size_label", "tokenizer.")
_GENERATION = "generation_config.json"
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_LICENCE = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "mask": "mask"}
_GLM_ROLES = {
    "bos": "[gMASK]",
    "eot": "<|user|>",
    "eom": "<|observation|>",
    "unknown": "<|endoftext|>",
}
# Of the names that cut text alike, the one that llama.cpp's converter gives an architecture.
_USUAL_PRE = {"glm-dsa": "glm4", "granitemoe": "refact", "gptneox": "olmo"}

Step = dict[str, Any]


def file_keys(name: str, plan: GgufPlan, source: Checkpoint | None) -> dict[str, Any]:
    """Return all of a new file's keys. From a GGUF `source`, the tokenizer's are copied."""
    files = source.shareable_files() if source and not source.keys else {}
    keys = {
        "general.architecture": plan.architecture,
        **_general_keys(name, plan, files),
        **{f"{plan.architecture}.{key}": value for key, value in plan.keys.items()},
    }
    if source and source.keys:
        copied = copied_keys(source).items()
        keys |= {key: value for key, value in copied if key.startswith(_COPIED)}
    elif source and has_tokenizer(source):
        tokenizer = load_tokenizer(source, files)
        keys |= _tokenizer_keys(tokenizer, stop_ids(source, tokenizer, files), plan)
    if keys.setdefault("tokenizer.ggml.model", "none") == "none":
        warn(f"{name}: has no tokenizer, so llama.cpp will take only token ids")
    return keys


def copied_keys(file: Checkpoint) -> dict[str, Any]:
    """Copy a GGUF's keys. Arrays and rare types keep their bytes: llama.cpp is strict on types."""
    keys, header = {}, open_gguf(file.files[0]).parts[0]
    for name, key in header.keys.items():
        with reading(header.path, key.start) as reader:
            simple = key.type in ("string", "u32", "f32", "bool")
            keys[name] = key.value if simple else reader.take(key.stop - key.start, name)
    return keys


def _general_keys(source: str, plan: GgufPlan, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the `general` keys, from the model's name, its tensors and its side files."""
    path = Path(public_name(source))
    name = path.stem if path.suffix.lower() in (".gguf", ".wbk", ".safetensors") else path.name
    keys = {"name": loadable_name(name), "size_label": _size_label(name, plan)}
    if CARD in files:
        keys |= _licence(files[CARD])
    if _GENERATION in files:
        keys |= _sampling(
            TypedKeys(json_object(clean_text(files[_GENERATION], _GENERATION), _GENERATION))
        )
    return {f"general.{key}": value for key, value in keys.items()}


def _size_label(name: str, plan: GgufPlan) -> str:
    """Return the size in the model's name, such as 135M, or else count one, such as 8x7.2B."""
    sizes = {tensor: math.prod(shape) for tensor, shape in plan.shapes.items()}
    total, experts = sum(sizes.values()), plan.keys.get("expert_count", 0)
    routed = sum(size for tensor, size in sizes.items() if "_exps." in tensor)
    named = gguf.Metadata.get_model_id_components(name, total)[-1]
    return named or gguf.size_label(total, total - routed, routed // (experts or 1), experts)


def _licence(card: bytes) -> dict[str, str]:
    from huggingface_hub import ModelCard

    try:
        text = clean_text(card, CARD)
        about: Any = ModelCard(text, True).data if text.lstrip().startswith("---") else {}
    except Exception as error:  # YAML has errors of its own
        warn(f"{CARD} cannot be read, so the file names no licence: {first_line(error)}")
        return {}
    given = {key: about[field] for field, key in _LICENCE.items() if about.get(field)}
    return {k: ",".join(map(str, v)) if isinstance(v, list) else str(v) for k, v in given.items()}


def _sampling(settings: TypedKeys) -> dict[str, Any]:
    with naming(_GENERATION):
        keys = {key: settings.get(field, float, None) for field, key in _SAMPLING.items()}
        if (top_k := settings.get("top_k", int, None)) is not None:
            keys["top_k"] = encode_key("general.sampling.top_k", "i32", top_k)
    return {f"sampling.{key}": value for key, value in keys.items() if value is not None}


def _tokenizer_keys(tokenizer: Any, stops: list[int], plan: GgufPlan) -> dict[str, Any]:
    """Return the GGUF keys of a transformers tokenizer, padded to the model's vocabulary."""
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    model = whole["model"]
    if model["type"] != "BPE":
        raise InputError(f"a {model['type']} tokenizer is not supported, only BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            raise InputError(f"a tokenizer with {option} is not supported")
    tokens, kinds = _tokens(whole, plan.keys["vocab_size"])
    normalizers = _steps(whole["normalizer"], "normalizers")
    cutters = _steps(whole["pre_tokenizer"], "pretokenizers")
    if model.get("byte_fallback"):
        keys = _sentencepiece(whole, tokens, kinds, normalizers + cutters, plan.architecture)
    else:
        keys = _byte_level(whole, normalizers, cutters, _USUAL_PRE.get(plan.architecture))
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise InputError(
            f"the token {twice[0]!r:.60} has two ids, and llama.cpp loads no such file"
        )
    keys |= {"tokens": tokens, "token_type": list(map(int, kinds))}
    named = _GLM_ROLES if plan.architecture == "glm-dsa" else {}
    keys |= _special_ids(tokenizer, tokens, stops, named)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(tokenizer)


def _tokens(whole: Mapping[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    entries = {
        number: (token, TokenType.NORMAL) for token, number in whole["model"]["vocab"].items()
    }
    if max(entries) >= size:
        raise InputError(
            f"the tokenizer has id {max(entries):,}, but the model has {size:,} embeddings"
        )
    beyond, stripping = [], []
    for added in whole["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
        if added["id"] >= size:
            beyond.append(repr(added["content"]))
        elif added["lstrip"] or added["rstrip"] or added["single_word"]:
            stripping.append(repr(added["content"]))
    if beyond:
        warn(f"{listed(beyond)}: past the model's {size:,} embeddings, and so left out")
    if stripping:
        warn(
            f"GGUF has no key for lstrip, rstrip or single_word, so llama.cpp keeps the spaces "
            f"beside {listed(stripping)}"
        )
    filled = [entries.get(n, (f"[PAD{n}]", TokenType.UNUSED)) for n in range(size)]
    return [token for token, _ in filled], [kind for _, kind in filled]


def _special_ids(
    tokenizer: Any, tokens: list[str], stops: list[int], named: Mapping[str, str]
) -> dict[str, Any]:
    ids = {role: getattr(tokenizer, f"{name}_token_id") for role, name in _ROLES.items()}
    ids = {role: n if n is not None and n < len(tokens) else None for role, n in ids.items()}
    ids |= {role: tokens.index(token) for role, token in named.items() if token in tokens}
    if ids["eos"] is None:
        warn("neither the tokenizer nor the config names an end token, so llama.cpp will guess one")
    elif ids["bos"] is None:
        ids["bos"] = ids["eos"]  # else llama.cpp takes whatever has id 11
    # There are two more keys for stop tokens, beside those that llama.cpp knows by name.
    by_name = stop_tokens(tokens)
    for stop in (number for number in stops if number < len(tokens)):
        if stop not in map(ids.get, ("eos", "eot", "eom")) and tokens[stop] not in by_name:
            if role := next((role for role in ("eot", "eom") if role not in ids), None):
                ids[role] = stop
            else:
                warn(f"GGUF has no key left for the stop token {tokens[stop]!r}")
    keys = {f"{role}_token_id": number for role, number in ids.items() if number is not None}
    if named:  # GLM's chat template spells out its own start
        return keys
    plain, wrapped = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    bos, eos = wrapped[:1] == [ids["bos"]], wrapped[-1:] == [ids["eos"]]
    if wrapped != [ids["bos"]] * bos + plain + [ids["eos"]] * eos:
        raise InputError("a tokenizer that adds more than BOS and EOS to a text is not supported")
    return keys | {"add_bos_token": bos, "add_eos_token": eos}


def _templates(tokenizer: Any) -> dict[str, Any]:
    given = tokenizer.chat_template or {}
    by_name = dict(given) if isinstance(given, dict) else {"default": given}
    keys = {"tokenizer.chat_template": by_name.pop("default")} if "default" in by_name else {}
    further = {
        re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in sorted(by_name.items())
    }
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in further.items()}
    return keys | ({"tokenizer.chat_templates": list(further)} if further else {})


def _steps(step: Step | None, inner: str) -> list[Step]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    return [leaf for child in step[inner] for leaf in _steps(child, inner)]


def _sentencepiece(
    whole: Mapping[str, Any],
    tokens: list[str],
    kinds: list[TokenType],
    steps: list[Step],
    architecture: str,
) -> dict[str, Any]:
    """Return SentencePiece's keys. Except for Gemma 4, llama.cpp merges by score, not by rank."""
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    doubled = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}
    match steps:
        case [*before, {"type": "Metaspace", "split": False} as step] if (
            before in ([], [replace], [replace, doubled]) and step["replacement"] == SPACE
        ):
            prefixed = step["prepend_scheme"] != "never"
        case [first, {"type": "Split", "pattern": {"String": " "}, "invert": False}] if (
            first == replace
        ):
            prefixed = False  # Gemma splits at spaces when none is left
        case _ if steps in ([replace], [{"type": "Prepend", "prepend": SPACE}, replace]):
            prefixed = len(steps) == 2
        case _:
            raise InputError(f"SentencePiece with steps {json.dumps(steps)[:300]} is not supported")
    model = whole["model"]
    literal = {added["content"] for added in whole["added_tokens"] if not added["normalized"]}
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    # Under the name gemma4, llama.cpp puts no space first, and cuts text at the ends of lines.
    is_gemma4 = architecture == "gemma4" and not prefixed
    is_gemma4 = is_gemma4 and not any("\n" in token and token.strip("\n") for token in ranks)
    for number, token in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            kinds[number] = TokenType.BYTE
        elif token == model["unk_token"]:
            kinds[number] = TokenType.UNKNOWN
        elif is_gemma4 and GEMMA4_MARKUP.fullmatch(token):
            kinds[number] = TokenType.USER_DEFINED
        elif token in literal and token in ranks and not token.strip(SPACE):
            kinds[number] = TokenType.NORMAL  # Gemma 3's runs of spaces come about by merging
        elif not is_gemma4 and kinds[number] == TokenType.USER_DEFINED:
            tokens[number] = token.replace(SPACE, " ")  # these are found in the text as it is
    if kinds.count(TokenType.BYTE) != 256:
        raise InputError("a tokenizer with byte_fallback must have a token for each of 256 bytes")
    if is_gemma4:
        merges = [" ".join(pair) for pair in model["merges"]]
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefixed}


def _byte_level(
    whole: Mapping[str, Any], normalizers: list[Step], steps: list[Step], usual: str | None
) -> dict[str, Any]:
    # llama.cpp's BPE never normalizes. NFC, which Qwen asks for, leaves nearly all text as it is.
    if other := [step["type"] for step in normalizers if step["type"] != "NFC"]:
        raise InputError(f"the tokenizer's normalizer {other[0]} is not supported")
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
    whole_words = bool(whole["model"].get("ignore_merges"))
    fitting = [
        name
        for name, pre in PRE_TOKENIZERS.items()
        if tuple(splits) in (pre.splits, pre.stands_for)
        and (pre.whole_words == whole_words or name == usual == "glm4")
    ]
    if not fitting or steps[-1]["type"] != "ByteLevel":
        raise InputError(
            f"pre-tokenizer {json.dumps(whole['pre_tokenizer'])[:300]} with ignore_merges "
            f"{whole_words} is none of those supported: {', '.join(PRE_TOKENIZERS)}"
        )
    merges = [" ".join(pair) for pair in whole["model"]["merges"]]
    keys = {"model": "gpt2", "pre": usual if usual in fitting else fitting[0], "merges": merges}
    return keys | ({"normalizer.nfc": True} if normalizers else {})
