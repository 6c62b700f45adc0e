"""A run's distinct images, stored unchanged in one file beside its tokens. An image's number is its place there.

images.bin   the image files, concatenated
images.npz   starts: offsets into images.bin; digests: the first 8 bytes of each file's SHA-256;
             tokens: how many tokens each image becomes; grids: its image_grid_thw, or zeros if the model has none
"""

import hashlib
import os
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FILES, INDEX = "images.bin", "images.npz"


class ImageWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: list[str] = []
        """Where each image was first found."""
        self.starts, self.digests = array("q", [0]), array("Q")
        self._numbers: dict[bytes, int] = {}

    def add(self, content: bytes, name: str) -> tuple[int, bytes]:
        """Returns the image's number and SHA-256. Equal files get the same number."""
        sha256 = hashlib.sha256(content).digest()
        if sha256 not in self._numbers:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / FILES).open("ab" if self.names else "wb") as file:
                file.write(content)
            self._numbers[sha256] = len(self.names)
            self.names.append(name)
            self.starts.append(self.starts[-1] + len(content))
            self.digests.append(int.from_bytes(sha256[:8]))
        return self._numbers[sha256], sha256

    def read(self, number: int) -> bytes:
        return _read(self.folder, self.starts[number], self.starts[number + 1])

    def finish(self, folder: Path, tokens: NDArray[np.int64], grids: NDArray[np.int64]) -> "ImageArchive":
        folder.mkdir(parents=True, exist_ok=True)
        (folder / FILES).unlink(missing_ok=True)
        os.link(self.folder / FILES, folder / FILES)
        np.savez(folder / INDEX, starts=self.starts, digests=self.digests, tokens=tokens, grids=grids)
        return ImageArchive.open(folder)


@dataclass(frozen=True)
class ImageArchive:
    folder: Path
    starts: NDArray[np.int64]  # [images + 1]
    digests: NDArray[np.uint64]  # [images]
    tokens: NDArray[np.int64]  # [images], 0 for an image that cannot be used
    grids: NDArray[np.int64]  # [images, 3]

    @classmethod
    def open(cls, folder: Path) -> "ImageArchive":
        with np.load(folder / INDEX) as index:
            return cls(folder, **index)

    def read(self, number: int) -> bytes:
        return _read(self.folder, self.starts[number], self.starts[number + 1])

    def digest(self, number: int) -> str:
        return f"{int(self.digests[number]):016x}"


def _read(folder: Path, start: int, stop: int) -> bytes:
    with (folder / FILES).open("rb") as file:  # Not memory-mapped, which would add every image read to the RSS.
        file.seek(start)
        return file.read(stop - start)
