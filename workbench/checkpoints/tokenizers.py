"""A checkpoint's tokenizer, from the files beside it or from a GGUF file's keys."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.core.errors import InputError, WorkbenchError, first_line
from workbench.ggufio.pretokenizers import PRE_TOKENIZERS

_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt")
_CONTROL, _USER_DEFINED = 3, 4


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    if checkpoint.is_gguf:
        return bool(checkpoint.keys.get("tokenizer.ggml.model", "none") != "none")
    return any((checkpoint.folder / name).exists() for name in _FILES)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    import tokenizers
    import transformers

    with transformers_errors(checkpoint.name):
        if checkpoint.is_gguf:
            return _from_keys(checkpoint.name, checkpoint.keys)
        if not has_tokenizer(checkpoint):
            raise InputError(f"{checkpoint.name}: cannot run without a tokenizer.json beside it")
        with tempfile.TemporaryDirectory() as clean:
            checkpoint.copy_side_files(Path(clean))
            loaded = transformers.AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
            # Some classes cut text their own way: SmolLM2 would lose its split at digits.
            if (stored := Path(clean, "tokenizer.json")).exists():
                own, backend = tokenizers.Tokenizer.from_file(str(stored)), loaded.backend_tokenizer
                backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        return loaded


def _from_keys(name: str, keys: Mapping[str, Any]) -> Any:
    import tokenizers
    import transformers
    from tokenizers import decoders, pre_tokenizers

    def key(suffix: str, default: Any = None) -> Any:
        return keys.get(f"tokenizer.ggml.{suffix}", default)

    if (kind := key("model", "none")) != "gpt2" or key("pre") not in PRE_TOKENIZERS:
        raise InputError(
            f"{name}: tokenizer {kind!r} with pre-tokenizer {key('pre')!r} is not implemented, "
            f"only gpt2 with {', '.join(PRE_TOKENIZERS)}"
        )
    pre, tokens = PRE_TOKENIZERS[key("pre")], key("tokens")
    merges = [tuple(merge.split(" ", 1)) for merge in key("merges", [])]
    ids = {token: number for number, token in enumerate(tokens)}
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=pre.whole_words))
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(split), "isolated") for split in pre.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    bpe.add_tokens(
        [
            tokenizers.AddedToken(token, special=role == _CONTROL, normalized=False)
            for token, role in zip(tokens, key("token_type", []), strict=False)
            if role in (_CONTROL, _USER_DEFINED)
        ]
    )
    special = {
        f"{role}_token": tokens[key(f"{role}_token_id")]
        for role in ("bos", "eos")
        if key(f"{role}_token_id") is not None
    }
    if key("add_bos_token", pre.adds_bos) and "bos_token" in special:
        bpe.post_processor = tokenizers.processors.TemplateProcessing(
            single="bos $A",
            special_tokens=[
                {"id": "bos", "ids": [key("bos_token_id")], "tokens": [special["bos_token"]]}
            ],
        )
    template = keys.get("tokenizer.chat_template")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, chat_template=template, **special
    )


@contextmanager
def transformers_errors(name: str) -> Iterator[None]:
    """Silence transformers' reports, and turn its many kinds of refusal into one."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (WorkbenchError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{name}: transformers cannot load it: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
