"""Find a transformers module's trace points, by watching a short run of its own code.

Attention is the softmax over tokens, its gate the sigmoid after that, and a router the top-k.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.errors import InputError
from workbench.graph.trace import Tap
from workbench.models import tracing
from workbench.models.layout import ATTENTION, BIASED, CHOICE, GATE, KEYS, VALUES, Layout
from workbench.models.tracing import Calls, Function, Handler, Site, replaced, tapped

ROUTER_BIASES = ("e_score_correction_bias", "expert_bias")
_TOKENS = 11  # of the short run: a prime, so that no other axis is likely to be as long


@dataclass(eq=False)
class _Event:
    """A `module` ran, or made its `call` of a `function`. `shapes` are of inputs, and an output."""

    module: str
    shapes: list[tuple[int, ...]]
    function: str = ""
    call: int = 0


@dataclass
class _Record:
    """What one layer did in the short run."""

    layer: int
    events: list[_Event] = field(default_factory=list)
    running: list[tuple[str, list[str]]] = field(default_factory=list)  # with their calls so far

    def module(self, name: str, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.running.append((name, []))
        if name:
            output = forward(*args, **kwargs)
        else:
            with Calls(self.function):
                output = forward(*args, **kwargs)
        self.events.append(_Event(self.running.pop()[0], _shapes(*args, output)))
        return output

    def function(self, name: str, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        output, (module, earlier) = func(*args, **kwargs), self.running[-1]
        shapes = _shapes(args[0], output[0] if name == "topk" else output)
        self.events.append(_Event(module, shapes, name, earlier.count(name)))
        for _, calls in self.running:
            calls.append(name)
        return output

    def site(self, event: _Event, handler: Handler, *points: str) -> Site:
        return Site(self.layer, event.module, points, handler, event.function, event.call)

    def output(self, event: _Event, *points: str) -> Site:
        return self.site(event, partial(tracing.tap_output, points), *points)


def _shapes(*values: Any) -> list[tuple[int, ...]]:
    return [tuple(value.shape) for value in values if isinstance(value, Tensor)]


def _within(event: _Event, module: str) -> bool:
    return f"{event.module}.".startswith(f"{module}.")


def _attends(event: _Event) -> bool:
    """Return whether this is a softmax over tokens for each head. A router's has no heads."""
    if event.function != "softmax" or len(shape := event.shapes[0]) < 3:
        return False
    return shape[:-2] != (1,) and shape[-2] == _TOKENS <= shape[-1]


def _attention_sites(record: _Record, layer: nn.Module) -> tuple[list[Site], _Event | None]:
    """Return a layer's sites in attention, and its softmax."""
    if not (found := [*filter(_attends, record.events)]):
        return [], None
    if len(found) > 1:
        raise InputError(f"layer {record.layer} attends {len(found)} times in one pass")
    if (softmax := found[0]).shapes[0][-1] > _TOKENS + 1:  # one more is a learnt sink
        raise InputError(f"layer {record.layer} attends to more than tokens")
    later = [e for e in record.events[record.events.index(softmax) :] if _within(e, softmax.module)]
    gates = [e for e in later if e.function == "sigmoid" and e.shapes[0][:2] == (1, _TOKENS)]
    weighted = [e for e in later if hasattr(layer.get_submodule(e.module), "weight")]
    sites = [Site(record.layer, softmax.module, (KEYS, VALUES), tracing.tap_cached)]
    sites.append(record.site(softmax, tracing.tap_attention, ATTENTION))
    if gates:
        gating = partial(tracing.tap_gate, math.prod(softmax.shapes[0][:-2]))
        sites.append(record.site(gates[0], gating, "attn_gate", GATE))
    if weighted and weighted[-1].shapes[0][:2] == (1, _TOKENS):  # the heads' projection
        point = "attn_gated" if gates else "attn_out"
        sites.append(record.site(weighted[-1], partial(tracing.tap_input, point), point))
    return sites, softmax


