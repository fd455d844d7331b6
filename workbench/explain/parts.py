"""The bytes and the harm of each role, and each run of layers, in a model's compressed files."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import gguf
import pandas as pd
import torch

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.wbk import WbkFile
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.explain import figures
from workbench.explain.harm import Harm, by_layer, by_role
from workbench.explain.scoring import Loaded, file_bytes
from workbench.explain.section import Section
from workbench.families.registry import unpacked
from workbench.models.model import Model
from workbench.models.paging import LazyMatrices
from workbench.models.verdict import NO_KL

_WINDOW = 64  # short, since there are many passes, and shares are steadier than KLs


def parts_of(loaded: Loaded, hashes: Mapping[str, str]) -> Section:
    """Measure the KL of the original with one part at a time taken from each file."""
    harm, model = Harm(loaded.study, _WINDOW), loaded.study.model
    loaded.favour(None)
    groupings = {"all": {"all": list(model.matrices)}, "role": by_role(model)}
    groupings["layers"], tables, lines = by_layer(model), [], []
    for name, identity in progress(hashes.items(), "files"):
        file = loaded.files[identity]
        try:
            changed, sizes = file_matrices(model, loaded.models[identity], file)
        except InputError as error:
            lines.append(f"{name} is left out: {error}.")
            continue
        own = {
            by: harm.table(changed, identity, groups, model.matrices)
            .assign(bytes=[round(sum(map(sizes.__getitem__, g))) for g in groups.values()])
            .rename_axis("part")
            .reset_index()
            for by, groups in groupings.items()
        }
        tables += [table.assign(file=name, by=by) for by, table in own.items()]
        lines.append(_worst_parts(name, own, file_bytes(file)))
    if not tables:
        return Section(pd.DataFrame(), lines)
    table = pd.concat(tables, ignore_index=True)[["file", "by", "part", "bytes", "kl", "kl_se"]]
    wholes = table[table["by"] == "all"].set_index("file")["kl"]
    drawn = [
        figures.parts(rows, by, wholes)
        for by in ("role", "layers")
        if len(rows := table[table["by"] == by])
    ]
    method = (
        f"Each KL is of the original with only that part from the file, on {harm.protocol}. "
        "An error bar is one standard error of the part's share."
    )
    return Section(table, [*lines, *drawn, method])


def _worst_parts(name: str, tables: dict[str, pd.DataFrame], nbytes: int) -> str:
    if (whole := tables["all"]["kl"].sum()) < NO_KL:
        return f"The matrices of {name} do no harm."
    roles, words = tables["role"], f"In {name}, "
    role = roles.nlargest(1, "kl").to_dict("records")[0]
    words += (
        f"{role['part']} does the most harm: {role['kl'] / roles['kl'].sum():.0%} of the roles' "
        f"sum, in {role['bytes'] / nbytes:.0%} of the bytes. "
    )
    for band in (
        tables["layers"].nlargest(1, "kl").to_dict("records") if len(tables["layers"]) else ()
    ):
        plural = "s" * (" " in band["part"])
        words += f"By depth it is layer{plural} {band['part']}, with a KL of {band['kl']:.2g}. "
    return (
        words + f"The roles add up to {roles['kl'].sum() / whole:.2f} times the KL of all at once."
    )


def file_matrices(
    reference: Model, model: Model, file: Checkpoint
) -> tuple[LazyMatrices, dict[str, float]]:
    """Return the matrices of a file's `model` and their bytes, both by the reference's names.

    If the file stores a head that the model ties to its embedding, the head stands for both.
    """
    shapes = ({n: p.shape for n, p in m.backend.parameters.items()} for m in (model, reference))
    if next(shapes) != next(shapes):
        raise InputError("its matrices are not laid out as the original's")
    renamed = Model(model.module, model.tokenizer, conversion=reference.conversion)
    heads = {name: alias for alias, name in reference.aliases.items() if alias in renamed.matrices}
    # The two checkpoints may cut and join the rows of the running matrices differently.
    per_row: dict[str, torch.Tensor] = {}
    for name, nbytes in _stored_bytes(file, model).items():
        for part in model.names.parts[name]:
            rows = per_row.setdefault(part.live.name, torch.zeros(part.live.shape[0]).double())
            rows[part.at] = nbytes / model.matrices[name].shape[0]
    sizes: dict[str, float] = {
        name: sum(
            float(per_row[part.live.name][part.at].sum())
            for held in {name, heads.get(name, name)}
            for part in renamed.names.parts[held]
        )
        for name in reference.matrices
    }
    return {n: partial(renamed.matrix, heads.get(n, n)) for n in reference.matrices}, sizes


def _stored_bytes(file: Checkpoint, model: Model) -> dict[str, float]:
    """Return the bytes in a file of each matrix of the model that was loaded from it."""
    sizes: dict[Any, float] = {name: info.nbytes for name, info in unpacked(file).tensors.items()}
    if isinstance(file, WbkFile):
        sizes = file.table().set_index("name")["bytes"].to_dict()
    counts = Counter(info.tensor for info in model.matrices.values())
    if missing := counts.keys() - sizes.keys():  # transformers read the file, and renamed these
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        if (kind := kinds.get(file.config.get("architecture", ""))) is not None:
            names = gguf.get_tensor_name_map(kind, file.size("num_hidden_layers"))
            for name in missing:  # a GGUF may hold a fused stack of experts as two
                parts = {name.replace("gate_up", part) for part in ("gate_up", "gate", "up")}
                stored = (names.get_name(part.removesuffix(".weight")) for part in parts)
                sizes[name] = sum(sizes.get(f"{each}.weight", 0) for each in set(stored))
    return {n: sizes.get(i.tensor, 0) / counts[i.tensor] for n, i in model.matrices.items()}
