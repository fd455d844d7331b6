"""GPT-2, whose matrices are stored as [inputs, outputs]."""

from typing import Any

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.families.plan import GgufPlan, Stored, TensorTable, outer_tensors

ARCHITECTURE = "gpt2"
_SIZES = {
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "attention.head_count": "n_head",
}
_EPSILON = "attention.layer_norm_epsilon"


def plan(settings: TypedKeys, stored: Stored) -> GgufPlan:
    settings.refuse_unless("activation_function", "gelu_new", "gelu_pytorch_tanh")
    settings.refuse_unless("scale_attn_weights", True)
    settings.refuse_unless("scale_attn_by_inverse_layer_idx", False)
    keys: dict[str, Any] = {key: settings.size(name) for key, name in _SIZES.items()}
    width = keys["embedding_length"]
    keys |= {
        "vocab_size": settings.size("vocab_size"),
        "block_count": settings.layer_count("n_layer"),
        "feed_forward_length": (hidden := settings.size("n_inner", 4 * width)),
        _EPSILON: settings.get("layer_norm_epsilon", float, 1e-5),
    }
    block: TensorTable = {}
    for name, module in (("attn_norm", "ln_1"), ("ffn_norm", "ln_2")):
        block |= {name: (module, (width,)), f"{name}.bias": (f"{module}.bias", (width,))}
    for name, module, shape in (
        ("attn_qkv", "attn.c_attn", (3 * width, width)),
        ("attn_output", "attn.c_proj", (width, width)),
        ("ffn_up", "mlp.c_fc", (hidden, width)),
        ("ffn_down", "mlp.c_proj", (width, hidden)),
    ):
        block[name] = Transform(f"{module}.weight", transposed=True), shape
        block[f"{name}.bias"] = f"{module}.bias", shape[:1]
    root = "" if "wte.weight" in (stored or ()) else "transformer."
    made = GgufPlan(ARCHITECTURE, keys, lambda name: name.endswith((".attn.bias", ".masked_bias")))
    made.add(outer_tensors(settings, stored, width, f"{root}wte", f"{root}ln_f"))
    made.add(
        {
            "output_norm.bias": (f"{root}ln_f.bias", (width,)),
            "position_embd": (f"{root}wpe", (keys["context_length"], width)),
        }
    )
    for number in range(keys["block_count"]):
        made.add(block, number, f"{root}h.{number}.")
    return made


def config(keys: TypedKeys, file: Checkpoint) -> dict[str, Any]:
    return {name: keys.size(key) for key, name in _SIZES.items()} | {
        "n_layer": keys.layer_count("block_count"),
        "n_inner": keys.size("feed_forward_length"),
        "layer_norm_epsilon": keys.get(_EPSILON, float),
        "activation_function": "gelu_new",
    }
