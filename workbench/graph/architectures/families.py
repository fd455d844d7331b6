"""The families that are written under their own architecture, and read back from it."""

from collections.abc import Collection
from typing import Any, Protocol

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.settings import Settings
from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError, naming
from workbench.graph.architectures import glm, gpt2, llama
from workbench.graph.architectures.plan import Plan, layer_of, model_keys
from workbench.graph.origin import Source


class Mapped(Protocol):
    def plan(self, settings: Settings, stored: Collection[str] | None) -> Plan:
        """From a config to GGUF. The `stored` names, if known, settle what it leaves open."""

    def config(self, keys: Settings, file: Checkpoint) -> dict[str, Any]:
        """From GGUF back to a config, as llama.cpp reads the keys."""


# By `model_type`.
FAMILIES: dict[str, Mapped] = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": llama.MIXTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": llama.QWEN3_MOE,
    "granitemoe": llama.GRANITE_MOE,
    "gpt2": gpt2,
    "glm_moe_dsa": glm,
}
_MODEL_TYPES = {
    **{same: same for same in ("llama", "qwen2", "qwen3", "granitemoe", "gpt2")},
    "qwen3moe": "qwen3_moe",
    glm.ARCHITECTURE: "glm_moe_dsa",
}


def unpacked(checkpoint: Checkpoint) -> Checkpoint:
    """A GGUF file of one of the families as the checkpoint it was made from; else the same."""
    model_type = _MODEL_TYPES.get(str(checkpoint.keys.get("general.architecture")))
    if not checkpoint.is_gguf or model_type is None:
        return checkpoint
    with naming(checkpoint.name):
        return Unpacked(checkpoint, model_type)


class Unpacked(Checkpoint):
    """A config for transformers and the original tensor names, over a GGUF file's values."""

    def __init__(self, file: Checkpoint, model_type: str) -> None:
        self.files, self.keys, self._file = file.files, file.keys, file
        config, plan = _config_and_plan(file, model_type)
        # For each original: the file's tensors that were cut from it, and its place in their stack.
        self._parts: dict[str, list[tuple[str, Source, int | None]]] = {}
        for name, source in plan.sources.items():
            for expert, original in enumerate(source.names()):
                part = name, source, expert if source.experts else None
                self._parts.setdefault(original, []).append(part)
        tensors = {}
        for original, shape in plan.stored_shapes():
            infos = [(file.tensors[name], source) for name, source, _ in self._parts[original]]
            nbytes = sum(info.nbytes // (source.experts or 1) for info, source in infos)
            tensors[original] = TensorInfo(original, shape, infos[0][0].dtype, nbytes)
        tie = {"lm_head.weight": plan.sources["token_embd.weight"].name}
        super().__init__(file.name, tensors, config, tie if config["tie_word_embeddings"] else {})

    def _read(self, name: str, expert: int | None) -> Tensor:
        pieces = []
        for stored, source, place in self._parts[name]:
            if (number := expert if place is None else place) is None:
                pieces.append(source.restore(self._file.tensor(stored)))
            else:
                pieces.append(source.restore(self._file.matrix(f"{stored}.expert_{number}")))
        whole = torch.cat(pieces, -2) if len(pieces) > 1 else pieces[0]
        return (whole.flatten(0, 1) if source.groups else whole).contiguous()


def _config_and_plan(file: Checkpoint, model_type: str) -> tuple[dict[str, Any], Plan]:
    keys = model_keys(file)
    keys.refuse_unless("attention.causal", True)
    if model_type != "glm_moe_dsa":
        keys.refuse_unless("expert_group_count", 0, 1)
    if model_type == "llama" and keys.get("expert_count", int, 0):
        model_type = "mixtral"
    if "token_embd.weight" not in file.tensors:
        raise InputError("token_embd.weight is missing")
    config = FAMILIES[model_type].config(keys, file) | {
        "model_type": model_type,
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),  # the tokenizer has them
    }
    plan = FAMILIES[model_type].plan(Settings(config), None)

    def is_idle(name: str) -> bool:
        """GLM's draft layers, and the copies of an indexer in its shared layers."""
        in_draft = plan.keys["block_count"] <= layer_of(name) < keys.layer_count("block_count")
        return in_draft or (plan.architecture == glm.ARCHITECTURE and ".indexer." in name)

    Plan(plan.shapes, {name: Source(name) for name in plan.shapes}, is_idle).checked(file)
    return config, plan
