"""A `step35` GGUF file's keys, read as llama.cpp reads them."""

import re

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.core.errors import InputError, check_choice, check_count
from workbench.graph.architectures.plan import Plan, Settings
from workbench.graph.config import Config, Layer, Rope
from workbench.graph.origin import Source
from workbench.graph.step35 import LEAST_CLAMP

GATING_CODES = {0: "sigmoid", 1: "softmax", 2: "sigmoid", 3: "softmax after selection"}
_CONTEXT_STEP = 256
_IGNORED = r"rope_(freqs|factors_long|factors_short)\.weight|blk\.\d+\.attn_q\.bias"


def gguf_plan(checkpoint: Checkpoint, context: int | None) -> Plan:
    architecture = checkpoint.keys.get("general.architecture")
    if architecture != "step35":
        raise InputError(
            f"GGUF architecture {architecture!r} is not implemented, only step35; "
            "Llama and GraniteMoE load from their safetensors"
        )
    if checkpoint.keys.get("general.type") == "adapter":
        raise InputError("is an adapter, not a model; apply it with Lora")
    ours = (key for key in checkpoint.keys if key.startswith("step35."))
    keys = Settings({key.removeprefix("step35."): checkpoint.keys[key] for key in ours})
    keys.refuse_unless("expert_group_count", 0, 1)
    keys.refuse_unless("rope.scaling.type", "linear", "none", "longrope")
    blocks = keys.layer_count("block_count")
    count = blocks - keys.get("nextn_predict_layers", int, 0)
    check_count("block_count less nextn_predict_layers", count)
    config = _config(checkpoint, keys, _layers(checkpoint, keys, count), context)

    def ignores(name: str) -> bool:
        block = re.match(r"blk\.(\d{1,9})\.", name)
        return bool(re.fullmatch(_IGNORED, name) or (block and count <= int(block[1]) < blocks))

    return Plan(config, {name: Source(name) for name in config.shapes()}, ignores)


def _layers(checkpoint: Checkpoint, keys: Settings, count: int) -> tuple[Layer, ...]:
    heads = keys.per_layer("attention.head_count", int, count)
    kv_heads = keys.per_layer("attention.head_count_kv", int, count, None)
    sliding = keys.per_layer("attention.sliding_window_pattern", bool, count)
    clamps = [keys.per_layer(f"swiglu_clamp_{k}", float, count, 0.0) for k in ("exp", "shexp")]

    def layer(number: int) -> Layer:
        def has(name: str) -> bool:
            return f"blk.{number}.{name}" in checkpoint.tensors

        routed, other = (c[number] if c[number] > LEAST_CLAMP else 0.0 for c in clamps)
        return Layer(
            heads[number],
            heads[number] if kv_heads[number] is None else kv_heads[number],
            sliding[number],
            moe=has("ffn_gate_inp.weight"),
            q_norm=has("attn_q_norm.weight"),
            k_norm=has("attn_k_norm.weight"),
            gated=has("attn_gate.weight"),
            router_bias=has("exp_probs_b.bias"),
            expert_clamp=routed,
            clamp=other,
        )

    return tuple(map(layer, range(count)))


def _config(
    checkpoint: Checkpoint, keys: Settings, layers: tuple[Layer, ...], context: int | None
) -> Config:
    width, trained = keys.get("embedding_length", int), keys.get("context_length", int)
    check_count("attention.head_count", layers[0].heads)
    key_width = keys.get("attention.key_length", int, width // layers[0].heads)
    rotary = keys.get("rope.dimension_count", int, key_width)
    scaling = keys.get("rope.scaling.type", str, "linear")
    factors_name, max_tokens = "rope_freqs.weight", None
    if scaling == "longrope":
        # llama.cpp picks the factors by the context it allocates, whatever the input's length.
        original = keys.get("rope.scaling.original_context_length", int, trained)
        allocated = -(
            -(context or max(original // _CONTEXT_STEP * _CONTEXT_STEP, 1)) // _CONTEXT_STEP
        )
        long = allocated * _CONTEXT_STEP > original
        factors_name = f"rope_factors_{'long' if long else 'short'}.weight"
        max_tokens = None if long else allocated * _CONTEXT_STEP
    factors = (
        checkpoint.tensor(factors_name).flatten() if factors_name in checkpoint.tensors else None
    )
    magnitude = keys.get("rope.scaling.attn_factor", float, 1.0)
    gating = keys.get("expert_gating_func", int, 0)
    check_choice("expert_gating_func", gating, GATING_CODES)
    return Config(
        vocabulary=checkpoint.keys.length("tokenizer.ggml.tokens") or keys.get("vocab_size", int),
        width=width,
        context=trained,
        layers=layers,
        key_width=key_width,
        value_width=keys.get("attention.value_length", int, width // layers[0].heads),
        window=keys.get("attention.sliding_window", int),
        full_rope=Rope(
            rotary // 2,
            keys.get("rope.freq_base", float, 10000.0),
            () if factors is None else tuple(factors[: rotary // 4].tolist()),
            1.0 if scaling == "none" else keys.get("rope.scaling.factor", float, 0) or 1.0,
            magnitude,
        ),
        sliding_rope=Rope(
            keys.get("rope.dimension_count_swa", int, rotary),
            keys.get("rope.freq_base_swa", float, 10000.0),
            magnitude=magnitude,
        ),
        dense_width=keys.per_layer("feed_forward_length", int, 1)[0],
        epsilon=keys.get("attention.layer_norm_rms_epsilon", float),
        experts=keys.get("expert_count", int, 0),
        top_k=keys.get("expert_used_count", int, 0),
        expert_width=keys.get("expert_feed_forward_length", int, 0),
        shared_width=keys.get("expert_shared_feed_forward_length", int, 0),
        gating=GATING_CODES[gating],
        normalize=keys.get("expert_weights_norm", bool, False),
        route_scale=keys.get("expert_weights_scale", float, 0) or 1.0,
        max_tokens=max_tokens,
    )
