"""Anything that runs on our graph, as a `step35` GGUF."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer
from workbench.convert.vocabulary import tokenizer_keys
from workbench.convert.writing import Output
from workbench.core.errors import InputError, warn
from workbench.graph.architectures.step35 import GATING_CODES
from workbench.graph.config import Config
from workbench.graph.load import checked_plan, read_tensor
from workbench.graph.step35 import Step35

Contents = tuple[dict[str, Any], list[Output]]


def graph_contents(graph: Step35) -> Contents:
    if graph.edits:
        raise InputError(f"its edit of {graph.edits[0][0]} is not a weight, so no GGUF can hold it")
    tokenizer = graph.tokenizer if graph.origin.load_tokenizer else None
    return _contents(graph.origin.name, graph.config, graph.get_parameter, tokenizer)


def checkpoint_contents(checkpoint: Checkpoint) -> Contents:
    plan = checked_plan(checkpoint, None)
    shapes = plan.config.shapes()
    tokenizer = load_tokenizer(checkpoint) if has_tokenizer(checkpoint) else None

    def read(name: str) -> Tensor:
        return read_tensor(checkpoint, plan.sources.get(name), shapes[name])

    return _contents(checkpoint.name, plan.config, read, tokenizer)


def _contents(name: str, config: Config, read: Callable[[str], Tensor], tokenizer: Any) -> Contents:
    keys = {f"step35.{key}": value for key, value in _model_keys(config).items()}
    tensors = [Output(key, shape, [partial(read, key)]) for key, shape in config.shapes().items()]
    if factors := config.full_rope.factors:
        pairs = max(config.full_rope.width, config.sliding_rope.width) // 2
        padded = [*factors, *[1.0] * (pairs - len(factors))]
        tensors.append(Output("rope_freqs.weight", (pairs,), [partial(torch.tensor, padded)]))
    if config.max_tokens:
        warn(f"{name}: only its short longrope factors are written, for {config.max_tokens} tokens")
    if tokenizer is None:
        warn(f"{name}: has no tokenizer, so llama.cpp will take only token ids")
        keys["tokenizer.ggml.model"] = "none"
    else:
        keys |= tokenizer_keys(tokenizer, config.vocabulary)
    return {"general.architecture": "step35", **keys}, tensors


def _model_keys(config: Config) -> dict[str, Any]:
    layers, full, sliding = config.layers, config.full_rope, config.sliding_rope
    if len({layer.sliding for layer in layers}) < 2:
        raise InputError("llama.cpp runs Step35 only with both full and sliding layers")
    if (sliding.factors, sliding.scale, sliding.magnitude) != ((), 1, full.magnitude):
        raise InputError("scaled RoPE on sliding layers is not supported by GGUF")
    return {
        "block_count": len(layers),
        "vocab_size": config.vocabulary,
        "context_length": min(config.context, config.max_tokens or config.context),
        "embedding_length": config.width,
        "feed_forward_length": config.dense_width,
        "attention.head_count": [layer.heads for layer in layers],
        "attention.head_count_kv": [layer.kv_heads for layer in layers],
        "attention.key_length": config.key_width,
        "attention.value_length": config.value_width,
        "attention.layer_norm_rms_epsilon": float(config.epsilon),
        "attention.sliding_window": int(config.window),
        "attention.sliding_window_pattern": [layer.sliding for layer in layers],
        "rope.dimension_count": 2 * full.width,  # llama.cpp halves it
        "rope.dimension_count_swa": sliding.width,
        "rope.freq_base": float(full.base),
        "rope.freq_base_swa": float(sliding.base),
        "rope.scaling.factor": float(full.scale),
        "rope.scaling.attn_factor": float(full.magnitude),
        "expert_count": config.experts,
        "expert_used_count": int(config.top_k),
        "expert_feed_forward_length": config.expert_width,
        "expert_shared_feed_forward_length": config.shared_width,
        "expert_gating_func": max(n for n, name in GATING_CODES.items() if name == config.gating),
        "expert_weights_norm": config.normalize,
        "expert_weights_scale": float(config.route_scale),
        "swiglu_clamp_exp": [float(layer.expert_clamp) for layer in layers],
        "swiglu_clamp_shexp": [float(layer.clamp) for layer in layers],
    }
