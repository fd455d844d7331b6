"""The Step35 graph as a model's backend."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from torch import Tensor

from workbench.checkpoints.tensors import Catalog
from workbench.graph.step35 import Step35
from workbench.models.backend import Backend
from workbench.models.name_map import Conversion, Part, RowNumbers

_HEAD = "lm_head.weight"


class GraphBackend(Backend):
    module: Step35

    def __init__(self, module: Step35) -> None:
        super().__init__(module)
        config = module.config
        self.config, self.vocabulary = asdict(config), config.vocabulary
        self.context = min(config.context, config.max_tokens or config.context)

    def forward(self, tokens: Tensor, *, last_only: bool = False) -> Tensor:
        logits: Tensor = self.module(tokens, last_only=last_only)
        return logits

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
        return self.module.generate(ids, count, stop=stop)

    def sample(self, ids: Tensor, count: int, seed: int) -> Tensor:
        return self.module.generate(ids, count, temperature=1.0, seed=seed)

    def module_with(self, changed: Mapping[str, Tensor]) -> Step35:
        return self.module.replace(tensors=changed)

    def conversion(self) -> Conversion:
        origin = self.module.origin
        sources, tensors = dict(origin.sources), dict(origin.stored)
        if table := sources.get("token_embd.weight"):
            head = sources.get("output.weight", table)
            if head.name == table.name:  # tied, though the graph may hold two scaled copies
                names = {"token_embd.weight": "model.embed_tokens.weight", "output.weight": _HEAD}
                key = "token_embd.weight" if table.name == _HEAD else "output.weight"
                sources[key] = replace(sources.get(key, table), name=names[key])
                tensors[names[key]] = replace(tensors[table.name], name=names[key])
        stored = Catalog(origin.name, tensors, {}, {})
        numbers, renamed = RowNumbers(stored), {}
        parts: list[Part] = []
        for name, parameter in self.parameters.items():
            if (source := sources.get(name)) is None:
                continue
            if source.scale == 1 and tensors[source.name].shape == parameter.shape:
                renamed[source.name] = name
            elif source.name in numbers:
                chosen = numbers[source.name][..., source.rows, :]
                if chosen.shape == parameter.shape:  # else `replace` gave it another tensor
                    parts += numbers.parts(name, chosen, source.scale)
        return Conversion(stored, renamed, parts)
