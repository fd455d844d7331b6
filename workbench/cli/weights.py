"""compress, calibrate, restore and heal."""

import argparse
from pathlib import Path
from typing import Any

from workbench.cli import evaluate
from workbench.cli.common import (
    COLUMN,
    DEVICE,
    MEMORY,
    MODEL,
    TEXT,
    Commands,
    command,
    given,
    size,
    texts,
)
from workbench.core.errors import InputError, check_choice
from workbench.core.files import check_output

_METHODS = {
    ".gguf": ("blocks",),
    ".wbk": ("entropy", "data-free"),
    ".genesis": ("svd", "fast-svd", "whitened"),
}
_SAVED = (".safetensors", ".calibration")
_RANKS = ("rank", "energy", "residual_rank", "select")
_ONLY_FOR = {
    **dict.fromkeys(_RANKS, (".genesis",)),
    **dict.fromkeys(("memory", "seed", "tokens", "dry_run", "scheduler"), (".gguf", ".wbk")),
    **dict.fromkeys(("type", "like", "template", "recipe"), (".gguf",)),
}


def add_commands(commands: Commands) -> None:
    parser = command(commands, "compress", _compress, "store a model in fewer bytes")
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL)
    add(
        "out",
        metavar="OUT",
        help="OUT.gguf: runs in llama.cpp; OUT.wbk: smaller; OUT.genesis: factors",
    )
    add("--size", type=size, help="the most that OUT may take, such as 60MB, 4G or 3.5GiB")
    add("--bits", type=float, metavar="B", help="the same, per weight; default for .wbk: 4")
    add(
        "--method",
        choices=[method for methods in _METHODS.values() for method in methods],
        help=".wbk: entropy (default) or data-free; .genesis: svd, or whitened with --calibration",
    )
    _add_calibration_flags(parser, "; or one file from `workbench calibrate`")
    add(
        "--dry-run",
        action="store_true",
        default=None,
        help="make every check, and print the memory, disk and download needed",
    )
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster that codes the matrices")
    add = parser.add_argument_group("for .gguf only").add_argument
    add("--type", help="one type for every matrix, such as Q4_K")
    add("--like", metavar="GGUF", help="take each tensor's type from this file, or ORG/REPO:Q4_K_M")
    add("--recipe", metavar="FILE", help="a saved weights.Recipe of llama.cpp's types")
    add("--template", metavar="GGUF", help="for other families: llama.cpp's own unquantized GGUF")
    add = parser.add_argument_group("for .genesis only").add_argument
    add("--rank", type=int, metavar="R", help="default: 128 for feed-forward matrices, else 64")
    add("--energy", type=float, metavar="E", help="choose ranks that keep this share, such as 0.9")
    add("--residual-rank", type=int, metavar="R", help="add a block for what is missed")
    add("--select", action="append", metavar="PATTERN", help="only these matrices; repeatable")

    parser = command(commands, "calibrate", _calibrate, "measure a model once, for several sizes")
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("out", metavar="OUT", help="OUT.calibration, to give to --calibration")
    _add_calibration_flags(parser, "")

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
    add("--teacher", metavar="MODEL", help="the original to imitate; without it, learn --text")
    add("--text", action="append", metavar="FILE", help=TEXT)
    add("--column", action="append", metavar="NAME", help=COLUMN)
    add("--base", metavar="MODEL", help="what a .genesis file lacks; default: the teacher")
    add("--rank", type=int, metavar="R", help="default: 2")
    add("--steps", type=int, metavar="N", help="one window each; default: 100")
    add("--device", help=DEVICE)

    evaluate.add_command(commands)


def _add_calibration_flags(parser: argparse.ArgumentParser, or_else: str) -> None:
    add, like = parser.add_argument, "text like what the model will read; repeatable"
    add("--calibration", action="append", metavar="TEXT", help=like + or_else)
    add("--tokens", type=int, metavar="N", help="to calibrate on; default: 16,384 to 32,768")
    add("--blend", type=float, metavar="SHARE", help="of default text beside yours; default: 0.25")
    add("--column", action="append", metavar="NAME", help=COLUMN)
    add("--memory", type=size, help=MEMORY)
    add("--seed", type=int, metavar="N", help="chooses the windows; default: 0")
    add("--device", help=DEVICE)


