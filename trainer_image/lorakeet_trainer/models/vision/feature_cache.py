"""A frozen tower's features on disk: files of a few images each, with one array per image, named by its digest."""

import uuid
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lorakeet_trainer.data.images.archive import ImageArchive


def is_intact(file: Path) -> bool:
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # Its checksums detect corruption.
        return archive.testzip() is None
    return False


def write_features(file: Path, features: dict[str, Tensor]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.with_name(f"{uuid.uuid4().hex}.npz")
    arrays = {digest: each.view(torch.uint8).numpy() for digest, each in features.items()}  # NumPy has no bfloat16.
    np.savez(temporary, allow_pickle=False, **arrays)
    temporary.replace(file)


class FeatureCache:
    def __init__(self, archive: ImageArchive, dtype: torch.dtype) -> None:
        self._archive, self._dtype = archive, dtype
        self._files: list[Path] = []
        self._file_of = np.full(len(archive.tokens), -1)

    def add(self, file: Path, numbers: list[int]) -> None:
        self._file_of[numbers] = len(self._files)
        self._files.append(file)

    def __contains__(self, number: int) -> bool:
        return bool(self._file_of[number] >= 0)

    def read(self, number: int, device: torch.device) -> Tensor:
        with np.load(self._files[self._file_of[number]]) as file:
            features = torch.from_numpy(file[self._archive.digest(number)]).view(self._dtype)
        return features.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else features
