"""Where a tokenizer's bytes go."""

from typing import TYPE_CHECKING

from workbench.core.errors import InputError
from workbench.core.hub import is_hub_id
from workbench.tokenizer import levels
from workbench.tokenizer.capsule import pack
from workbench.tokenizer.source import TokenizerSource, read_files
from workbench.tokenizer.table import read_table
from workbench.tokenizer.v1.table_coding import merge_bits

if TYPE_CHECKING:
    import pandas as pd

_SOME_NAME = "example/tokenizer"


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
