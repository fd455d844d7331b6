"""What a config.json leaves in doubt: whether the head is tied, and which RoPE it means."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.checkpoints.names import kind_of
from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError

_OTHER_TABLES = "pos|wpe|per_layer"  # of positions, and those that Gemma has for each layer


def embedding_and_head(tensors: Mapping[str, TensorInfo]) -> tuple[str | None, str | None]:
    """Return the names of the token embedding and the head; None for one that is not stored."""
    matrices = [name for name, info in tensors.items() if len(info.shape) == 2]
    tables = [n for n in matrices if kind_of(n) == "embedding" and not re.search(_OTHER_TABLES, n)]
    embedding = max(tables, key=lambda name: tensors[name].nbytes, default=None)
    return embedding, next((name for name in matrices if kind_of(name) == "head"), None)


def with_true_tie(
    config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> Mapping[str, Any]:
    """Return the config, marked as untied if both a head and an embedding are stored.

    Fine-tuning often unties them and leaves the flag. transformers then keeps both too.
    """
    if not config or not all(embedding_and_head(tensors)):
        return config
    untied = {**config, "tie_word_embeddings": False}
    if isinstance(inner := config.get("text_config"), dict):
        untied["text_config"] = with_true_tie(inner, tensors)
    return untied


def check_rope(config: Mapping[str, Any]) -> None:
    """Refuse a config that states RoPE twice and differently. transformers would drop one."""
    if isinstance(inner := config.get("text_config"), dict):
        check_rope(inner)
    stated, scaling = config.get("rope_parameters"), config.get("rope_scaling")
    if not isinstance(stated, dict):
        return
    base = config.get("rope_theta")
    if base is not None and stated.get("rope_theta", base) != base:
        raise InputError(
            f"rope_theta is {base!r:.40}, but {stated['rope_theta']!r:.40} in rope_parameters; "
            "keep one of them in config.json"
        )
    if isinstance(scaling, dict) and scaling:
        taken = {**config, "rope_type": scaling.get("type"), **scaling}
        if lost := [k for k, value in stated.items() if value not in (taken.get(k), "default")]:
            raise InputError(
                f"rope_scaling conflicts with rope_parameters, whose {lost[0]} it would replace; "
                "move its entries into rope_parameters in config.json"
            )
