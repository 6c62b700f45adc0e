"""Marks the images in tools' results. For a model that takes only text, those stay JSON like any other result."""

from contextlib import suppress
from copy import copy
from typing import Any

from lorakeet.api.base import Json
from lorakeet_trainer.data.row_formats.image_parts import URL_TYPES, delimited, is_embedded, source_of, untyped_image
from lorakeet_trainer.data.row_formats.json_values import as_structure
from lorakeet_trainer.data.row_formats.messages import is_message, is_tool_message
from lorakeet_trainer.data.row_formats.vendors import TOOL_RESULTS, is_untyped_parts
from lorakeet_trainer.data.types import RowError

_PART_KEYS = ("content", "value", "parts")


def _is_image(part: Any) -> bool:
    """In a tool's result, {"type": "image", "url": ...} may as well be a search hit."""
    if not isinstance(part, dict):
        return False
    if part.get("type") != "image":
        return part.get("type") in URL_TYPES
    keys = {key for key, value in part.items() if value is not None} - {"type", "index"}
    if keys <= {"image"} or isinstance(part.get("source"), dict):
        return True
    with suppress(RowError):
        return is_embedded(source_of(part))
    return False


def _in_untyped_result(result: Any) -> Any:
    """Bedrock has the images among the result's content, and Vertex AI in parts beside its response."""
    if not isinstance(result, dict):
        return result
    blocks = result.get("content")
    if isinstance(parts := result.get("parts"), list):
        blocks = [{"json": result["response"]}, *parts] if result.get("response") else parts
    if not isinstance(blocks, list) or not any(images := [isinstance(b, dict) and untyped_image(b) for b in blocks]):
        return result
    marked = [{"text": delimited(image)} if image else block for block, image in zip(blocks, images, strict=True)]
    return result | {"content": marked}


def _in_parts(message: Json, parts: Any) -> Any:
    if is_tool_message(message) and isinstance(parts, list):
        return [{"type": "text", "text": delimited(each)} if _is_image(each) else each for each in parts]
    if is_untyped_parts(parts):
        return [part | {key: _in_untyped_result(part[key]) for key in TOOL_RESULTS if key in part} for part in parts]
    return parts


def _in_message(value: Any) -> Any:
    if not is_message(value):
        return value
    return {key: _in_parts(value, each) if key.lower() in _PART_KEYS else each for key, each in value.items()}


def _in_column(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_in_message, value)]
    if isinstance(value, dict) and isinstance(value.get("messages"), list):  # OpenAI's preference format.
        return value | {"messages": _in_column(value["messages"])}
    if isinstance(value, str) and value.lstrip().startswith("[") and "image" in value:
        try:
            parsed = as_structure(value, "messages")
        except RowError:  # It is just text, or the parser reports it.
            return value
        return marked if (marked := _in_column(parsed)) != parsed else value
    return value


def with_tool_images(row: Json) -> Json:
    marked = copy(row)  # A DecodedRow stays one.
    marked.update({name: _in_column(value) for name, value in row.items()})
    return marked
