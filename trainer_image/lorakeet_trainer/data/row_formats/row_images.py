"""Finds a row's image column, and puts its images and those of its content parts in their places in the messages."""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from lorakeet.api.base import Json
from lorakeet.api.objectives import ObjectiveInfo, RowType
from lorakeet.api.spec_data import Columns
from lorakeet.api.uris import IMAGE_SUFFIXES
from lorakeet_trainer.data.row_formats.columns import (
    RowFormat,
    detect_row_format,
    has_prompt_column,
    normalize_name,
    require_completion_column,
)
from lorakeet_trainer.data.row_formats.image_parts import (
    DELIMITED,
    DELIMITER,
    is_binary,
    is_embedded,
    source_of,
    with_tool_images,
)
from lorakeet_trainer.data.row_formats.json_values import as_structure
from lorakeet_trainer.data.types import (
    IMAGE_MARK,
    Conversation,
    Document,
    Example,
    Pair,
    Prompt,
    RowError,
    RowImageError,
    Unpaired,
)

ImageLookup = Callable[[str], int]
"""Returns the number of the image at a source, or raises RowError."""

TAG = "<image>"  # LLaMA-Factory's and LLaVA's mark of an image's place in a text.
NO_VISION = "has an image, and the model takes only text. Choose a vision-language model"
_TAG_OR_PART = re.compile(f"{DELIMITED.pattern}|{TAG}")
_PLACE = re.compile(rf"{TAG}|[\"']type\\?[\"']: ?\\?[\"']image\\?[\"']")
_NAMES = ("images", "image")


@lru_cache(maxsize=1024)
def image_column(names: tuple[str, ...], columns: Columns) -> str | None:
    """A row without the column has no image. A column that `columns` gives another role is not one."""
    if columns.image in names:
        return columns.image
    wanted = [normalize_name(columns.image)] if columns.image else _NAMES
    taken = {normalize_name(name) for role, name in columns if name and role != "image"}
    return next((name for each in wanted for name in names if normalize_name(name) == each and each not in taken), None)


def _sources(value: Any) -> list[str]:
    if isinstance(value, str) and re.match(r"\s*\[\s*[\]\"'{]", value) and not is_binary(value):
        value = as_structure(value, "a list of images")
    return [source for each in (value if isinstance(value, list) else [value]) if (source := source_of(each))]


def _looks_like_images(value: Any) -> bool:
    """A column named image can also hold something else, such as nginx:1.27."""
    try:
        return all(
            is_embedded(each) or each.partition("?")[0].lower().endswith(IMAGE_SUFFIXES) for each in _sources(value)
        )
    except RowError:
        return False


def marks_places(row: Json, column: str) -> bool:
    """Whether the row's text says where its images go, which leaves no doubt that they are meant for the model."""
    return any(_PLACE.search(str(value)) for name, value in row.items() if name != column)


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

        texts = [messages[index]["content"] for index in inputs]

        def count_places(pattern: re.Pattern[str]) -> int:
            return sum(not found[1] for text in (*texts, *conversation.dropped) for found in pattern.finditer(text))

        # Where parts mark the images' places, or the row has no image column, the tag is just text.
        has_parts = any(DELIMITER in text for text in (*texts, *conversation.dropped))
        pattern = DELIMITED if self.sources is None or has_parts else _TAG_OR_PART
        places = count_places(pattern)
        if sources and not places and has_parts:  # Some datasets list the parts' images in the column too.
            in_parts = [source for text in (*texts, *conversation.dropped) for source in DELIMITED.findall(text)]
            if [*map(self.look_up, in_parts)] != [*map(self.look_up, sources)]:
                raise RowImageError("has some images in its messages, and others in its image column; keep one set")
        elif sources and not places:
            first = next((index for index in inputs if messages[index]["role"] == "user"), None)
            if first is None:
                raise RowImageError("has an image but no user turn")
            messages[first] = messages[first] | {"content": 2 * DELIMITER * len(sources) + messages[first]["content"]}
        elif places != len(sources):
            problem = f"marks the place of {places} images, but its image column has {len(sources)}"
            raise RowImageError(f"{problem}; make them agree")
        remaining, numbers = iter(sources), list[int]()

        def mark(found: re.Match[str]) -> str:
            numbers.append(self.look_up(found[1] or next(remaining)))
            return IMAGE_MARK

        for index in inputs:
            messages[index] = messages[index] | {"content": pattern.sub(mark, messages[index]["content"])}
        return replace(conversation, messages=messages, images=tuple(numbers)) if numbers else conversation


def _is_used(columns: Columns, row_type: RowType) -> bool:
    """Whether an image column counts even if no text marks a place. A mapping can leave it out."""
    has_mapping = columns.prompt or columns.completion or columns.messages or columns.text or columns.chosen
    return bool(columns.image) or not (has_mapping or row_type == "text")


def _needs_prompt(names: tuple[str, ...], column: str, columns: Columns, row_type: RowType) -> bool:
    """Whether the image is the whole prompt, as in classification."""
    if row_type in ("pair", "text") or has_prompt_column(tuple(name for name in names if name != column), columns):
        return False
    if row_type != "prompt":
        require_completion_column(names, columns, column)
    return True


def header_format(names: tuple[str, ...], columns: Columns, row_type: RowType) -> RowFormat:
    """`detect_row_format` for a table's header, which may have an image column."""
    if not ((column := image_column(names, columns)) and _is_used(columns, row_type)):
        return detect_row_format(names, columns, row_type)
    added = ["prompt"] * _needs_prompt(names, column, columns, row_type)
    return detect_row_format((*(name for name in names if name != column), *added), _without_image(columns), row_type)


def take_images(
    row: Json, columns: Columns, info: ObjectiveInfo, look_up: ImageLookup, warn: Callable[[str], None]
) -> tuple[Json, Columns, RowImages]:
    """Returns the row and its `columns` without the image column, and the images."""
    column, others, row_type = image_column(tuple(row), columns), _without_image(columns), info.row_type
    if columns.image and not (column and row[column]):
        warn(f"have no image under {columns.image!r}")
    row = with_tool_images(row)
    is_meant = column and info.takes_images and _is_used(columns, row_type) and _looks_like_images(row[column])
    if column is None or not (columns.image or is_meant or marks_places(row, column)):
        if column and row[column]:
            warn(f"have the column {column!r}, which is not used, since columns.image does not name it")
        return row, others, RowImages(look_up, None)
    rest = copy(row)  # A DecodedRow stays one.
    sources = _sources(rest.pop(column))
    is_plain_text = not sources and "text" in row
    if not is_plain_text and _needs_prompt(tuple(row), column, others, row_type):
        if not sources:
            raise RowImageError(f"has nothing under {column!r}")
        warn("have no prompt column, so their image is the whole prompt")
        rest["prompt"] = 2 * DELIMITER * len(sources)
    return rest, others, RowImages(look_up, sources)


@lru_cache(maxsize=64)
def _without_image(columns: Columns) -> Columns:
    return Columns.model_validate({role: name for role, name in columns if name and role != "image"})


def reject_image_column(row: Json, columns: Columns) -> None:
    """For a model that takes only text. Any other column of that name is unused, like the rest of a row's metadata."""
    name = image_column(tuple(row), columns) if "images" in row or "image" in row else None
    if columns.image or (name and row[name] and marks_places(row, name)):
        raise RowError(NO_VISION)
