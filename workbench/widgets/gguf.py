"""Walk through a GGUF file, key by key and tensor by tensor."""

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import ggufio, plots
from workbench.core.arguments import checked
from workbench.core.errors import no_match, printable
from workbench.core.files import StrPath, reading
from workbench.plots import style
from workbench.plots.gguf import KINDS, draw_bytes, hex_dump
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.scene import Axis, Field, Panel, Pick, Scale, Scene
from workbench.widgets.view import Caption

_SHOWN_BYTES = 64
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
            panels += [
                _strip(name, spans),
                _strip("Its header", spans[spans["kind"].isin(_HEADER)]),
            ]
        items = self._named.index.tolist()
        labels = [
            printable(f"{name}  ·  {kind}, {self._described(kind, name)}")
            for kind, name in self._named[["kind", "name"]].to_numpy()
        ]
        notes = [hex_dump(*self._item(item)) for item in items]
        return Scene(panels, [Pick("item", items, labels, notes=notes)])

    def _item(self, item: int) -> tuple[str, bytes]:
        part, kind, name, start, size = self._spans.iloc[item].tolist()
        with reading(self._file.paths[part - 1], start) as reader:
            data = reader.take(min(size, _SHOWN_BYTES), name)
        place = f"{kind} {printable(name)}: {size:,} bytes from byte {start:,}"
        return f"{place}\n{self._described(kind, name)}", data

    def _described(self, kind: str, name: str) -> str:
        if kind == "tensor":
            return f"{self._file.tensors[name].type}, shape {self._file.tensors[name].shape}"
        keys = self._file.keys
        return f"{keys.type(name)} {keys.preview(name)}" if name in keys else ""

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        spans = self._spans
        part, _, name, *_ = spans.to_numpy()[values["item"]]
        whole, header, dump = style.panels(figure, (10, 5.8), "w;h;d", height_ratios=(1, 1, 1.7))
        in_header = spans[spans["kind"].isin(_HEADER)]
        plots.byte_map(spans, part, mark=name, ax=whole).set_title("The whole file", loc="left")
        plots.byte_map(in_header, part, mark=name, ax=header).set_title("Its header", loc="left")
        draw_bytes(dump, *self._item(values["item"]))
        style.headline(figure, self._caption(values))


def _strip(title: str, spans: pd.DataFrame) -> Panel:
    rows = spans[["kind", "name"]].itertuples()
    labels, picks = zip(
        *(
            (printable(f"{k} {name}").strip(), {"item": n} if k in _NAMED else {})
            for n, k, name in rows
        ),
        strict=True,
    )
    edges = [*spans["start"], (spans["start"] + spans["bytes"]).max()]
    kinds = list(spans["kind"].unique())
    fields = [Field("", spans["kind"].map(kinds.index), 0)]
    fields += [Field("bytes", spans["bytes"], 0), Field("from byte", spans["start"], 0)]
    scale = Scale([KINDS[kind] for kind in kinds], names=kinds)
    return Panel(title, Axis("", [""]), Axis("", labels, picks=picks, edges=edges), fields, scale)
