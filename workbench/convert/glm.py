"""GLM-DSA: a checkpoint's tensors under llama.cpp's names, with every shape checked first."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tokenizers import load_tokenizer
from workbench.convert.glm_keys import declared_roles, model_keys
from workbench.convert.transforms import split_kv_b
from workbench.convert.vocabulary import tokenizer_keys
from workbench.convert.writing import Output
from workbench.core.errors import InputError, check_count, naming, warn
from workbench.core.files import StrPath
from workbench.graph.architectures.plan import Settings

MODEL_TYPE, ARCHITECTURE = "glm_moe_dsa", "glm-dsa"
_INDEXER = ("wq_b.weight", "wk.weight", "weights_proj.weight", "k_norm.weight", "k_norm.bias")
_TOKENS = {
    "bos": "[gMASK]",
    "eot": "<|user|>",
    "eom": "<|observation|>",
    "unknown": "<|endoftext|>",
}

Shape = tuple[int, ...]


def _stored_roles(checkpoint: Checkpoint, layers: range) -> list[bool]:
    roles = []
    for layer in layers:
        prefix = f"model.layers.{layer}.self_attn.indexer."
        present = sum(prefix + part in checkpoint.tensors for part in _INDEXER)
        if present not in (0, len(_INDEXER)):
            raise InputError(f"layer {layer} has {present} of the {len(_INDEXER)} indexer tensors")
        roles.append(bool(present))
    return roles


def _roles(checkpoint: Checkpoint) -> list[bool]:
    settings = Settings(checkpoint.config)
    stored = _stored_roles(checkpoint, range(settings.layer_count("num_hidden_layers")))
    roles = declared_roles(settings) or stored
    for layer, (full, has_tensors) in enumerate(zip(roles, stored, strict=True)):
        if full and not has_tensors:
            raise InputError(f"layer {layer} is declared full, but has no indexer tensors")
    if not roles[0]:
        raise InputError("layer 0 is shared, but no full layer comes before it")
    return roles


def indexer_table(source: StrPath | Checkpoint | dict[str, Any]) -> pd.DataFrame:
    """Each layer's role and whose pick of tokens it `uses`, from a checkpoint or a config alone."""
    if isinstance(source, dict):
        settings = Settings(source)
        roles = declared_roles(settings) or [True] * settings.layer_count("num_hidden_layers")
    else:
        checkpoint = open_checkpoint(source)
        with naming(checkpoint.name):
            roles = _roles(checkpoint)
    table = pd.DataFrame(
        {"layer": range(len(roles)), "role": ["full" if r else "shared" for r in roles]}
    )
    return table.assign(uses=table["layer"].where(pd.Series(roles)).ffill().astype("Int64"))


class _Mapper:
    def __init__(self, checkpoint: Checkpoint, keys: dict[str, Any]) -> None:
        self.checkpoint, self.keys = checkpoint, keys
        self.used: set[str] = set()
        self.width, self.heads = keys["embedding_length"], keys["attention.head_count"]
        self.table = (keys["vocab_size"], self.width)

    def claim(self, source: str, shape: Shape) -> str:
        source = self.checkpoint.aliases.get(source, source)
        if source not in self.checkpoint.tensors:
            raise InputError(f"{source} is missing")
        info = self.checkpoint.tensors[source]
        if info.shape != shape:
            raise InputError(f"{source} has shape {info.shape}, but the config implies {shape}")
        if "F" not in info.dtype:
            raise InputError(f"{source} has dtype {info.dtype}, which is not supported")
        self.used.add(source)
        return source

    def copy(self, source: str, name: str, *shape: int) -> Output:
        return Output(name, shape, [partial(self.checkpoint.tensor, self.claim(source, shape))])

    def weights(
        self, source: str, block: int, parts: dict[str, tuple[str, Shape]]
    ) -> Iterator[Output]:
        for part, (name, shape) in parts.items():
            yield self.copy(f"{source}.{part}.weight", f"blk.{block}.{name}.weight", *shape)

    def attention(self, layer: int) -> Iterator[Output]:
        keys, heads, width, source = self.keys, self.heads, self.width, f"model.layers.{layer}"
        query, latent = keys["attention.q_lora_rank"], keys["attention.kv_lora_rank"]
        key, value = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
        parts: dict[str, tuple[str, Shape]] = {
            "input_layernorm": ("attn_norm", (width,)),
            "post_attention_layernorm": ("ffn_norm", (width,)),
            "self_attn.o_proj": ("attn_output", (width, heads * value)),
            "self_attn.q_a_proj": ("attn_q_a", (query, width)),
            "self_attn.q_a_layernorm": ("attn_q_a_norm", (query,)),
            "self_attn.q_b_proj": ("attn_q_b", (heads * key, query)),
            "self_attn.kv_a_proj_with_mqa": (
                "attn_kv_a_mqa",
                (keys["attention.key_length"], width),
            ),
            "self_attn.kv_a_layernorm": ("attn_kv_a_norm", (latent,)),
        }
        yield from self.weights(source, layer, parts)
        unturned = key - keys["rope.dimension_count"]
        kv_b = self.claim(
            f"{source}.self_attn.kv_b_proj.weight", (heads * (unturned + value), latent)
        )

        def half(which: int) -> Any:
            return split_kv_b(self.checkpoint.tensor(kv_b), heads, unturned, value)[which]

        yield Output(f"blk.{layer}.attn_k_b.weight", (heads, latent, unturned), [partial(half, 0)])
        yield Output(f"blk.{layer}.attn_v_b.weight", (heads, value, latent), [partial(half, 1)])

    def indexer(self, owner: int, block: int) -> Iterator[Output]:
        source = f"model.layers.{owner}.self_attn.indexer"
        heads, key = (self.keys[f"attention.indexer.{k}"] for k in ("head_count", "key_length"))
        parts: dict[str, tuple[str, Shape]] = {
            "wq_b": ("indexer.attn_q_b", (heads * key, self.keys["attention.q_lora_rank"])),
            "wk": ("indexer.attn_k", (key, self.width)),
            "weights_proj": ("indexer.proj", (heads, self.width)),
            "k_norm": ("indexer.k_norm", (key,)),
        }
        yield from self.weights(source, block, parts)
        yield self.copy(f"{source}.k_norm.bias", f"blk.{block}.indexer.k_norm.bias", key)

    def _glu(self, hidden: int, suffix: str) -> dict[str, tuple[str, Shape]]:
        inward = (hidden, self.width)
        shapes = {"gate": inward, "up": inward, "down": inward[::-1]}
        return {f"{part}_proj": (f"ffn_{part}{suffix}", shape) for part, shape in shapes.items()}

    def feed_forward(self, layer: int) -> Iterator[Output]:
        keys, source = self.keys, f"model.layers.{layer}.mlp"
        if layer < keys["leading_dense_block_count"]:
            yield from self.weights(source, layer, self._glu(keys["feed_forward_length"], ""))
            return
        experts, hidden = keys["expert_count"], keys["expert_feed_forward_length"]
        yield from self.weights(source, layer, {"gate": ("ffn_gate_inp", (experts, self.width))})
        yield self.copy(
            f"{source}.gate.e_score_correction_bias", f"blk.{layer}.exp_probs_b.bias", experts
        )
        shared = self._glu(hidden * keys["expert_shared_count"], "_shexp")
        yield from self.weights(f"{source}.shared_experts", layer, shared)
        for part, (name, shape) in self._glu(hidden, "_exps").items():
            stack = [
                self.claim(f"{source}.experts.{n}.{part}.weight", shape) for n in range(experts)
            ]
            pieces = [partial(self.checkpoint.tensor, expert) for expert in stack]
            yield Output(f"blk.{layer}.{name}.weight", (experts, *shape), pieces)

    def draft_head(self, layer: int) -> Iterator[Output]:
        source, width = f"model.layers.{layer}", self.width
        parts: dict[str, tuple[str, Shape]] = {
            "eh_proj": ("nextn.eh_proj", (width, 2 * width)),
            "enorm": ("nextn.enorm", (width,)),
            "hnorm": ("nextn.hnorm", (width,)),
            "shared_head.norm": ("nextn.shared_head_norm", (width,)),
        }
        for part, name in (("shared_head.head", "shared_head_head"), ("embed_tokens",) * 2):
            if f"{source}.{part}.weight" in self.checkpoint.tensors:
                parts[part] = (f"nextn.{name}", self.table)
        yield from self.weights(source, layer, parts)


