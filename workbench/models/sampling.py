"""Text that a model writes itself: a sample of what it was trained on."""

import math

import torch
from torch import Tensor

from workbench.models.model import Model
from workbench.models.texts import Text

LONGEST_PASSAGE = 128
_REQUEST = "Choose any topic, question or task, and answer it as well as you can."


def sampled_text(model: Model, tokens: int, seed: int = 0) -> Text:
    """About `tokens` tokens, as short passages that are all drawn at once, after a line break."""
    start = torch.cat([model.start_tokens, model.tokenize(".\n")])
    return Text("sampled", "\n".join(_passages(model, start, tokens, seed)), "by the model itself")


def sampled_chats(model: Model, tokens: int, seed: int = 0) -> Text:
    """The same, as answers to one open request, in the model's own chat template."""
    request = {"role": "user", "content": _REQUEST}
    opening = model.tokenizer.apply_chat_template(
        [request], tokenize=False, add_generation_prompt=True
    )
    answers = _passages(model, model.tokenize(opening), tokens, seed)
    # One long conversation, so that a template's system prompt does not fill the windows.
    turns = [
        turn for answer in answers for turn in (request, {"role": "assistant", "content": answer})
    ]
    chat = model.tokenizer.apply_chat_template(turns, tokenize=False)
    return Text("chat", chat, "the model's own answers")


def _passages(model: Model, start: Tensor, tokens: int, seed: int) -> list[str]:
    model.logits(start)  # refuses by name a model whose output is not finite
    length = int(min(LONGEST_PASSAGE, (model.context or math.inf) - len(start)))
    starts = start.repeat(math.ceil(tokens / length), 1).to(model.module.device)
    with model.running():
        return list(model.tokenizer.batch_decode(model.backend.sample(starts, length, seed)))
