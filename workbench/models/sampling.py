"""Text that a model writes itself: a sample of what it was trained on."""

import math
import re

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.texts import Text

LONGEST_PASSAGE = 128
_MOST_CACHE_BYTES = 2_200_000_000  # passages are drawn in groups whose keys and values fit this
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
    starts = start.repeat(math.ceil(tokens / length), 1).to(model.device)
    groups = starts.split(
        max(1, _MOST_CACHE_BYTES // max(cache_bytes(model, length + len(start)), 1))
    )
    with model.running():
        drawn = [
            model.backend.sample(rows, length, seed + 1_000_003 * n)
            for n, rows in enumerate(progress(groups, "passages"))
        ]
    return list(model.tokenizer.batch_decode(torch.cat(drawn)))


def cache_bytes(model: Catalog, tokens: int) -> int:
    """Of the keys and values that are held while this many tokens are drawn."""
    named = [
        i.shape[0]
        for i in model.matrices.values()
        if re.search(r"\b([kv]_proj|attn_[kv])\b", i.name)
    ]
    widths = sum(named) or 2 * model.size("num_hidden_layers", "n_layer") * model.size(
        "hidden_size", "n_embd"
    )
    return min(4 * widths * tokens, _MOST_CACHE_BYTES)
