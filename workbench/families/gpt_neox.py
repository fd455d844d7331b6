"""GPT-NeoX and Pythia, whose fused matrix holds a query, a key and a value for each head."""

from workbench.checkpoints.typed_keys import TypedKeys
from workbench.families.plan import GgufPlan, Stored
from workbench.families.rope import read_rope, rope_keys
from workbench.families.text_model import SIZES, TextModel


def plan(given: TypedKeys, stored: Stored) -> GgufPlan:
    model = TextModel(given)
    settings, keys = model.settings, model.sizes(SIZES)
    settings.refuse_unless("hidden_act", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    settings.refuse_unless("attention_bias", True)
    heads = keys["attention.head_count"]
    head = keys["embedding_length"] // heads
    keys |= rope_keys(read_rope(settings, ["linear", "yarn"], partial=True), head) | {
        "use_parallel_residual": settings.get("use_parallel_residual", bool),
        "attention.layer_norm_epsilon": settings.get("layer_norm_eps", float),
    }
    made = model.plan("gptneox", keys, {"query_key_value": {"swapped": (heads, 3, head)}})
    made.untie()
    return made
