"""A checkpoint's tokenizer, from the files beside it or from a GGUF file's keys."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint, write_side_files
from workbench.checkpoints.gguf_tokenizer import from_keys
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
from workbench.ggufio.pretokenizers import STOP_TOKENS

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
        given += map(tokenizer.backend_tokenizer.token_to_id, STOP_TOKENS)
    else:
        data = (files or checkpoint.side_files()).get(_GENERATION, b"{}")
        generation = json_object(decode_text(data, _GENERATION), _GENERATION)
        given = [config.get("eos_token_id") for config in (checkpoint.config, generation)]
    ids = [n for value in given for n in (value if isinstance(value, list) else [value])]
    ids.insert(0, tokenizer.eos_token_id)
    return list(dict.fromkeys(n for n in ids if type(n) is int and 0 <= n < len(tokenizer)))


def _from_files(folder: Path, checkpoint: Checkpoint, files: Mapping[str, bytes]) -> Any:
    import tokenizers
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
