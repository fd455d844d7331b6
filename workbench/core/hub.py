"""From what the user typed to files on this machine."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, OfflineError, WorkbenchError, first_line
from workbench.core.files import StrPath, as_path, bundled, check_space, read_json_object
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
CONFIG, INDEX, _WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
_HUB_NAME = re.compile(
    r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>refs/pr/\d+|\w[\w.-]*))?"
    r"(/(?P<file>(\w[^/]*/)*\w[^/]*\.(gguf|wbk)))?"
)
# Weights in any framework's format, pickles, and pictures for the model card.
_NEVER_SMALL = (
    r".*\.(safetensors|gguf|ggml|wbk|genesis|capsule|calibration|bin|pt|pth|ckpt|pkl|pickle|joblib|npy|npz|h5"
    r"|keras|msgpack|ot|onnx|onnx_data|pb|tflite|mlmodel|nemo|zip|tar|gz|png|jpe?g|gif|pdf|mp4"
    r"|index\.json|index\.\w+\.json)"
)
_SMALL_BYTES = 10_000_000  # a tokenizer's files may be larger


def _is_small(name: str, size: int) -> bool:
    """Whether a file travels with a model's weights: its configs, tokenizer, licence and so on."""
    if _matches(name, TOKENIZER_FILES):
        return True
    is_plain = "/" not in name and not name.startswith(".")
    return is_plain and size <= _SMALL_BYTES and not re.fullmatch(_NEVER_SMALL, name.lower())


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name.count("/") == p.count("/") and fnmatchcase(name, p) for p in patterns)


def small_files(folder: Path) -> list[Path]:
    found = tokenizer_paths(folder, ("*", *TOKENIZER_FILES))
    return sorted(p for p in found if _is_small(p.relative_to(folder).as_posix(), p.stat().st_size))


def tokenizer_paths(folder: Path, patterns: Sequence[str] = TOKENIZER_FILES) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def sample_model() -> Path:
    """The folder of the small trained Step35 that is bundled. Later releases may retrain it."""
    return bundled("data", "sample-model")


def display_name(source: StrPath) -> str:
    return "the bundled model" if Path(source) == sample_model() else os.fspath(source)


def is_hub_id(source: object) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source))


def hub_name(source: StrPath) -> re.Match[str] | None:
    """The repo, revision and file of `org/repo[@revision][/file.gguf]`, unless it means a path."""
    if not isinstance(source, str) or os.path.exists(source):  # noqa: PTH110 (see _local)
        return None
    name = _HUB_NAME.fullmatch(source)
    if not name or re.fullmatch(_FILE_SUFFIX, name["repo"]):
        return None
    # A file that is missing from a folder here, and not one in a repository.
    is_local = name["file"] and ("/" not in name["repo"] or os.path.isdir(name["repo"]))  # noqa: PTH112
    return None if is_local else name


def _local(source: StrPath) -> Path:
    path = as_path(source)
    if source and os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        return path
    raise InputError(f"{source}: no such file or folder")


def locate(source: StrPath, files: Sequence[str] | None = None) -> Path:
    """The file or folder that `source` names. From the hub come these `files`, or the model."""
    if files is None:
        return locate_model(source)
    return download(str(source), files) if hub_name(source) else _local(source)


def download(name: str, files: Sequence[str]) -> Path:
    """Those of the `files`, which are patterns, that the repository has."""
    repository = _Repository(name)
    if repository.file:
        return repository.fetch_file(repository.file)
    if not (found := [file for file in repository.sizes if _matches(file, files)]):
        raise repository.lacks(files[0])
    repository.fetch(found)
    return repository.folder


def locate_model(source: StrPath, check: Callable[[Path, int], None] | None = None) -> Path:
    """The file or folder of a model. From the hub, the small files come first.

    `check` then gets their folder and the bytes still to fetch, and may refuse to go on.
    """
    if not hub_name(source):
        return _local(source)
    repository = _Repository(str(source))
    if repository.file:
        return repository.fetch_file(repository.file)
    weights = repository.weights()
    repository.fetch(name for name, size in repository.sizes.items() if _is_small(name, size))
    if check:
        absent = (name for name in weights if not (repository.folder / name).is_file())
        check(repository.folder, sum(repository.sizes[name] for name in absent))
    repository.fetch(weights)
    return repository.folder


