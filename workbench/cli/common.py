"""What the commands share."""

import argparse
from collections.abc import Callable
from typing import Any

from workbench.core.errors import InputError
from workbench.core.sizes import parse_size

MODEL = "a hub id, a checkpoint folder, or a .safetensors, .gguf or .wbk file"
COLUMN = "the column or field to read from a JSONL, CSV or Parquet text; repeat it to join several"
TEXT = "plain text, JSONL, CSV, Parquet or a folder; repeatable; default: our own four texts"
MEMORY = "the most that the process may hold, such as 8GB; default: most of what is free"
DEVICE = "where the model runs, such as cuda; default: cpu"

Commands = Any  # argparse keeps this type private


def command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None] | None, purpose: str
) -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later flag shares its start.
    added: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, description=purpose, allow_abbrev=False
    )
    added.set_defaults(run=run)
    return added


def group(commands: Commands, name: str, purpose: str) -> Commands:
    return command(commands, name, None, purpose).add_subparsers(required=True, metavar="COMMAND")


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def size(text: str) -> int:
    try:
        return parse_size(text, "it")
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def window_count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor all")
    return None if text == "all" else int(text)


def texts(paths: list[str] | None, column: list[str] | None) -> Any:
    """The files of a repeatable flag as `Text` objects, or None for the default texts."""
    from workbench.models.texts import Text

    if column is not None and not paths:
        raise InputError("--column needs a file to read it from")
    return paths and [Text.read(path, column) for path in paths]
