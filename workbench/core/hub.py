"""From what the user typed to files on this machine."""

import glob
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as client  # it loads each of its parts on first use

from workbench.core.errors import InputError, OfflineError, WorkbenchError, first_line
from workbench.core.files import StrPath, as_path, bundled, check_space, read_json_object
from workbench.core.progress import Bar
from workbench.core.side_files import CONFIG, is_side_file, matches

INDEX, ADAPTER = "model.safetensors.index.json", "adapter_config.json"
_WEIGHTS = "model.safetensors"
_FIRST_BYTES, _MOST = 2**18, 2**28  # of a header; 262,000 tokens take about 2**24
_FILE_SUFFIX = r".*\.(safetensors|gguf|wbk|genesis|capsule|bin|pt|json|txt)"
_PART, _REVISION = r"\w[\w.-]*", r"(?P<revision>refs/pr/\d+|\w[\w.-]*)"
_FILE = r"(/(?P<file>(\w[^/]*/)*\w[^/]*\.(gguf|wbk))|:(?P<tag>\w[\w.-]*))?"
_HUB_NAME = re.compile(rf"(?P<repo>({_PART}/)?{_PART})(@{_REVISION})?{_FILE}")
# The page of a model or of a file in it. Any file but a GGUF or .wbk stands for the model.
_ADDRESS = re.compile(
    rf"(https?://)?(www\.)?(huggingface|hf)\.co/(?P<repo>({_PART}/)?{_PART})"
    rf"(/(tree|blob|resolve)/{_REVISION})?{_FILE}(?(revision)(/[^/?#]+)?)/?([?#].*)?"
)


def sample_model() -> Path:
    """Return the folder of the bundled Step35 model. Later releases may retrain it."""
    return bundled("data", "sample-model")


def display_name(source: StrPath) -> str:
    return "the bundled model" if as_path(source) == sample_model() else os.fspath(source)


def public_name(name: str) -> str:
    """Return a model's name as a written file may give it: never a whole path."""
    if address := _ADDRESS.fullmatch(name):
        return address["file"] or address["repo"]
    if not os.path.isabs(name) and not name.startswith(("~", ".")):  # noqa: PTH117
        return name
    path = Path(os.path.abspath(as_path(name)))  # noqa: PTH100 (a link keeps its own name)
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", path.as_posix())
    return cached[1].replace("--", "/") if cached else path.name


def is_hub_id(source: object) -> bool:
    return isinstance(source, str) and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source))


def hub_name(source: StrPath) -> re.Match[str] | None:
    """Parse a hub name or address into repo, revision, file and tag; None if it is a path."""
    if not isinstance(source, str) or os.path.exists(source):  # noqa: PTH110 (see _local)
        return None
    name = _parts(source)
    if not name or re.fullmatch(_FILE_SUFFIX, name["repo"]):
        return None
    # A file that is missing from a folder here, and not one in a repository.
    is_local = (name["file"] or name["tag"]) and (
        "/" not in name["repo"] or os.path.isdir(name["repo"])  # noqa: PTH112
    )
    return None if is_local else name


def _parts(name: str) -> re.Match[str] | None:
    return _ADDRESS.fullmatch(name) or _HUB_NAME.fullmatch(name)


def _local(source: StrPath) -> Path:
    path = as_path(source)
    if source and os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        return path
    advice = ""
    if "://" in str(source):
        advice = "; of addresses, only a model's on huggingface.co is taken"
    elif re.fullmatch(rf"{_PART}:{_PART}", str(source)):
        advice = f"; if it is Ollama's, give the path that `ollama show --modelfile {source}` names"
    raise InputError(f"{source}: no such file or folder{advice}")


def locate(source: StrPath, files: Sequence[str] | None = None) -> Path:
    """Return the path that `source` names, first fetching a hub's `files` or its whole model."""
    if files is None:
        return locate_model(source)
    return download(str(source), files) if hub_name(source) else _local(source)


def download(name: str, files: Sequence[str]) -> Path:
    """Fetch the repository's files that match these patterns, and return their folder."""
    repository = _Repository(name)
    if repository.file:
        return repository.fetch_file(repository.file)
    if not (found := [file for file in repository.sizes if matches(file, files)]):
        raise repository.lacks(files[0])
    repository.fetch(found)
    repository.keep()
    return repository.folder


