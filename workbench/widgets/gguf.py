"""Walk through a GGUF file, key by key and tensor by tensor."""

import ipywidgets
import pandas as pd

from workbench import ggufio
from workbench.core.arguments import checked
from workbench.core.errors import no_match, printable
from workbench.core.files import StrPath, reading
from workbench.plots.files import span_panel
from workbench.plots.scene import Pick, Scene
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption

_SHOWN_BYTES, _BYTES_PER_LINE = 64, 16
_HEADER = ("preamble", "key", "tensor table")
_NAMED = ("key", "tensor")


class GgufExplorer(Explorer):
    """Search the keys and tensors; see where one lies in the file, and its first bytes.

    It opens on the one called `name`, or else on the first key.
    """

    @checked
    def __init__(self, path: StrPath | ggufio.GgufFile, name: str | None = None) -> None:
        self._file = ggufio.open_gguf(path)
        self._spans = self._file.byte_map()
        self._named = self._spans[self._spans["kind"].isin(_NAMED)]
        options = list(zip(self._named["name"], self._named.index.tolist(), strict=True))
        start = next((row for label, row in options if name in (label, None)), None)
        if start is None:
            raise no_match(list(self._named["name"]), name or "", str(self._file.paths[0]))
        super().__init__(
            {"item": ipywidgets.Dropdown(options=options, value=start)}, picks=["item"]
        )

    def table(self) -> pd.DataFrame:
        """Every span of the file, with the chosen one first."""
        item = self._values()["item"]
        return pd.concat([self._spans.loc[[item]], self._spans.drop(item)])

    def _caption(self, values: Values) -> Caption:
        sizes = self._spans.groupby("kind")["bytes"].sum()
        return Caption(
            f"{sizes.get('tensor', 0) / sizes.sum():.1%}",
            f"of these {sizes.sum():,} bytes are the values of {len(self._file.tensors):,} "
            f"tensors. Its {len(self._file.keys):,} keys take {sizes.get('key', 0):,} bytes.",
        )

    def _view(self, values: Values) -> Scene:
        panels = []
        for part, spans in self._spans.groupby("part"):
            name = f"Part {part}" if len(self._file.parts) > 1 else "The whole file"
            for title, rows in ((name, spans), ("Its header", spans[spans["kind"].isin(_HEADER)])):
                picks = [{"item": n} if kind in _NAMED else {} for n, kind in rows["kind"].items()]
                panels.append(span_panel(title, rows, picks))
        items = self._named.index.tolist()
        labels = [
            printable(f"{name}  ·  {kind}, {self._described(kind, name)}")
            for kind, name in self._named[["kind", "name"]].to_numpy()
        ]
        menu = Pick("item", items, labels, notes=[*map(self._hex_dump, items)])
        first = 2 * (self._spans["part"][values["item"]] - 1)  # a still shows only this part
        return Scene(panels, [menu], layout=[[first], [first + 1]])

    def _hex_dump(self, item: int) -> str:
        part, kind, name, start, size = self._spans.iloc[item].tolist()
        with reading(self._file.paths[part - 1], start) as reader:
            data = reader.take(min(size, _SHOWN_BYTES), name)
        place = f"{kind} {printable(name)}: {size:,} bytes from byte {start:,}"
        lines = [place, self._described(kind, name), ""]
        for at in range(0, len(data), _BYTES_PER_LINE):
            row = data[at : at + _BYTES_PER_LINE]
            text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
            lines.append(f"{row.hex(' '):{3 * _BYTES_PER_LINE}} {text}")
        return "\n".join(lines)

    def _described(self, kind: str, name: str) -> str:
        if kind == "tensor":
            return f"{self._file.tensors[name].type}, shape {self._file.tensors[name].shape}"
        keys = self._file.keys
        return f"{keys.type(name)} {keys.preview(name)}" if name in keys else ""
