"""What is built on a forward pass: generating, tracing, and changed copies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from workbench.core import display
from workbench.core.errors import InputError, check_count
from workbench.core.progress import progress
from workbench.graph.config import Config, check_shapes
from workbench.graph.origin import Origin
from workbench.graph.sharing import merged, shapes_of, sharing_copy, untied_shapes
from workbench.graph.trace import Editor, Edits, Trace, points_matching


@dataclass
class Cache:
    """Keys and values of the `length` tokens already read. Each run that is given it adds to it."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, repr=False)


class LanguageModel(nn.Module):
    """All of `Step35` but its layers and its forward pass."""

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        check_shapes(untied_shapes(config), shapes_of(tensors))
        self.config, self.origin = config, Origin()
        self.edits: Edits = ()

    def _checked(self, tokens: Tensor, start: int) -> Tensor:
        tokens, config = torch.as_tensor(tokens, device=self.device), self.config
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise InputError(f"need token ids as [batch, time]; got shape {list(tokens.shape)}")
        if tokens.min() < 0 or tokens.max() >= config.vocabulary:
            raise InputError(f"token ids must be from 0 to {config.vocabulary - 1}")
        if config.max_tokens and start + tokens.shape[1] > config.max_tokens:
            raise InputError(
                f"its longrope factors are for {config.max_tokens} tokens; load it with "
                f"context={start + tokens.shape[1]} or more"
            )
        return tokens.long()

    @torch.no_grad()
    def trace(self, tokens: Tensor, *keep: str) -> Trace:
        """Run once, without gradients, and return the values that `keep` names."""
        trace = Trace(*keep)
        named = {point for name in keep for point in points_matching(self.config, name)}
        self(tokens, trace=trace, last_only=not named & {"result_norm", "result_output"})
        return trace

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        count: int,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: int | None = None,
    ) -> Tensor:
        """Up to `count` ids that follow each row; at temperature 0, always the likeliest.

        A row that has reached the `stop` id repeats it until all have.
        """
        check_count("count", count)
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature}")
        cache, seeded = Cache(), torch.Generator().manual_seed(seed)
        made: list[Tensor] = []
        for _ in progress(range(count), "generating"):
            logits = self(made[-1] if made else tokens, cache=cache, last_only=True)[:, 0].cpu()
            if temperature:
                chosen = (logits.float() / temperature).softmax(-1).multinomial(1, generator=seeded)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            if made and stop is not None:
                chosen[made[-1] == stop] = stop
            made.append(chosen)
            if stop is not None and (chosen == stop).all():
                break
        return torch.cat(made, 1).to(self.device)

    def replace(
        self,
        config: Config | None = None,
        *,
        tensors: Mapping[str, Tensor] | None = None,
        edits: Mapping[str, Editor] | None = None,
    ) -> Self:
        """A model with another config, some other tensors or lasting edits. It shares the rest.

        Hooks and replaced layers carry over, unless the config changes the tensors' shapes.
        """
        config, tensors = merged(self, config or self.config, tensors or {})
        if untied_shapes(config) == untied_shapes(self.config):
            changed = sharing_copy(self, config, tensors).eval()
        else:
            changed = type(self)(config, tensors)
        changed.origin, changed.edits = self.origin, (*self.edits, *(edits or {}).items())
        for pattern, _ in changed.edits:
            points_matching(changed.config, pattern)
        return changed

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, loaded on first use."""
        return self.origin.tokenizer

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def __repr__(self) -> str:
        return f"<{self.origin.name}: {self.config.summary()}>"

    def _repr_html_(self) -> str:
        summary = f"{self.origin.name}: {self.config.summary()}"
        return display.paragraph(summary) + display.table(self.config.table())
