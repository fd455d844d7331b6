"""A checkpoint's tokenizer, from the files beside it or from a GGUF file's keys."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from workbench.checkpoints.checkpoint import Checkpoint, write_side_files
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import (
    InputError,
    WorkbenchError,
    WorkbenchWarning,
    first_line,
    naming,
    warn,
)
from workbench.core.files import decode_text, json_object, read_text
from workbench.core.side_files import VOCABULARY_FILES, files_in
from workbench.ggufio.pretokenizers import (
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    PRE_TOKENIZERS,
    SPACE,
    stop_tokens,
)

_GENERATION = "generation_config.json"
_TOKEN, _IDS = (str, dict), (int, list)
_ROLES = dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token", "mask_token"], _TOKEN)
# The types that transformers counts on, without checking them.
_SETTINGS: dict[str, dict[str, tuple[type, ...]]] = {
    "tokenizer_config.json": {
        **_ROLES,
        "add_bos_token": (bool,),
        "added_tokens_decoder": (dict,),
        "chat_template": (str, list, dict),
        "model_max_length": (int, float),
        "tokenizer_class": (str,),
    },
    "special_tokens_map.json": {**_ROLES},
    "added_tokens.json": {},
    "chat_template.json": {"chat_template": (str,)},
    _GENERATION: {"eos_token_id": _IDS},
}
_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# The ids that llama.cpp takes where the file names none.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    if checkpoint.keys:
        return bool(checkpoint.keys.get("tokenizer.ggml.model", "none") != "none")
    return bool(files_in(checkpoint.folder, VOCABULARY_FILES))


def load_tokenizer(checkpoint: Checkpoint, files: Mapping[str, bytes] | None = None) -> Any:
    """Load the tokenizer from a GGUF file's keys, or from `files`: by default its side files."""
    with naming(checkpoint.name), transformers_errors(checkpoint.name):
        if checkpoint.keys:
            return from_keys(checkpoint.keys)
        if not has_tokenizer(checkpoint):
            raise InputError("cannot run without a tokenizer.json beside it")
        with tempfile.TemporaryDirectory() as clean:
            write_side_files(files := files or checkpoint.side_files(), Path(clean))
            return _from_files(Path(clean), checkpoint, files)


def stop_ids(
    checkpoint: Checkpoint, tokenizer: Any, files: Mapping[str, bytes] | None = None
) -> list[int]:
    """List the ids that end generation: the tokenizer's own, then those of the keys or configs."""
    if checkpoint.keys:
        given = [checkpoint.keys.get(f"tokenizer.ggml.{role}_token_id") for role in ("eot", "eom")]
        given += map((known := tokenizer.get_vocab()).get, stop_tokens(known))
    else:
        data = (files or checkpoint.side_files()).get(_GENERATION, b"{}")
        generation = json_object(decode_text(data, _GENERATION), _GENERATION)
        given = [config.get("eos_token_id") for config in (checkpoint.config, generation)]
    ids = [n for value in given for n in (value if isinstance(value, list) else [value])]
    ids.insert(0, tokenizer.eos_token_id)
    return list(dict.fromkeys(n for n in ids if type(n) is int and 0 <= n < len(tokenizer)))


def _from_files(folder: Path, checkpoint: Checkpoint, files: Mapping[str, bytes]) -> Any:
    import transformers

    settings = {name: _settings(folder / name) for name in _SETTINGS}
    own = None
    if (stored := folder / "tokenizer.json").exists():
        with transformers_errors(stored.name):
            own = tokenizers.Tokenizer.from_str(read_text(stored))
    elif (stored := folder / "vocab.json").exists():
        json_object(read_text(stored), stored.name)
    with transformers_errors(", ".join(sorted(path.name for path in files_in(folder)))):
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    loaded.clean_up_tokenization_spaces = False  # it would drop spaces that the model wrote
    if own:  # Some classes cut text their own way: SmolLM2 would lose its split at digits.
        backend = loaded.backend_tokenizer
        for part in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(backend, part, getattr(own, part))
    # A processor saves its template apart, where the tokenizer does not look.
    loaded.chat_template = loaded.chat_template or settings["chat_template.json"].get(
        "chat_template"
    )
    if loaded.eos_token is None and (stops := stop_ids(checkpoint, loaded, files)):
        loaded.eos_token = loaded.convert_ids_to_tokens(stops[0])
    # A lone tokenizer.model does not say, and llama.cpp then starts with BOS.
    lone = not own and (folder / "tokenizer.model").exists()
    wants_bos = settings["tokenizer_config.json"].get("add_bos_token", lone) and loaded.bos_token
    if wants_bos and loaded("a")["input_ids"][:1] != [loaded.bos_token_id]:
        if own:
            warn(
                f"{checkpoint.name}: tokenizer_config.json has add_bos_token, but the "
                "post_processor of tokenizer.json adds none; as in transformers, that one decides"
            )
        else:
            loaded.add_bos_token = True
    return loaded


