"""The Step35 graph, from token ids to logits, as llama.cpp build 9222 computes it.

A GGUF file keeps a layer's tensors side by side (`blk.3.attn_q.weight`), so `Block` holds them
all, and `Attention`, `SwiGLU`, `Router` and `Experts` are the steps between its matrices.
`tap(name, value)` returns the value, once it has been edited or kept as the caller asked.
Generating, tracing and changed copies are in `language_model.py`.

Axes: B batch, T new tokens, S visible tokens, D width, H heads, G key-value heads, d head width,
E experts, K experts per token, F hidden width.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.graph.config import Config, Layer
from workbench.graph.language_model import Cache, LanguageModel, as_parameter, tie_head
from workbench.graph.trace import Editor, Tap, Trace

LEAST_WEIGHT_SUM = 2.0**-14
LEAST_CLAMP = 1e-6
_STRIP = 128


class Linear(nn.Linear):
    """x·Wᵀ, in the weight's precision."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.weight = as_parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.weight.dtype), self.weight)


class RMSNorm(nn.Module):
    """weight · x / sqrt(mean(x²) + epsilon), in the weight's precision."""

    def __init__(self, config: Config, weight: Tensor) -> None:
        super().__init__()
        self.config, self.weight = config, as_parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        weight, epsilon = self.weight, self.config.epsilon
        return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon).to(x.dtype)


class RotaryEmbedding(nn.Module):
    """Turns pairs of a head's entries by angles that grow with the token's position."""

    def __init__(self, config: Config, number: int) -> None:
        super().__init__()
        self.config, self.number = config, number

    def forward(self, x: Tensor, positions: range) -> Tensor:
        rope = self.config.rope(self.config.layers[self.number].sliding)
        exponents = torch.arange(0, rope.width, 2, dtype=torch.float64) / rope.width
        speeds = rope.base**-exponents / rope.scale / torch.tensor(rope.factors or 1.0)
        angles = torch.arange(positions.start, positions.stop)[:, None, None] * speeds
        cos, sin = (rope.magnitude * angles.cos()).to(x), (rope.magnitude * angles.sin()).to(x)
        a, b, unturned = x.split([len(speeds), len(speeds), x.shape[-1] - rope.width], -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos, unturned], -1)


class Attention(nn.Module):
    """[B, T, H, d] queries read [B, T, G, d] keys and values; H / G neighbours share each."""

    def __init__(self, config: Config, number: int) -> None:
        super().__init__()
        self.config, self.number = config, number
        self.rope = RotaryEmbedding(config, number)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, positions: range, cache: Cache | None, tap: Tap
    ) -> Tensor:
        q, k = tap("Qcur_pos", self.rope(q, positions)), tap("Kcur_pos", self.rope(k, positions))
        window = self.config.window if self.config.layers[self.number].sliding else positions.stop
        past = min(positions.start, window - 1)
        if cache is not None:
            if past:
                old_k, old_v = (old[:, -past:] for old in cache.layers[tap.layer])
                k, v = torch.cat([old_k, k], 1), torch.cat([old_v, v], 1)  # [B, S, G, d]
            cache.layers[tap.layer] = k, v
        k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (k, v))
        q, heads, seen = q.transpose(1, 2) / math.sqrt(q.shape[-1]), [], past
        # A strip of queries at a time, so that memory does not grow as T², unless all are traced.
        for strip in q.split(len(positions) if tap.wants("kq_soft_max") else _STRIP, 2):
            before, seen = seen, seen + strip.shape[2]
            scores = strip @ k[:, :, :seen].mT  # [B, H, T, S]
            # Hidden from a token: the future, and all but the window - 1 tokens before it.
            hidden = scores.new_full(scores.shape[2:], -math.inf)
            scores += hidden.triu(before + 1) + hidden.tril(before - window)
            heads.append(tap("kq_soft_max", scores.softmax(-1)) @ v[:, :, :seen])
        return tap("attn_out", torch.cat(heads, 2).transpose(1, 2).flatten(2))  # [B, T, H·d]


class SwiGLU(nn.Module):
    """silu(gate) · up. A clamp caps the first only from above, and `up` on both sides."""

    def __init__(self, config: Config, number: int, *, routed: bool) -> None:
        super().__init__()
        self.config, self.number, self.routed = config, number, routed

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        layer = self.config.layers[self.number]
        gate, clamp = functional.silu(gate), layer.expert_clamp if self.routed else layer.clamp
        if clamp > LEAST_CLAMP:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        return gate.mul_(up)


