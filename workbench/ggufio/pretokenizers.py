"""What llama.cpp means by `tokenizer.ggml.pre`: a GGUF file stores only the name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Text is cut by each of `splits` in turn. `whole_words` looks a piece up before merging."""

    splits: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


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

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((GPT2_SPLIT,)),
    "smollm": PreTokenizer((r"\p{N}", GPT2_SPLIT)),
    "refact": PreTokenizer((r"\p{N}", GPT2_SPLIT)),
    "deepseek-v3": PreTokenizer(_DEEPSEEK),
    "llama-bpe": PreTokenizer((_GPT4,), whole_words=True, adds_bos=True),
    "glm4": PreTokenizer((_GPT4,)),
    "qwen2": PreTokenizer((_GPT4.replace(r"\p{N}{1,3}", r"\p{N}"),)),
}
