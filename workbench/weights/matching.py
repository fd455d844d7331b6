"""Where a checkpoint's matrices are in the running model, which may rename and fuse them."""

from collections.abc import Iterable

from workbench.checkpoints.tensors import TensorSource
from workbench.models.model import Model


def live_places(
    stored: TensorSource, names: Iterable[str], model: Model
) -> dict[str, tuple[str, slice]]:
    """Each matrix's name in the model, and its rows there. One the model lacks is left out."""
    prefixes = {"", *(name.partition(".")[0] + "." for name in model.matrices)}
    places: dict[str, tuple[str, slice]] = {}
    by_first_row: dict[bytes, tuple[str, int]] = {}
    for name in names:
        rows = stored.matrices[name].shape[0]
        renamed = (model.aliases.get(prefix + name, prefix + name) for prefix in sorted(prefixes))
        if live := next((key for key in renamed if key in model.matrices), None):
            places[name] = live, slice(0, rows)
            continue
        by_first_row = by_first_row or _first_rows(model)
        if found := by_first_row.get(stored.matrix(name)[0].numpy().tobytes()):
            places[name] = found[0], slice(found[1], found[1] + rows)
    return {
        name: (live, rows)
        for name, (live, rows) in places.items()
        if rows.stop <= model.matrices[live].shape[0]
        and stored.matrices[name].shape[1] == model.matrices[live].shape[1]
    }


def _first_rows(model: Model) -> dict[bytes, tuple[str, int]]:
    """The middle row too, since gate and up are often fused into one matrix."""
    found = {}
    for name, info in model.matrices.items():
        matrix = info.view(model._parameters[info.tensor].detach())
        for row in (len(matrix) // 2, 0):
            found[matrix[row].float().cpu().numpy().tobytes()] = name, row
    return found