def _routing_sites(
    record: _Record, layer: nn.Module, softmax: _Event | None
) -> tuple[list[Site], tuple[int, int] | None]:
    """Return a layer's sites in routing, with its number of experts and of picks."""
    events = [e for e in record.events if not (softmax and _within(e, softmax.module))]
    points, sites = ["ffn_moe_logits", "ffn_moe_probs"], list[Site]()
    # transformers' interface for experts takes the inputs, the picks and their weights.
    experts = next((e for e in events if len(e.shapes) == 4 and e.module.endswith("experts")), None)
    weighing = ["ffn_moe_weights_scaled", "ffn_moe_down"]
    if picking := next((e for e in reversed(events) if e.function == "topk"), None):
        count = picking.shapes[0][-1]  # of the last top-k, since groups of experts are chosen first
        sites.append(record.site(picking, tracing.tap_choice, BIASED, CHOICE))
    elif picking := experts:  # it picks in some other way, as PhiMoE does
        count = len(next(layer.get_submodule(experts.module).parameters()))
        points, weighing = [*points, BIASED], [CHOICE, *weighing]
    else:
        return [], None
    for event in reversed(events[: events.index(picking)]):
        if event.function == "linear" and event.shapes[1][-1] == count:
            sites.append(record.output(event, *points))  # one value, unless scores were found
            break
        is_score = event.function in ("softmax", "sigmoid") and event.shapes[1][-1] == count
        if is_score and len(points) == 2:
            sites.append(record.output(event, points.pop()))
    if experts:
        handler = partial(tracing.tap_experts, CHOICE in weighing)
        sites.append(record.site(experts, handler, *weighing))
    shared = [e for e in events if not e.function and re.search("shared_(experts?|mlp)$", e.module)]
    sites += [record.output(event, "ffn_shared_out") for event in shared]
    return sites, (count, picking.shapes[1][-1])


def find_sites(
    config: Any, layers: Sequence[nn.Module], run: Callable[[int], object]
) -> tuple[Layout, list[Site]]:
    """Find where the trace points are. `run(count)` runs that many tokens eagerly, with a cache."""
    records = [_Record(number) for number in range(len(layers))]
    with ExitStack() as stack:
        for record, layer in zip(records, layers, strict=True):
            for name, module in layer.named_modules():
                watched = partial(record.module, name, module.forward)
                stack.enter_context(replaced(module, "forward", watched))
        run(_TOKENS)
    sites, softmaxes, choices = list[Site](), dict[int, Any](), dict[int, Any]()
    for record, layer in zip(records, layers, strict=True):
        attending, softmax = _attention_sites(record, layer)
        routing, counts = _routing_sites(record, layer, softmax)
        sites += [*attending, *routing, record.output(_Event("", []), "l_out")]
        softmaxes |= {record.layer: softmax.shapes[0]} if softmax else {}
        choices |= {record.layer: counts} if counts else {}
    # Some layers read another's keys, and so store none.
    caching, kept = [site for site in sites if KEYS in site.points], dict[str, Tensor]()
    wanted = frozenset(f"{point}-{site.layer}" for site in caching for point in site.points)
    with tapped(layers, caching, Tap({}, wanted, kept), torch.Size([1, 1])):
        run(1)
    sites = [site for site in sites if site not in caching or f"{KEYS}-{site.layer}" in kept]
    keys = [kept.get(f"{KEYS}-{n}") for n in range(len(layers))]
    biased = [n for n in choices if any(k.endswith(ROUTER_BIASES) for k in layers[n].state_dict())]
    numbers, (experts, top_k) = range(len(layers)), next(iter(choices.values()), (0, 0))
    # The second names are GPT-Neo's.
    window = getattr(config, "sliding_window", None) or getattr(config, "window_size", 0)
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    slides = [n for n in softmaxes if not kinds or re.search("sliding|local", kinds[n])]
    return Layout(
        width=config.hidden_size,
        points=tuple(f"{point}-{site.layer}" for site in sites for point in site.points),
        heads=tuple(math.prod(softmaxes[n][:-2]) if n in softmaxes else 0 for n in numbers),
        kv_heads=tuple(0 if each is None else each.shape[2] for each in keys),
        cache_bytes=2 * sum(value.numel() for value in kept.values()),
        window=window,
        sliding=tuple(slides if window else ()),
        sinks=tuple(n for n, shape in softmaxes.items() if shape[-1] > _TOKENS),
        experts=experts,
        top_k=top_k,
        shared=tuple(site.layer for site in sites if "ffn_shared_out" in site.points),
        biased=tuple(biased),
    ), sites
