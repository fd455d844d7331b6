"""The graph as a `models.Model`, so that scoring and the matrix lab work on it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.graph.load import load
from workbench.graph.step35 import Step35
from workbench.models.model import Model, ModelSource


class Step35Model(Model):
    """Its tensors keep the names they have in a Step35 checkpoint; otherwise they have GGUF's."""

    module: Step35

    def _named_parameters(self) -> dict[str, Tensor]:
        stored = self.module.origin.stored_names
        return {stored.get(name, name): value for name, value in self.module.named_parameters()}

    def _settings(self) -> dict[str, Any]:
        return asdict(self.module.config)

    @property
    def context(self) -> int:
        config = self.module.config
        return min(config.context, config.max_tokens or config.context)

    @property
    def vocabulary(self) -> int:
        return self.module.config.vocabulary

    def _forward(self, tokens: Tensor, *, last_only: bool = False) -> Tensor:
        return self.module.forward(tokens, last_only=last_only)

    def _continued(self, ids: Tensor, count: int) -> Tensor:
        return torch.cat(
            [ids, self.module.generate(ids, count, stop=self.tokenizer.eos_token_id)], 1
        )

    def _sampled(self, ids: Tensor, count: int) -> Tensor:
        return self.module.generate(ids, count, temperature=1.0)

    def _module_with(self, changed: Mapping[str, Tensor]) -> Step35:
        ours = {stored: name for name, stored in self.module.origin.stored_names.items()}
        return self.module.replace(tensors={ours.get(k, k): v for k, v in changed.items()})


def as_graph(source: ModelSource) -> Step35:
    module = source.module if isinstance(source, Model) else source
    if isinstance(module, Step35):
        return module
    if isinstance(module, torch.nn.Module):
        raise InputError(
            f"a {type(module).__name__} is not on the Step35 graph; load its checkpoint with "
            "step35.load, or wrap it and its tokenizer in models.Model"
        )
    return load(module)


def as_model(source: ModelSource) -> Step35Model:
    graph = as_graph(source)
    origin = graph.origin
    return Step35Model(graph, graph.tokenizer, origin.name, stored_bits=origin.stored_bits)