def _layer_of(name: str) -> int:
    numbered = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(numbered[1]) if numbered else -1


def _draft_layers(checkpoint: Checkpoint, count: int) -> int:
    """The tensors decide: saving from transformers drops them, yet leaves them in the config."""
    declared = Settings(checkpoint.config).get("num_nextn_predict_layers", int, 0)
    check_count("num_nextn_predict_layers", declared, 0)
    stored = len({n for n in map(_layer_of, checkpoint.tensors) if count <= n < count + declared})
    if stored < declared:
        warn(
            f"{checkpoint.name}: its config has {declared} MTP layers, but its tensors {stored}; "
            f"the header says {stored}"
        )
    return stored


def glm_contents(
    checkpoint: Checkpoint, *, copy_indexers: bool, mtp: bool
) -> tuple[dict[str, Any], list[Output]]:
    keys, roles = model_keys(Settings(checkpoint.config)), _roles(checkpoint)
    count, mapper = len(roles), _Mapper(checkpoint, keys)
    drafts = _draft_layers(checkpoint, count)
    blocks = count + drafts * mtp
    tensors = [
        mapper.copy("model.embed_tokens.weight", "token_embd.weight", *mapper.table),
        mapper.copy("model.norm.weight", "output_norm.weight", mapper.width),
    ]
    # Without a head, llama.cpp reuses the embedding: right only if the two are tied.
    if "lm_head.weight" in checkpoint.tensors or not checkpoint.aliases:
        tensors.append(mapper.copy("lm_head.weight", "output.weight", *mapper.table))
    last_full, lacking = 0, []
    for layer, has_indexer in enumerate(_stored_roles(checkpoint, range(blocks))):
        tensors += [*mapper.attention(layer), *mapper.feed_forward(layer)]
        last_full = layer if layer < count and roles[layer] else last_full
        if has_indexer or copy_indexers:
            tensors += mapper.indexer(layer if has_indexer else last_full, layer)
        elif layer < count:
            lacking.append(layer)
        if layer >= count:
            tensors += mapper.draft_head(layer)
    for name in checkpoint.tensors:
        if name not in mapper.used and not blocks <= _layer_of(name) < count + drafts:
            raise InputError(f"tensor {name} is unknown to GLM-DSA as this config describes it")
    if lacking:
        warn(
            f"{checkpoint.name}: {len(lacking)} shared layers have no indexer tensors, and "
            "llama.cpp build 9222 will not load that; --copy-indexers gives them copies"
        )
    keys |= {"block_count": blocks, "attention.indexer.types": roles}
    if blocks > count:
        keys["nextn_predict_layers"] = drafts
    vocabulary = tokenizer_keys(
        load_tokenizer(checkpoint), keys["vocab_size"], named=_TOKENS, prefer="glm4"
    )
    prefixed = {f"{ARCHITECTURE}.{key}": value for key, value in keys.items()}
    return {"general.architecture": ARCHITECTURE, **prefixed, **vocabulary}, tensors
