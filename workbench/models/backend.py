"""The two kinds of module that a `Model` runs: one of transformers', and the Step35 graph."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.checkpoints.tokenizers import transformers_errors
from workbench.core.errors import InputError, naming
from workbench.core.progress import progress
from workbench.graph.language_model import Cache
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor, Edits, Tap, Trace, points_matching
from workbench.models.layout import ATTENTION, CHOICE, GATE, KEYS, Layout
from workbench.models.name_map import Conversion, LiveRows, RowNumbers
from workbench.models.products import Products
from workbench.models.sites import find_sites
from workbench.models.tracing import Site, eager, tapped

# Of a matrix's input as [rows, inputs] and each row's position in its window; gives the new rows.
InputEditor = Callable[[Tensor, Tensor], Tensor]


class Backend(ABC):
    """A `module`, and the lasting edits of the `inputs` of its matrices."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self.inputs: Mapping[MatrixInfo, tuple[InputEditor, ...]] = {}

    def with_inputs(self, editors: Mapping[MatrixInfo, InputEditor]) -> Self:
        """Return a copy in which these editors act after any that the matrices have."""
        if editors:
            _ = self.layout  # finding it takes a run, which must come before any edited one
        other = copy.copy(self)
        added = {live: (*self.inputs.get(live, ()), editor) for live, editor in editors.items()}
        other.inputs = {**self.inputs, **added}
        return other

    def forward(
        self, tokens: Tensor, trace: Trace | None = None, edits: Mapping[str, Editor] | None = None
    ) -> Tensor:
        """Return the logits of [batch, time] ids. `trace` and `edits` are as for the graph."""
        if not self.inputs:
            return self._forward(tokens, trace, edits or {})
        lives, choices = {live.name: live for live in self.inputs}, list[Tensor]()

        def chosen(choice: Tensor) -> Tensor:
            choices[:] = [choice.flatten(0, 1).cpu()]
            return choice

        def edited(name: str, x: Tensor) -> Tensor:
            rows, positions = x.flatten(0, -2), torch.arange(tokens.shape[1]).repeat(len(tokens))
            if (expert := lives[name].expert) is not None and choices:
                positions = positions[(choices[0] == expert).any(1)]
            for editor in self.inputs[lives[name]] if len(rows) else ():
                rows = editor(rows, positions)
            return rows.view(x.shape)

        # Picks say which tokens an expert gets: in order, while its outputs are tapped.
        taps: dict[str, Editor] = {CHOICE: chosen, "ffn_moe_down": lambda outputs: outputs}
        own = {f"{point}-*": tap for point, tap in taps.items() if self.layout.having(point)}
        with Products(self.parameters, self.inputs, before=edited):
            return self._forward(tokens, trace, {**(edits or {}), **own})

    @property
    @abstractmethod
    def layout(self) -> Layout:
        pass

    @abstractmethod
    def _forward(self, tokens: Tensor, trace: Trace | None, edits: Mapping[str, Editor]) -> Tensor:
        pass

    def of(self, module: Any) -> Self:
        """Return the same for a changed copy of the module."""
        other = copy.copy(self)
        other.module = module
        other.parameters = dict(module.named_parameters(remove_duplicate=False))
        return other


