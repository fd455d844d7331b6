"""Which codec each matrix gets: lines of a selection and a codec, of which the last fit wins."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from workbench.checkpoints.fused import fused, matching, part_names, select_parts
from workbench.checkpoints.names import Patterns
from workbench.checkpoints.tensors import Catalog
from workbench.core import display
from workbench.core.digest import digest
from workbench.core.errors import InputError, check_choice, naming
from workbench.core.files import StrPath
from workbench.core.mapping import ReadOnly
from workbench.weights.codecs.codec import Codec, Wrapper, check_codec
from workbench.weights.codecs.fused import Fused
from workbench.weights.codecs.scaling import Smoothed
from workbench.weights.lab import recipe_file
from workbench.weights.lab.recipe_file import CACHED, Selection
from workbench.weights.matrix import Source, open_source

ORIGINAL = "original"
_MOST_SHOWN = 3

Lines = Mapping[Any, Codec | None] | Iterable[tuple[Patterns, Codec | None]]


class Recipe(ReadOnly[Selection, Codec | None]):
    """An ordered map from a pattern, or a tuple of patterns, to a codec.

    A later line wins. `None` keeps the original, as does being in no line. `first | second` is
    one recipe after the other. `activations` are such lines for the matrices' inputs. `cache` is a
    codec for the keys and values, or a dict with one for "keys" or "values".

    >>> from workbench.weights import Rounding
    >>> Recipe({"self_attn": Rounding(4), "mlp": Rounding(3)}) | {"layers.0": None}
    selection  codec
    self_attn  rounding in groups of 32, 4 bits
    mlp        rounding in groups of 32, 3 bits
    layers.0   original
    """

    def __init__(
        self,
        lines: Lines = (),
        name: str = "",
        *,
        activations: Lines = (),
        cache: Codec | Mapping[str, Codec | None] | None = None,
    ) -> None:
        if isinstance(activations, Codec):
            raise InputError('name the matrices too, as in activations={"mlp": Rounding(8)}')
        self.name = name
        self._entries: dict[Selection, Codec | None] = _entries(lines)
        inherited = (lines._activations, lines._cache) if isinstance(lines, Recipe) else ({}, {})
        self._activations: dict[Selection, Codec | None]
        self._activations = _entries([*inherited[0].items(), *_entries(activations).items()])
        if not isinstance(cache, Mapping):
            cache = dict.fromkeys(() if cache is None else CACHED, cache)
        for part in cache:
            check_choice("a part of the cache", part, CACHED)
        merged = {**inherited[1], **cache}
        self._cache: dict[str, Codec | None] = merged  # None undoes an earlier recipe's codec
        self.cache: dict[str, Codec] = {p: c for p in CACHED if (c := merged.get(p)) is not None}
        for codec in filter(None, [*self._activations.values(), *self.cache.values()]):
            check_codec(codec)
            if codec.uses_inputs:
                raise InputError(
                    f"{codec.method} is fitted to a calibration, so only weights take it"
                )
        if any(type(step) is Smoothed for c in self.cache.values() for step in steps_in(c)):
            raise InputError("the cache has no weights to take SmoothQuant's scales; use ByChannel")

    @property
    def activations(self) -> "Recipe":
        return Recipe(self._activations)

    @property
    def weights(self) -> "Recipe":
        """The same recipe without its activations and cache."""
        return Recipe(self.items())

    @property
    def patterns(self) -> list[str]:
        return [pattern for selection in self for pattern in _patterns(selection)]

    def _rows(self) -> list[tuple[str, Codec | None]]:
        rows = [(_shown(key), codec) for key, codec in self.items()]
        rows += [(f"inputs of {_shown(key)}", codec) for key, codec in self._activations.items()]
        if len(self.cache) > 1 and self.cache["keys"] == self.cache["values"]:
            return [*rows, ("cache", self.cache["keys"])]
        return rows + [(f"cached {part}", codec) for part, codec in self.cache.items()]

    def __bool__(self) -> bool:
        return bool(self._entries or self._activations or self.cache)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping) or list(self.items()) != list(other.items()):
            return False
        theirs = other if isinstance(other, Recipe) else Recipe()
        return ([*self._activations.items()], self.cache) == (
            [*theirs._activations.items()],
            theirs.cache,
        )

    def __or__(self, later: Lines) -> "Recipe":
        later = Recipe(later)
        activations = [*self._activations.items(), *later._activations.items()]
        lines, cache = [*self.items(), *later.items()], self._cache | later._cache
        return Recipe(lines, activations=activations, cache=cache)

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
        if len(rows := self._rows()) > _MOST_SHOWN:
            return f"{len(rows)} lines, {len({label_of(codec) for _, codec in rows})} codecs"
        return "; ".join(f"{selection}: {label_of(codec)}" for selection, codec in rows)

    def codecs(self, source: Source | Catalog, select: Patterns | None = None) -> dict[str, Codec]:
        """Return the codec of each (selected) matrix that it changes, in the model's order."""
        catalog = source if isinstance(source, Catalog) else open_source(source)
        splits = fused(catalog)

        def with_parts(names: Iterable[str]) -> list[str]:
            return [each for n in names for each in (n, *(part_names(n) if n in splits else ()))]

        winners = self._winners(lambda pattern: with_parts(matching(catalog, pattern)))
        if select is not None:
            chosen = set(with_parts(select_parts(catalog, select)))
            winners = {name: line for name, line in winners.items() if name in chosen}
        found: dict[str, Codec] = {}
        for name in catalog.matrices:
            lines = [winners.get(each) for each in with_parts([name])]
            codec, *parts = (None if line is None else self[line] for line in lines)
            if len(set(lines)) > 1:
                codec = Fused(*parts, splits[name]) if any(parts) else None  # type: ignore[call-arg, arg-type]
            found |= {name: codec} if codec else {}
        return found

    def resolve(self, matches: Callable[[str], Iterable[str]]) -> dict[str, Codec | None]:
        """Return the last line's codec for each name that `matches` gives for some pattern."""
        return {name: self[selection] for name, selection in self._winners(matches).items()}

    def _winners(self, matches: Callable[[str], Iterable[str]]) -> dict[str, Selection]:
        return {name: key for key in self for each in _patterns(key) for name in matches(each)}

    def table(self, source: Source | None = None) -> pd.DataFrame:
        """List its lines. Given a model, also count the matrices on which each line won."""
        rows = [(selection, label_of(codec)) for selection, codec in self._rows()]
        table = pd.DataFrame(rows, columns=["selection", "codec"])
        if source is None:
            return table
        matches, counts = partial(matching, open_source(source)), list[int]()
        for lines in (self, self.activations):
            won = Counter(lines._winners(matches).values())
            counts += [won[selection] for selection in lines]
        return table.assign(matrices=counts + [0] * (len(rows) - len(counts)))

    def save(self, path: StrPath) -> None:
        """Write it as JSON. A codec of your own is stored as its class's name and arguments."""
        recipe_file.write(path, self.name, self._entries, self._activations, self.cache)

    @classmethod
    def load(cls, path: StrPath, codecs: Iterable[type[Codec]] = ()) -> "Recipe":
        """Read a saved one. A file never brings code, so list the classes of your own `codecs`."""
        arguments = recipe_file.read(path, codecs)
        with naming(path):
            return cls(**arguments)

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
    return Recipe([(select_parts(source, select), treatment)]).codecs(source)


