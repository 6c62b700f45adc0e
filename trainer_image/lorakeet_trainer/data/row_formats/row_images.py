"""Puts the images of a row's image column and of its content parts in their places in the messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from lorakeet_trainer.data.row_formats.image_parts import (
    DELIMITED,
    DELIMITER,
)
from lorakeet_trainer.data.types import (
    IMAGE_MARK,
    Conversation,
    Document,
    Example,
    Pair,
    Prompt,
    RowError,
    RowImageError,
    UnclearImageError,
    Unpaired,
)

ImageLookup = Callable[[str], int]
"""Returns the number of the image at a source, or raises RowError."""

TAG = "<image>"  # LLaMA-Factory's and LLaVA's mark of an image's place in a text.
NO_VISION = "has an image, and the model takes only text. Choose a vision-language model"
_TAG_OR_PART = re.compile(f"{DELIMITED.pattern}|{TAG}")


def input_texts(example: Example) -> list[str]:
    """Returns the content of the turns that can have an image."""
    match example:
        case Conversation():
            return [*(each["content"] for each in example.messages if each["role"] != "assistant"), *example.dropped]
        case Unpaired() | Prompt():
            return input_texts(example.conversation)
        case Pair():
            return [text for side in example.sides for text in input_texts(side)]
    return []


@dataclass(frozen=True)
class RowImages:
    look_up: ImageLookup
    sources: list[str] | None
    """Those of the image column, or None if the row has no such column."""

    def attach(self, example: Example) -> Example:
        match example:
            case Conversation():
                return self._attach(example)
            case Unpaired():
                return replace(example, conversation=self._attach(example.conversation))
            case Prompt():
                return Prompt(self._attach(example.conversation), example.answered and self._attach(example.answered))
            case Pair(sides=(Conversation() as chosen, Conversation() as rejected)):
                return Pair((self._attach(chosen), self._attach(rejected)))
            case Document() | Pair() if self.sources:
                raise RowImageError("has an image but no prompt and completion; add them, or set the source's columns")
        return example

    def _attach(self, conversation: Conversation) -> Conversation:
        messages, sources = list(conversation.messages), self.sources or []
        inputs = [index for index, message in enumerate(messages) if message["role"] != "assistant"]
        if any(DELIMITER in message["content"] for message in messages if message["role"] == "assistant"):
            raise RowImageError("has an image in an assistant turn; models read images, but do not write them")
        if any(IMAGE_MARK in message["content"] for message in messages):
            raise RowError(f"holds U+{ord(IMAGE_MARK):04X}, which is not a valid character; remove it")

        texts = input_texts(conversation)
        # Where parts mark the images' places, or the row has no image column, the tag is just text.
        has_parts = any(DELIMITER in text for text in texts)
        pattern = DELIMITED if self.sources is None or has_parts else _TAG_OR_PART
        places = sum(not found[1] for text in texts for found in pattern.finditer(text))
        if sources and not places and has_parts:  # Some datasets list the parts' images in the column too.
            in_parts = [source for text in texts for source in DELIMITED.findall(text)]
            if [*map(self.look_up, in_parts)] != [*map(self.look_up, sources)]:
                raise RowImageError("has some images in its messages, and others in its image column; keep one set")
        elif sources and not places:
            first = next((index for index in inputs if messages[index]["role"] == "user"), None)
            if first is None:
                raise RowImageError("has an image but no user turn")
            messages[first] = messages[first] | {"content": 2 * DELIMITER * len(sources) + messages[first]["content"]}
        elif places != len(sources):
            problem = f"marks the place of {places} images, but its image column has {len(sources)}"
            raise (RowImageError if sources or has_parts else UnclearImageError)(f"{problem}; make them agree")
        remaining, numbers = iter(sources), list[int]()

        def mark(found: re.Match[str]) -> str:
            numbers.append(self.look_up(found[1] or next(remaining)))
            return IMAGE_MARK

        for index in inputs:
            messages[index] = messages[index] | {"content": pattern.sub(mark, messages[index]["content"])}
        return replace(conversation, messages=messages, images=tuple(numbers)) if numbers else conversation
