"""A transformers module as a model's backend."""

from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog
from workbench.core.progress import progress
from workbench.models.backend import Backend
from workbench.models.name_map import Conversion


class TransformersBackend(Backend):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.config = dict(module.config.to_dict())
        self.context = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        self.vocabulary = int(module.get_input_embeddings().num_embeddings)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.module(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits

    def layers(self) -> tuple[str, list[torch.nn.Module]]:
        lists = (
            m for m in self.module.get_decoder().modules() if isinstance(m, torch.nn.ModuleList)
        )
        found = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=None)
        name = next((name for name, each in self.module.named_modules() if each is found), "")
        return name, list(found or [])

    def greedy(self, ids: Tensor, count: int, stop: int | None) -> Tensor:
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
        return Conversion(Catalog("", {}, self.config, {}), {})
