"""Encode a scene as JSON for static/view.js. Arrays travel as deflated whole numbers."""

import base64
import json
import zlib
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from numpy.typing import ArrayLike

from workbench.core import display
from workbench.plots.scene import Field, Scale, Scene


def to_json(scene: Scene) -> str:
    notes = {name: display.in_order(text) for name, text in scene.notes.items()}
    whole = {**vars(scene), "labels": display.token_labels(scene.tokens), "notes": notes}
    return json.dumps(whole, default=_plain, separators=(",", ":"), allow_nan=False)


def _plain(part: Any) -> Any:
    if isinstance(part, Field):
        packed = {_key(key): _pack(v, part.decimals) for key, v in part.slices.items()}
        return vars(part) | {"values": packed}
    if isinstance(part, Scale):
        return vars(part) | {"colors": to_rgba_array(list(part.colors)).round(3).tolist()}
    if isinstance(part, np.generic):
        return part.item()
    return vars(part) if is_dataclass(part) else list(part)


def _key(picks: tuple[Any, ...]) -> str:
    """Join picks as JavaScript does, which writes 3.0 as 3."""
    return "/".join(f"{pick:g}" if isinstance(pick, float) else str(pick) for pick in picks)


def _pack(values: ArrayLike, decimals: int) -> dict[str, Any]:
    """Store each cell as a count of steps above `base`, or 0 for none, in planes of bytes."""
    cells, texts = np.asarray(values).ravel(), None
    if cells.dtype.kind in "OU":
        codes, found = pd.factorize(cells)
        cells, texts, decimals = np.where(cells == "", np.nan, codes), found.tolist(), 0
    present = np.isfinite(cells)
    steps = np.rint(cells[present].astype(float) * 10**decimals).astype(np.int64)
    base = int(steps.min(initial=0)) - 1
    steps -= base
    planes = np.zeros(((int(steps.max(initial=1)).bit_length() + 7) // 8, len(cells)), np.uint8)
    for number, plane in enumerate(planes):
        plane[present] = (steps >> 8 * number) & 255
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # as small as the default here, and quicker
    data = base64.b64encode(deflater.compress(planes.tobytes()) + deflater.flush()).decode()
    return {"base": base, "unit": 10**decimals, "count": len(cells), "data": data, "texts": texts}
