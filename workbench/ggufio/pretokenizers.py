"""What llama.cpp means by `tokenizer.ggml.pre`, and the tokens that it knows by name."""

import re
from collections.abc import Collection, Container
from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Regex `splits` to cut text by, in turn. `whole_words` looks a piece up before merging.

    `stands_for` are the splits of the original, where llama.cpp's only come near them.
    """

    splits: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False
    stands_for: tuple[str, ...] | None = None


GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
_QWEN2 = _GPT4.replace(r"\p{N}{1,3}", r"\p{N}")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_BY_ASCII_CASE = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"
_BY_CASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4O = {"end": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "digits": "{1,3}"}


def _by_case(upper: str, lower: str, end: str = "", digits: str = "") -> tuple[str]:
    start = r"[^\r\n\p{L}\p{N}]?"
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return (rf"{start}{upper}*{lower}+{end}|{start}{upper}+{lower}*{end}|\p{{N}}{digits}{rest}",)


_ALIKE = {
    "gpt-2 phi-2 mpt olmo": PreTokenizer((GPT2_SPLIT,)),
    "smollm refact starcoder command-r exaone": PreTokenizer((r"\p{N}", GPT2_SPLIT)),
    "deepseek-v3": PreTokenizer(  # to llama.cpp, ~ is no symbol
        tuple(split.replace(r"\p{S}", r"[\p{S}&&[^~]]") for split in _DEEPSEEK),
        stands_for=_DEEPSEEK,
    ),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(
        (_GPT4,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": PreTokenizer((_GPT4,)),
    "glm4": PreTokenizer((_GPT4,), whole_words=True),  # build 9222 still merges within them
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken": PreTokenizer(
        _by_case(*_BY_ASCII_CASE), whole_words=True, adds_bos=True, stands_for=_by_case(*_BY_CASE)
    ),
    "gpt-4o minimax-m2": PreTokenizer(
        _by_case(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]", **_GPT4O),
        stands_for=_by_case(*_BY_CASE, **_GPT4O),
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_SPLIT, "[0-9]{3}")),
    "bloom": PreTokenizer((" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)),
}
PRE_TOKENIZERS = {name: pre for names, pre in _ALIKE.items() for name in names.split()}

SPACE = "\u2581"  # how SentencePiece spells it
STOP_TOKENS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<EOT>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "</s>",
)
# Gemma 4's special tokens that llama.cpp must print, for its parser of chats to find them.
GEMMA4_MARKUP = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)

# llama.cpp takes a model whose name holds this for Phi-3, and strips the spaces after each of its
# special tokens but these. It fails to load one that lacks any of them, or </s>.
PHI3_NAME = re.compile(r"(?i)(phi)-?(3)")
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def stop_tokens(tokens: Container[str]) -> list[str]:
    """List those at which llama.cpp stops by name. In Gemma 4's vocabulary, </s> is only HTML."""
    known = [token for token in STOP_TOKENS if token in tokens]
    return [token for token in known if token != "</s>" or "<|tool_response>" not in known]


def loadable_name(name: str, tokens: Collection[str] = ()) -> str:
    """Return a `general.name` under which llama.cpp loads a model with these tokens.

    >>> loadable_name("delphi-3b")
    'delphi 3b'
    """
    if PHI3_NAME.search(name) and not {*PHI3_UNSTRIPPED, "</s>"} <= {*tokens}:
        return PHI3_NAME.sub(r"\1 \2", name)
    return name
