"""thumbnails.json: the name and a small copy of each validation and test image, by digest, for the report."""

import json
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path

from pydantic import Field, TypeAdapter

from lorakeet.api.base import Record
from lorakeet.storage.layout import THUMBNAILS
from lorakeet.storage.store import Store
from lorakeet_trainer.data.images.archive import ImageArchive

_MAX_BYTES = 16 << 20


class Thumbnail(Record):
    name: str
    """The image's URI, or the file and line that embed it."""
    url: str | None = Field(default=None, pattern=r"^data:image/webp;base64,[A-Za-z0-9+/=]+$")
    """None once the file has reached its size limit."""


def write_thumbnails(file: Path, archive: ImageArchive, names: list[str], splits: list[list[int]]) -> None:
    from lorakeet_trainer.data.images.decode import thumbnail_url

    thumbnails, size = {}, 0
    for number in dict.fromkeys(each for each in chain.from_iterable(zip_longest(*splits)) if each is not None):
        url = thumbnail_url(archive.read(number)) if size < _MAX_BYTES else None
        thumbnails[archive.digest(number)] = Thumbnail(name=names[number], url=url).to_json()
        size += len(url or "")
    file.write_text(json.dumps(thumbnails))


def read_thumbnails(folder: Store) -> dict[str, Thumbnail]:
    with suppress(ValueError):
        return TypeAdapter(dict[str, Thumbnail]).validate_json(folder.read(THUMBNAILS) or b"{}")
    return {}
