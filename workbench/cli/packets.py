"""packets split and join."""

import argparse

from workbench.cli.common import Commands, command, given, group
from workbench.core.errors import InputError, naming, printable
from workbench.core.files import atomic_file, check_new_folder, check_output, read_bytes


def add_commands(commands: Commands) -> None:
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
