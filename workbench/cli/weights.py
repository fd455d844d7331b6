"""compress, restore, heal and evaluate."""

import argparse
import re
from decimal import Decimal
from pathlib import Path

from workbench.cli.common import MODEL, Commands, command, given
from workbench.core.errors import InputError, check_choice

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_METHODS = {".wbk": ("entropy", "data-free"), ".genesis": ("svd", "fast-svd", "whitened")}
_TEXT = "UTF-8; repeatable; default: prose and code"
_DEVICE = "where the model runs, such as cuda; default: cpu"


def add_commands(commands: Commands) -> None:
    parser = command(commands, "compress", _compress, "store a model in fewer bytes")
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("out", metavar="OUT", help="OUT.wbk: a whole model; OUT.genesis: low-rank factors")
    add("--size", type=_size, help="the most that OUT may take, such as 60MB (10^6 bytes)")
    add("--bits", type=float, metavar="B", help="the same, per weight; default for .wbk: 4")
    add("--calibration", metavar="TEXT", help="a text file like what the model will read")
    add(
        "--method",
        choices=[method for methods in _METHODS.values() for method in methods],
        help=".wbk: entropy (default) or data-free; .genesis: svd, or whitened with --calibration",
    )
    add("--device", help=_DEVICE)
    add = parser.add_argument_group("for .genesis only").add_argument
    add("--rank", type=int, metavar="R", help="default: 128 for feed-forward matrices, else 64")
    add("--energy", type=float, metavar="E", help="choose ranks that keep this share, such as 0.9")
    add("--residual-rank", type=int, metavar="R", help="add a block for what is missed")
    add("--select", action="append", metavar="PATTERN", help="only these matrices; repeatable")

    parser = command(commands, "restore", _restore, "rebuild a checkpoint from .wbk or .genesis")
    add = parser.add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder")
    add("--dtype", help="bfloat16, float16 or float32; default: the original's, or bfloat16")
    add = parser.add_argument_group("for .genesis only").add_argument
    add("--base", metavar="MODEL", help="the checkpoint that supplies all that FILE lacks")
    add("--placeholders", action="store_true", help="the original zero-filled layout: a dead model")

    add = command(commands, "heal", _heal, "add a trained low-rank adapter to a file").add_argument
    add("file", metavar="FILE", help="a .wbk or .genesis file")
    add("out", metavar="OUT", help="the same kind of file, larger by the adapter")
    add("--teacher", metavar="MODEL", help="the original to imitate; without it, learn the text")
    add("--text", action="append", metavar="FILE", help=_TEXT)
    add("--base", metavar="MODEL", help="what a .genesis file lacks; default: the teacher")
    add("--rank", type=int, metavar="R", help="default: 2")
    add("--steps", type=int, metavar="N", help="one window each; default: 100")
    add("--device", help=_DEVICE)

    add = command(
        commands, "evaluate", _evaluate, "score a model, alone or against a reference"
    ).add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("--reference", metavar="MODEL", help="adds KL and top-1 agreement")
    add("--text", action="append", metavar="FILE", help=_TEXT)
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
    suffix = Path(arguments.out).suffix.lower()
    if suffix not in _METHODS:
        raise InputError(f"{arguments.out}: the output's name must end in .wbk or .genesis")
    whitened = suffix == ".genesis" and arguments.calibration
    method = arguments.method or ("whitened" if whitened else _METHODS[suffix][0])
    check_choice(f"--method for a {suffix} file", method, _METHODS[suffix])
    if arguments.calibration and method not in ("entropy", "whitened"):
        raise InputError(f"--method {method} uses no --calibration")
    ranks = given(arguments, "rank", "energy", "residual_rank", "select")
    if suffix == ".wbk" and ranks:
        raise InputError(f"--{min(ranks).replace('_', '-')} is for .genesis files; give --size")
    from workbench import models, weights

    if suffix == ".wbk":
        options = given(arguments, "size", "bits", "calibration", "device")
        data_free = method == "data-free"
        print(weights.wbk.compress(arguments.model, arguments.out, data_free=data_free, **options))
        return
    options = ranks | given(arguments, "size", "bits", "device") | {"fast": method == "fast-svd"}
    if method == "whitened":
        options["calibration"] = arguments.calibration or models.default_texts("calibration")
    print(weights.genesis.compress(arguments.model, arguments.out, **options))


def _restore(arguments: argparse.Namespace) -> None:
    from workbench.weights import genesis, wbk

    if Path(arguments.file).suffix.lower() != ".wbk":
        options = given(arguments, "base", "dtype", "placeholders")
        print(genesis.restore(arguments.file, arguments.folder, **options))
    elif arguments.base or arguments.placeholders:
        raise InputError(f"{arguments.file}: is a whole model, and takes no base or placeholders")
    else:
        print(wbk.restore(arguments.file, arguments.folder, dtype=arguments.dtype))


def _heal(arguments: argparse.Namespace) -> None:
    from workbench import weights

    options = given(arguments, "teacher", "text", "base", "rank", "steps", "device")
    print(weights.heal(arguments.file, arguments.out, **options))


def _evaluate(arguments: argparse.Namespace) -> None:
    from workbench import models

    options = {name: getattr(arguments, name) for name in ("text", "window", "windows", "stride")}
    result = models.evaluate(arguments.model, arguments.reference, **options)
    print(result.to_json() if arguments.json else result)