class Router(nn.Module):
    """[B, T, E] logits to each token's experts, best first, and their weights: both [B, T, K]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def forward(self, logits: Tensor, bias: Tensor | None, tap: Tap) -> tuple[Tensor, Tensor]:
        config, scores = self.config, tap("ffn_moe_logits", logits)
        if config.gating == "sigmoid":
            scores = scores.sigmoid()
        elif config.gating == "softmax":
            scores = scores.softmax(-1)
        scores = tap("ffn_moe_probs", scores)
        # The bias takes part in the choice, and stays out of the weight.
        biased = tap("ffn_moe_probs_biased", scores if bias is None else scores + bias)
        choice = tap("ffn_moe_topk", biased.topk(config.top_k).indices)
        weights = tap("ffn_moe_weights", scores.gather(-1, choice))
        if config.gating == "softmax after selection":
            weights = tap("ffn_moe_weights_softmax", weights.softmax(-1))
        if config.normalize:
            total = weights.sum(-1, keepdim=True).clamp_min(LEAST_WEIGHT_SUM)
            weights = tap("ffn_moe_weights_norm", weights / total)
        return choice, tap("ffn_moe_weights_scaled", weights * config.route_scale)


class Experts(nn.Module):
    """The weighted sum of each token's experts. An expert runs once, on all who picked it."""

    def __init__(self, config: Config, number: int) -> None:
        super().__init__()
        self.swiglu = SwiGLU(config, number, routed=True)

    def forward(
        self, u: Tensor, choice: Tensor, weights: Tensor, stacks: Sequence[Tensor], tap: Tap
    ) -> Tensor:
        """Run the chosen experts. `stacks` are gate, up and down: each [E, outputs, inputs]."""
        w_gate, w_up, w_down = (stack.unbind() for stack in stacks)
        order = choice.flatten().argsort(stable=True)  # the B·T·K picks, by expert
        used, counts = (found.tolist() for found in choice.unique(return_counts=True))
        tokens = (order // choice.shape[-1]).split(counts)
        shares = weights.to(u).reshape(-1, 1)[order].split(counts)

        def tap_by_token(point: str, groups: Sequence[Tensor]) -> Sequence[Tensor]:
            if not tap.wants(point):
                return groups
            whole = torch.cat([*groups])[order.argsort()].view(*choice.shape, -1)  # [B, T, K, ·]
            return list(tap(point, whole).flatten(0, 2)[order].split(counts))

        rows, gates, ups = u.flatten(0, 1), [], []
        for expert, mine in zip(used, tokens, strict=True):
            x = rows.index_select(0, mine)
            gates.append(functional.linear(x, w_gate[expert]))
            ups.append(functional.linear(x, w_up[expert]))
        pairs = tap_by_token("ffn_moe_gate", gates), tap_by_token("ffn_moe_up", ups)
        hidden = zip(used, map(self.swiglu, *pairs), strict=True)
        downs = tap_by_token("ffn_moe_down", [functional.linear(h, w_down[e]) for e, h in hidden])
        total = torch.zeros_like(rows)
        for mine, down, share in zip(tokens, downs, shares, strict=True):
            total.index_add_(0, mine, down * share)
        return tap("ffn_moe_out", total.view_as(u))


class Block(nn.Module):
    """Layer `number` of a model. Alone, it maps [B, T, D] to [B, T, D]."""

    if TYPE_CHECKING:  # each tensor's module is an attribute

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, config: Config, number: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config, self.number = config, number
        for name, shape in config.layer_shapes(number).items():
            *_, part, slot = name.split(".")
            if part.endswith("_norm"):
                self.add_module(part, RMSNorm(config, tensors[name]))
            elif len(shape) == 2:
                self.add_module(part, Linear(tensors[name]))
            else:  # a stack of experts, or the router's bias
                self.add_module(part, nn.ParameterDict({slot: as_parameter(tensors[name])}))
        self.attention = Attention(config, number)
        self.swiglu = SwiGLU(config, number, routed=False)
        if self.layer.moe:
            self.router, self.experts = Router(config), Experts(config, number)

    @property
    def layer(self) -> Layer:
        return self.config.layers[self.number]

    def forward(
        self,
        x: Tensor,
        *,
        trace: Trace | None = None,
        cache: Cache | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """Run the layer: alone with a `trace`, or inside a model with its `cache` and `tap`."""
        start, tap = cache.length if cache else 0, tap or Tap.of(self.config, trace).at(self.number)
        return self.run(x, range(start, start + x.shape[1]), cache, tap)

    def run(self, x: Tensor, positions: range, cache: Cache | None, tap: Tap) -> Tensor:
        x = tap("attn_norm_in", x)
        h = tap("attn_norm", self.attn_norm(x))
        y = tap("ffn_inp", x + self._attend(h, positions, cache, tap))
        u = tap("ffn_norm", self.ffn_norm(y))
        return tap("l_out", y + tap("ffn_out", self._feed_forward(u, tap)))

    def _attend(self, h: Tensor, positions: range, cache: Cache | None, tap: Tap) -> Tensor:
        layer = self.layer
        q = tap("Qcur", self.attn_q(h)).unflatten(-1, (layer.heads, -1))  # [B, T, H, d]
        k = tap("Kcur", self.attn_k(h)).unflatten(-1, (layer.kv_heads, -1))  # [B, T, G, d]
        v = tap("Vcur", self.attn_v(h)).unflatten(-1, (layer.kv_heads, -1))
        q = tap("Qcur_normed", self.attn_q_norm(q)) if layer.q_norm else q
        k = tap("Kcur_normed", self.attn_k_norm(k)) if layer.k_norm else k
        out = self.attention(q, k, v, positions, cache, tap)
        if layer.gated:
            gate = tap("attn_gate_sigmoid", tap("attn_gate", self.attn_gate(h)).sigmoid())
            gate = tap("attn_gate_3d", gate[..., None])  # [B, T, H, 1]: one number for each head
            gated = tap("attn_gated_3d", out.unflatten(-1, (layer.heads, -1)) * gate)
            out = tap("attn_gated", gated.flatten(2))
        return tap("attn_proj", self.attn_output(out))

    def _feed_forward(self, u: Tensor, tap: Tap) -> Tensor:
        def dense(gate: Linear, up: Linear, down: Linear) -> Tensor:
            out: Tensor = down(self.swiglu(tap("ffn_gate", gate(u)), tap("ffn_up", up(u))))
            return out

        if not self.layer.moe:
            return dense(self.ffn_gate, self.ffn_up, self.ffn_down)
        bias = self.exp_probs_b.bias if self.layer.router_bias else None
        choice, weights = self.router(self.ffn_gate_inp(u), bias, tap)
        stacks = self.ffn_gate_exps.weight, self.ffn_up_exps.weight, self.ffn_down_exps.weight
        routed: Tensor = self.experts(u, choice, weights, stacks, tap)
        shared = dense(self.ffn_gate_shexp, self.ffn_up_shexp, self.ffn_down_shexp)
        return routed + tap("ffn_shared_out", shared)


class Step35(LanguageModel):
    """Token ids [batch, time] to logits [batch, time, vocabulary].

    `tensors` are those of `config.shapes()`, and are not copied. Pad a batch on the right.
    """

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        config, tensors = tie_head(config, tensors)
        super().__init__(config, tensors)
        self.token_embd = nn.Embedding.from_pretrained(tensors["token_embd.weight"])
        self.token_embd.weight = as_parameter(tensors["token_embd.weight"])
        self.blk = nn.ModuleList(Block(config, n, tensors) for n in range(len(config.layers)))
        self.output_norm = RMSNorm(config, tensors["output_norm.weight"])
        self.output = Linear(tensors["output.weight"])
        self.eval()

    def forward(
        self,
        tokens: Tensor,
        *,
        cache: Cache | None = None,
        trace: Trace | None = None,
        edits: Mapping[str, Editor] | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """Return the logits. `edits` maps trace points to functions that change their values."""
        tokens = self._checked(tokens, cache.length if cache else 0)
        tap = Tap.of(self.config, trace, (*self.edits, *(edits or {}).items()))
        # The caller's cache changes only once the run is through, so an interrupt cannot spoil it.
        grown = cache and Cache(cache.length, dict(cache.layers))
        x = tap("inp_embd", self.token_embd(tokens))
        for number, block in enumerate(self.blk):
            x = block(x, cache=grown, tap=tap.at(number))
        x = tap("result_norm", self.output_norm(x[:, -1:] if last_only else x))
        logits = tap("result_output", self.output(x))
        if cache and grown:
            cache.length, cache.layers = cache.length + tokens.shape[1], grown.layers
        return logits
