"""The calibration that `compress` makes: every matrix, with sensitivities, kept on a shelf."""

from collections.abc import Mapping
from dataclasses import replace

from workbench.checkpoints.shelf import Shelf
from workbench.models.model import Model
from workbench.models.paging import fastest_float32, rough_products
from workbench.models.stages import Stages
from workbench.weights.calibration import storage
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.fingerprints import fingerprints
from workbench.weights.calibration.layerwise import Layerwise, gather
from workbench.weights.calibration.stats import InputStats
from workbench.weights.calibration.windows import Sample
from workbench.weights.settings import Settings


def calibrate_whole(
    model: Model,
    sample: Sample,
    settings: Settings,
    *,
    shelf: Shelf,
    room: int,
    seed: int,
    stages: Stages,
) -> Calibration:
    """`room` is the bytes to spare, first for the covariances of experts and then for weights."""
    share = settings.weighted_share
    walk = Layerwise(
        model,
        model.names.live,
        sample.windows,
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
            held = dict.fromkeys(
                part.matrix for live in found for part in model.names.parts_in[live]
            )
            storage.write(
                shelf.path(each.key), {"inputs": {n: gather(model, n, found) for n in held}}, {}
            )
            inputs.places |= storage.read(shelf.path(each.key))[0]["inputs"].places
            found.clear()
            if each.is_last:
                keys = (other.key for other in left if other.stage == each.stage)
                shelf.write(f"stage {each.stage}", "\n".join(keys).encode())
    model.keep(0)
    marks = fingerprints(model, list(model.names.matrices))
    return Calibration(
        model.name, sample.texts, inputs, {}, summary=sample.summary, fingerprints=marks
    )


def _as_live(model: Model, live: str, inputs: Mapping[str, InputStats]) -> InputStats:
    """What `gather` made of a whole matrix, undone."""
    part = model.names.parts_in[live][0]
    stats = inputs[part.matrix]
    return (
        stats
        if stats.sensitivity is None
        else replace(stats, sensitivity=stats.sensitivity / part.scale**2)
    )
