"""Which tokens a calibration reads: how many, and from which texts."""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from workbench.checkpoints.names import layer_and_role
from workbench.checkpoints.tensors import Catalog
from workbench.core.errors import InputError, check_count, warn
from workbench.core.hub import public_name
from workbench.models.model import Model
from workbench.models.texts import DefaultText, Passage, Text, Texts, as_texts, default_texts
from workbench.models.windows import cut_windows, evenly_spaced, text_tokens, window_length
from workbench.weights.calibration.calibrate import check_unseen
from workbench.weights.calibration.layerwise import Windows, expert_of, routed_share

BLEND = 0.25
_TOKENS_PER_INPUT, _STEP, _LEAST_TOKENS, _MOST_TOKENS = 5, 2048, 16_384, 32_768
_PHRASE, _DRAWN_FROM = 3, 4
UNSEEN_WINDOWS = 4


@dataclass(frozen=True)
class Sample:
    """The `windows` that were drawn from some `texts`, and a `summary` of them for people."""

    texts: tuple[Text, ...]
    windows: Windows
    summary: str


def default_tokens(model: Catalog) -> int:
    """Return five tokens for each input of the widest matrix, within bounds.

    An expert sees only its share of the tokens, so it counts as that much wider.
    """
    infos = [info for info in model.matrices.values() if layer_and_role(info.name)[0] is not None]
    share = routed_share(model)
    widths = (info.shape[1] / (1 if expert_of(info) is None else share) for info in infos)
    needed = math.ceil(_TOKENS_PER_INPUT * max(widths, default=0) / _STEP) * _STEP
    return min(max(needed, _LEAST_TOKENS), _MOST_TOKENS)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a calibration is asked to read and record. `weights.calibrate` explains each field."""

    text: Texts | None = None
    held_out: Texts | None = None
    window: int | None = None
    windows: int | Literal["auto"] | None = "auto"
    tokens: int | None = None
    blend: float = BLEND
    sensitivity: bool = False

    def __post_init__(self) -> None:
        blend = self.blend
        if isinstance(blend, bool) or not isinstance(blend, int | float) or not 0 <= blend < 1:
            raise InputError(f"blend must be a share from 0 up to, but not, 1; got {blend!r:.40}")
        if self.tokens is not None:
            check_count("tokens", self.tokens)
            if self.windows != "auto":
                raise InputError("give one of tokens and windows, not both")
        elif self.windows not in (None, "auto"):
            check_count("windows", self.windows)
        check_unseen([text.sha256 for text in self.texts], self._held_out)

    @cached_property
    def texts(self) -> tuple[Text, ...]:
        return as_texts(self.text, "calibration")

    @cached_property
    def _held_out(self) -> tuple[Text, ...]:
        return () if self.held_out is None else as_texts(self.held_out, "evaluation")

    def draw(self, model: Model, names: Sequence[str], seed: int) -> tuple[Sample, Windows]:
        """Draw the windows to fit these matrices to, and any that are held out."""
        length, others = window_length(model, self.window), self._held_out
        each = None if self.windows == "auto" else self.windows
        tokens = self.tokens or (default_tokens(model) if self.windows == "auto" else None)
        sample = draw(model, self.texts, length, tokens, each=each, blend=self.blend, seed=seed)
        check_unseen([text.sha256 for text in sample.texts], others)
        _warn_if_poor(model, names, sample, tokens or (each and each * length * len(self.texts)))
        return sample, draw(model, others, length, tokens, each=each).windows if others else ()


def draw(
    model: Model,
    texts: Sequence[Text],
    length: int,
    tokens: int | None,
    *,
    each: int | None = None,
    blend: float = 0,
    seed: int = 0,
) -> Sample:
    """Draw about `tokens` in equal shares of the texts, or `each` windows of each, or all.

    The default calibration texts get the `blend` share, and any `tokens` that are left unfilled.
    If one of ours is among the `texts` already, nothing is blended in.
    """
    if any(isinstance(text, DefaultText) for text in texts):
        blend = 0
    share = math.ceil(tokens * (1 - blend) / len(texts)) if tokens else each and each * length
    windows = [cut for text in texts for cut in _windows(model, text, length, share, seed)]
    names = " and ".join(public_name(text.name) for text in texts)
    own, defaults = _count(windows), default_texts("calibration")
    summary = f"{own:,} tokens of {'the default texts' if tuple(texts) == defaults else names}"
    if not blend:
        return Sample(tuple(texts), windows, summary)
    rest = max(math.ceil(own * blend / (1 - blend)), (tokens or 0) - own)
    added = draw(model, defaults, length, rest, seed=seed)
    summary += f", blended with {added.summary}"
    return Sample((*texts, *defaults), [*windows, *added.windows], summary)


def draw_unseen(model: Model, texts: Sequence[Text], read: Windows) -> Windows:
    """Draw a few windows that share next to nothing with those `read`.

    They come from the caller's own texts as far as those have any left, and then from ours.
    """
    length = max((len(ids) for _, ids in read), default=window_length(model, None))
    seen = {phrase for _, ids in read for phrase in _phrases(ids, 8)}

    def is_new(ids: Tensor) -> bool:
        return len(_phrases(ids, 8) & seen) < len(ids) / 5

    own = [text for text in texts if text.content and not isinstance(text, DefaultText)]
    found: list[tuple[str, Tensor]] = []
    for text in own:
        with suppress(InputError):  # it is shorter than one of these
            found += _windows(model, text, length, 8 * length * UNSEEN_WINDOWS, 0)
    if len(found := [window for window in found if is_new(window[1])]) >= UNSEEN_WINDOWS:
        return evenly_spaced(found, UNSEEN_WINDOWS)
    ours = [text for text in texts if isinstance(text, DefaultText)]
    ours = ours or [text for text in default_texts("calibration") if isinstance(text, DefaultText)]
    backwards = [DefaultText.of(text.name, "", text.passages[::-1]) for text in ours]
    return [*found, *draw(model, backwards, length, length * UNSEEN_WINDOWS).windows]


def _phrases(ids: Tensor, length: int) -> set[tuple[int, ...]]:
    return set(map(tuple, ids.unfold(0, min(length, len(ids)), 1).tolist()))


def _warn_if_poor(model: Model, names: Sequence[str], sample: Sample, asked: int | None) -> None:
    """Warn if the texts, and not the number of tokens `asked` for, cannot fill a covariance."""
    tokens = _count(sample.windows)
    phrases = len({phrase for _, ids in sample.windows for phrase in _phrases(ids, _PHRASE)})
    widest = max(model.matrices[name].shape[1] for name in names)
    if phrases < widest and (asked is None or tokens < 0.9 * asked or phrases < tokens / 4):
        warn(
            f"{' and '.join(text.name for text in sample.texts)}: too short or too repetitive for "
            f"{model.name}: {tokens:,} tokens with {phrases:,} different runs of {_PHRASE}, for "
            f"matrices of up to {widest:,} inputs; the result may be worse than data-free coding"
        )


def _count(windows: Windows) -> int:
    return sum(len(ids) for _, ids in windows)


def _windows(model: Model, text: Text, length: int, tokens: int | None, seed: int) -> Windows:
    """Cut windows from a text: evenly spaced with seed 0, and else drawn from among more."""
    if isinstance(text, DefaultText) and not text.answers_only:
        cut = _of_every_kind(model, text, length, tokens, seed)
    else:
        count = None if tokens is None else max(1, tokens // length)
        found = cut_windows(model, text, length, count and count * (_DRAWN_FROM if seed else 1))
        cut = [window.tokens for window in found]
        if count and len(cut) > count:
            cut = [cut[n] for n in sorted(random.Random(seed).sample(range(len(cut)), count))]
    return [(f"window {n} of {text.name}", ids) for n, ids in enumerate(cut, 1)]


def _of_every_kind(
    model: Model, text: DefaultText, length: int, tokens: int | None, seed: int
) -> list[Tensor]:
    """Cut windows in which each kind has the share of the tokens that it has of the passages.

    Evenly spaced ones would go mostly to the scripts that the tokenizer spells worst.
    """
    kinds: dict[str, list[Passage]] = {}
    for passage in text.passages:
        kinds.setdefault(passage.kind, []).append(passage)
    start, pieces, passed = model.start_tokens, list[Tensor](), 0
    if tokens is not None:
        tokens = max(tokens - len(start) * -(-tokens // length), 2)
    for passages in kinds.values():
        if seed:
            random.Random(seed).shuffle(passages)
        passed += len(passages)
        # What a short kind leaves over goes to the next.
        most = tokens and tokens * passed // len(text.passages) - sum(map(len, pieces))
        pieces.append(text_tokens(model, DefaultText.of(text.name, "", passages), most))
    return [torch.cat([start, ids]) for ids in torch.cat(pieces).split(length - len(start))]