class TransformersBackend(Backend):
    """Has its module's `config` as a dict, its `context` length and its `vocabulary` size.

    It holds the lasting `edits`, and the `settings` in which the module differs from its config.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.config = dict(module.config.to_dict())
        text_config = module.config.get_text_config()
        self.context: int | None = getattr(text_config, "max_position_embeddings", None)
        self.vocabulary = int(module.get_input_embeddings().num_embeddings)
        self.edits: Edits = ()
        self.settings: Mapping[str, Any] = {}

    def _forward(self, tokens: Tensor, trace: Trace | None, edits: Mapping[str, Editor]) -> Tensor:
        if trace is None and not (edits or self.edits):
            return self._run(tokens)
        tap = Tap.of(self.layout, trace, (*self.edits, *edits.items()))
        sites = [s for s in self._found[1] if any(map(tap.at(s.layer).wants, s.points))]
        points = {point for site in sites for point in site.points}
        with tapped(self.layers()[1], sites, tap, tokens.shape):
            return self._run(tokens, bool(points & {ATTENTION, GATE}), KEYS in points)

    def _run(self, tokens: Tensor, eagerly: bool = False, cached: bool = False) -> Tensor:
        with eager(self.module.config.get_text_config()) if eagerly else nullcontext():
            output = self.module(input_ids=tokens, use_cache=cached, return_dict=True)
        logits: Tensor = output.logits
        return logits

    @cached_property
    def _found(self) -> tuple[Layout, list[Site]]:
        return self._find()

    @torch.no_grad()
    def _find(self) -> tuple[Layout, list[Site]]:
        def run(count: int) -> None:
            tokens = torch.arange(1, count + 1, device=self.module.device) % self.vocabulary
            self._run(tokens[None], eagerly=True, cached=True)

        config, what = self.module.config, f"{self.module.config.model_type} cannot be traced"
        with transformers_errors(what), naming(what):
            if not (layers := self.layers()[1]):
                raise InputError("it has no list of layers")
            return find_sites(config.get_text_config(), layers, run)

    @property
    def layout(self) -> Layout:
        return self._found[0]

    def edited(self, edits: Mapping[str, Editor]) -> Self:
        for pattern in edits:
            points_matching(self.layout, pattern)
        other = copy.copy(self)
        other.edits = (*self.edits, *edits.items())
        return other

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with new attributes, each by its path or else wherever it is found."""
        module = self.module_with({})
        everywhere = [module.config.get_text_config(), *module.modules()]
        for setting, value in settings.items():
            path, _, name = setting.rpartition(".")
            for owner in [module.get_submodule(path)] if path else everywhere:
                if getattr(owner, name, None) is not None:
                    setattr(owner, name, value)
        other = self.of(module)
        other.settings = {**self.settings, **settings}
        other._found = other._find()
        return other

    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        """Return the name of its list of layers, and the layers; none if they are not found."""
        decoder = self.module.get_decoder()
        if decoder is self.module.get_output_embeddings():  # ModernBERT names its head so
            decoder = self.module.base_model
        lists = (m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList))
        found = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=None)
        name = next((name for name, each in self.module.named_modules() if each is found), "")
        return name, list(found or [])

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        """Generate up to `count` ids after each row, always the likeliest."""
        from transformers import GenerationConfig

        config = GenerationConfig(
            max_new_tokens=count,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=stop,
            pad_token_id=stop,
        )
        steps = progress(range(count), "generating")

        def never(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            next(steps, None)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        with closing(steps):
            whole: Tensor = self.module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=config,
                stopping_criteria=[never],
            )
        return whole[:, ids.shape[1] :]

    def branched(self, prefixes: Tensor, rows: Tensor, endings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits after each prefix, and those of `endings`, which continue its `rows`.

        Each prefix is read once. Not every family's cache can be continued so: check the result.
        """
        first = self.module(input_ids=prefixes, use_cache=True, return_dict=True, logits_to_keep=1)
        first.cache.reorder_cache(rows)
        rest = self.module(input_ids=endings, use_cache=True, return_dict=True, cache=first.cache)
        return first.logits[:, -1], rest.logits

    def conversion(self) -> Conversion:
        """Return how its checkpoint's tensors became its parameters: here, unknown."""
        return Conversion(Catalog("", {}, self.config, {}), {})

    def as_stored(self, parameter: str, values: Tensor) -> Tensor:
        """Return a whole parameter's values as its checkpoint has them."""
        return values

    def module_with(self, changed: Mapping[str, Tensor]) -> Any:
        """Return a copy of the module with these parameters, which shares all others."""
        # deepcopy takes what its memo already holds, so this swaps tensors and keeps ties.
        memo = {id(t): t for t in (*self.parameters.values(), *self.module.buffers())}
        for name, tensor in changed.items():
            memo[id(self.parameters[name])] = torch.nn.Parameter(tensor, requires_grad=False)
        return copy.deepcopy(self.module, memo)


class GraphBackend(Backend):
    """The same for the Step35 graph, which holds its own edits and settings."""

    module: Step35

    def __init__(self, module: Step35) -> None:
        super().__init__(module)
        config = module.config
        self.config, self.vocabulary = asdict(config), config.vocabulary
        self.context = min(config.context, config.max_tokens or config.context)

    def _forward(self, tokens: Tensor, trace: Trace | None, edits: Mapping[str, Editor]) -> Tensor:
        logits: Tensor = self.module(tokens, trace=trace, edits=edits)
        return logits

    @property
    def layout(self) -> Layout:
        return Layout.of(self.module.config)

    @property
    def edits(self) -> Edits:
        return self.module.edits

    @property
    def settings(self) -> Mapping[str, Any]:
        config, stored = self.module.config, self.module.origin.config
        return {} if stored in (None, config) else asdict(config)

    def edited(self, edits: Mapping[str, Editor]) -> Self:
        return self.of(self.module.replace(edits=edits))

    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        return "blk", list(self.module.blk)

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        return self.module.generate(ids, count, stop=stop)

    def branched(self, prefixes: Tensor, rows: Tensor, endings: Tensor) -> tuple[Tensor, Tensor]:
        first = self.module(prefixes, cache=(cache := Cache()), last_only=True)
        cache.layers = {n: (k[rows], v[rows]) for n, (k, v) in cache.layers.items()}
        return first[:, -1], self.module(endings, cache=cache)

    def as_stored(self, parameter: str, values: Tensor) -> Tensor:
        transform = self.module.origin.transforms.get(parameter)
        return transform.restore(values) if transform else values

    def module_with(self, changed: Mapping[str, Tensor]) -> Step35:
        return self.module.replace(tensors=changed)

    def conversion(self) -> Conversion:
        origin, renamed = self.module.origin, {}
        table = origin.transforms.get("token_embd.weight")
        tied = {"lm_head.weight": table.name} if table and self.module.config.tied else {}
        stored = Catalog(
            origin.name, origin.checkpoint.tensors if origin.checkpoint else {}, {}, tied
        )
        numbers = RowNumbers(stored)
        parts: list[LiveRows] = []
        for name, parameter in self.parameters.items():
            if (transform := origin.transforms.get(name)) is None:
                continue
            if transform.name in numbers and (
                transform.scale != 1 or transform.rows != slice(None)
            ):
                chosen = numbers.of(transform.name)[..., transform.rows, :]
                if chosen.shape == parameter.shape:  # else `replace` gave it another tensor
                    parts += numbers.parts(name, chosen, transform.scale)
            else:
                renamed[transform.name] = name
        return Conversion(stored, renamed, parts)