def weights_only(given: Lines | Codec, what: str, advice: str = "") -> None:
    """Refuse a recipe that rounds activations or the cache, for `what` cannot do so."""
    if isinstance(given, Recipe) and (given.activations or given.cache):
        raise InputError(
            f"{what}, not the rounding of activations or the cache. Give it `recipe.weights`, and "
            f"{advice or 'measure the whole recipe with a Study or `compare`'}"
        )


def steps_in(codec: Codec) -> Iterator[Codec]:
    """Yield a codec, and each that it wraps."""
    yield codec
    if isinstance(codec, Wrapper):
        yield from steps_in(codec.base)


def label_of(codec: Codec | None) -> str:
    return ORIGINAL if codec is None else codec.label


def _entries(lines: Lines) -> dict[Selection, Codec | None]:
    has_bare = isinstance(lines, list | tuple) and any(isinstance(x, Codec) for x in lines)
    if isinstance(lines, str) or not isinstance(lines, Iterable) or has_bare:
        raise InputError(
            'a recipe is made from lines, as in Recipe({"mlp": Rounding(4)}), or read with '
            f"Recipe.load; got {lines!r}"
        )
    entries: dict[Selection, Codec | None] = {}
    for patterns, codec in lines.items() if isinstance(lines, Mapping) else lines:
        if codec is not None:
            check_codec(codec)
        entries.pop(selection := _selection(patterns), None)  # a repeat is a later line
        entries[selection] = codec
    return entries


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