def read_index(folder: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shard_of = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise InputError(f"{folder / INDEX}: has no weight_map")
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise InputError(f"{folder / INDEX}: {shard!r} is not a file name in this folder")
    return shard_of


class _Repository:
    """One commit: its `folder` in the cache, and the `sizes` of its files.

    If the hub does not answer, it is the commit and the files that the cache holds.
    """

    def __init__(self, name: str) -> None:
        import huggingface_hub as client

        parts = _HUB_NAME.fullmatch(name)
        assert parts, name
        self.name, self._id, self.file = name, parts["repo"], parts["file"]
        self._failure: Exception | None = None
        try:
            # Asked apart, since the download would fall back on the cache without saying why.
            client.HfApi().repo_info(self._id, revision=parts["revision"])
            # Every repository has the first, and the client complains if it finds nothing.
            self.folder = self._snapshot(parts["revision"], [".gitattributes", CONFIG, INDEX])
            listed = client.get_cached_repo_tree(self._id, revision=self.folder.name)
            self.sizes = {file.path: file.size for file in listed}
        except _client_errors() as error:
            self._failure = error
            try:
                self.folder = self._snapshot(parts["revision"], [], local_files_only=True)
            except _client_errors():
                raise _explained(name, error) from error
            held = (path for path in self.folder.rglob("*") if path.is_file())
            self.sizes = {p.relative_to(self.folder).as_posix(): p.stat().st_size for p in held}

    def _snapshot(self, revision: str | None, names: list[str], **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        return Path(
            snapshot_download(
                self._id, revision=revision, allow_patterns=patterns, tqdm_class=Bar, **options
            )
        )

    def lacks(self, what: str) -> WorkbenchError:
        if self._failure:
            return _explained(self.name, self._failure, f"{what} is ")
        others = [name for name in self.sizes if re.search(r"\.(gguf|wbk)$", name)]
        advice = " (pickles are never loaded)" * (what == _WEIGHTS)
        if others:
            advice = f"; name one of its files, as in {self._id}/FILE: {', '.join(sorted(others))}"
        return InputError(f"{self.name}: the repository has no {what}{advice}")

    def _require(self, names: list[str]) -> list[str]:
        if absent := next((name for name in names if name not in self.sizes), None):
            raise self.lacks(absent)
        return names

    def weights(self) -> list[str]:
        """In transformers' order of preference, so that no second copy of the model is fetched."""
        if _WEIGHTS in self.sizes:
            return [_WEIGHTS]
        if INDEX in self.sizes:
            return self._require(sorted(set(read_index(self.folder).values())))
        found = [name for name in self.sizes if _matches(name, ["*.safetensors"])]
        return found or self._require([_WEIGHTS])

    def fetch(self, names: Iterable[str]) -> None:
        if not (missing := [name for name in names if not (self.folder / name).is_file()]):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            check_space(self.folder, sum(self.sizes[name] for name in missing), self.name)
            self._snapshot(self.folder.name, missing)
        except WorkbenchError:
            raise
        except _client_errors() as error:
            raise _explained(self.name, error) from error

    def fetch_file(self, name: str) -> Path:
        """With its other parts, if it is one of a split GGUF."""
        stem = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", name)
        parts = f"{glob.escape(stem[1])}-?????{stem[2]}" if stem else glob.escape(name)
        self._require([name])
        self.fetch(file for file in self.sizes if fnmatchcase(file, parts))
        return self.folder / name


def _client_errors() -> tuple[type[Exception], ...]:
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    return OSError, ValueError, httpx.HTTPError


def _explained(name: str, error: BaseException, what: str = "") -> WorkbenchError:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    # The client reports a failed request as "not in the cache", with the failure as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name}: the repository has no such revision")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return InputError(
            f"{name}: no such file or folder, and the hub has no such model open to you; "
            "check the name, or run `hf auth login` if it is private or gated"
        )
    if status == 429:
        cause = "the hub refuses so many requests (429); wait, or run `hf auth login`"
    elif status:
        cause = f"the hub answers with error {status}; try again later"
    elif isinstance(error, json.JSONDecodeError | errors.FileMetadataError):
        cause = "what answers is not the hub; the network may want you to sign in"
    elif isinstance(error, errors.OfflineModeIsEnabled):
        cause = "the hub cannot be reached while HF_HUB_OFFLINE is set"
    elif isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.ReadTimeout):
        cause = "the connection to the hub keeps dropping; try again"
    elif isinstance(error, httpx.TransportError | errors.LocalEntryNotFoundError):
        cause = "the hub cannot be reached"
    else:
        return InputError(f"{name}: the download failed: {first_line(error)}")
    return OfflineError(f"{name}: {what}not on this machine, and {cause}")