def locate_model(source: StrPath, check: Callable[[Path, int], None] | None = None) -> Path:
    """Return a model's file or folder. From the hub, the small files are fetched first.

    `check` then gets their folder and the bytes still to fetch, and may refuse to go on.
    """
    if not hub_name(source):
        return _local(source)
    repository = _Repository(str(source))
    if repository.file:
        return repository.fetch_file(repository.file)
    weights = repository.weights()
    repository.fetch(name for name in repository.sizes if is_side_file(name) or name == ADAPTER)
    if check:
        check(repository.folder, repository.to_download(weights))
    repository.fetch(weights)
    repository.keep()
    return repository.folder


def fetch_starts(name: str, folder: Path, read: Callable[[Path], object]) -> Path:
    """Put as much of a hub's file in `folder` as `read` needs, and of its other parts. Return it.

    `read` raises an `InputError` that says "cut short" until then. A cached file is used instead.
    """
    repository = _Repository(name)
    if not repository.file:
        raise repository.lacks("one file that its name alone means")
    parts = repository.parts_of(repository.file)
    if all((repository.folder / part).is_file() for part in parts):
        return repository.folder / repository.file
    for part in parts:
        path, nbytes = folder / Path(part).name, _FIRST_BYTES
        while True:
            path.write_bytes(repository.start_of(part, nbytes))
            try:
                read(path)
                break
            except InputError as error:
                if "cut short" not in str(error) or nbytes >= min(repository.sizes[part], _MOST):
                    raise InputError(str(error).replace(str(path), name)) from None
            nbytes *= 4
    return folder / Path(repository.file).name


