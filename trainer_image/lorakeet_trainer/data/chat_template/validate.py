"""Detects content that a chat template omits. Many templates silently drop tools, tool calls or reasoning."""

import json
import re
from collections.abc import Callable

from lorakeet.api.base import Json
from lorakeet_trainer.data.row_formats.messages import REASONING_KEYS
from lorakeet_trainer.data.types import IMAGE_MARK, RowError

SENTINEL = "7301946285"  # Probes what a template renders. No Jinja filter changes digits.
_NOT_PRINTED_AS_IS = re.compile(f"</?think>|{IMAGE_MARK}")

Render = Callable[[list[Json]], str]


def dropped_content_error(what: str, remedy: str | None = None) -> RowError:
    remedy = remedy or "set model.chatTemplate to one that prints it, such as name: chatml"
    return RowError(f"has {what}, which the chat template omits; {remedy}")


def check_rendered(
    messages: list[Json],
    index: int,
    text: str,
    render: Render,
    *,
    trained: bool,
    thinking_remedy: Callable[[], str | None] = lambda: None,
) -> None:
    """Raises if part of `messages[index]` is missing from `text`, the prompt or completion that `render` produced."""
    message = messages[index]

    def renders(**changes: object) -> bool:
        return SENTINEL in render([*messages[:index], message | changes, *messages[index + 1 :]])

    content = message["content"]
    if content.strip() not in text:
        parts = _NOT_PRINTED_AS_IS.split(content)
        # A template may drop an earlier turn's reasoning, as it does when serving.
        for part in parts if trained or message["role"] != "assistant" else parts[-1:]:
            if part.strip() and not _appears(part, text) and not renders(content=content.replace(part, SENTINEL)):
                raise dropped_content_error(f"text in message {index + 1} ({message['role']})")

    reasoning = message.get(REASONING_KEYS[0])
    if trained and reasoning and not _appears(reasoning, text):
        raise dropped_content_error(f"reasoning in message {index + 1}", thinking_remedy())

    calls = message.get("tool_calls", [])
    # A name can appear in the text by chance, so rename the last call and check that the new name is rendered.
    if calls and not renders(tool_calls=with_sentinel(calls)):
        raise dropped_content_error(f"a tool call in message {index + 1}")


def with_sentinel(tools: list[Json]) -> list[Json]:
    return [*tools[:-1], tools[-1] | {"function": tools[-1]["function"] | {"name": SENTINEL}}]


def _appears(part: str, text: str) -> bool:
    return part.strip() in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text
