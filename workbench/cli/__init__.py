"""The `workbench` command: arguments and printing only."""

import argparse
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn, TextIO

import workbench
from workbench.cli import files, weights
from workbench.cli.common import COLUMN, DEVICE, MEMORY, MODEL, TEXT, command, size, window_count
from workbench.core.errors import WorkbenchError, WorkbenchWarning, log, printable


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # Leaving by an exception lets a half-written output be removed.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    log.addHandler(notes := _Notes())
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), redirect_stdout(_Escaping(sys.stdout)):
            warnings.simplefilter("always", WorkbenchWarning)
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            arguments.run(arguments)
    except WorkbenchError as error:
        _tell(str(error))
        return 1
    except KeyboardInterrupt:
        _tell("interrupted")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(notes)
        signal.signal(signal.SIGTERM, previous)
    return 0


class _Escaping(io.TextIOBase):
    """Whatever a command prints, no name in it can steer the terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write("\n".join(map(printable, text.split("\n"))))
        self._stream.flush()
        return len(text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(record.getMessage())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _tell(message: str) -> None:
    print(f"workbench: {printable(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="workbench",
        description="Shrink language models and measure the cost.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=workbench.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add = command(commands, "lab", _lab, "open the notebooks in JupyterLab").add_argument
    add(
        "folder", nargs="?", default="notebooks", metavar="DIR", help="missing ones are copied here"
    )
    add = command(commands, "report", _report, "run notebooks and write them as HTML").add_argument
    add("folder", metavar="DIR", help="where NAME.html and index.html go")
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a path or a number; default: all")
    add("--model", metavar="MODEL", help="in place of each notebook's own MODEL")
    add("--no-code", action="store_true", help="show only prose and results")
    add("--no-run", action="store_true", help="use the outputs that are saved in the notebooks")
    purpose = "write the notebooks for a class, without answers or outputs"
    add = command(commands, "handout", _handout, purpose).add_argument
    add("folder", metavar="DIR", help="a new or empty folder")
    purpose = "write a page about a model or its compressed files, and its notebook"
    add = command(commands, "explain", _explain, purpose).add_argument
    add("model", metavar="MODEL", help=f"the original: {MODEL}")
    add("files", nargs="*", metavar="FILE", help="a .gguf or .wbk made from it, by anyone")
    add("--out", required=True, metavar="DIR", help="for explain.html, explain.ipynb and a study")
    add("--text", action="append", default=[], metavar="FILE", help=TEXT)
    add("--column", action="append", metavar="NAME", help=COLUMN)
    add("--windows", type=window_count, default=4, metavar="N", help="per text, or all; default: 4")
    add("--context", type=int, metavar="TOKENS", help="to give the memory for; default: 4096")
    add("--memory", type=size, help=MEMORY)
    add("--device", help=DEVICE)
    weights.add_commands(commands)
    files.add_tokenizer_commands(commands)
    files.add_packets_commands(commands)
    files.add_gguf_commands(commands)
    return parser


def _report(arguments: argparse.Namespace) -> None:
    from workbench import reports

    options = {"model": arguments.model, "code": not arguments.no_code, "run": not arguments.no_run}
    for page in reports.report(arguments.folder, arguments.notebooks, **options):
        print(printable(str(page)))


def _handout(arguments: argparse.Namespace) -> None:
    from workbench import lab

    print(*lab.handout(arguments.folder), sep="\n")


def _explain(arguments: argparse.Namespace) -> None:
    from workbench import explain

    first, paths = explain.write(**{k: v for k, v in vars(arguments).items() if k != "run"})
    print(first, "", *paths, sep="\n")


def _lab(arguments: argparse.Namespace) -> None:
    from workbench import lab

    lab.launch(arguments.folder)