def read_index(folder: Path) -> dict[str, str]:
    """Return the name of the shard that holds each tensor."""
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
        parts = _parts(name)
        assert parts, name
        self.name, self._id, self._revision = name, parts["repo"], parts["revision"]
        self._failure: Exception | None = None
        self._earlier: Path | None = None  # the commit that the revision means offline
        with suppress(*_client_errors()):
            self._earlier = self._snapshot(self._revision, [], local_files_only=True)
        try:
            # Every repository has the first, and the client complains if it finds nothing.
            self.folder = self._snapshot(self._commit(), [".gitattributes", CONFIG, INDEX])
            listed = client.get_cached_repo_tree(self._id, revision=self.folder.name)
            self.sizes = {file.path: file.size for file in listed}
        except _client_errors() as error:
            if self._earlier is None:
                raise _explained(name, error) from error
            self._failure, self.folder = error, self._earlier
            held = (path for path in self.folder.rglob("*") if path.is_file())
            self.sizes = {p.relative_to(self.folder).as_posix(): p.stat().st_size for p in held}
        self.file = self._tagged(parts["tag"]) if parts["tag"] else parts["file"]

    def _commit(self) -> str | None:
        """Return the commit that the revision means on the hub.

        Asked apart, since the download has no time limit, and would not say why it failed.
        """
        patience = client.constants.HF_HUB_ETAG_TIMEOUT
        commit = client.HfApi().repo_info(self._id, revision=self._revision, timeout=patience).sha
        # A mirror may know of a newer commit than it holds, so follow the config like transformers.
        with suppress(client.errors.RemoteEntryNotFoundError):
            config = client.hf_hub_url(self._id, CONFIG, revision=self._revision)
            return client.get_hf_file_metadata(config, timeout=patience).commit_hash or commit
        return commit

    def _snapshot(self, revision: str | None, names: list[str], **options: Any) -> Path:
        patterns = [glob.escape(name) for name in names]
        with _bars() as bar:
            options |= {"allow_patterns": patterns, "tqdm_class": bar}
            return Path(client.snapshot_download(self._id, revision=revision, **options))

    def keep(self) -> None:
        """Let the revision mean this commit offline, unless only the earlier one has weights."""

        def has_weights(folder: Path | None) -> bool:
            paths = folder.rglob("*") if folder else ()
            return any(path.suffix in (".safetensors", ".gguf", ".wbk") for path in paths)

        if self.folder != self._earlier and has_weights(self.folder) >= has_weights(self._earlier):
            held = next(name for name in self.sizes if (self.folder / name).is_file())
            with suppress(*_client_errors()):  # the files are here, whatever the hub says now
                client.hf_hub_download(self._id, held, revision=self._revision)

    def to_download(self, names: Iterable[str]) -> int:
        """Count the bytes of those files that the cache holds under no commit."""
        ask: Any = partial(client.hf_hub_download, revision=self.folder.name, dry_run=True)
        absent = [name for name in names if not (self.folder / name).is_file()]
        with self._explaining():
            return sum(self.sizes[name] for name in absent if ask(self._id, name).will_download)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except WorkbenchError:
            raise
        except _client_errors() as error:
            raise _explained(self.name, error) from error

    def _tagged(self, tag: str) -> str:
        """Return the file that `org/repo:Q4_K_M` means to llama.cpp and Ollama."""
        wanted = rf"(?i)(?!.*mmproj)(.*[-./])?{re.escape(tag)}(-00001-of-\d+)?\.gguf"
        if found := [name for name in self.sizes if re.fullmatch(wanted, name)]:
            return min(found, key=len)  # "Q4_K_M" is also the end of "UD-Q4_K_M"
        raise self.lacks(f"GGUF of type {tag}")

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
        """List the weight files that transformers would prefer, so that one copy is fetched."""
        if _WEIGHTS in self.sizes:
            return [_WEIGHTS]
        if INDEX in self.sizes:
            return self._require(sorted(set(read_index(self.folder).values())))
        found = [name for name in self.sizes if matches(name, ["*.safetensors"])]
        return found or self._require([_WEIGHTS])

    def fetch(self, names: Iterable[str]) -> None:
        if not (missing := [name for name in names if not (self.folder / name).is_file()]):
            return
        with self._explaining():
            self.folder.mkdir(parents=True, exist_ok=True)
            if sum(self.sizes[name] for name in missing) > shutil.disk_usage(self.folder).free:
                check_space(self.folder, self.to_download(missing), self.name)
            self._snapshot(self.folder.name, missing)

    def parts_of(self, name: str) -> list[str]:
        """List a file, with its other parts if it is of a split GGUF."""
        stem = re.fullmatch(r"(.*)-\d{5}(-of-\d{5}\.gguf)", name)
        parts = f"{glob.escape(stem[1])}-?????{stem[2]}" if stem else glob.escape(name)
        self._require([name])
        return [file for file in self.sizes if fnmatchcase(file, parts)]

    def start_of(self, name: str, nbytes: int) -> bytes:
        """Fetch a file's first bytes, and no more even if the server sends all."""
        url = client.hf_hub_url(self._id, name, revision=self.folder.name)
        headers = client.utils.build_hf_headers() | {"Range": f"bytes=0-{nbytes - 1}"}
        ask = partial(client.get_session().stream, timeout=client.constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with self._explaining(), ask("GET", url, headers=headers) as answer:
            client.utils.hf_raise_for_status(answer)
            return next(answer.iter_bytes(nbytes), b"")

    def fetch_file(self, name: str) -> Path:
        self.fetch(self.parts_of(name))
        self.keep()
        return self.folder / name


@contextmanager
def _bars() -> Iterator[type[Bar]]:
    """Yield a progress bar class for the hub's client, and close the bars that it leaves open."""
    with ExitStack() as made:

        class Closed(Bar):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options)
                made.callback(self.close)

        yield Closed


def _client_errors() -> tuple[type[Exception], ...]:
    from huggingface_hub.utils import httpx

    return OSError, ValueError, httpx.HTTPError


def _explained(name: str, error: BaseException, what: str = "") -> WorkbenchError:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    # The client reports a failed request as "not in the cache", with the failure as its cause.
    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError):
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
    elif isinstance(error, httpx.ReadTimeout):
        cause = "the hub does not answer; try again"
    elif isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
        cause = "the connection to the hub keeps dropping; try again"
    elif isinstance(error, httpx.TransportError | errors.LocalEntryNotFoundError):
        cause = "the hub cannot be reached"
    else:
        return InputError(f"{name}: the download failed: {first_line(error)}")
    return OfflineError(f"{name}: {what}not on this machine, and {cause}")
