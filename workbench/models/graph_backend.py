"""The Step35 graph as a model's backend."""

from collections.abc import Mapping
from dataclasses import asdict

from torch import Tensor, nn

from workbench.checkpoints.tensors import Catalog
from workbench.graph.step35 import Step35
from workbench.models.backend import Backend
from workbench.models.name_map import Conversion, Part, RowNumbers


class GraphBackend(Backend):
    module: Step35

    def __init__(self, module: Step35) -> None:
        super().__init__(module)
        config = module.config
        self.config, self.vocabulary = asdict(config), config.vocabulary
        self.context = min(config.context, config.max_tokens or config.context)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.module(tokens)
        return logits

    def layers(self) -> tuple[str, list[nn.Module]]:
        return "blk", list(self.module.blk)

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        return self.module.generate(ids, count, stop=stop)

    def as_stored(self, parameter: str, values: Tensor) -> Tensor:
        source = self.module.origin.sources.get(parameter)
        return source.restore(values) if source else values

    def module_with(self, changed: Mapping[str, Tensor]) -> Step35:
        return self.module.replace(tensors=changed)

    def conversion(self) -> Conversion:
        origin, renamed = self.module.origin, {}
        table = origin.sources.get("token_embd.weight")
        tied = {"lm_head.weight": table.name} if table and self.module.config.tied else {}
        stored = Catalog(origin.name, origin.stored, {}, tied)
        numbers = RowNumbers(stored)
        parts: list[Part] = []
        for name, parameter in self.parameters.items():
            if (source := origin.sources.get(name)) is None:
                continue
            if source.name in numbers and (source.scale != 1 or source.rows != slice(None)):
                chosen = numbers.of(source.name)[..., source.rows, :]
                if chosen.shape == parameter.shape:  # else `replace` gave it another tensor
                    parts += numbers.parts(name, chosen, source.scale)
            else:
                renamed[source.name] = name
        return Conversion(stored, renamed, parts)
