"""A study's `study.json`, version 1: what it studies, and how it was last set up.

docs/studies.md lists the fields. Paths are relative to the folder, so that it holds none of a home.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.core.errors import InputError
from workbench.core.files import as_path, atomic_file, read_json_object
from workbench.core.hub import display_name, hub_name, public_name, sample_model
from workbench.models.texts import DefaultText, Text, default_texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.engine import Engine
from workbench.weights.lab.measure import versions

NAME, FORMAT, VERSION = "study.json", "workbench-study", 1


def write(engine: Engine, model: object, texts: Sequence[Text], settings: dict[str, Any]) -> None:
    folder, source = engine.cache.folder, engine.source
    about = {"name": public_name(source.name), "sha256": engine.weights_sha256}
    given = model.name if isinstance(model, Checkpoint) else model
    if source.name == display_name(sample_model()) and engine.files:
        about["bundled"] = sample_model().name
    elif isinstance(given, str) and (name := hub_name(given)):
        revision, _, file = engine.files[0].as_posix().rpartition("/snapshots/")[2].partition("/")
        is_folder = file.endswith(".safetensors")
        about |= {"hub": name["repo"], "revision": revision, "file": "" if is_folder else file}
    elif isinstance(given, str | os.PathLike):
        about["path"] = _relative(as_path(given), folder)
    if engine.given:
        calibration: object = {"path": engine.given.path and _relative(engine.given.path, folder)}
    else:
        calibration = [*map(_stored_text, engine.texts)]
    record = {
        "format": FORMAT,
        "version": VERSION,
        "model": about,
        "settings": settings,
        "calibration": calibration,
        "text": [*map(_stored_text, texts)],
        "versions": versions(),
    }
    with atomic_file(folder / NAME) as output:
        output.write(json.dumps(record | {"checksum": _checksum(record)}, indent=1).encode())


def read(folder: Path) -> dict[str, Any]:
    if not (path := folder / NAME).exists():
        raise InputError(f"{folder}: is not a study: it has no {NAME}")
    if (record := read_json_object(path)).get("format") != FORMAT:
        raise InputError(f"{path}: is not the record of a study")
    if (version := record.get("version")) != VERSION:
        raise InputError(f"{path}: study version {version!s:.20} is not supported, only {VERSION}")
    if record.pop("checksum", None) != _checksum(record):
        raise InputError(f"{path}: fails its checksum; delete it, and call Study(model, folder)")
    return record


def arguments(folder: Path, known: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Study` that a folder records, but for those that are `known`."""
    record = read(folder)
    makers = {"model": _model, "calibration": _calibration, "text": _texts}
    made = {key: make(record[key], folder) for key, make in makers.items() if key not in known}
    return {**record["settings"], **made, **known}


def _checksum(record: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.absolute(), folder.resolve()
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()


def _model(about: Mapping[str, str], folder: Path) -> str | Path:
    if "hub" in about:
        return f"{about['hub']}@{about['revision']}" + f"/{about['file']}" * bool(about["file"])
    if "bundled" in about:
        return sample_model()
    if (
        "path" in about
        and (path := Path(os.path.normpath(folder.resolve() / about["path"]))).exists()
    ):
        return path
    raise InputError(f"{folder}: its model, {about['name']}, is not at hand; give it as `model`")


def _calibration(stored: Any, folder: Path) -> Sequence[Text] | Calibration:
    if isinstance(stored, list):
        return _texts(stored, folder)
    if not stored["path"]:
        raise InputError(f"{folder}: its calibration was in memory; give it as `calibration`")
    return Calibration.load(folder / stored["path"])


def _stored_text(text: Text) -> dict[str, Any]:
    """Describe a text. One of the user's own is copied in, since it may have no file."""
    about = {"name": text.name, "sha256": text.sha256, "answers_only": text.answers_only}
    if isinstance(text, DefaultText):
        return about | {"origin": text.origin}
    return about | {"origin": text.origin, "content": text.content, "chats": text.conversations}


def _texts(stored: Sequence[Mapping[str, Any]], _: Path) -> list[Text]:
    ours = {(t.name, t.origin): t for t in (*default_texts(), *default_texts("calibration"))}
    texts = [
        Text(each["name"], each["content"], each["origin"], conversations=tuple(each["chats"]))
        if "content" in each
        else ours[each["name"], each["origin"]]
        for each in stored
    ]
    pairs = zip(texts, stored, strict=True)
    return [replace(text, answers_only=each["answers_only"]) for text, each in pairs]
