"""Chats in the shapes that data sets give them, and through a tokenizer's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from workbench.core.errors import InputError, first_line

# `messages` and, if there are any, `tools`, as transformers' templates take them.
Chat = dict[str, Any]

MARK = "\ue000\ue001"  # private-use characters, which no template writes
# Some templates write today's date, which would change a score or a file overnight.
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_FIXED_DAY = date(2025, 1, 1)
# ShareGPT's and OpenAI's names for the roles that templates know.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "developer": "system",
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}


def as_chat(messages: Any, tools: Any = None) -> Chat:
    """Normalize OpenAI's or ShareGPT's messages. Every content becomes one string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"{messages!r:.60} is neither text nor a list of messages")
    chat = {"messages": list(map(_message, messages))}
    return chat | {"tools": listed} if tools and (listed := parse_json(tools)) else chat


def parse_json(value: Any) -> Any:
    """Parse a string as JSON, and return any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{value!r:.60} is not valid JSON ({error})") from None


def _message(given: Any) -> dict[str, Any]:
    message = dict(given) if isinstance(given, Mapping) else {}
    role, content = (
        message.pop(a, message.pop(b, None)) for a, b in (("role", "from"), ("content", "value"))
    )
    if role == "function_call":
        role, content, message["function_call"] = "assistant", None, parse_json(content)
    calls = parse_json(message.pop("tool_calls", None) or message.pop("function_call", None) or [])
    if not isinstance(role, str) or not (calls or {"content", "value"} & given.keys()):
        raise InputError(
            f'{given!r:.60} is not a message, which has a "role" and a "content", '
            'or a "from" and a "value"'
        )
    if calls:
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    # A template asks only whether a field is there.
    rest = {key: value for key, value in message.items() if value is not None}
    return {"content": _words(content), "role": _ROLES.get(role, role), **rest}


def _call(given: Any) -> dict[str, Any]:
    """Normalize a tool call. OpenAI's arguments are a string, which a template would requote."""
    call = given if isinstance(given, dict) and "function" in given else {"function": given}
    if not isinstance(function := call["function"], dict) or "name" not in function:
        raise InputError(f"{given!r:.60} is not a call of a tool")
    arguments = parse_json(function.get("arguments") or {})
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _words(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_words, content))
    if isinstance(content, dict):
        if not isinstance(content.get("text"), str):
            raise InputError(
                f"a message holds {content.get('type', content)!r:.60}; only text is read"
            )
        content = content["text"]
    return "" if content is None else str(content).replace("\r\n", "\n")


def apply_template(
    tokenizer: Any, chat: Chat, what: str = "the chat", *, open_ended: bool = False
) -> str:
    """Render a chat with the tokenizer's template; if `open_ended`, up to the next answer."""
    if not tokenizer.chat_template:
        raise InputError("has no chat template; give plain text, or its instruction-tuned version")

    def apply(messages: list[Any], in_parts: bool, **options: Any) -> str:
        if in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        template = tokenizer.get_chat_template(tools=options.get("tools"))
        template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)
        options |= {"chat_template": template, "tokenize": False}
        return str(tokenizer.apply_chat_template(messages, **options))

    def shows(in_parts: bool) -> bool:
        try:
            return MARK in apply([{"role": "user", "content": MARK}], in_parts)
        except Exception:
            return False

    # Some templates for vision models go through parts, and write nothing of a string.
    in_parts = not shows(False) and shows(True)
    try:
        return apply(
            chat["messages"], in_parts, tools=chat.get("tools"), add_generation_prompt=open_ended
        )
    except Exception as error:  # a template may raise anything
        raise InputError(f"its chat template refuses {what}: {first_line(error)}") from error


def to_json(chat: Chat) -> str:
    """Return a chat as JSON: just its list of messages, if it has no tools."""
    return json.dumps(
        chat if "tools" in chat else chat["messages"], ensure_ascii=False, default=str
    )


def from_json(text: str) -> Chat:
    return value if isinstance(value := json.loads(text), dict) else {"messages": value}
