"""One Step35 layer: gated attention, then a dense or mixture-of-experts feed-forward.

Axes: B batch, T new tokens, S visible tokens, D width, H heads, G key-value heads, d head width,
E experts, K experts per token, F hidden width. Parts are named as in GGUF files.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.graph.config import Config
from workbench.graph.linear import linear
from workbench.graph.trace import Tap, Trace

LEAST_WEIGHT_SUM = 2.0**-14
LEAST_CLAMP = 1e-6
_INSIDE_EXPERTS = ("ffn_moe_gate", "ffn_moe_up", "ffn_moe_down")


@dataclass
class Cache:
    """Keys and values of the `length` tokens already read. Each run that is given it adds to it."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, repr=False)


class Positions:
    """The turns and the mask that all layers of one kind share in a run."""

    def __init__(self, config: Config, sliding: bool, start: int, x: Tensor) -> None:
        rope, self.new, self.device = config.rope(sliding), x.shape[1], x.device
        self.window = config.window if sliding else start + self.new
        self.past = min(start, self.window - 1)
        self.only_causal = not start and self.new <= self.window
        speeds = rope.base ** -(torch.arange(0, rope.width, 2).double() / rope.width) / rope.scale
        speeds /= torch.tensor(rope.factors or 1.0)
        angles = torch.arange(start, start + self.new)[:, None, None] * speeds  # [T, 1, pairs]
        self.cos = (rope.magnitude * angles.cos()).to(x)
        self.sin = (rope.magnitude * angles.sin()).to(x)

    def rotate(self, z: Tensor) -> Tensor:
        pairs = self.cos.shape[-1]
        a, b, unturned = z.split([pairs, pairs, z.shape[-1] - 2 * pairs], -1)
        turned = (
            (a * self.cos).addcmul_(b, self.sin, value=-1),
            (a * self.sin).addcmul_(b, self.cos),
        )
        return torch.cat([*turned, unturned], -1)

    @cached_property
    def visible(self) -> Tensor:
        """[T, S]: a token sees itself and the window - 1 tokens before it."""
        keys = torch.arange(self.past + self.new, device=self.device)
        distance = keys[self.past :, None] - keys
        return (distance >= 0) & (distance < self.window)


class Part(nn.Module):
    """Holds one tensor, so that parameters have their GGUF names. As a function: x·Wᵀ."""

    weight: Tensor
    bias: Tensor

    def __init__(self, tensor: Tensor, slot: str = "weight") -> None:
        super().__init__()
        shared = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)
        self.register_parameter(slot, shared)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.to(self.weight.dtype), self.weight)

    def norm(self, x: Tensor, epsilon: float) -> Tensor:
        """weight · x / sqrt(mean(x²) + epsilon), in the weight's precision."""
        precise = x.to(self.weight.dtype)
        return functional.rms_norm(precise, self.weight.shape, self.weight, epsilon).to(x.dtype)

    def per_expert(self, rows: Tensor, counts: list[int]) -> Tensor:
        """The first counts[0] rows through expert 0, the next counts[1] through expert 1, ..."""
        groups = zip(rows.split(counts), self.weight.unbind(), strict=True)
        return torch.cat([linear(group, w) for group, w in groups if len(group)])


def swiglu(gate: Tensor, up: Tensor, clamp: float) -> Tensor:
    """The gate is capped after SiLU and only from above; `up` is capped on both sides.

    >>> swiglu(torch.tensor(20.0), torch.tensor(-20.0), clamp=7).item()
    -49.0
    """
    gate = functional.silu(gate)
    if clamp > LEAST_CLAMP:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    return gate * up


