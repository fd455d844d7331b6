"""A GGUF file read back as the checkpoint that it was converted from."""

from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.tensors import TensorInfo, expert_name
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, naming
from workbench.families import glm
from workbench.families.plan import GgufPlan, layer_of, model_keys
from workbench.families.registry import FAMILIES


def unpacked(checkpoint: Checkpoint) -> Checkpoint:
    """Open a known family's GGUF as the checkpoint it was made from; return any other as it is."""
    architecture = checkpoint.keys.get("general.architecture") if checkpoint.is_gguf else None
    for model_type, family in FAMILIES.items():
        if family.from_gguf and family.architecture == architecture:
            with naming(checkpoint.name):
                return Unpacked(checkpoint, model_type)
    return checkpoint


class Unpacked(Checkpoint):
    """A config for transformers and the original tensor names, over a GGUF file's values."""

    def __init__(self, file: Checkpoint, model_type: str) -> None:
        self.files, self.keys, self._file = file.files, file.keys, file
        config, plan = _config_and_plan(file, model_type)
        # For each original: the file's tensors that were cut from it, and its place in their stack.
        self._parts: dict[str, list[tuple[str, Transform, int | None]]] = {}
        for name, transform in plan.transforms.items():
            for expert, original in enumerate(transform.names()):
                part = name, transform, expert if transform.experts else None
                self._parts.setdefault(original, []).append(part)
        tensors = {}
        for original, shape in plan.stored_shapes():
            infos = [
                (file.tensors[name], transform) for name, transform, _ in self._parts[original]
            ]
            nbytes = sum(info.nbytes // (transform.experts or 1) for info, transform in infos)
            tensors[original] = TensorInfo(original, shape, infos[0][0].dtype, nbytes)
        tie = {"lm_head.weight": plan.transforms["token_embd.weight"].name}
        super().__init__(file.name, tensors, config, tie if config["tie_word_embeddings"] else {})

    def _read(self, name: str, expert: int | None) -> Tensor:
        pieces = []
        for stored, transform, place in self._parts[name]:
            if (number := expert if place is None else place) is None:
                pieces.append(transform.restore(self._file.tensor(stored)))
            else:
                pieces.append(transform.restore(self._file.matrix(expert_name(stored, number))))
        whole = torch.cat(pieces, -2) if len(pieces) > 1 else pieces[0]
        return (whole.flatten(0, 1) if transform.groups else whole).contiguous()


def _config_and_plan(file: Checkpoint, model_type: str) -> tuple[dict[str, Any], GgufPlan]:
    keys = model_keys(file)
    keys.refuse_unless("attention.causal", True)
    if model_type != "glm_moe_dsa":
        keys.refuse_unless("expert_group_count", 0, 1)
    if model_type == "llama" and keys.get("expert_count", int, 0):
        model_type = "mixtral"
    if "token_embd.weight" not in file.tensors:
        raise InputError("token_embd.weight is missing")
    family = FAMILIES[model_type]
    assert family.from_gguf
    config = family.from_gguf(keys, file) | {
        "model_type": model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),  # the tokenizer has them
    }
    plan = family.to_gguf(TypedKeys(config), None)

    def is_unused(name: str) -> bool:
        """Tell whether it is in a draft layer of GLM, or an indexer's copy in a shared layer."""
        in_draft = plan.keys["block_count"] <= layer_of(name) < keys.layer_count("block_count")
        return in_draft or (plan.architecture == glm.ARCHITECTURE and ".indexer." in name)

    GgufPlan.unchanged(plan.shapes, ignores=is_unused).checked(file)
    return config, plan
