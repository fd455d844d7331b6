"""Which matrices of a compressed model do the harm, measured by putting the originals back."""

import math

import pandas as pd
import torch

from workbench.checkpoints.names import layer_and_role
from workbench.core.errors import InputError, check_choice
from workbench.core.progress import progress
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer, check_same_tokens
from workbench.models.texts import Texts, as_texts


def error_budget(
    model: ModelSource,
    reference: ModelSource,
    by: str = "role",
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
) -> pd.DataFrame:
    """One row per "role", "layer", "tensor" or "matrix" that differs, the most harmful first.

    `kl_alone` is the KL with only that group compressed, and `kl_restored` with all but it.
    `bytes` is what its originals take. The texts are scored together.
    """
    check_choice("by", by, ("role", "layer", "tensor", "matrix"))
    texts, model, reference = as_texts(text, "evaluation"), load_model(model), load_model(reference)
    if model.backend.parameters.keys() == reference.backend.parameters.keys():
        # The two may come from checkpoints that name or fuse their tensors differently.
        model = Model(model.module, model.tokenizer, model.name, conversion=reference.conversion)
    groups: dict[str, list[str]] = {}
    for name, info in reference.matrices.items():
        if not torch.equal(model.matrix(name), reference.matrix(name)):
            layer, role = layer_and_role(info.tensor)
            layer_name = role if layer is None else f"layer {layer}"
            keys = {"role": role, "layer": layer_name, "tensor": info.tensor, "matrix": name}
            groups.setdefault(keys[by], []).append(name)
    if not groups:
        raise InputError(f"{model.name} and {reference.name} have the same matrices")
    check_same_tokens(model, reference, texts)
    scorer = Scorer.on(reference, texts, window, windows).against(reference, keep=True)

    def kl(host: Model, donor: Model, names: list[str]) -> float:
        mixed = host.with_matrices({name: donor.matrix(name) for name in names})
        return scorer.score(mixed)["kl"]

    whole = kl(model, reference, [])
    table = pd.DataFrame(
        {
            by: group,
            "weights": sum(math.prod(reference.matrices[name].shape) for name in names),
            "bytes": sum(reference.matrices[name].nbytes for name in names),
            "kl": whole,
            "kl_alone": kl(reference, model, names),
            "kl_restored": kl(model, reference, names),
        }
        for group, names in progress(groups.items(), "measuring")
    )
    table["gain_per_mb"] = (whole - table["kl_restored"]) / (table["bytes"] / 1e6)
    return table.sort_values("kl_alone", ascending=False, ignore_index=True)
