"""The text model that a config describes, from which most of a family's plan follows.

transformers supplies the defaults, the older spellings, and each tensor's name and shape. The
`gguf` package supplies the names in the file. A family adds its keys and its transforms.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch

from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.families.plan import GgufPlan, Shape

# Each GGUF key, and its name in the config.
SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
RMS_EPSILON = "attention.layer_norm_rms_epsilon"
_HEAD = "lm_head.weight"
# The towers for images and sound, the draft layers, and buffers that older versions saved.
_UNUSED = (
    r"^(model\.)?(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector|mtp)\."
    r"|\.(attn\.bias|attention\.bias|masked_bias|rotary_emb\.inv_freq)$"
)
_ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}


class TextModel:
    """The complete `settings` of a config or its `text_config`, and the `shapes` of its tensors."""

    def __init__(self, given: TypedKeys) -> None:
        import transformers

        values = given.values
        if inner := given.get("text_config", dict, None):
            values = {"model_type": f"{values['model_type']}_text", **inner}
        for key in {"num_hidden_layers", "n_layer"} & values.keys():
            TypedKeys(values).layer_count(key)
        with transformers_errors("config.json"), torch.device("meta"):
            config = transformers.AutoConfig.for_model(**copy.deepcopy(values)).get_text_config()
            module = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", trust_remote_code=False
            )
        self.settings, self.layers = TypedKeys(config.to_dict()), config.num_hidden_layers
        self.shapes: dict[str, Shape] = {
            name: tuple(tensor.shape) for name, tensor in module.state_dict().items()
        }
        if config.tie_word_embeddings or given.get("tie_word_embeddings", bool, False):
            del self.shapes[_HEAD]

    def sizes(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Return the keys that every file has, and these GGUF keys of their names in the config."""
        names = {"vocab_size": "vocab_size", **names}
        return {"block_count": self.layers} | {k: self.settings.size(n) for k, n in names.items()}

    def period(self, usual: int) -> int:
        """Return n, where every nth layer has full attention. Refuse any other pattern."""
        full = [kind == "full_attention" for kind in self.settings.get("layer_types", list)]
        period = full.index(True) + 1 if any(full) else max(usual, self.layers + 1)
        if full != [number % period == period - 1 for number in range(self.layers)]:
            raise InputError("layer_types with unevenly spaced full_attention is not implemented")
        return period

    def plan(
        self,
        architecture: str,
        keys: dict[str, Any],
        changes: Mapping[str, Mapping[str, Any]],
        renamed: Mapping[str, str] = {},
        unused: str = _UNUSED,
    ) -> GgufPlan:
        """Plan every tensor, with the `Transform` fields of each regex in `changes` that finds it.

        `renamed` names the tensors of a layer that `gguf` does not. `unused` finds idle ones.
        """
        names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], self.layers)
        plan = GgufPlan(architecture, keys, lambda n: bool(re.search(f"{_UNUSED}|{unused}", n)))
        for stored, shape in self.shapes.items():
            layer, role = layer_and_role(stored)
            known = names.get_name(stored, (".weight", ".bias"))
            if (name := f"blk.{layer}.{renamed[role]}" if role in renamed else known) is None:
                raise InputError(f"tensor {stored} is not implemented for {architecture!r}")
            transform = Transform(stored)
            for pattern, fields in changes.items():
                if re.search(pattern, stored):
                    transform = replace(transform, **fields)
            shape = shape[::2] if transform.squeezed else shape
            plan.shapes[name] = shape[::-1] if transform.transposed else shape
            plan.transforms[name] = transform
        return plan
