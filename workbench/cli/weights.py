"""compress, restore and evaluate."""

import argparse
import re
from decimal import Decimal
from pathlib import Path

from workbench.cli.common import MODEL, Commands, command
from workbench.errors import InputError

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}


def add_commands(commands: Commands) -> None:
    add = command(
        commands, "compress", _compress, "store a model's matrices as low-rank factors"
    ).add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("out", metavar="OUT", help="the .genesis file to write")
    add(
        "--method",
        choices=("svd", "fast-svd", "whitened"),
        help="default: svd, or whitened with --calibration",
    )
    add("--rank", type=int, metavar="R", help="default: 128 for feed-forward matrices, else 64")
    add("--energy", type=float, metavar="E", help="choose ranks that keep this share, such as 0.9")
    add("--bits", type=float, metavar="B", help="choose ranks that fit B bits per weight")
    add("--size", type=_size, help="choose ranks that fit this size, such as 60MB (10^6 bytes)")
    add("--residual-rank", type=int, default=0, metavar="R", help="add a block for what is missed")
    add("--select", action="append", metavar="PATTERN", help="only these matrices; repeatable")
    add("--calibration", metavar="TEXT", help="a text file to whiten with")

    add = command(
        commands, "restore", _restore, "rebuild safetensors from a .genesis file"
    ).add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder")
    add("--base", metavar="MODEL", help="the checkpoint that supplies all that FILE lacks")
    add("--dtype", help="bfloat16, float16 or float32; default: the base's, or bfloat16")
    add("--placeholders", action="store_true", help="the original zero-filled layout: a dead model")

    add = command(
        commands, "evaluate", _evaluate, "score a model, alone or against a reference"
    ).add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("--reference", metavar="MODEL", help="adds KL and top-1 agreement")
    add(
        "--text", action="append", metavar="FILE", help="UTF-8; repeatable; default: prose and code"
    )
    add("--window", type=int, metavar="TOKENS", help="default: 512, or the model's context")
    add(
        "--windows", type=_window_count, default=4, metavar="N", help="per text, or all; default: 4"
    )
    add("--stride", type=int, metavar="TOKENS", help="between windows; default: no overlap")
    add("--json", action="store_true", help="print the result as JSON")


def _size(text: str) -> int:
    parsed = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[KMG]?B)?)", text.upper())
    if not parsed:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 60MB")
    return int(Decimal(parsed[1]) * _UNITS[parsed[2]])


def _window_count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor all")
    return None if text == "all" else int(text)


def _compress(arguments: argparse.Namespace) -> None:
    if Path(arguments.out).suffix != ".genesis":
        raise InputError(f"{arguments.out}: the output's name must end in .genesis")
    method = arguments.method or ("whitened" if arguments.calibration else "svd")
    if arguments.calibration and method != "whitened":
        raise InputError(f"--method {method} uses no --calibration")
    from workbench import models, weights

    checkpoint = models.open_checkpoint(arguments.model)
    calibration = None
    if method == "whitened":
        calibration = weights.calibrate(
            checkpoint, arguments.select or "*", text=arguments.calibration
        )
    options = ("rank", "energy", "bits", "size", "residual_rank", "select")
    written = weights.genesis.compress(
        checkpoint,
        arguments.out,
        calibration=calibration,
        fast=method == "fast-svd",
        **{option: getattr(arguments, option) for option in options},
    )
    print(written)


def _restore(arguments: argparse.Namespace) -> None:
    from workbench.weights import genesis

    options = {name: getattr(arguments, name) for name in ("base", "dtype", "placeholders")}
    print(genesis.restore(arguments.file, arguments.folder, **options))


def _evaluate(arguments: argparse.Namespace) -> None:
    from workbench import models

    options = {name: getattr(arguments, name) for name in ("text", "window", "windows", "stride")}
    result = models.evaluate(arguments.model, arguments.reference, **options)
    print(result.to_json() if arguments.json else result)
