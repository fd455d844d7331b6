"""Checkpoints on disk: their side files, and what their config leaves in doubt."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from workbench.checkpoints.names import kind_of
from workbench.checkpoints.tensors import TensorInfo, TensorSource
from workbench.core.errors import InputError, listed, log, warn
from workbench.core.files import MAX_TEXT_BYTES, OUR_SUFFIXES, read_bytes, strip_bom
from workbench.core.hub import INDEX
from workbench.core.side_files import (
    CONFIG,
    CONFIG_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    files_in,
    is_side_file,
    links_outside,
    matches,
    without_paths,
)
from workbench.ggufio.file import Keys

_INDISPENSABLE = (CONFIG, *VOCABULARY_FILES, "merges.txt")
_OTHER_TABLES = "pos|wpe|per_layer"  # of positions, and those that Gemma has for each layer


class Checkpoint(TensorSource):
    """Weights on disk. `files` are its weight files; `folder` holds its config and tokenizer."""

    files: list[Path]
    is_gguf = False
    keys = Keys({})  # a GGUF file's, for the package's own use

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def is_step35(self) -> bool:
        return (
            self.config.get("model_type") == "step3p5"
            or self.config.get("architecture") == "step35"
        )

    def _side_paths(self) -> dict[str, Path]:
        """Find its side files. Beside a lone weight file, only a tokenizer's count."""
        paths = files_in(self.folder, ("*", *TOKENIZER_FILES) if self.config else TOKENIZER_FILES)
        named = {path.relative_to(self.folder).as_posix(): path for path in sorted(paths)}
        return {name: path for name, path in named.items() if is_side_file(name)}

    def side_files(self) -> dict[str, bytes]:
        """Read the configs, tokenizer, licence and model card beside its weights, by name."""
        return {name: read_bytes(path, MAX_TEXT_BYTES) for name, path in self._side_paths().items()}

    def shareable_files(self, private: Iterable[Path | None] = ()) -> dict[str, bytes]:
        """Read the side files, but for the `private` ones and links out of the folder."""
        files, withheld = {}, {path.resolve() for path in private if path}
        for name, path in self._side_paths().items():
            if links_outside(path, self.folder):
                cause = f"{self.name}: {name} is a link that leads out of the folder"
                if matches(name, _INDISPENSABLE):
                    raise InputError(f"{cause}; put a copy of the file in its place")
                warn(f"{cause}, so it is left out; to include it, put a copy in its place")
            elif path.resolve() not in withheld or matches(name, _INDISPENSABLE):
                files[name] = read_bytes(path, MAX_TEXT_BYTES)
        return without_paths(files)

    def files_to_pack(self, private: Iterable[Path | None] = ()) -> dict[str, bytes]:
        """Return `shareable_files`, and log what else in the folder is left out."""
        files = self.shareable_files(private)
        own = {INDEX, *(path.name for path in self.files), *(name.split("/")[0] for name in files)}
        left = [
            path.name + "/" * path.is_dir()
            for path in sorted(self.folder.glob("[!.]*") if self.config else ())
            if path.name not in own and path.suffix.lower() not in (*OUR_SUFFIXES, ".work")
        ]
        if left:
            log.info(f"{self.name}: left out {listed(left, 30)}")
        return files


def write_side_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write the files, without any BOM in those that transformers reads: it would fail."""
    for name, data in files.items():
        is_read = matches(name, (*CONFIG_FILES, *TOKENIZER_FILES))
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(strip_bom(data) if is_read else data)


def embedding_and_head(tensors: Mapping[str, TensorInfo]) -> tuple[str | None, str | None]:
    """Return the names of the token embedding and the head; None for one that is not stored."""
    matrices = [name for name, info in tensors.items() if len(info.shape) == 2]
    tables = [n for n in matrices if kind_of(n) == "embedding" and not re.search(_OTHER_TABLES, n)]
    embedding = max(tables, key=lambda name: tensors[name].nbytes, default=None)
    return embedding, next((name for name in matrices if kind_of(name) == "head"), None)


def with_true_tie(
    config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> Mapping[str, Any]:
    """Return the config, marked as untied if both a head and an embedding are stored.

    Fine-tuning often unties them and leaves the flag. transformers then keeps both too.
    """
    if not config or not all(embedding_and_head(tensors)):
        return config
    untied = {**config, "tie_word_embeddings": False}
    if isinstance(inner := config.get("text_config"), dict):
        untied["text_config"] = with_true_tie(inner, tensors)
    return untied


def check_rope(config: Mapping[str, Any]) -> None:
    """Refuse a config that states RoPE twice and differently. transformers would drop one."""
    if isinstance(inner := config.get("text_config"), dict):
        check_rope(inner)
    stated, scaling = config.get("rope_parameters"), config.get("rope_scaling")
    if not isinstance(stated, dict):
        return
    base = config.get("rope_theta")
    if base is not None and stated.get("rope_theta", base) != base:
        raise InputError(
            f"rope_theta is {base!r:.40}, but {stated['rope_theta']!r:.40} in rope_parameters; "
            "keep one of them in config.json"
        )
    if isinstance(scaling, dict) and scaling:
        taken = {**config, "rope_type": scaling.get("type"), **scaling}
        if lost := [k for k, value in stated.items() if value not in (taken.get(k), "default")]:
            raise InputError(
                f"rope_scaling conflicts with rope_parameters, whose {lost[0]} it would replace; "
                "move its entries into rope_parameters in config.json"
            )
