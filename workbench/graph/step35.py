"""The Step35 graph, from token ids to logits, as llama.cpp build 9222 computes it.

A GGUF file keeps a layer's tensors side by side (`blk.3.attn_q.weight`), so `Block` holds them
all, and `Attention`, `SwiGLU`, `Router` and `Experts` are the steps between its matrices.
`tap(name, value)` returns the value, once it has been edited or kept as the caller asked.

Axes: B batch, T new tokens, S visible tokens, D width, H heads, G key-value heads, d head width,
E experts, K experts per token, F hidden width.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.core import display
from workbench.core.errors import InputError, check_count
from workbench.core.progress import progress
from workbench.graph.config import Config, Layer, check_shapes
from workbench.graph.origin import Origin
from workbench.graph.sharing import (
    as_parameter,
    merged,
    shapes_of,
    sharing_copy,
    tie_head,
    untied_shapes,
)
from workbench.graph.trace import Editor, Edits, Tap, Trace, points_matching

LEAST_WEIGHT_SUM = 2.0**-14
LEAST_CLAMP = 1e-6


@dataclasses.dataclass
class Cache:
    """Keys and values of the `length` tokens already read. Each run that is given it adds to it."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict, repr=False)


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


class Rope(nn.Module):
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
        self.rope = Rope(config, number)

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
        # Hidden from a token: the future, and all but the window - 1 tokens before it.
        hidden = q.new_full((q.shape[1], k.shape[1]), -math.inf)
        mask = hidden.triu(past + 1) + hidden.tril(past - window)  # [T, S]
        # One key-value head at a time, since the odds are by far the largest tensor.
        q, groups = q / math.sqrt(q.shape[-1]), k.shape[2]
        queries, keys, values = (x.transpose(1, 2).chunk(groups, 1) for x in (q, k, v))
        pairs = zip(queries, keys, strict=True)
        odds: Iterable[Tensor] = ((query @ key.mT).add_(mask).softmax(-1) for query, key in pairs)
        if tap.wants("kq_soft_max"):
            odds = tap("kq_soft_max", torch.cat([*odds], 1)).chunk(groups, 1)  # [B, H, T, S]
        heads = torch.cat([p @ value for p, value in zip(odds, values, strict=True)], 1)
        return tap("attn_out", heads.transpose(1, 2).flatten(2))  # [B, T, H·d]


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
        """`stacks` are the gate, up and down matrices: each [E, outputs, inputs]."""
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

    def __init__(self, config: Config, number: int, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config, self.number, layer = config, number, config.layer(number)

        def weight(name: str, slot: str = "weight") -> nn.Parameter:
            return as_parameter(tensors[f"blk.{number}.{name}.{slot}"])

        self.attn_norm = RMSNorm(config, weight("attn_norm"))
        self.attn_q = Linear(weight("attn_q"))
        self.attn_k = Linear(weight("attn_k"))
        self.attn_v = Linear(weight("attn_v"))
        self.attention = Attention(config, number)
        self.attn_output = Linear(weight("attn_output"))
        self.ffn_norm = RMSNorm(config, weight("ffn_norm"))
        self.swiglu = SwiGLU(config, number, routed=False)
        if layer.q_norm:
            self.attn_q_norm = RMSNorm(config, weight("attn_q_norm"))
        if layer.k_norm:
            self.attn_k_norm = RMSNorm(config, weight("attn_k_norm"))
        if layer.gated:
            self.attn_gate = Linear(weight("attn_gate"))
        if layer.moe:
            self.router, self.experts = Router(config), Experts(config, number)
            self.ffn_gate_inp = Linear(weight("ffn_gate_inp"))
            self.ffn_gate_exps = nn.ParameterDict({"weight": weight("ffn_gate_exps")})
            self.ffn_up_exps = nn.ParameterDict({"weight": weight("ffn_up_exps")})
            self.ffn_down_exps = nn.ParameterDict({"weight": weight("ffn_down_exps")})
            self.ffn_gate_shexp = Linear(weight("ffn_gate_shexp"))
            self.ffn_up_shexp = Linear(weight("ffn_up_shexp"))
            self.ffn_down_shexp = Linear(weight("ffn_down_shexp"))
            if layer.router_bias:
                self.exp_probs_b = nn.ParameterDict({"bias": weight("exp_probs_b", "bias")})
        else:
            self.ffn_gate = Linear(weight("ffn_gate"))
            self.ffn_up = Linear(weight("ffn_up"))
            self.ffn_down = Linear(weight("ffn_down"))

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
        """Alone it takes a `trace`; inside a model, the model's `cache` and `tap`."""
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


class Step35(nn.Module):
    """Token ids [batch, time] to logits [batch, time, vocabulary].

    `tensors` are those of `config.shapes()`, and are not copied. Pad a batch on the right.
    """

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.config, tensors = tie_head(config, tensors)
        check_shapes(untied_shapes(config), shapes_of(tensors))
        self.origin = Origin()
        self.edits: Edits = ()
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
        """`edits` maps trace points to functions that return their new values, for this run."""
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

    def _checked(self, tokens: Tensor, start: int) -> Tensor:
        tokens, config = torch.as_tensor(tokens, device=self.device), self.config
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise InputError(f"need token ids as [batch, time]; got shape {list(tokens.shape)}")
        if tokens.min() < 0 or tokens.max() >= config.vocabulary:
            raise InputError(f"token ids must be from 0 to {config.vocabulary - 1}")
        if config.max_tokens and start + tokens.shape[1] > config.max_tokens:
            raise InputError(
                f"its longrope factors are for {config.max_tokens} tokens; load it with "
                f"context={start + tokens.shape[1]} or more"
            )
        return tokens.long()

    @torch.no_grad()
    def trace(self, tokens: Tensor, *keep: str) -> Trace:
        """Run once, without gradients, and return the values that `keep` names."""
        trace = Trace(*keep)
        named = {point for name in keep for point in points_matching(self.config, name)}
        self(tokens, trace=trace, last_only=not named & {"result_norm", "result_output"})
        return trace

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        count: int,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: int | None = None,
    ) -> Tensor:
        """Up to `count` ids that follow each row; at temperature 0, always the likeliest.

        A row that has reached the `stop` id repeats it until all have.
        """
        check_count("count", count)
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature}")
        cache, seeded = Cache(), torch.Generator().manual_seed(seed)
        made: list[Tensor] = []
        for _ in progress(range(count), "generating"):
            logits = self(made[-1] if made else tokens, cache=cache, last_only=True)[:, 0].cpu()
            if temperature:
                chosen = (logits.float() / temperature).softmax(-1).multinomial(1, generator=seeded)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            if made and stop is not None:
                chosen[made[-1] == stop] = stop
            made.append(chosen)
            if stop is not None and (chosen == stop).all():
                break
        return torch.cat(made, 1).to(self.device)

    def replace(
        self,
        config: Config | None = None,
        *,
        tensors: Mapping[str, Tensor] | None = None,
        edits: Mapping[str, Editor] | None = None,
    ) -> "Step35":
        """A model with another config, some other tensors or lasting edits. It shares the rest.

        Hooks and replaced layers carry over, unless the config changes the tensors' shapes.
        """
        config, tensors = merged(self, config or self.config, tensors or {})
        if untied_shapes(config) == untied_shapes(self.config):
            changed = sharing_copy(self, config, tensors).eval()
        else:
            changed = Step35(config, tensors)
        changed.origin, changed.edits = self.origin, (*self.edits, *(edits or {}).items())
        for pattern, _ in changed.edits:
            points_matching(changed.config, pattern)
        return changed

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.blk)

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, loaded on first use."""
        return self.origin.tokenizer

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def __repr__(self) -> str:
        return f"<{self.origin.name}: {self.config.summary()}>"

    def _repr_html_(self) -> str:
        summary = f"{self.origin.name}: {self.config.summary()}"
        return display.paragraph(summary) + display.table(self.config.table())
