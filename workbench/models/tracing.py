"""Trace points in a transformers module, under the names and shapes that the graph gives them.

Each is caught in one call that a layer makes, which `sites.py` finds, so the family's own code does
all else. Keys and values are caught as they enter transformers' cache.

Axes: B batch, T tokens, H heads, E experts, K experts per token.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.graph.trace import Tap
from workbench.models.layout import ATTENTION, BIASED, CHOICE, GATE, KEYS, VALUES

_WATCHED = ("linear", "softmax", "sigmoid", "topk")

Function = Callable[..., Any]
Handler = Callable[..., Any]  # of a tap, [B, T], the function that it stands in for, and arguments


@dataclass(frozen=True)
class Site:
    """A layer's `points` lie in one of its modules: in its `call` of a `function`, or around it."""

    layer: int
    module: str
    points: tuple[str, ...]
    handler: Handler
    function: str = ""
    call: int = 0


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another method for a while."""
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if before:
            vars(owner)[name] = before


@contextmanager
def eager(config: Any) -> Iterator[None]:
    """Select transformers' eager attention, since the fused kinds never form the probabilities."""
    before, config._attn_implementation = config._attn_implementation, "eager"
    try:
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def tapped(
    layers: Sequence[nn.Module], sites: Sequence[Site], tap: Tap, shape: torch.Size
) -> Iterator[None]:
    """Pass the values at these sites through `tap`, in a run on tokens of this `shape`."""
    with ExitStack() as stack:
        for site in sites:
            module = layers[site.layer].get_submodule(site.module)
            handler = partial(site.handler, tap.at(site.layer), shape)
            if site.function:
                handler = partial(_catching, site, handler)
            stack.enter_context(replaced(module, "forward", partial(handler, module.forward)))
        yield


class Calls(TorchFunctionMode):
    """Hands each call of a watched function to `handler(name, function, *arguments)`."""

    def __init__(self, handler: Function) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        run = partial(self._handler, name, func) if name in _WATCHED else func
        return run(*args, **kwargs or {})


def _catching(site: Site, handler: Function, forward: Function, *args: Any, **kwargs: Any) -> Any:
    seen: list[str] = []

    def call(name: str, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_wanted = (name, seen.count(name)) == (site.function, site.call)
        seen.append(name)
        return (partial(handler, func) if is_wanted else func)(*args, **kwargs)

    with Calls(call):
        return forward(*args, **kwargs)


def _by_token(tap: Tap, point: str, shape: torch.Size, value: Tensor) -> Tensor:
    return tap(point, value.reshape(*shape, -1)).reshape(value.shape)


def tap_output(
    points: Sequence[str], tap: Tap, shape: Any, run: Function, *a: Any, **k: Any
) -> Any:
    output = run(*a, **k)
    value = output if isinstance(output, Tensor) else output[0]
    for point in points:
        value = _by_token(tap, point, shape, value)
    return value if isinstance(output, Tensor) else type(output)([value, *output[1:]])


def tap_input(point: str, tap: Tap, shape: Any, run: Function, x: Tensor, *a: Any, **k: Any) -> Any:
    return run(_by_token(tap, point, shape, x), *a, **k)


def tap_attention(tap: Tap, shape: Any, softmax: Function, *args: Any, **kwargs: Any) -> Tensor:
    shares = softmax(*args, **kwargs)
    by_head = shares.view(shape[0], -1, *shares.shape[-2:])  # [B, H, T, T], or T + 1 with a sink
    tokens, sink = tap(ATTENTION, by_head[..., : shape[1]]), by_head[..., shape[1] :]
    return (torch.cat([tokens, sink], -1) if sink.numel() else tokens).view(shares.shape)


def tap_gate(heads: int, tap: Tap, shape: Any, sigmoid: Function, x: Tensor) -> Tensor:
    logits = x.reshape(*shape, heads, -1).squeeze(-1)  # [B, T, H], or a gate for each channel
    return tap(GATE, sigmoid(tap("attn_gate", logits))).reshape(x.shape)


def tap_choice(tap: Tap, shape: Any, _: Function, scores: Tensor, k: int, *a: Any, **o: Any) -> Any:
    biased = tap(BIASED, scores.reshape(*shape, -1))
    choice = tap(CHOICE, biased.topk(k).indices).reshape(*scores.shape[:-1], k)
    return torch.return_types.topk((scores.gather(-1, choice), choice))


def tap_experts(
    with_choice: bool, tap: Tap, shape: Any, run: Function, x: Tensor, ids: Tensor, weights: Tensor
) -> Any:
    ids = _by_token(tap, CHOICE, shape, ids) if with_choice else ids
    weights = _by_token(tap, "ffn_moe_weights_scaled", shape, weights)
    if not tap.wants("ffn_moe_down"):
        return run(x, ids, weights)
    # With each pick as a token of its own, no two experts' outputs are added up.
    picks = x.flatten(0, -2).repeat_interleave(ids.shape[-1], 0)
    each = run(picks, ids.reshape(-1, 1), weights.new_ones(len(picks), 1))
    each = tap("ffn_moe_down", each.view(*shape, ids.shape[-1], -1))  # [B, T, K, width]
    return (each * weights.view(*shape, -1, 1)).sum(-2).view_as(x)


def tap_cached(tap: Tap, _: Any, forward: Function, *args: Any, **kwargs: Any) -> Any:
    from transformers import Cache

    def tapping(update: Function, keys: Tensor, values: Tensor, *a: Any, **k: Any) -> Any:
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)  # tokens before heads
        keys, values = tap(KEYS, keys), tap(VALUES, values.flatten(2)).view(values.shape)
        return update(keys.transpose(1, 2), values.transpose(1, 2), *a, **k)

    for cache in (each for each in (*args, *kwargs.values()) if isinstance(each, Cache)):
        with replaced(cache, "update", partial(tapping, cache.update)):
            return forward(*args, **kwargs)
    return forward(*args, **kwargs)
