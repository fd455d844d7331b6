"""GPT-2, whose matrices are stored as [inputs, outputs]."""

from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.families.plan import GgufPlan, Stored
from workbench.families.text_model import TextModel

ARCHITECTURE = "gpt2"
_SIZES = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "attention.head_count": "n_head",
}
_EPSILON = "attention.layer_norm_epsilon"


def plan(given: TypedKeys, stored: Stored) -> GgufPlan:
    model = TextModel(given)
    settings, keys = model.settings, model.sizes(_SIZES)
    settings.refuse_unless("activation_function", "gelu_new", "gelu_pytorch_tanh")
    settings.refuse_unless("scale_attn_weights", True)
    settings.refuse_unless("scale_attn_by_inverse_layer_idx", False)
    keys |= {
        "feed_forward_length": settings.size("n_inner", 4 * keys["embedding_length"]),
        _EPSILON: settings.get("layer_norm_epsilon", float),
    }
    return model.plan(ARCHITECTURE, keys, {r"\.c_\w+\.weight": {"transposed": True}})


def config(keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    return {name: keys.size(key) for key, name in _SIZES.items()} | {
        "n_layer": keys.layer_count("block_count"),
        "n_inner": keys.size("feed_forward_length"),
        "layer_norm_epsilon": keys.get(_EPSILON, float),
        "activation_function": "gelu_new",
    }
