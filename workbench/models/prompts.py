"""A prompt taken from a text, so that a sample is in that text's language and style."""

import re
from collections.abc import Collection

from workbench.models.messages import apply_template, from_json
from workbench.models.model import Model
from workbench.models.texts import Text

# Whole words, or a few characters of a script that has no spaces.
_OPENING = re.compile(r".{15,59}\S(?=\s)|.{0,20}", re.DOTALL)
_LONGEST_QUESTION, _CHATS_SEARCHED = 200, 100


def opening(
    text: Text, models: Collection[Model], tokens: int
) -> tuple[str, str | list[dict[str, str]]]:
    """Return a text's first words or short question, to show and for `Model.generate`.

    They leave each model room for `tokens` more.
    """

    def fits(model: Model, prompt: str) -> bool:
        needed = len(model.start_tokens) + len(model.tokenize(prompt)) + tokens
        return needed <= (model.context or needed)

    if all(model.tokenizer.chat_template for model in models):
        for chat in map(from_json, text.conversations[:_CHATS_SEARCHED]):
            words = next((m["content"] for m in chat["messages"] if m["role"] == "user"), "")
            asked = {"messages": [{"role": "user", "content": words}]}
            if 0 < len(words) <= _LONGEST_QUESTION and all(
                fits(model, apply_template(model.tokenizer, asked, open_ended=True))
                for model in models
            ):
                return words, asked["messages"]
    words = _OPENING.findall(text.content.lstrip()[:100])[0] or "\n"
    while len(words) > 1 and not all(fits(model, words) for model in models):
        words = words[:-1]
    return words, words
