"""Renders messages that have images, whose content a chat template expects as a list of parts."""

import re
from functools import cached_property
from typing import Any

from lorakeet.api.base import Json
from lorakeet_trainer.data.chat_template.render import ChatTemplate
from lorakeet_trainer.data.chat_template.validate import SENTINEL
from lorakeet_trainer.data.types import IMAGE_MARK, RowError


def default_template(processor: Any) -> str | None:
    templates = processor.chat_template
    template: str | None = templates.get("default") if isinstance(templates, dict) else templates
    return template


def as_parts(content: str) -> list[Json]:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content))
    parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
    return parts or [{"type": "text", "text": ""}]


class PartsTemplate(ChatTemplate):
    @cached_property
    def takes_strings(self) -> bool:
        """Some templates for images read every message as parts, and print nothing for a string."""
        chat = [{"role": "user", "content": SENTINEL}, {"role": "assistant", "content": SENTINEL}]
        try:
            return super().render(chat, None, prompt=False).count(SENTINEL) == len(chat)
        except RowError:
            return False

    def render(
        self, messages: list[Json], tools: list[Json] | None, *, prompt: bool, settings: Json | None = None
    ) -> str:
        converted = [
            each if self.takes_strings and IMAGE_MARK not in content else each | {"content": as_parts(content)}
            for each in messages
            for content in [each["content"]]
        ]
        return super().render(converted, tools, prompt=prompt, settings=settings)
