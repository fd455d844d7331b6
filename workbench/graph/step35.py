"""The whole Step35 graph: embedding, blocks and head, as llama.cpp build 9222 computes them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.core import display
from workbench.core.errors import InputError, check_count
from workbench.core.progress import progress
from workbench.graph.block import Block, Cache, Part, Positions
from workbench.graph.config import Config
from workbench.graph.origin import Origin
from workbench.graph.trace import Editor, Edits, Tap, Trace, points_matching


class Step35(nn.Module):
    """Token ids [batch, time] to logits [batch, time, vocabulary].

    `tensors` are those of `config.shapes()`, and are not copied. Pad a batch on the right.
    """

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        check_shapes(config.shapes(), {name: tuple(t.shape) for name, t in tensors.items()})
        self.config, self.origin = config, Origin()
        self.edits: Edits = ()
        self.token_embd = Part(tensors["token_embd.weight"])
        self.blocks = [Block(config, number, tensors) for number in range(len(config.layers))]
        self.blk = nn.ModuleList(self.blocks)
        self.output_norm = Part(tensors["output_norm.weight"])
        self.output = Part(tensors["output.weight"])
        self.eval()

    def forward(
        self,
        tokens: Tensor,
        *,
        cache: Cache | None = None,
        trace: Trace | None = None,
        edits: Mapping[str, Editor] | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """`edits` maps trace points to functions that return their new values, for this run."""
        config, start = self.config, 0 if cache is None else cache.length
        tokens = self._checked(tokens, start)
        tap = Tap.of(config, trace, (*self.edits, *(edits or {}).items()))
        # The caller's cache changes only once the run is through, so an interrupt cannot spoil it.
        grown = None if cache is None else Cache(start + tokens.shape[1], dict(cache.layers))
        x = tap("inp_embd", functional.embedding(tokens, self.token_embd.weight))
        positions = {sliding: Positions(config, sliding, start, x) for sliding in (False, True)}
        for block in self.blocks:
            x = block.run(x, positions[block.layer.sliding], grown, tap.at(block.number))
        x = tap("result_norm", self.output_norm.norm(x[:, -1:] if last_only else x, config.epsilon))
        logits = tap("result_output", self.output(x))
        if cache is not None and grown is not None:
            cache.length, cache.layers = grown.length, grown.layers
        return logits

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
    ) -> "Step35":
        """A model with another config, some other tensors or lasting edits. It shares the rest."""
        changed = Step35(config or self.config, dict(self.named_parameters()) | dict(tensors or {}))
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
        return self.output.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.output.weight.dtype

    def __repr__(self) -> str:
        return f"<{self.origin.name}: {self.config.summary()}>"

    def _repr_html_(self) -> str:
        summary = f"{self.origin.name}: {self.config.summary()}"
        return display.paragraph(summary) + display.table(self.config.table())


def check_shapes(
    wanted: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]]
) -> None:
    for name in {**wanted, **found}:
        if name not in wanted:
            raise InputError(f"the graph has no place for {name}")
        if name not in found:
            raise InputError(f"{name} is missing")
        if found[name] != wanted[name]:
            raise InputError(
                f"{name} has shape {found[name]}, but the config implies {wanted[name]}"
            )
