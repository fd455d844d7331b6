"""gguf show, diff, set, remove, add-mask-token and convert."""

import argparse

from workbench.cli.common import MODEL, Commands, command, group
from workbench.core.errors import naming, printable
from workbench.core.files import check_output, read_text

_OUT = "write here; by default FILE is replaced atomically"


def add_commands(commands: Commands) -> None:
    commands = group(commands, "gguf", "inspect, edit and write GGUF files")
    add = command(commands, "show", _show, "list a file's keys and tensors").add_argument
    add("file", metavar="FILE", help="a GGUF file, or any part of a split one")
    add("--json", action="store_true", help="print JSON, with arrays in full")

    add = command(commands, "diff", _diff, "list the keys and tensors that differ").add_argument
    add("file", metavar="FILE")
    add("other", metavar="OTHER")
    add("--headers", action="store_true", help="do not read the tensors' data")

    add = command(commands, "set", _set, "set or add a key").add_argument
    add("file", metavar="FILE")
    add("key", metavar="KEY")
    add("value", metavar="VALUE", help="text, a number, true or false, or a JSON list")
    add("--type", metavar="T", help="such as u32, f32, bool, string or [i32]; default: llama.cpp's")
    add("--from-file", action="store_true", help="VALUE names a UTF-8 file that holds the value")
    add("-o", "--out", help=_OUT)

    add = command(commands, "remove", _remove, "remove a key").add_argument
    add("file", metavar="FILE")
    add("key", metavar="KEY")
    add("-o", "--out", help=_OUT)

    add = command(commands, "add-mask-token", _mask, "name a draft model's mask token").add_argument
    add("file", metavar="FILE")
    add("--id", type=int, help="default: the value of dflash.mask_token_id")
    add("-o", "--out", help=_OUT)

    add = command(commands, "convert", _convert, "write a model as GGUF").add_argument
    add("model", metavar="MODEL", help=MODEL)
    add("out", metavar="OUT")
    add("--type", help="f32, f16, bf16 or q8_0; default: the checkpoint's own")
    add("--template", metavar="GGUF", help="for other families: an unquantized GGUF of MODEL")
    add(
        "--copy-indexers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="GLM-DSA: fill shared layers, as build 9222 needs; default: yes",
    )
    add("--no-mtp", action="store_true", help="GLM-DSA: leave out the draft layers")


def _show(arguments: argparse.Namespace) -> None:
    from workbench import ggufio

    file = ggufio.open_gguf(arguments.file)
    print(file.to_json() if arguments.json else file)
    file.check()


def _diff(arguments: argparse.Namespace) -> None:
    from workbench import ggufio
    from workbench.core import display

    table = ggufio.diff(arguments.file, arguments.other, data=not arguments.headers)
    print(display.columns(table) if len(table) else "no difference")


def _set(arguments: argparse.Namespace) -> None:
    from workbench import ggufio
    from workbench.ggufio import editing, values

    key, keys = arguments.key, ggufio.open_gguf(arguments.file).keys
    text = arguments.value
    if arguments.from_file:
        check_output(arguments.out or arguments.file, arguments.value)
        text = read_text(arguments.value)
    with naming(arguments.file):
        kind = arguments.type or editing.usual_type(keys, key)
        value = values.parse_value(text, kind and values.parse_type(kind))
    keys = ggufio.set_key(arguments.file, key, value, arguments.type, out=arguments.out).keys
    print(printable(f"{key}: {keys.type(key)} {keys.preview(key)}"))


def _remove(arguments: argparse.Namespace) -> None:
    from workbench import ggufio

    print(ggufio.remove_key(arguments.file, arguments.key, out=arguments.out).summary())


def _mask(arguments: argparse.Namespace) -> None:
    from workbench.ggufio.editing import MASK_KEY, add_mask_token

    file = add_mask_token(arguments.file, arguments.id, out=arguments.out)
    print(f"{MASK_KEY}: {file.keys[MASK_KEY]}")


def _convert(arguments: argparse.Namespace) -> None:
    from workbench import convert

    options = {"copy_indexers": arguments.copy_indexers, "mtp": not arguments.no_mtp}
    options |= {"template": arguments.template}
    print(convert.to_gguf(arguments.model, arguments.out, arguments.type, **options).summary())
