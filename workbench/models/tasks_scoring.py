"""The log-likelihood of each choice after its question, with each question read only once."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.core.errors import log
from workbench.core.memory import Allowance
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.paging import reading_bytes
from workbench.models.probe import for_probing, peak_bytes

_BATCH_TOKENS = (2048, 512, 128, 0)  # the first that fits in memory; 0 is a choice at a time
_PADDING = 64  # tokens, which cost about as much as starting another batch
_ROUNDING = 0.01  # nats a token; float32 alone moves Pythia's by 0.0006 from batch to batch
# What transformers raises for a family with no cache, or with one that cannot be branched.
_NO_CACHE = LookupError, TypeError, AttributeError, ValueError, RuntimeError


class Request(NamedTuple):
    prefix: tuple[int, ...]
    choice: tuple[int, ...]


def log_likelihoods(
    model: Model, requests: Iterable[Request], allowance: Allowance | None
) -> dict[Request, float]:
    """Score each request. With an `allowance`, the batches and the kept weights stay within it."""
    unique = list(dict.fromkeys(requests))
    batches = _fitted(model, unique, allowance) if allowance else _batches(unique, _BATCH_TOKENS[0])
    # An edit may depend on all the tokens of a run, and on their positions in it.
    found = None if model.edits or model.backend.inputs else _all_shared(model, batches)
    found = found or {each: _alone(model, each) for each in progress(unique, "answering")}
    if allowance:
        model.keep(0)
    return {request: float(tokens.double().sum()) for request, tokens in found.items()}


def _all_shared(model: Model, batches: Sequence[Sequence[Request]]) -> dict[Request, Tensor] | None:
    """Return each token's log-probability; None if any batch differs from a plain run.

    A cache may go wrong in silence, as Mamba's does, or only at some lengths, as longrope's does.
    """
    found = dict[Request, Tensor]()
    for batch in progress(batches, "answering"):
        longest = max(reversed(batch), key=lambda request: len(request.choice))
        found[longest] = plain = _alone(model, longest)
        if len(batch) > 1:
            try:
                found.update(zip(batch, _shared(model, batch), strict=True))
                agrees = torch.allclose(found[longest], plain, rtol=0, atol=_ROUNDING)
            except _NO_CACHE:
                agrees = False
            if not agrees:
                log.info(f"{model.name}: cannot share a question, so each choice runs alone")
                return None
    return found


def _alone(model: Model, request: Request) -> Tensor:
    logits = model.logits((request.prefix + request.choice)[:-1])[len(request.prefix) - 1 :]
    return _picked(logits, torch.tensor(request.choice))


def _shared(model: Model, batch: Sequence[Request]) -> list[Tensor]:
    """Run prefixes of one length, and then their choices, padded on the right."""
    prefixes = {prefix: n for n, prefix in enumerate(dict.fromkeys(r.prefix for r in batch))}
    ids, width = partial(torch.tensor, device=model.device), max(len(r.choice) for r in batch)
    rows = ids([prefixes[request.prefix] for request in batch])
    choices = ids([(request.choice * width)[:width] for request in batch])  # any padding serves
    with model.running():
        if width == 1:
            parts = [_picked(model.backend.forward(ids([*prefixes]))[rows, -1:], choices)]
        else:
            first, rest = model.backend.branched(ids([*prefixes]), rows, choices[:, :-1])
            parts = [_picked(first[rows, None], choices[:, :1]), _picked(rest, choices[:, 1:])]
    picked = model.checked(torch.cat(parts, 1))
    return [row[: len(request.choice)] for row, request in zip(picked, batch, strict=True)]


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, targets[..., None])[..., 0]


def _batches(requests: Sequence[Request], tokens: int) -> list[list[Request]]:
    """Group prefixes of one length, since padding them would shift positions and states."""
    widths = {r.prefix: len(r.choice) for r in sorted(requests, key=lambda r: len(r.choice))}
    batches: list[list[Request]] = []
    for request in sorted(requests, key=lambda r: (len(r.prefix), widths[r.prefix], r.prefix)):
        last, width = batches[-1] if batches else [], widths[request.prefix]
        alike = last and len(last[0].prefix) == len(request.prefix)
        alike = alike and (width - widths[last[0].prefix]) * len(last) <= _PADDING
        if alike and (len(last) + 1) * (len(request.prefix) + width) <= tokens:
            last.append(request)
        else:
            batches.append([request])
    return batches


def _fitted(model: Model, requests: Sequence[Request], allowance: Allowance) -> list[list[Request]]:
    """Return the largest batches that fit, and let the model keep weights in what is left."""
    copy, reading = for_probing(model), reading_bytes(model)
    longest = max(requests, key=lambda r: len(r.prefix + r.choice))
    alone = reading + peak_bytes(partial(_alone, copy, longest))
    allowance.require(model.name, alone)
    for tokens in _BATCH_TOKENS:
        batches, least = _batches(requests, tokens), alone
        # The most recurrent states, logits, and keys and values.
        for size in (lambda r: 1, lambda r: len(r.choice), lambda r: len(r.prefix + r.choice)):
            largest = max(batches, key=lambda batch: len(batch) * max(map(size, batch)))
            with suppress(*_NO_CACHE):
                least = max(least, reading + peak_bytes(partial(_shared, copy, largest)))
        if room := allowance.room(least, model.device):
            break
    model.keep(room)
    return batches
