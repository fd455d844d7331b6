"""A transformers tokenizer that reads a GGUF file's keys as llama.cpp does."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.ggufio.pretokenizers import PHI3_NAME, PHI3_UNSTRIPPED, PRE_TOKENIZERS, SPACE

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# The ids that llama.cpp takes where the file names none.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}


def from_keys(file_keys: Mapping[str, Any]) -> Any:
    """Build the tokenizer that the keys describe."""
    import tokenizers
    import transformers

    kind, pre = file_keys.get(f"{_PREFIX}model", "none"), file_keys.get(f"{_PREFIX}pre")
    if kind != "llama" and not (kind == "gpt2" and str(pre) in PRE_TOKENIZERS):
        raise InputError(
            f"tokenizer {kind!r} with pre-tokenizer {pre!r} is not implemented, only llama, and "
            f"gpt2 with {', '.join(PRE_TOKENIZERS)}"
        )
    keys = TypedKeys(
        {k.removeprefix(_PREFIX): file_keys[k] for k in file_keys if k.startswith(_PREFIX)}
    )
    tokens = keys.get("tokens", list)
    ids = {token: number for number, token in enumerate(tokens)}
    backend, adds_bos = (_sentencepiece if kind == "llama" else _byte_level)(keys, ids)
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
        "bos": keys.get("add_bos_token", bool, adds_bos),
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


def _byte_level(keys: TypedKeys, ids: dict[str, int]) -> tuple[Any, bool]:
    import tokenizers
    from tokenizers import decoders, pre_tokenizers

    pre = PRE_TOKENIZERS[keys.get("pre", str)]
    merges = [tuple(merge.split(" ", 1)) for merge in keys.get("merges", list)]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=pre.whole_words))
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(split), "isolated") for split in pre.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    return bpe, pre.adds_bos


def _sentencepiece(keys: TypedKeys, ids: dict[str, int]) -> tuple[Any, bool]:
    import tokenizers
    from tokenizers import decoders, normalizers

    scores, prefixed = keys.get("scores", list), keys.get("add_space_prefix", bool, True)
    if len(scores) != len(keys.get("tokens", list)) or len(set(scores)) == 1:
        raise InputError(f"{_PREFIX}scores does not rank the tokens, so their merges are unknown")
    bpe = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges_by_score(ids, scores), byte_fallback=True)
    )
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
