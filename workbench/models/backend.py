"""The two kinds of module that a `Model` runs: one of transformers', and the Step35 graph."""

import copy
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog
from workbench.core.progress import progress
from workbench.graph.step35 import Step35
from workbench.models.name_map import Conversion, LiveRows, RowNumbers


class TransformersBackend:
    """A module, with its `config` as a dict, its `context` length and its `vocabulary` size."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        self.config = dict(module.config.to_dict())
        text_config = module.config.get_text_config()
        self.context: int | None = getattr(text_config, "max_position_embeddings", None)
        self.vocabulary = int(module.get_input_embeddings().num_embeddings)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits of [batch, time] ids."""
        logits: Tensor = self.module(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits

    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        """Return the name of its list of layers, and the layers; none if they are not found."""
        lists = (
            m for m in self.module.get_decoder().modules() if isinstance(m, torch.nn.ModuleList)
        )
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


class GraphBackend:
    """The same for the Step35 graph."""

    def __init__(self, module: Step35) -> None:
        self.module = module
        self.parameters: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        config = module.config
        self.config, self.vocabulary = asdict(config), config.vocabulary
        self.context = min(config.context, config.max_tokens or config.context)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.module(tokens)
        return logits

    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        return "blk", list(self.module.blk)

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        return self.module.generate(ids, count, stop=stop)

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