class Block(nn.Module):
    """Layer `number` of a model. Alone, it maps [B, T, D] to [B, T, D]."""

    def __init__(self, config: Config, number: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config, self.number, self.layer = config, number, config.layer(number)
        self.parts: dict[str, Part] = {}
        for name in config.layer_shapes(number):
            _, _, part, slot = name.split(".")
            self.parts[part] = Part(tensors[name], slot)
            self.add_module(part, self.parts[part])

    def forward(self, x: Tensor, *, trace: Trace | None = None) -> Tensor:
        tap = Tap.of(self.config, trace, ()).at(self.number)
        return self.run(x, Positions(self.config, self.layer.sliding, 0, x), None, tap)

    def run(self, x: Tensor, positions: Positions, cache: Cache | None, tap: Tap) -> Tensor:
        x = tap("attn_norm_in", x)
        h = tap("attn_norm", self._norm("attn_norm", x))
        y = tap("ffn_inp", x + self._attention(h, positions, cache, tap))
        u = tap("ffn_norm", self._norm("ffn_norm", y))
        if self.layer.moe:
            f = self._experts(u, *self._route(u, tap), tap)
            f = f + tap("ffn_shared_out", self._dense(u, "_shexp", tap))
        else:
            f = self._dense(u, "", tap)
        return tap("l_out", y + tap("ffn_out", f))

    def _norm(self, part: str, x: Tensor) -> Tensor:
        return self.parts[part].norm(x, self.config.epsilon)

    def _attention(self, h: Tensor, positions: Positions, cache: Cache | None, tap: Tap) -> Tensor:
        layer, parts = self.layer, self.parts
        q = tap("Qcur", parts["attn_q"](h)).unflatten(-1, (layer.heads, -1))  # [B, T, H, d]
        k = tap("Kcur", parts["attn_k"](h)).unflatten(-1, (layer.kv_heads, -1))  # [B, T, G, d]
        v = tap("Vcur", parts["attn_v"](h)).unflatten(-1, (layer.kv_heads, -1))
        if layer.q_norm:
            q = tap("Qcur_normed", self._norm("attn_q_norm", q))
        if layer.k_norm:
            k = tap("Kcur_normed", self._norm("attn_k_norm", k))
        q, k = tap("Qcur_pos", positions.rotate(q)), tap("Kcur_pos", positions.rotate(k))
        if cache is not None:
            if positions.past:
                old_k, old_v = (old[:, -positions.past :] for old in cache.layers[self.number])
                k, v = torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)  # [B, S, G, d]
            cache.layers[self.number] = k, v
        heads = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), positions, tap)
        out = tap("attn_out", heads.transpose(1, 2).flatten(2))  # [B, T, H·d]
        if layer.gated:
            gate = tap("attn_gate_sigmoid", tap("attn_gate", parts["attn_gate"](h)).sigmoid())
            gate = tap("attn_gate_3d", gate[..., None])  # [B, T, H, 1]: one number for each head
            gated = tap("attn_gated_3d", out.unflatten(-1, (layer.heads, -1)) * gate)
            out = tap("attn_gated", gated.flatten(2))
        return tap("attn_proj", parts["attn_output"](out))

    def _dense(self, u: Tensor, suffix: str, tap: Tap) -> Tensor:
        gate = tap("ffn_gate", self.parts[f"ffn_gate{suffix}"](u))  # [B, T, F]
        up = tap("ffn_up", self.parts[f"ffn_up{suffix}"](u))
        return self.parts[f"ffn_down{suffix}"].forward(swiglu(gate, up, self.layer.clamp))

    def _route(self, u: Tensor, tap: Tap) -> tuple[Tensor, Tensor]:
        """Each token's experts, best first, and their weights: both [B, T, K]."""
        config = self.config
        scores = tap("ffn_moe_logits", self.parts["ffn_gate_inp"](u))  # [B, T, E]
        if config.gating == "sigmoid":
            scores = scores.sigmoid()
        elif config.gating == "softmax":
            scores = scores.softmax(-1)
        scores = tap("ffn_moe_probs", scores)
        # The bias takes part in the choice, and stays out of the weight.
        biased = scores + self.parts["exp_probs_b"].bias if self.layer.router_bias else scores
        choice = tap("ffn_moe_topk", tap("ffn_moe_probs_biased", biased).topk(config.top_k).indices)
        weights = tap("ffn_moe_weights", scores.gather(-1, choice))
        if config.gating == "softmax after selection":
            weights = tap("ffn_moe_weights_softmax", weights.softmax(-1))
        if config.normalize:
            total = weights.sum(-1, keepdim=True).clamp_min(LEAST_WEIGHT_SUM)
            weights = tap("ffn_moe_weights_norm", weights / total)
        return choice, tap("ffn_moe_weights_scaled", weights * config.route_scale)

    def _experts(self, u: Tensor, choice: Tensor, weights: Tensor, tap: Tap) -> Tensor:
        # The B·T·K picks are sorted by expert, so that each expert runs once, on adjacent rows.
        order = choice.flatten().argsort(stable=True)
        counts = choice.flatten().bincount(minlength=self.config.experts).tolist()
        if not (torch.is_grad_enabled() or any(map(tap.wants, _INSIDE_EXPERTS))):
            return tap("ffn_moe_out", self._experts_in_turn(u, order.split(counts), weights))
        restore = order.argsort()

        def by_token(rows: Tensor) -> Tensor:
            return rows.index_select(0, restore).view(*choice.shape, -1)  # [B, T, K, ·]

        def tap_sorted(point: str, rows: Tensor) -> Tensor:
            return tap(point, by_token(rows)).flatten(0, 2)[order] if tap.wants(point) else rows

        rows = u.flatten(0, 1).index_select(0, order // choice.shape[-1])  # [B·T·K, D]
        gate = tap_sorted("ffn_moe_gate", self.parts["ffn_gate_exps"].per_expert(rows, counts))
        up = tap_sorted("ffn_moe_up", self.parts["ffn_up_exps"].per_expert(rows, counts))
        hidden = swiglu(gate, up, self.layer.expert_clamp)  # [B·T·K, F]
        down = tap("ffn_moe_down", by_token(self.parts["ffn_down_exps"].per_expert(hidden, counts)))
        return tap("ffn_moe_out", (weights.to(down)[..., None, :] @ down)[..., 0, :])

    def _experts_in_turn(self, u: Tensor, picks: Sequence[Tensor], weights: Tensor) -> Tensor:
        """The same sums, one expert at a time: small temporaries are far cheaper to allocate."""
        gate, up, down = (self.parts[f"ffn_{part}_exps"].weight for part in ("gate", "up", "down"))
        rows, shares = u.flatten(0, 1), weights.to(u).reshape(-1, 1)
        total = torch.zeros_like(rows)
        for expert, mine in enumerate(picks):
            if len(mine):
                tokens = mine // weights.shape[-1]
                x = rows.index_select(0, tokens)
                hidden = swiglu(
                    linear(x, gate[expert]), linear(x, up[expert]), self.layer.expert_clamp
                )
                total.index_add_(0, tokens, linear(hidden, down[expert]) * shares[mine])
        return total.view_as(u)


def _attend(q: Tensor, k: Tensor, v: Tensor, positions: Positions, tap: Tap) -> Tensor:
    """[B, H, T, d] queries read [B, G, S, d] keys and values; H / G neighbours share each."""
    if not tap.wants("kq_soft_max"):  # the same sums as below, without storing the probabilities
        mask = None if positions.only_causal else positions.visible
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=True
        )
    k, v = (shared.repeat_interleave(q.shape[1] // k.shape[1], 1) for shared in (k, v))
    scores: Tensor = q @ k.mT / math.sqrt(q.shape[-1])  # [B, H, T, S]
    return tap("kq_soft_max", scores.masked_fill(~positions.visible, -math.inf).softmax(-1)) @ v
