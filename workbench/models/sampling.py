"""Text that a model writes unprompted: a sample of what it was trained on."""

import math

import torch

from workbench.models.model import Model
from workbench.models.texts import Text

_LONGEST_PASSAGE = 128


def sampled_text(model: Model, tokens: int, seed: int = 0) -> Text:
    """About `tokens` tokens, as short passages that are all drawn at once, after a line break."""
    start = torch.cat([model.start_tokens, model.tokenize(".\n")])
    model.logits(start)  # refuses by name a model whose output is not finite
    length = min(_LONGEST_PASSAGE, (model.context or math.inf) - len(start))
    starts = start.repeat(math.ceil(tokens / length), 1).to(model.module.device)
    with model.running():
        passages = model.backend.sample(starts, int(length), seed)
    return Text("sampled", "\n".join(model.tokenizer.batch_decode(passages)), "by the model itself")
