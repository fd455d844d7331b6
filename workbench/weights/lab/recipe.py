"""Which codec each matrix gets: lines of a selection and a codec, of which the last fit wins."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from workbench.checkpoints.names import Patterns
from workbench.checkpoints.tensors import Catalog
from workbench.core import display
from workbench.core.digest import digest
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.core.mapping import ReadOnly
from workbench.weights.codecs.codec import Codec, check_codec
from workbench.weights.lab import recipe_file
from workbench.weights.lab.recipe_file import Selection
from workbench.weights.matrix import Source, open_source

ORIGINAL = "original"
_MOST_SHOWN = 3

Lines = Mapping[Any, Codec | None] | Iterable[tuple[Patterns, Codec | None]]


class Recipe(ReadOnly[Selection, Codec | None]):
    """An ordered map from a pattern, or a tuple of patterns, to a codec.

    A later line wins. `None` keeps the original, as does being in no line. `first | second` is
    one recipe after the other.

    >>> from workbench.weights import Rounding
    >>> Recipe({"self_attn": Rounding(4), "mlp": Rounding(3)}) | {"layers.0": None}
    selection  codec
    self_attn  rounding in groups of 32, 4 bits
    mlp        rounding in groups of 32, 3 bits
    layers.0   original
    """

    def __init__(self, lines: Lines = (), name: str = "") -> None:
        has_bare = isinstance(lines, list | tuple) and any(isinstance(x, Codec) for x in lines)
        if isinstance(lines, str) or not isinstance(lines, Iterable) or has_bare:
            raise InputError(
                'a recipe is made from lines, as in Recipe({"mlp": Rounding(4)}), or read with '
                f"Recipe.load; got {lines!r}"
            )
        self.name = name
        self._entries: dict[Selection, Codec | None] = {}
        for patterns, codec in lines.items() if isinstance(lines, Mapping) else lines:
            if codec is not None:
                check_codec(codec)
            self._entries.pop(selection := _selection(patterns), None)  # a repeat is a later line
            self._entries[selection] = codec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __or__(self, later: Lines) -> "Recipe":
        return Recipe([*self.items(), *Recipe(later).items()])

    @classmethod
    def of(cls, codecs: Mapping[str, Codec | None], name: str = "") -> "Recipe":
        """Make a recipe with one line for each distinct codec, from a codec for each matrix."""
        digests = {key: digest(codec) for key, codec in {id(c): c for c in codecs.values()}.items()}
        lines: dict[str, tuple[list[str], Codec | None]] = {}
        for matrix, codec in codecs.items():
            lines.setdefault(digests[id(codec)], ([], codec))[0].append(matrix)
        return cls(lines.values(), name)

    @property
    def method(self) -> str:
        """Its name in a table of results, together with `setting`, as for a codec."""
        return "recipe"

    @property
    def setting(self) -> str:
        return self.label

    @property
    def label(self) -> str:
        """Its name, or else its lines."""
        if self.name or not self:
            return self.name or ORIGINAL
        if len(self) > _MOST_SHOWN:
            return f"{len(self)} lines, {len({label_of(codec) for codec in self.values()})} codecs"
        return "; ".join(f"{_shown(key)}: {label_of(codec)}" for key, codec in self.items())

    def codecs(self, source: Source | Catalog, select: Patterns | None = None) -> dict[str, Codec]:
        """Return the codec of each (selected) matrix that it changes, in the model's order."""
        catalog = source if isinstance(source, Catalog) else open_source(source)
        found = self.resolve(partial(matching, catalog))
        names = catalog.matrices if select is None else catalog.select(select)
        return {name: codec for name in names if (codec := found.get(name)) is not None}

    def resolve(self, matches: Callable[[str], Iterable[str]]) -> dict[str, Codec | None]:
        """Return the last line's codec for each name that `matches` gives for some pattern."""
        return {name: self[selection] for name, selection in self._winners(matches).items()}

    def _winners(self, matches: Callable[[str], Iterable[str]]) -> dict[str, Selection]:
        return {name: key for key in self for each in _patterns(key) for name in matches(each)}

    def table(self, source: Source | None = None) -> pd.DataFrame:
        """List its lines. Given a model, also count the matrices on which each line won."""
        table = pd.DataFrame(
            [(_shown(key), label_of(codec)) for key, codec in self.items()],
            columns=["selection", "codec"],
        )
        if source is None:
            return table
        counts = Counter(self._winners(partial(matching, open_source(source))).values())
        return table.assign(matrices=[counts[selection] for selection in self])

    def save(self, path: StrPath) -> None:
        """Write it as JSON. A codec of your own is stored as its class's name and arguments."""
        recipe_file.write(path, self.name, list(self.items()))

    @classmethod
    def load(cls, path: StrPath, codecs: Iterable[type[Codec]] = ()) -> "Recipe":
        """Read a saved one. A file never brings code, so list the classes of your own `codecs`."""
        name, lines = recipe_file.read(path, codecs)
        return cls(lines, name)

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.name, display.columns(self.table())]))

    def _repr_html_(self) -> str:
        return display.paragraph(self.name) * bool(self.name) + display.text_table(self.table())


Treatment = Codec | Mapping[Any, Codec | None]


def as_treatment(given: Treatment) -> Codec | Recipe:
    if isinstance(given, Mapping):
        return given if isinstance(given, Recipe) else Recipe(given)
    check_codec(given)
    return given


def as_treatments(given: Treatment | Iterable[Treatment]) -> list[Codec | Recipe]:
    if isinstance(given, Codec | Mapping | str) or not isinstance(given, Iterable):
        return [as_treatment(given)]
    if not (listed := [as_treatment(each) for each in given]):
        raise InputError("the list of codecs is empty")
    return listed


def assigned(
    source: Catalog, treatment: Codec | Recipe, select: Patterns | None
) -> dict[str, Codec]:
    """Return each matrix's codec: a lone codec for the selection, or a recipe within it."""
    if isinstance(treatment, Recipe):
        return treatment.codecs(source, select)
    return dict.fromkeys(source.select(select), treatment)


def label_of(codec: Codec | None) -> str:
    return ORIGINAL if codec is None else codec.label


def matching(catalog: Catalog, pattern: str) -> Sequence[str]:
    """Return the matrices that a pattern selects. A whole name needs no search."""
    return [pattern] if pattern in catalog.matrices else catalog.select(pattern)


def _selection(patterns: object) -> Selection:
    if isinstance(patterns, str) and patterns:
        return patterns
    listed: tuple[Any, ...] = tuple(patterns) if isinstance(patterns, tuple | list) else ()
    if listed and all(isinstance(pattern, str) and pattern for pattern in listed):
        return listed
    raise InputError(
        f'a selection is a pattern such as "mlp", or a tuple of them; got {patterns!r}'
    )


def _patterns(selection: Selection) -> Sequence[str]:
    return [selection] if isinstance(selection, str) else selection


def _shown(selection: Selection) -> str:
    patterns = _patterns(selection)
    if len(patterns) <= _MOST_SHOWN:
        return ", ".join(patterns)
    return f"{patterns[0]} and {len(patterns) - 1} more"
