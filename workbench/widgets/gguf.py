"""Walk through a GGUF file, key by key and tensor by tensor."""

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import ggufio, plots
from workbench.core.errors import InputError
from workbench.core.files import StrPath, reading
from workbench.plots import style
from workbench.plots.gguf import draw_bytes
from workbench.widgets.explorer import Explorer, Values

_SHOWN_BYTES = 96


class GgufExplorer(Explorer):
    """Where the key or tensor called `name` lies in the file, and its first bytes."""

    def __init__(self, path: StrPath | ggufio.GgufFile, name: str | None = None) -> None:
        self._file = ggufio.open_gguf(path)
        self._spans = self._file.byte_map()
        named = self._spans[self._spans["kind"].isin(["key", "tensor"])]
        options = list(zip(named["name"], named.index.tolist(), strict=True))
        start = next((row for label, row in options if name in (label, None)), None)
        if start is None:
            raise InputError(f"{self._file.paths[0]}: has no key or tensor named {name}")
        super().__init__(
            {"item": ipywidgets.Dropdown(options=options, value=start, layout={"width": "600px"})}
        )

    def table(self) -> pd.DataFrame:
        return self._spans.loc[[self._values()["item"]]]

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        part, kind, name, start, size = self._spans.to_numpy()[values["item"]]
        whole, header, dump = style.panels(figure, (10, 5.4), "w;h;d", height_ratios=(1, 1, 1.7))
        spans = self._spans
        in_header = spans[spans["kind"].isin(["preamble", "key", "tensor table"])]
        plots.byte_map(spans, part, mark=name, ax=whole).set_title("The whole file", loc="left")
        plots.byte_map(in_header, part, mark=name, ax=header).set_title("Its header", loc="left")
        with reading(self._file.paths[part - 1], start) as reader:
            data = reader.take(min(size, _SHOWN_BYTES), name)
        place = f"{kind} {name}: {size:,} bytes from byte {start:,}"
        draw_bytes(dump, f"{place}\n{self._described(kind, name)}", data)

    def _described(self, kind: str, name: str) -> str:
        if kind == "tensor":
            tensor = self._file.tensor_table().set_index("name").loc[name]
            return f"{tensor['type']}, shape {tensor['shape']}"
        keys = self._file.keys
        return f"{keys.type(name)} {keys.preview(name)}" if name in keys else ""
