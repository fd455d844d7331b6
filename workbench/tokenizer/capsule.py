"""Packing and unpacking, in the new format and in the original one, and where the bytes go."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.core import hub
from workbench.core.errors import InputError, naming, warn
from workbench.core.files import StrPath, atomic_file, read_bytes
from workbench.core.hub import is_hub_id
from workbench.core.side_files import TOKENIZER_FILES
from workbench.tokenizer import levels
from workbench.tokenizer.binary import MAX_BYTES, text_of
from workbench.tokenizer.source import Files, TokenizerSource, read_base, read_files, read_table
from workbench.tokenizer.v1 import container
from workbench.tokenizer.v1.container import Sections
from workbench.tokenizer.v1.table_coding import merge_bits

if TYPE_CHECKING:
    import pandas as pd

_SOME_NAME = "example/tokenizer"


@dataclass(frozen=True, repr=False)
class Capsule:
    """The bytes `data`, their `sizes` by component, and the `source_bytes` that they stand for."""

    data: bytes
    sizes: dict[str, int]
    source_bytes: int
    _sources: frozenset[Path] = frozenset()

    def save(self, path: StrPath) -> None:
        with atomic_file(path, *self._sources) as file:
            file.write(self.data)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {size:,}" for name, size in self.sizes.items())
        return f"{self.source_bytes:,} bytes of files in a capsule of {len(self.data):,} ({sizes})"


def pack(
    source: TokenizerSource, *, base: TokenizerSource | None = None, legacy: bool = False
) -> Capsule:
    """Pack a tokenizer's files into a capsule, and check that it gives back every byte.

    With a `base` it holds only the difference. `legacy` gives the original layout, which keeps
    the tokenizer but not its bytes or, with a hub name as `base`, nothing but that name.
    """
    files = read_files(source)
    if files.linked:
        raise InputError(
            f"{files.name}: {files.linked[0]} is a link that leads out of the folder; put a copy "
            "of the file in its place"
        )
    if legacy:
        level = _original(files, base)
        return Capsule(level.data, level.sizes, files.nbytes, files.paths)
    known = None if base is None else read_base(base)
    data = container.write(files, known)
    with naming(files.name):
        sections = Sections.read(data)
        if container.read(sections, known) != files:
            raise InputError("the capsule would not give these files back")
    sizes = {"vocabulary": len(sections.spelled + sections.numbers), "merges": len(sections.merges)}
    sizes = {"settings": len(data) - sum(sizes.values()), **sizes}
    sizes = sizes if known is None else {"difference": len(data)}
    return Capsule(data, sizes, files.nbytes, files.paths | (known or files).paths)


def _original(files: Files, base: TokenizerSource | None) -> levels.Level:
    first = levels.raw_files(files)
    if base is not None:
        named = levels.deflate(levels.refer(first, str(base)))
        warn(f"this capsule holds only the name {base}, and nothing of {files.name}")
        return named
    fourth = levels.front_code(levels.pair_merges(levels.pull_settings(first)))
    levels.warn_of_dropped_files(files)
    return levels.deflate(fourth)


def unpack(
    capsule: Capsule | bytes | StrPath, *, base: TokenizerSource | None = None, fetch: bool = False
) -> Files:
    """Return the files of a new or an original capsule. One made against a `base` needs it.

    An original reference capsule only names a hub tokenizer, which `fetch` allows downloading.
    """
    if isinstance(capsule, Capsule | bytes):
        data, name = capsule if isinstance(capsule, bytes) else capsule.data, "the capsule"
    else:
        data, name = read_bytes(capsule, MAX_BYTES), str(capsule)
    with naming(name):
        if data.startswith(container.MAGIC):
            sections = Sections.read(data)
            return container.read(sections, read_base(base) if sections.pin and base else None)
        level = levels.inflate(levels.Level(6, {"capsule": data}))
        if level.number == 5:
            return _referred(text_of(level.data), base, fetch)
        second = levels.spell_merges(levels.expand_vocabulary(level))
        return levels.files_of(levels.restore_settings(second))


def _referred(hub_id: str, base: TokenizerSource | None, fetch: bool) -> Files:
    if base is None and not (fetch and hub.is_hub_id(hub_id)):
        raise InputError(
            f"holds only the name {hub_id!r:.200}; give that tokenizer as the base, or allow its "
            "download with --fetch"
        )
    # Straight to the hub: a name from a file must not pick out a folder on this machine.
    files = read_files(hub.download(hub_id, TOKENIZER_FILES) if base is None else base)
    warn(f"the capsule names {hub_id!r:.200} with no hash, so these files cannot be checked")
    return files


def level_table(source: TokenizerSource) -> "pd.DataFrame":
    """Tabulate the bytes after each level, by component, on both paths and in a new capsule.

    By reference, a tokenizer that is not on the hub goes by a made-up name, and its base is itself.
    """
    import pandas as pd

    files = read_files(source)
    alone = [levels.raw_files(files)]
    for step in (levels.pull_settings, levels.pair_merges, levels.front_code, levels.deflate):
        alone.append(step(alone[-1]))
    named = [levels.refer(alone[0], files.name if is_hub_id(files.name) else _SOME_NAME)]
    for step in (levels.deflate, levels.packetize):
        named.append(step(named[-1]))
    rows = []
    for path, chain, base, needs in (
        ("self-contained", alone, None, "nothing"),
        ("by reference", named, files, "the whole tokenizer"),
    ):
        stages = {f"L{level.number} {levels.NAMES[level.number]}": level.sizes for level in chain}
        stages["new capsule"] = pack(files, base=base).sizes
        rows += [
            {"path": path, "level": stage, "bytes": sum(sizes.values()), "receiver_needs": needs}
            | sizes
            for stage, sizes in stages.items()
        ]
    return pd.DataFrame(rows).convert_dtypes()


def merge_table(source: TokenizerSource) -> "pd.DataFrame":
    """List each merge, with the `bits` by which it lengthens the new capsule."""
    import pandas as pd

    files = read_files(source)
    table = read_table(files)
    if not table.merges:
        raise InputError(f"{files.name}: has no merges")
    merges = pd.DataFrame(table.merges, columns=["left", "right"], dtype=object)
    return merges.assign(bits=list(merge_bits(table))).rename_axis("merge").reset_index()
