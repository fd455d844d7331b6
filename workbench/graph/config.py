"""The shape of a Step35 model: its sizes, and the tensors and trace points that they imply."""

import math
from dataclasses import dataclass, field

import pandas as pd

from workbench.core import display
from workbench.core.errors import InputError, check_choice, check_count

GATINGS = ("softmax", "sigmoid", "softmax after selection")

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rope:
    """Pair j of a head's first `width` entries turns by position · base^(-2j/width) / factor j.

    `scale` divides every angle, and `magnitude` multiplies the turned entries.
    """

    width: int
    base: float = 10000.0
    factors: tuple[float, ...] = field(default=(), repr=False)
    scale: float = 1.0
    magnitude: float = 1.0


@dataclass(frozen=True)
class Layer:
    """One block. `expert_clamp` is for routed experts, `clamp` for dense and shared; 0 is off."""

    heads: int
    kv_heads: int
    sliding: bool
    moe: bool
    q_norm: bool = False
    k_norm: bool = False
    gated: bool = False
    router_bias: bool = False
    expert_clamp: float = 0.0
    clamp: float = 0.0


@dataclass(frozen=True)
class Config:
    """A model's sizes. `context` is the trained length; longrope may set `max_tokens`.

    With `tied`, the head is the embedding table, and has no tensor of its own.
    """

    vocabulary: int
    width: int
    context: int
    layers: tuple[Layer, ...]
    key_width: int
    value_width: int
    window: int
    full_rope: Rope
    sliding_rope: Rope
    dense_width: int
    epsilon: float
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    shared_width: int = 0
    gating: str = "sigmoid"
    normalize: bool = False
    route_scale: float = 1.0
    max_tokens: int | None = None
    tied: bool = False

    def __post_init__(self) -> None:
        sizes = ["vocabulary", "width", "context", "key_width", "value_width", "window"]
        if self.moe_layers:
            sizes += ["experts", "top_k", "expert_width", "shared_width"]
        if len(self.moe_layers) < len(self.layers):
            sizes.append("dense_width")
        for name in sizes:
            check_count(name, getattr(self, name))
        check_choice("gating", self.gating, GATINGS)
        if self.top_k > self.experts:
            raise InputError(f"top_k is {self.top_k}, but there are {self.experts} experts")
        if not (0 <= self.epsilon < math.inf and math.isfinite(self.route_scale)):
            raise InputError(f"epsilon {self.epsilon} or scale {self.route_scale} is impossible")
        for number, layer in enumerate(self.layers):
            self._check_layer(number, layer)

    def _check_layer(self, number: int, layer: Layer) -> None:
        check_count(f"layer {number}'s heads", layer.heads)
        check_count(f"layer {number}'s key-value heads", layer.kv_heads)
        if layer.heads % layer.kv_heads:
            raise InputError(
                f"layer {number}: {layer.heads} heads cannot share {layer.kv_heads} key-value heads"
            )
        rope = self.rope(layer.sliding)
        if rope.width % 2 or not 0 <= rope.width <= self.key_width:
            raise InputError(f"cannot rotate {rope.width} of a head's {self.key_width} entries")
        if rope.factors and len(rope.factors) != rope.width // 2:
            raise InputError(f"need {rope.width // 2} rope factors, not {len(rope.factors)}")
        numbers = (rope.base, rope.scale, rope.magnitude, *rope.factors)
        if not all(0 < value < math.inf for value in numbers):
            raise InputError("the rope's base, scale and factors must be positive and finite")

    def rope(self, sliding: bool) -> Rope:
        return self.sliding_rope if sliding else self.full_rope

    @property
    def moe_layers(self) -> list[int]:
        return [number for number, layer in enumerate(self.layers) if layer.moe]

    def layer(self, number: int) -> Layer:
        check_count("layer", number, 0)
        if number >= len(self.layers):
            raise InputError(f"there is no layer {number}; they are 0 to {len(self.layers) - 1}")
        return self.layers[number]

    def layer_shapes(self, number: int) -> Shapes:
        layer, width = self.layer(number), self.width
        weights: Shapes = {
            "attn_norm": (width,),
            "attn_q": (layer.heads * self.key_width, width),
            "attn_k": (layer.kv_heads * self.key_width, width),
            "attn_v": (layer.kv_heads * self.value_width, width),
            "attn_output": (width, layer.heads * self.value_width),
            "ffn_norm": (width,),
        }
        if layer.q_norm:
            weights["attn_q_norm"] = (self.key_width,)
        if layer.k_norm:
            weights["attn_k_norm"] = (self.key_width,)
        if layer.gated:
            weights["attn_gate"] = (layer.heads, width)
        if layer.moe:
            weights["ffn_gate_inp"] = (self.experts, width)
        sparse: Shapes = {
            "_exps": (self.experts, self.expert_width),
            "_shexp": (self.shared_width,),
        }
        for kind, (*stack, hidden) in (sparse if layer.moe else {"": (self.dense_width,)}).items():
            weights[f"ffn_gate{kind}"] = weights[f"ffn_up{kind}"] = (*stack, hidden, width)
            weights[f"ffn_down{kind}"] = (*stack, width, hidden)
        shapes = {f"blk.{number}.{name}.weight": shape for name, shape in weights.items()}
        if layer.moe and layer.router_bias:
            shapes[f"blk.{number}.exp_probs_b.bias"] = (self.experts,)
        return shapes

    def shapes(self) -> Shapes:
        """Return every tensor's shape, by its GGUF name. Matrices are [outputs, inputs]."""
        table = (self.vocabulary, self.width)
        shapes: Shapes = {"token_embd.weight": table}
        for number in range(len(self.layers)):
            shapes |= self.layer_shapes(number)
        shapes["output_norm.weight"] = (self.width,)
        return shapes if self.tied else shapes | {"output.weight": table}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    @property
    def active_parameters(self) -> int:
        """Those that one token uses, with the whole embedding table counted."""
        idle = (self.experts - self.top_k) * 3 * self.expert_width * self.width
        return self.parameters - idle * len(self.moe_layers)

    def trace_points(self) -> list[str]:
        """List every name that can be kept or edited, in the order of the forward pass."""
        names = [name for n in range(len(self.layers)) for name in self._points_of(n)]
        return ["inp_embd", *names, "result_norm", "result_output"]

    def _points_of(self, number: int) -> list[str]:
        layer = self.layers[number]
        stages = [
            ("attn_norm_in attn_norm Qcur Kcur Vcur", True),
            ("Qcur_normed", layer.q_norm),
            ("Kcur_normed", layer.k_norm),
            ("Qcur_pos Kcur_pos kq_soft_max attn_out", True),
            ("attn_gate attn_gate_sigmoid attn_gate_3d attn_gated_3d attn_gated", layer.gated),
            ("attn_proj ffn_inp ffn_norm", True),
            ("ffn_moe_logits ffn_moe_probs ffn_moe_probs_biased ffn_moe_topk", layer.moe),
            ("ffn_moe_weights", layer.moe),
            ("ffn_moe_weights_softmax", layer.moe and self.gating == "softmax after selection"),
            ("ffn_moe_weights_norm", layer.moe and self.normalize),
            ("ffn_moe_weights_scaled ffn_moe_gate ffn_moe_up ffn_moe_down ffn_moe_out", layer.moe),
            ("ffn_gate ffn_up", True),
            ("ffn_shared_out", layer.moe),
            ("ffn_out l_out", True),
        ]
        return [f"{p}-{number}" for points, present in stages if present for p in points.split()]

    def table(self) -> pd.DataFrame:
        """Return a row for each layer."""
        routed = f"{self.top_k} of {self.experts} experts + shared"
        return pd.DataFrame(
            {
                "layer": number,
                "attention": f"sliding, {self.window}" if layer.sliding else "full",
                "heads": layer.heads,
                "kv_heads": layer.kv_heads,
                "gated": layer.gated,
                "feed_forward": routed if layer.moe else "dense",
                "expert_clamp": layer.expert_clamp or math.nan,
                "clamp": layer.clamp or math.nan,
                "parameters": sum(map(math.prod, self.layer_shapes(number).values())),
            }
            for number, layer in enumerate(self.layers)
        )

    def summary(self) -> str:
        return (
            f"{len(self.layers)} layers of width {self.width:,}; {self.parameters:,} parameters, "
            f"{self.active_parameters:,} of them active per token"
        )

    def _repr_html_(self) -> str:
        return display.paragraph(self.summary()) + display.table(self.table())
