"""The `workbench` command: arguments and printing only."""

import argparse
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import workbench
from workbench.errors import InputError, WorkbenchError, WorkbenchWarning, naming
from workbench.files import atomic_file, read_bytes

_MODEL = "a hub id, a checkpoint folder, or a .safetensors or .gguf file"
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Leaving by an exception lets a half-written output be removed.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", WorkbenchWarning)
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            arguments.run(arguments)
    except WorkbenchError as error:
        _tell(str(error))
        return 1
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _tell(message: str) -> None:
    # Names come from files, and must not break the line or steer the terminal.
    printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
    print(f"workbench: {printable}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench",
        description="Shrink language models and measure the cost.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=workbench.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, purpose: str) -> argparse.ArgumentParser:
        # An abbreviation that works today would break when a later flag shares its start.
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    add = command("lab", _lab, "open the notebooks in JupyterLab").add_argument
    add(
        "folder", nargs="?", default="notebooks", metavar="DIR", help="missing ones are copied here"
    )

    add = command(
        "compress", _compress, "store a model's matrices as low-rank factors"
    ).add_argument
    add("model", metavar="MODEL", help=_MODEL)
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

    add = command("restore", _restore, "rebuild safetensors from a .genesis file").add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder")
    add("--base", metavar="MODEL", help="the checkpoint that supplies all that FILE lacks")
    add("--dtype", help="bfloat16, float16 or float32; default: the base's, or bfloat16")
    add("--placeholders", action="store_true", help="the original zero-filled layout: a dead model")

    add = command("evaluate", _evaluate, "score a model, alone or against a reference").add_argument
    add("model", metavar="MODEL", help=_MODEL)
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

    tokenizer = command("tokenizer", None, "store a tokenizer's files in a small capsule")
    packets = command("packets", None, "send a file over a lossy link")

    commands = tokenizer.add_subparsers(required=True, metavar="COMMAND")
    add = command("pack", _pack, "write a capsule that gives back every file exactly").add_argument
    add("source", metavar="SOURCE", help="a hub id, a folder, a tokenizer.json or a vocab.json")
    add("out", metavar="OUT")
    add("--base", metavar="SOURCE", help="store only the difference from this tokenizer")
    add("--legacy", action="store_true", help="the original layout; with --base, only its hub name")

    add = command("unpack", _unpack, "write a capsule's files").add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder")
    add("--base", metavar="SOURCE", help="the tokenizer that the capsule was made against")
    add(
        "--fetch", action="store_true", help="download the tokenizer that an original capsule names"
    )

    commands = packets.add_subparsers(required=True, metavar="COMMAND")
    add = command("split", _split, "cut a file into packets, with parity").add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder, for one .bin per packet")
    add("--code", choices=("xor", "rs", "raptorq"), help="default: rs (Reed-Solomon)")
    add("--loss", type=float, help="the share of packets to expect lost; default: 0.1")
    add("--target", type=float, help="the chance that the file arrives; default: 0.99")
    add("--parity", type=int, metavar="N", help="send N parity packets, whatever the target")
    add("--packet-size", type=int, metavar="BYTES", help="default: 255")
    add("--single-file", action="store_true", help="write all packets to one file named DIR")
    add("--chirp28", action="store_true", help="the original 28 packets and their manifest")

    add = command("join", _join, "rebuild a file from the packets that arrived").add_argument
    add("folder", metavar="DIR", help="a folder of packets, or a single file of them")
    add("out", metavar="OUT")
    add("--transfer", metavar="ID", help="which one, if DIR holds several")
    return parser


def _size(text: str) -> int:
    parsed = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[KMG]?B)?)", text.upper())
    if not parsed:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 60MB")
    return int(Decimal(parsed[1]) * _UNITS[parsed[2]])


def _window_count(text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor all")
    return None if text == "all" else int(text)


def _lab(arguments: argparse.Namespace) -> None:
    from workbench import lab

    lab.launch(arguments.folder)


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


def _given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _check_apart(source: str, out: str) -> None:
    if Path(source).resolve() == Path(out).resolve():
        raise InputError(f"{out}: is the input; write somewhere else")


def _pack(arguments: argparse.Namespace) -> None:
    from workbench import tokenizer

    capsule = tokenizer.pack(arguments.source, base=arguments.base, legacy=arguments.legacy)
    capsule.save(arguments.out)
    print(capsule)


def _unpack(arguments: argparse.Namespace) -> None:
    from workbench import tokenizer

    files = tokenizer.unpack(arguments.file, base=arguments.base, fetch=arguments.fetch)
    files.save(arguments.folder)
    print(f"{arguments.folder}: {len(files)} files, {files.nbytes:,} bytes")


def _split(arguments: argparse.Namespace) -> None:
    from workbench import link

    options = _given(arguments, "code", "loss", "target", "parity", "packet_size")
    if arguments.chirp28 and (
        options.keys() - {"code"} or arguments.single_file or arguments.code not in (None, "xor")
    ):
        raise InputError("--chirp28 is one fixed layout, and takes no other option")
    _check_apart(arguments.file, arguments.folder)
    payload = read_bytes(arguments.file, link.packet.MAX_TRANSFER_BYTES)
    if arguments.chirp28:
        with naming(arguments.file):
            link.chirp28.check_fits(payload)
        link.save_chirp28(payload, arguments.folder)
        print(f"{len(payload):,} bytes as 28 packets of 255, of which one may be lost")
        return
    with naming(arguments.file):
        transfer = link.split(payload, **options)
    link.save(transfer, arguments.folder, single_file=arguments.single_file)
    print(transfer)


def _join(arguments: argparse.Namespace) -> None:
    from workbench import link

    _check_apart(arguments.folder, arguments.out)
    payload = link.receive(arguments.folder, arguments.transfer)
    with atomic_file(arguments.out) as file:
        file.write(payload)
    print(f"{arguments.out}: {len(payload):,} bytes")
