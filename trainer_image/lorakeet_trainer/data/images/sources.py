"""What is known about each image source in a job's rows: which image it is, and which tokens that image becomes."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lorakeet_trainer.data.images.archive import ImageArchive, ImageWriter


def source_key(data_uri: str, source: str) -> bytes:
    """A source can be megabytes long, and a path means another file in another folder."""
    return hashlib.blake2b(f"{data_uri}\0{source}".encode(errors="surrogatepass"), digest_size=16).digest()


@dataclass(frozen=True)
class CollectedImages:
    writer: ImageWriter
    found: dict[bytes, int | str] = field(default_factory=dict)
    """By `source_key`: the image's number, or why it could not be fetched."""


class Expansion(NamedTuple):
    """What the model's processor makes of an image."""

    text: str
    """It replaces the image's placeholder in the rendered chat."""
    tokens: int
    """How many image tokens `text` has."""
    pixels: int
    """How many pixels the vision tower gets, over all tiles."""
    grid: tuple[int, ...]


@dataclass(frozen=True)
class ProcessedImages:
    collected: CollectedImages
    expansions: list[Expansion | str]
    """By image number. A string says why the image cannot be used."""
    template: str | None
    """The processor's chat template, which can differ from the tokenizer's."""
    placeholder: str
    """What the chat template prints for an image."""
    token_id: int
    """The id of the tokens that the image's features replace."""

    @property
    def usable(self) -> list[Expansion]:
        return [each for each in self.expansions if isinstance(each, Expansion)]

    def store(self, folder: Path) -> ImageArchive:
        unusable = Expansion("", 0, 0, (0, 0, 0))
        expansions = [unusable if isinstance(each, str) else each for each in self.expansions]
        tokens, grids = np.array([each.tokens for each in expansions]), np.array([each.grid for each in expansions])
        return self.collected.writer.finish(folder, tokens, grids)
