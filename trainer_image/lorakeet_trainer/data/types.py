"""The types passed between pipeline stages: raw rows, then examples, then tokens."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lorakeet.api.base import Json

CORRECTED = "corrected"
"""A sentinel passed to `warn` but never shown: semantics version 1 (runs/run_id.py) read this input differently."""

IMAGE_MARK = "\ufdd4"
"""Stands for an image in a message's content. It is a Unicode noncharacter, which no text should contain."""

_CANONICAL = json.JSONEncoder(ensure_ascii=False, sort_keys=True, check_circular=False)


class FileError(Exception):
    """A file cannot be used. The message gives the cause and the remedy; the handler prepends the file's URI."""


class EmptyFileError(FileError):
    pass


class RowError(Exception):
    """A row cannot be used. The message gives the cause; the handler prepends the file and line."""


class RowFormatError(RowError):
    """A row's columns match no known format, or are ambiguous."""

    def __init__(self, message: str, suggestion: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.suggestion = suggestion or {}


class RowImageError(RowError):
    """A row has images, but does not say where they are or where they go."""


class UnclearImageError(RowError):
    """A row may or may not be meant to have an image. It is invalid only in a job whose other rows have images."""


class ImageError(Exception):
    """An image cannot be used. The message gives the cause and the remedy; the handler prepends the image's name."""


class TooLongError(RowError):
    pass


class DecodedRow(dict[str, Any]):
    decoded: tuple[str, ...] = ()
    """The columns that the reader decoded from class indices or JSON text."""


class RawRow(NamedTuple):
    line: int
    value: Any
    """A mapping of columns, a line of JSON that is still to be parsed, or a RowError."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    """The messages, in the form that chat templates expect."""
    trained: list[int]
    """The indices of the messages to train on."""
    tools: list[Json] | None = None
    images: tuple[int, ...] = ()
    """The number of the image at each IMAGE_MARK in the messages' content."""
    dropped: Sequence[str] = field(default=(), compare=False)
    """The content of the row's turns after the last trained one, which may mark the places of further images."""

    @cached_property
    def as_json(self) -> str:
        return _CANONICAL.encode([self.messages, self.tools])


@dataclass(frozen=True)
class Document:
    text: str


@dataclass(frozen=True)
class Pair:
    sides: tuple[Conversation, Conversation] | tuple[Document, Document]
    """The chosen and the rejected example, in that order."""


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation
    """The prompt's messages, followed by a placeholder assistant turn."""
    answered: Conversation | None = None
    """The same with the row's own completion, if it has one and the objective keeps it."""


@dataclass(frozen=True)
class Unpaired:
    conversation: Conversation
    desirable: bool
    """The label of the last assistant turn."""


Example = Conversation | Document | Pair | Prompt | Unpaired


class TextSpan(NamedTuple):
    """A span of rendered text, and whether its tokens count towards the loss."""

    text: str
    trained: bool


class Tokens(NamedTuple):
    """One token sequence. A 1 in `loss_mask` marks a token that the model learns to predict."""

    ids: list[int]
    loss_mask: bytes
