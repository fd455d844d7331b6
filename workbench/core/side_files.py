"""The files that go with a model's weights, and which of them may leave this machine."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath

from workbench.core.files import in_hub_cache

CONFIG, CARD = "config.json", "README.md"
# A tokenizer has at least one of these.
VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "sentencepiece*.model",
    "spiece.model",
    "spm.model",
)
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
CONFIG_FILES = (
    CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# The vocabularies of Mistral's own library, and of tiktoken.
_OTHER_VOCABULARIES = ("tekken.json", "tokenizer.model.v[0-9]", "*.tiktoken")
_DOCUMENTS = (
    r"(?i)(readme|model_card|use_policy|notice|copying|(model_)?licen[cs]e(-\w+)?)(\.md|\.txt)?"
)
# Each string of a JSON file, and the string that is its value if it is a key.
_JSON_STRINGS = re.compile(rb'("(?:[^"\\]|\\.)*")(?:\s*:\s*("(?:[^"\\]|\\.)*"))?')
_BASE_MODEL = re.compile(rb"(?m)^base_model:[\s-]*['\"]?([^'\"\r\n]+)")
_ABSOLUTE = re.compile(r"(/|~/|\\\\|[A-Za-z]:[\\/])[^\\/\n]+[\\/][^\n]+")


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name.count("/") == p.count("/") and fnmatchcase(name, p) for p in patterns)


def is_side_file(name: str) -> bool:
    """Return whether it is a config, a tokenizer's or processor's file, a licence or the card."""
    known = (*CONFIG_FILES, *TOKENIZER_FILES, *_OTHER_VOCABULARIES)
    return name[0] != "." and (matches(name, known) or bool(re.fullmatch(_DOCUMENTS, name)))


def files_in(folder: Path, patterns: Iterable[str] = TOKENIZER_FILES) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def links_outside(path: Path, folder: Path) -> bool:
    """Return whether a link leads out of the folder, to anywhere but the hub's cache."""
    target = path.resolve()
    return not (target.is_relative_to(folder.resolve()) or in_hub_cache(target))


def without_paths(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Cut each absolute path in a config, or that the model card names as its base, to its end.

    transformers notes where a model was loaded from, and that tells a user's name.

    >>> without_paths({"config.json": b'{"_name_or_path": "/home/me/run-3"}'})
    {'config.json': b'{"_name_or_path": "run-3"}'}
    """
    cleaned = dict(files)
    paths = [path.decode(errors="replace") for path in _BASE_MODEL.findall(files.get(CARD, b""))]
    for name in sorted(files.keys() & {*CONFIG_FILES, "tokenizer_config.json"}):
        for key, quoted in _JSON_STRINGS.findall(files[name]):
            with suppress(ValueError):  # its value is no string, or its reader names the fault
                is_token = re.search(rb'(token|content|template)"', key)
                if not is_token and _ABSOLUTE.fullmatch(path := json.loads(quoted)):
                    paths.append(path)
                    cleaned[name] = cleaned[name].replace(quoted, json.dumps(_last(path)).encode())
    for path in filter(_ABSOLUTE.fullmatch, paths if CARD in files else ()):
        old, new = (text.encode(errors="replace") for text in (path, _last(path)))
        cleaned[CARD] = cleaned[CARD].replace(old, new)
    return cleaned


def _last(path: str) -> str:
    return PureWindowsPath(path).name  # it knows both kinds of slash
