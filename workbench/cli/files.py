"""The commands that run no model: `tokenizer`, `packets` and `gguf`."""

import argparse

from workbench.cli.common import MODEL, Commands, command, given, group
from workbench.core.errors import InputError, naming, printable
from workbench.core.files import atomic_file, check_new_folder, check_output, read_bytes, read_text

_OUT = "write here; by default FILE is replaced atomically"


def add_tokenizer_commands(commands: Commands) -> None:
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


def add_packets_commands(commands: Commands) -> None:
    commands = group(commands, "packets", "send a file over a lossy link")
    add = command(commands, "split", _split, "cut a file into packets, with parity").add_argument
    add("file", metavar="FILE")
    add("folder", metavar="DIR", help="a new or empty folder, for one .bin per packet")
    add("--code", choices=("xor", "rs", "raptorq"), help="default: rs (Reed-Solomon)")
    add("--loss", type=float, help="the share of packets to expect lost; default: 0.1")
    add("--target", type=float, help="the chance that the file arrives; default: 0.99")
    add("--parity", type=int, metavar="N", help="send N parity packets, whatever the target")
    add("--packet-size", type=int, metavar="BYTES", help="default: 255")
    add("--single-file", action="store_true", help="write all packets to one file named DIR")
    add("--chirp28", action="store_true", help="the original 28 packets and their manifest")

    add = command(
        commands, "join", _join, "rebuild a file from the packets that arrived"
    ).add_argument
    add("folder", metavar="DIR", help="a folder of packets, or a single file of them")
    add("out", metavar="OUT")
    add("--transfer", metavar="ID", help="which one, if DIR holds several")


def _split(arguments: argparse.Namespace) -> None:
    from workbench import link

    options = given(arguments, "code", "loss", "target", "parity", "packet_size")
    if arguments.chirp28 and (
        options.keys() - {"code"} or arguments.single_file or arguments.code not in (None, "xor")
    ):
        raise InputError("--chirp28 is one fixed layout, and takes no other option")
    if arguments.single_file:
        check_output(arguments.folder, arguments.file)
    else:
        check_new_folder(arguments.folder)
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

    check_output(arguments.out, arguments.folder)
    payload = link.receive(arguments.folder, arguments.transfer)
    with atomic_file(arguments.out) as file:
        file.write(payload)
    print(f"{printable(arguments.out)}: {len(payload):,} bytes")


def add_gguf_commands(commands: Commands) -> None:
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
