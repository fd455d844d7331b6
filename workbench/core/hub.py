"""From what the user typed to files on this machine."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import InputError, OfflineError, first_line
from workbench.core.files import StrPath, bundled
from workbench.core.progress import Bar

_FILE_SUFFIX = r".*\.(safetensors|gguf|wbk|genesis|capsule|bin|pt|json|txt)"
# A tokenizer has at least one of the first. A delta capsule pins the hash of all that these find.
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
    "chat_template.*",
    "merges.txt",
    "normalizer.json",
    "special_tokens_map.json",
    "tokenizer*.json",
)
_HUB_FILES = ("model*.safetensors", "*.json", *TOKENIZER_FILES)


def tokenizer_paths(folder: Path, patterns: Sequence[str] = TOKENIZER_FILES) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def sample_model() -> Path:
    """The folder of the small trained Step35 that is bundled. Later releases may retrain it."""
    return bundled("data", "sample-model")


def display_name(source: StrPath) -> str:
    return "the bundled model" if Path(source) == sample_model() else os.fspath(source)


def locate(source: StrPath, files: Sequence[str] = _HUB_FILES) -> Path:
    """The file or folder that `source` names, downloading these `files` if it is a hub id."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if source and os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        return path
    if not is_hub_id(source) or re.fullmatch(_FILE_SUFFIX, path.name):
        raise InputError(f"{source}: no such file or folder")
    return download(str(source), files)


def is_hub_id(source: object) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source))


def download(hub_id: str, files: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    # A leading star would also match copies of the model in subfolders.
    ignored = "*/*" if any(pattern.startswith("*") for pattern in files) else None
    try:
        return Path(
            snapshot_download(
                hub_id, allow_patterns=list(files), ignore_patterns=ignored, tqdm_class=Bar
            )
        )
    except (OSError, errors.HFValidationError) as error:
        # The hub client reports a refusal as "not in the cache", with the refusal as its cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
            raise InputError(
                f"{hub_id}: no such folder, and the hub has no such model open to you; "
                "check the name, or run `hf auth login` if it is private or gated"
            ) from error
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise OfflineError(
                f"{hub_id}: not on this machine, and the hub cannot be reached"
            ) from error
        raise InputError(f"{hub_id}: the download failed: {first_line(error)}") from error
