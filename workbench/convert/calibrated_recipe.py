"""A recipe, which speaks of a checkpoint's matrices, as a codec for each tensor of a GGUF file."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.convert.contents import GgufContents
from workbench.core.errors import InputError, warn
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import InputStats
from workbench.weights.codecs.codec import run_codec
from workbench.weights.codecs.ggml import Ggml, SearchedGgml
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.predict import prediction
from workbench.weights.lab.recipe import Recipe, label_of
from workbench.weights.matrix import Matrix

BlockCodec = Ggml | SearchedGgml


def check_types(recipe: Recipe) -> None:
    for codec in recipe.values():
        if codec is not None and type(codec) not in (Ggml, SearchedGgml):
            raise InputError(
                f"GGUF has no type for {codec.label}; a recipe for it takes only "
                'SearchedGgml("Q4_K"), Ggml("Q4_0") and their like. For any other, use '
                "weights.what_if(model, recipe).model.save(folder)"
            )


class TensorRecipe:
    """`types` for the `free` tensors, and `codecs` for those that change.

    llama.cpp fixes the types of the others, such as the routers.
    """

    def __init__(
        self, recipe: Recipe, checkpoint: Checkpoint, contents: GgufContents, free: Iterable[str]
    ) -> None:
        check_types(recipe)
        self._checkpoint, self._wanted = checkpoint, recipe.codecs(checkpoint)
        self._runs = {name: contents.rows(name) for name in free}
        self.codecs = {name: codec for name in self._runs if (codec := self._codec(name))}
        self.types = {name: self._type(name) for name in self._runs}

    def _codec(self, name: str) -> BlockCodec | None:
        first, *others = (run.matrix for run in self._runs[name])
        codec, width = self._wanted.get(first), self._checkpoint.matrices[first].shape[1]
        for other in others:
            if self._wanted.get(other) != codec:
                raise InputError(
                    f"GGUF holds one type for all of {name}, but {first} has {label_of(codec)} "
                    f"and {other} has {label_of(self._wanted.get(other))}"
                )
        if not isinstance(codec, BlockCodec):
            return None
        codec.check_width(first, width)
        return codec

    def _type(self, name: str) -> str:
        if name in self.codecs:
            return self.codecs[name].type
        stored = self._checkpoint.matrices[self._runs[name][0].matrix].tensor
        dtype = self._checkpoint.tensors[stored].dtype
        return dtype if dtype in ("F16", "BF16") else "F32"

    def warn_if_left_out(self) -> None:
        met = {run.matrix for runs in self._runs.values() for run in runs}
        if left := [matrix for matrix in self._wanted if matrix not in met]:
            warn(f"{len(left)} of the recipe's matrices, such as {left[0]}, take no blocks in GGUF")

    def predicted_kl(self, calibration: Calibration) -> dict[str, float]:
        """`weights.predict`'s, with each matrix's shared among the tensors that hold its rows."""
        held: Counter[str] = Counter()
        for run in (run for name in self.codecs for run in self._runs[name]):
            held[run.matrix] += len(run.rows)
        known = {matrix: self._wanted[matrix] for matrix in held if matrix in calibration.inputs}
        table = prediction(Costs(self._checkpoint, calibration), known, "").table
        kl = dict(zip(table["matrix"], table["kl"], strict=True))
        return {
            name: sum(kl[run.matrix] * len(run.rows) / held[run.matrix] for run in self._runs[name])
            for name in self.codecs
        }


def encode_rows(weight: Tensor, inputs: InputStats | None, codec: BlockCodec) -> bytes:
    return run_codec(Matrix(weight, inputs=inputs or InputStats.none(weight.shape[1])), codec).data
