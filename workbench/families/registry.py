"""The one list of model families, and the ways through it: to GGUF, back, and to the graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint, check_rope
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.tensors import TensorInfo, expert_name
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, naming
from workbench.families import gemma, glm, gpt2, gpt_neox, qwen35
from workbench.families.llama import LlamaVariant
from workbench.families.plan import (
    FUSED,
    ONE_BY_ONE,
    ExpertNames,
    GgufPlan,
    Stored,
    layer_of,
    model_keys,
)
from workbench.families.step35 import as_step35, gguf_plan, step3p5_plan
from workbench.graph.config import Config


@dataclass(frozen=True)
class Family:
    """Functions from a config to a GGUF plan, from a GGUF back to a config, and to the graph."""

    architecture: str
    to_gguf: Callable[..., GgufPlan]
    from_gguf: Callable[[TypedKeys, Checkpoint], dict[str, Any]] | None = None
    to_graph: Callable[[TypedKeys, Stored], tuple[Config, GgufPlan]] | None = None


def _like_llama(architecture: str, *, on_graph: bool = False, **differences: Any) -> Family:
    variant = LlamaVariant(architecture, **differences)
    return Family(architecture, variant.plan, variant.config, variant.graph if on_graph else None)


def _sparse(router: str, gate: str, up: str | None, down: str) -> ExpertNames:
    module = "block_sparse_moe."
    return ExpertNames(module + router, module + gate, up and module + up, module + down)


_ROUTING = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}

# A GGUF file is read back as the first family of its architecture.
FAMILIES = {
    "llama": _like_llama("llama", on_graph=True),
    "mistral": _like_llama("llama", defaults={"use_sliding_window": True, "sliding_window": 4096}),
    "mixtral": _like_llama(
        "llama",
        sizes=_ROUTING,
        defaults={"use_sliding_window": True, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        experts=[
            _sparse("gate", "experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight"),
            FUSED,
        ],
    ),
    "qwen2": _like_llama(
        "qwen2", defaults={"sliding_window": 4096}, interleaved=False, biases=True
    ),
    "qwen3": _like_llama(
        "qwen3",
        defaults={"sliding_window": 4096, "head_dim": 128},
        interleaved=False,
        head_norms=True,
    ),
    "qwen3_moe": _like_llama(
        "qwen3moe",
        sizes=_ROUTING | {"expert_feed_forward_length": "moe_intermediate_size"},
        defaults={"sliding_window": 4096, "norm_topk_prob": False},
        fixed={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        experts=[ONE_BY_ONE, FUSED],
        interleaved=False,
        head_norms=True,
    ),
    "granitemoe": _like_llama(
        "granitemoe",
        on_graph=True,
        sizes=_ROUTING,
        multipliers={
            "embedding_scale": "embedding_multiplier",
            "attention.scale": "attention_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        },
        experts=[
            _sparse("router.layer", "input_linear.weight", None, "output_linear.weight"),
            _sparse("router", "experts.gate_up_proj", None, "experts.down_proj"),
        ],
    ),
    "gpt2": Family(gpt2.ARCHITECTURE, gpt2.plan, gpt2.config),
    "gpt_neox": Family("gptneox", gpt_neox.plan),
    "gemma3": Family("gemma3", gemma.plan_3),
    "gemma4": Family("gemma4", gemma.plan_4),
    "gemma4_unified": Family("gemma4", gemma.plan_4),
    "qwen3_5": Family("qwen35", qwen35.plan),
    "qwen3_5_moe": Family("qwen35moe", qwen35.plan),
    "glm_moe_dsa": Family(glm.ARCHITECTURE, glm.plan, glm.config),
    "step3p5": Family(
        "step35", lambda *given: as_step35(*step3p5_plan(*given)), None, step3p5_plan
    ),
}


def file_plan(config: Mapping[str, Any], stored: Stored = None, **glm_options: bool) -> GgufPlan:
    """Plan a checkpoint's GGUF. Without `stored`, refuse all that a config alone rules out."""
    kind = _model_type(config)
    if (family := FAMILIES.get(kind.removesuffix("_text"))) is None:
        raise InputError(
            f"model_type {kind!r} cannot be converted without --template, an unquantized GGUF of "
            f"it from llama.cpp's converter; those that can are {', '.join(FAMILIES)}"
        )
    options = glm_options if family.architecture == glm.ARCHITECTURE else {}
    return family.to_gguf(TypedKeys(config), stored, **options)


def hub_plan(config: Mapping[str, Any], stored: Stored) -> tuple[Config, GgufPlan]:
    """Return the graph's config for a config.json, and the plan of its tensors."""
    runnable = {kind: family.to_graph for kind, family in FAMILIES.items() if family.to_graph}
    if (kind := _model_type(config)) not in runnable:
        raise InputError(f"model_type {kind!r} is not implemented, only {', '.join(runnable)}")
    return runnable[kind](TypedKeys(config), stored)


def graph_plan(checkpoint: Checkpoint, context: int | None) -> tuple[Config, GgufPlan]:
    """Return the graph's config for a checkpoint or GGUF file, and the plan of its tensors."""
    if not checkpoint.is_gguf:
        return hub_plan(checkpoint.config, {*map(unwrapped, checkpoint.tensors)})
    if (architecture := checkpoint.keys.get("general.architecture")) != "step35":
        known = ", ".join(family.architecture for family in FAMILIES.values() if family.to_graph)
        raise InputError(f"GGUF architecture {architecture!r} is not implemented, only {known}")
    return gguf_plan(checkpoint, context)


def _model_type(config: Mapping[str, Any]) -> str:
    check_rope(config)
    kind: str | None = TypedKeys(config).get("model_type", str, None)
    if kind is None:
        raise InputError("cannot run without a config.json naming its model_type")
    return kind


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