def _compress(arguments: argparse.Namespace) -> None:
    suffix = Path(arguments.out).suffix.lower()
    if suffix not in _METHODS:
        raise InputError(f"{arguments.out}: the output's name must end in .gguf, .wbk or .genesis")
    whitened = suffix == ".genesis" and arguments.calibration
    method = arguments.method or ("whitened" if whitened else _METHODS[suffix][0])
    check_choice(f"--method for a {suffix} file", method, _METHODS[suffix])
    if arguments.calibration and method not in ("blocks", "entropy", "whitened"):
        raise InputError(f"--method {method} uses no --calibration")
    for flag, suffixes in _ONLY_FOR.items():
        if getattr(arguments, flag) is not None and suffix not in suffixes:
            raise InputError(f"--{flag.replace('_', '-')} is for {' and '.join(suffixes)} files")
    from workbench import convert, models, weights
    from workbench.core.cache import work_cache
    from workbench.core.jobs import dask_cluster
    from workbench.weights.needs import NotFetchedError

    options = given(arguments, "device", "memory", "seed") | _calibration(arguments)
    sizes = given(arguments, "size", "bits", "type", "like", *_RANKS)
    if arguments.recipe is not None:
        sizes["recipe"] = weights.Recipe.load(arguments.recipe)
    if suffix == ".genesis":
        if method == "whitened":
            options.setdefault("calibration", models.default_texts("calibration"))
        fast = method == "fast-svd"
        print(
            weights.genesis.compress(arguments.model, arguments.out, fast=fast, **options, **sizes)
        )
        return
    if method == "data-free":
        options["data_free"] = True
    settings = weights.wbk.Settings(calibration_tokens=arguments.tokens)
    options |= (
        given(arguments, "tokens", "template") if suffix == ".gguf" else {"settings": settings}
    )
    writer: Any = convert if suffix == ".gguf" else weights.wbk
    with dask_cluster(arguments.scheduler) as executor:
        if not arguments.dry_run:
            print(
                writer.compress(
                    arguments.model, arguments.out, executor=executor, **options, **sizes
                )
            )
            return
    try:
        check_output(arguments.out)
        encoder = writer.Encoder(
            arguments.model, cache=work_cache(arguments.out), fetch=False, **options
        )
        print(encoder.needs(arguments.out, **sizes))
    except NotFetchedError as early:
        print(early.args[0])


def _calibration(arguments: argparse.Namespace) -> dict[str, Any]:
    from workbench.weights import Calibration

    paths = arguments.calibration or []
    saved = [path for path in paths if Path(path).suffix.lower() in _SAVED]
    if arguments.blend is not None and (saved or not paths):
        raise InputError("--blend needs a text of your own, given with --calibration")
    if saved:
        if arguments.tokens is not None:
            raise InputError(f"{saved[0]}: has read its tokens already, so it takes no --tokens")
        if len(paths) > 1:
            raise InputError(f"{saved[0]}: is a whole calibration, and takes no other beside it")
        return {"calibration": Calibration.load(saved[0])}
    read = texts(paths, arguments.column)
    return {"calibration": read, **given(arguments, "blend")} if read else {}


def _calibrate(arguments: argparse.Namespace) -> None:
    from workbench.core.cache import resuming
    from workbench.weights.needs import announce, check_needs, engine_for_writing

    if Path(arguments.out).suffix.lower() not in _SAVED:
        raise InputError(f"{arguments.out}: the output's name must end in {' or '.join(_SAVED)}")
    options = given(arguments, "device", "memory", "seed", "tokens") | _calibration(arguments)
    check_output(arguments.out)
    with resuming(arguments.out) as cache:
        engine = engine_for_writing(arguments.model, cache=cache, **options)
        engine.check_output(arguments.out)
        announce(engine, check_needs(engine, 0, calibrated=True))
        engine.calibration.save(arguments.out)
    print(engine.calibration)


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

    options = given(arguments, "teacher", "base", "rank", "steps", "device")
    options["text"] = texts(arguments.text, arguments.column)
    print(weights.heal(arguments.file, arguments.out, **options))