def _settings(path: Path) -> dict[str, Any]:
    values = json_object(read_text(path), path.name) if path.exists() else {}
    for key, kinds in _SETTINGS[path.name].items():
        if values.get(key) is not None and not isinstance(values[key], kinds):
            raise InputError(f"{path.name}: {key} cannot be {values[key]!r:.60}")
    return values


@contextmanager
def transformers_errors(name: str) -> Iterator[None]:
    """Silence transformers' reports, and turn its many kinds of refusal into one."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (WorkbenchError, WorkbenchWarning, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name}: transformers cannot load it: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def from_keys(file_keys: Mapping[str, Any]) -> Any:
    """Build a transformers tokenizer that reads a GGUF file's keys as llama.cpp does."""
    import transformers

    kind, pre = file_keys.get(f"{_PREFIX}model", "none"), file_keys.get(f"{_PREFIX}pre")
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and str(pre) in PRE_TOKENIZERS):
        raise InputError(
            f"tokenizer {kind!r} with pre-tokenizer {pre!r} is not implemented, only llama, "
            f"gemma4, and gpt2 with {', '.join(PRE_TOKENIZERS)}"
        )
    keys = TypedKeys(
        {k.removeprefix(_PREFIX): file_keys[k] for k in file_keys if k.startswith(_PREFIX)}
    )
    tokens = keys.get("tokens", list)
    ids = {token: number for number, token in enumerate(tokens)}
    backend, adds_bos = (_byte_level if kind == "gpt2" else _sentencepiece)(keys, ids)
    is_phi3 = bool(PHI3_NAME.search(str(file_keys.get("general.name"))))
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                special=role in _SPECIAL,
                normalized=False,
                rstrip=is_phi3 and token not in PHI3_UNSTRIPPED,
            )
            for token, role in zip(tokens, keys.get("token_type", list, []), strict=False)
            if role in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    roles = {role: keys.get(f"{role}_token_id", int, None) for role in ("bos", "eos", "eot", "eom")}
    for role, number in roles.items():
        if number is not None and not 0 <= number < len(tokens):
            raise InputError(f"{_PREFIX}{role}_token_id is {number:,}, of {len(tokens):,} tokens")
    adds = {
        "bos": keys.get("add_bos_token", bool, adds_bos) or kind == "gemma4",
        "eos": keys.get("add_eos_token", bool, False),
    }
    for role, default in _DEFAULT_IDS[kind].items():
        if adds[role] or kind == "llama":
            roles[role] = keys.assumed(f"{role}_token_id", int, default)
    templates = {
        k[len(_TEMPLATE) + 1 :] or "default": file_keys[k]
        for k in file_keys
        if f"{k}.".startswith(f"{_TEMPLATE}.")
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if {*templates} - {"default"} else templates.get("default"),
        **{f"{role}_token": tokens[roles[role]] for role in adds if roles[role] is not None},
        **{f"add_{role}_token": added for role, added in adds.items()},
    )


def _merges(keys: TypedKeys) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in keys.get("merges", list)]


def _byte_level(keys: TypedKeys, ids: dict[str, int]) -> tuple[Any, bool]:
    pre = PRE_TOKENIZERS[keys.get("pre", str)]
    model = tokenizers.models.BPE(ids, _merges(keys), ignore_merges=pre.whole_words)
    bpe = tokenizers.Tokenizer(model)
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(split), "isolated") for split in pre.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    return bpe, pre.adds_bos


def _sentencepiece(keys: TypedKeys, ids: dict[str, int]) -> tuple[Any, bool]:
    listed = keys.values["model"] == "gemma4"  # it has merges, where the others have scores
    scores = [] if listed else keys.get("scores", list)
    if not listed and (len(scores) != len(keys.get("tokens", list)) or len(set(scores)) == 1):
        raise InputError(f"{_PREFIX}scores does not rank the tokens, so their merges are unknown")
    merges = _merges(keys) if listed else merges_by_score(ids, scores)
    prefixed = not listed and keys.get("add_space_prefix", bool, True)
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    bpe.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    spelled = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    bpe.decoder = decoders.Sequence([*spelled, *[decoders.Strip(" ", 1)] * prefixed])
    return bpe, True


def merges_by_score(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """List every way to make a token from two, best first. Ties grow text from the left.

    >>> merges_by_score({"a": 0, "b": 1, "ab": 2, "aa": 3}, [0, 0, -2, -1])
    [('a', 'a'), ('a', 'b')]
    """
    cuts = ((token[:n], token[n:]) for token in ids for n in range(1, len(token)))
    pairs = [(left, right) for left, right in cuts if left in ids and right in ids]
    return sorted(
        pairs, key=lambda pair: (-scores[ids["".join(pair)]], -len(pair[0]), -len(pair[1]))
    )
