"""Finds a row's image column, and decides whether it holds images for the model."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lorakeet.api.base import Json
from lorakeet.api.objectives import ObjectiveInfo, RowType
from lorakeet.api.spec_data import Columns
from lorakeet.api.uris import IMAGE_SUFFIXES, parse_uri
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
)
from lorakeet_trainer.data.row_formats.json_values import as_structure
from lorakeet_trainer.data.row_formats.row_images import NO_VISION, TAG, ImageLookup, RowImages, input_texts
from lorakeet_trainer.data.row_formats.tool_images import with_tool_images
from lorakeet_trainer.data.types import (
    CORRECTED,
    Example,
    RowError,
    RowImageError,
    UnclearImageError,
)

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


def _looks_like_images(value: Any, *, or_uris: bool = False) -> bool:
    """A column named image can also hold something else, such as nginx:1.27."""
    try:
        return all(
            is_embedded(each)
            or each.partition("?")[0].lower().endswith(IMAGE_SUFFIXES)
            or (or_uris and parse_uri(each).scheme)
            for each in _sources(value)
        )
    except RowError:
        return False


def _marks_places(example: Example, value: Any) -> bool:
    """Whether the prompt says where the column's images go. The tag alone may be text, as in `docker run <image>`."""
    texts = input_texts(example)
    has_tag = any(TAG in text for text in texts)
    return any("" in DELIMITED.findall(text) for text in texts) or (has_tag and _looks_like_images(value, or_uris=True))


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


def read_with_images(
    row: Json,
    columns: Columns,
    info: ObjectiveInfo,
    look_up: ImageLookup,
    warn: Callable[[str], None],
    read: Callable[[Json, Columns], tuple[Example, Json]],
) -> tuple[Example, Json]:
    """`read` parses the row without its image column."""
    column, others, row_type = image_column(tuple(row), columns), _without_image(columns), info.row_type
    rest, value, sources = with_tool_images(row), None, None
    if column:
        value = rest.pop(column)
    if columns.image and not value:
        warn(f"have no image under {columns.image!r}")
    by_name = info.takes_images and _is_used(columns, row_type)
    if column and (columns.image or (by_name and _looks_like_images(value))):
        sources = _sources(value)
        is_plain_text = not sources and "text" in row
        if not is_plain_text and _needs_prompt(tuple(row), column, others, row_type):
            if not sources:
                raise RowImageError(f"has nothing under {column!r}")
            warn("have no prompt column, so their image is the whole prompt")
            rest["prompt"] = 2 * DELIMITER * len(sources)
    example, other_columns = read(rest, others)
    if column and sources is None:
        if _marks_places(example, value):
            sources = _sources(value)
        elif value:
            warn(f"have the column {column!r}, which is not used, since columns.image does not name it")
            other_columns[column] = value
            if by_name and not any(DELIMITER in text for text in input_texts(example)):
                raise UnclearImageError(
                    f"has {str(value).partition('?')[0][:80]!r} under {column!r}, which does not look like an image "
                    f"file. Set columns.image: {column} to read it as one, or name the other columns to leave it out"
                )
    return RowImages(look_up, sources).attach(example), other_columns


@lru_cache(maxsize=64)
def _without_image(columns: Columns) -> Columns:
    return Columns.model_validate({role: name for role, name in columns if name and role != "image"})


def reject_image_column(example: Example, other_columns: Json, warn: Callable[[str], None]) -> None:
    """For a model that takes only text. Any other column of that name is unused, like the rest of a row's metadata."""
    value = other_columns.get("images") or other_columns.get("image")
    if value and _marks_places(example, value):
        warn(CORRECTED)
        raise RowError(NO_VISION)
