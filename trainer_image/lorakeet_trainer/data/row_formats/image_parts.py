"""Reads the content parts that hold an image, in OpenAI's, TRL's, Anthropic's, Bedrock's and Vertex AI's formats.

Messages stay plain strings while a row is parsed. An image part becomes its source between two delimiters, and
row_images.py then replaces that. A source is a path, a URI, a data URL, or a file's bytes as the Parquet reader
decodes them.
"""

import re
from typing import Any

from lorakeet.api.base import Json
from lorakeet_trainer.data.types import RowError

DELIMITER = "\ufdd3"  # The encoder rejects it in text, so it cannot come from a row that has no image.
DELIMITED = re.compile(f"{DELIMITER}([^{DELIMITER}]*){DELIMITER}")
URL_TYPES = ("image_url", "input_image")

_SOURCE_KEYS = ("image_url", "image", "source", "s3Location", "url", "uri", "path", "fileUri", "file_uri")
_BASE64_KEYS = ("base64", "data", "bytes")
_VERTEX_KEYS = ("inlineData", "inline_data", "fileData", "file_data")
_BINARY = re.compile("[\0\udc80-\udcff]")
_SIGNATURES = ("\udc89PNG", "\udcff\udcd8", "RIFF", "GIF8", "BM", "II*", "MM\0", "\0\0\0")
_BASE64_FILE = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/=\s]{40}")  # PNG, JPEG, GIF and WebP.


def is_binary(source: str) -> bool:
    return bool(_BINARY.search(source, 0, 4096))


def is_image_file(value: str) -> bool:
    return value.startswith(_SIGNATURES) and is_binary(value)


def is_embedded(source: str) -> bool:
    return source[:5].lower() == "data:" or is_binary(source) or bool(_BASE64_FILE.match(source))


def source_of(value: Any) -> str:
    """Returns the source in a part or in a column's value, or "" if it has none."""
    if not isinstance(value, dict):
        if not isinstance(value, str | None):
            raise RowError("has an image that is not a path, a URI, a data URL or a file's bytes")
        return value if value and is_binary(value) else (value or "").strip()
    for key in _BASE64_KEYS:
        if content := source_of(value.get(key)):
            return content if is_binary(content) or content.startswith("data:") else f"data:image;base64,{content}"
    if value.get("file_id"):
        raise RowError("names an image by its file_id at another service; give a path, a URI or a data URL")
    return next(filter(None, (source_of(value.get(key)) for key in _SOURCE_KEYS)), "")


def delimited(part: Json) -> str:
    """A part with no source marks the place of the next image in the row's image column."""
    source = source_of(part)
    # Bytes can decode to any character, so the delimiter is kept as the bytes that it came from.
    return DELIMITER + source.replace(DELIMITER, DELIMITER.encode().decode("ascii", "surrogateescape")) + DELIMITER


def untyped_image(part: Json) -> Json | None:
    """Returns the image in one of Bedrock's or Vertex AI's parts, if it has one."""
    if isinstance(image := part.get("image"), dict):
        return image
    for media in (part[key] for key in _VERTEX_KEYS if isinstance(part.get(key), dict)):
        if str(media.get("mimeType") or media.get("mime_type")).startswith("image/"):
            return dict(media)
    return None
