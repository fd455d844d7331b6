"""The calibration that `compress` makes: every matrix, with sensitivities, kept on a shelf."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.checkpoints.shelf import Shelf
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.paging import fastest_float32, rough_products
from workbench.models.sampling import sampled_chats, sampled_text
from workbench.models.stages import Stages
from workbench.models.texts import DEFAULT_WINDOW, Text, default_texts
from workbench.models.windows import window_length
from workbench.weights.calibration import storage
from workbench.weights.calibration.calibrate import Calibration, windows_of
from workbench.weights.calibration.fingerprints import fingerprints
from workbench.weights.calibration.layerwise import Layerwise, gather
from workbench.weights.calibration.stats import InputStats
from workbench.weights.settings import Settings


def default_mix(model: Model, tokens: int, seed: int, shelf: Shelf) -> tuple[Text, ...]:
    """The default texts are all about Python; the model's own cover what else it knows."""
    chats = model.tokenizer.chat_template and (model.context or math.inf) >= DEFAULT_WINDOW
    kinds = {"sampled": sampled_text, **({"chat": sampled_chats} if chats else {})}
    texts = list(default_texts("calibration"))
    share = tokens // (len(texts) + len(kinds))
    for name, sample in progress(kinds.items(), "sampling"):
        if name not in shelf:
            with rough_products():
                shelf.write(name, sample(model, share, seed).content.encode())
        texts.append(Text(name, shelf.read(name).decode(), "by the model itself"))
    return tuple(texts)


def calibrate_whole(
    model: Model,
    texts: Sequence[Text] | None,
    settings: Settings,
    *,
    shelf: Shelf,
    room: int,
    seed: int,
    stages: Stages,
) -> Calibration:
    """`room` is the bytes to spare, first for the covariances of experts and then for weights."""
    names = list(model.names.matrices)
    model.keep(room * 3 // 4)  # the rest is for the gaps that a growing cache of keys leaves
    texts = tuple(texts or default_mix(model, settings.calibration_tokens, seed, shelf))
    length = window_length(model, None)
    count = max(1, settings.calibration_tokens // length // len(texts))
    windows = windows_of(model, names, texts, length, count, seed)
    share = settings.weighted_share
    walk = Layerwise(
        model,
        model.names.live,
        windows,
        shelf,
        weighted_share=share,
        seed=seed,
        room=room,
        stages=stages,
    )
    # A matrix that no stage's file lists saw no token.
    unseen = {
        n: (shelf.folder, [i.shape[1], 0, None, None]) for n, i in model.names.matrices.items()
    }
    inputs, done = storage.StoredInputs(unseen, shelf), set()
    for each in walk.passes:
        if each.is_last and (marker := f"stage {each.stage}") in shelf:
            done.add(each.stage)
            for key in shelf.read(marker).decode().splitlines():
                inputs.places |= storage.read(shelf.path(key))[0]["inputs"].places
    with rough_products(), fastest_float32():  # statistics can bear them
        left = [each for each in walk.passes if each.stage not in done]
        for each, found in walk.run(left, lambda live: _as_live(model, live, inputs)):
            held = dict.fromkeys(part.name for live in found for part in model.names.parts_in[live])
            storage.write(
                shelf.path(each.key), {"inputs": {n: gather(model, n, found) for n in held}}, {}
            )
            inputs.places |= storage.read(shelf.path(each.key))[0]["inputs"].places
            found.clear()
            if each.is_last:
                keys = (other.key for other in left if other.stage == each.stage)
                shelf.write(f"stage {each.stage}", "\n".join(keys).encode())
    model.keep(0)
    return Calibration(model.name, texts, inputs, {}, fingerprints=fingerprints(model, names))


def _as_live(model: Model, live: str, inputs: Mapping[str, InputStats]) -> InputStats:
    """What `gather` made of a whole matrix, undone."""
    part = model.names.parts_in[live][0]
    stats = inputs[part.name]
    return (
        stats
        if stats.sensitivity is None
        else replace(stats, sensitivity=stats.sensitivity / part.scale**2)
    )
