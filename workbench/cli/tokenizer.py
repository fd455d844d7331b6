"""tokenizer pack and unpack."""

import argparse

from workbench.cli.common import Commands, command, group
from workbench.core.errors import printable
from workbench.core.files import check_new_folder, check_output


def add_commands(commands: Commands) -> None:
    commands = group(commands, "tokenizer", "store a tokenizer's files in a small capsule")
    add = command(
        commands, "pack", _pack, "write a capsule that gives back every file exactly"
    ).add_argument
    add("source", metavar="SOURCE", help="a hub id, a folder, a tokenizer.json or a vocab.json")
    add("out", metavar="OUT")
    add("--base", metavar="SOURCE", help="store only the difference from this tokenizer")
    add("--legacy", action="store_true", help="the original layout; with --base, only its hub name")

    add = command(commands, "unpack", _unpack, "write a capsule's files").add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder")
    add("--base", metavar="SOURCE", help="the tokenizer that the capsule was made against")
    add(
        "--fetch", action="store_true", help="download the tokenizer that an original capsule names"
    )


def _pack(arguments: argparse.Namespace) -> None:
    from workbench import tokenizer

    check_output(arguments.out, arguments.source, arguments.base)
    capsule = tokenizer.pack(arguments.source, base=arguments.base, legacy=arguments.legacy)
    capsule.save(arguments.out)
    print(capsule)


def _unpack(arguments: argparse.Namespace) -> None:
    from workbench import tokenizer

    check_new_folder(arguments.folder)
    files = tokenizer.unpack(arguments.file, base=arguments.base, fetch=arguments.fetch)
    files.save(arguments.folder)
    print(f"{printable(arguments.folder)}: {len(files)} files, {files.nbytes:,} bytes")
