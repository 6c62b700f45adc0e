"""The tokenized dataset: flat arrays on disk, which ranks memory-map instead of loading.

ids.bin       uint32   the token ids of all sequences, concatenated; image_tokens.py describes those of images
weights.bin   uint8    the loss mask, one entry per token
index.npz     sequence_starts: offsets into both .bin files; row_starts: offsets into sequence_starts;
              row_labels: each row's count of labelled tokens; train and validation: row numbers
columns.jsonl          each row's other columns, if the objective or a grader reads them
test/                  the test rows, as a dataset of their own in which every row is a validation row
"""

import json
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet.api.base import Json
from lorakeet.protocol.check_result import HistogramBin
from lorakeet_trainer.data.image_tokens import distinct_images, is_image
from lorakeet_trainer.data.types import Tokens

Indices = NDArray[np.int64]
TEST = "test"
LABEL = "label"
"""The key in columns.jsonl that holds an unpaired row's label, as true or false."""
_COLUMNS = "columns.jsonl"


class TokenSequence(NamedTuple):
    ids: NDArray[np.uint32]
    loss_mask: NDArray[np.uint8]

    @classmethod
    def from_completion(cls, prompt: NDArray[np.uint32], completion: list[int]) -> "TokenSequence":
        loss_mask = np.repeat(np.array([0, 1], np.uint8), [len(prompt), len(completion)])
        return cls(np.append(prompt, completion).astype(np.uint32), loss_mask)

    def fully_labelled(self) -> "TokenSequence":
        """Labels every token but the first, which nothing predicts, and those of images."""
        return self._replace(loss_mask=((np.arange(len(self.ids)) > 0) & ~is_image(self.ids)).astype(np.uint8))


class ScoredSequence(TokenSequence):
    """A sequence whose last id is a placeholder: its label only marks the position where the score is read."""


def scored_at_end(ids: list[int] | NDArray[np.uint32]) -> TokenSequence:
    """Appends a dummy label, so that the model outputs the last token's value: values are read just before labels."""
    return ScoredSequence(np.append(ids, 0).astype(np.uint32), np.append(np.zeros(len(ids)), 1).astype(np.uint8))


def without_padding(ids: list[int], pad_id: int | None) -> list[int]:
    """Strips trailing pad tokens, even if pad is also EOS: transformers' classifiers score the last non-pad token."""
    return ids[: next((end for end in range(len(ids), 1, -1) if ids[end - 1] != pad_id), 1)]


class PackedRows:
    """Rows in the on-disk layout, as a worker sends them to the writer."""

    def __init__(self) -> None:
        self.ids = array("I")
        self.loss_mask = bytearray()
        self.sequence_lengths = array("q")
        self.sequence_counts = array("q")
        self.labels = array("q")
        self.columns = bytearray()

    def add(self, row: list[Tokens], columns: Json | None = None) -> None:
        if columns is not None:
            self.columns += json.dumps(columns, default=str).encode() + b"\n"
        for ids, loss_mask in row:
            self.ids.extend(ids)
            self.loss_mask += loss_mask
            self.sequence_lengths.append(len(ids))
        self.sequence_counts.append(len(row))
        self.labels.append(sum(sequence.loss_mask.count(1) for sequence in row))


class TokenWriter:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._index = PackedRows()  # Holds only lengths and counts: tokens go straight to disk.

    @property
    def rows(self) -> int:
        return len(self._index.labels)

    def append(self, rows: PackedRows) -> None:
        files = {"ids.bin": rows.ids.tobytes(), "weights.bin": bytes(rows.loss_mask)}
        for name, content in (files | ({_COLUMNS: bytes(rows.columns)} if rows.columns else {})).items():
            with (self._folder / name).open("ab") as file:
                file.write(content)
        self._index.sequence_lengths += rows.sequence_lengths
        self._index.sequence_counts += rows.sequence_counts
        self._index.labels += rows.labels

    def finish(self, train: Indices, validation: Indices) -> "TokenDataset":
        np.savez(
            self._folder / "index.npz",
            sequence_starts=np.concatenate([[0], np.cumsum(self._index.sequence_lengths)]),
            row_starts=np.concatenate([[0], np.cumsum(self._index.sequence_counts)]),
            row_labels=np.asarray(self._index.labels),
            train=train,
            validation=validation,
        )
        return TokenDataset.open(self._folder)


@dataclass(frozen=True)
class TokenDataset:
    ids: NDArray[np.uint32]
    loss_mask: NDArray[np.uint8]
    sequence_starts: Indices
    row_starts: Indices
    row_labels: Indices
    train: Indices
    validation: Indices
    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "TokenDataset":
        with np.load(folder / "index.npz") as index:
            return cls(
                ids=np.memmap(folder / "ids.bin", np.uint32, "r"),
                loss_mask=np.memmap(folder / "weights.bin", np.uint8, "r"),
                folder=folder,
                **index,
            )

    def sequences(self, rows: Iterable[int]) -> list[TokenSequence]:
        spans = (
            slice(self.sequence_starts[number], self.sequence_starts[number + 1])
            for row in rows
            for number in range(self.row_starts[row], self.row_starts[row + 1])
        )
        return [TokenSequence(np.asarray(self.ids[span]), np.asarray(self.loss_mask[span])) for span in spans]

    def images_of(self, rows: Iterable[int]) -> set[int]:
        return {number for row in rows for each in self.sequences([row]) for number in distinct_images(each.ids)}

    @cached_property
    def _column_offsets(self) -> Indices:
        with (self.folder / _COLUMNS).open("rb") as file:
            return np.cumsum(np.fromiter(chain([0], map(len, file)), np.int64))

    def columns(self, row: int) -> Json:
        """The row's other columns, if they were kept."""
        with (self.folder / _COLUMNS).open("rb") as file:
            file.seek(self._column_offsets[row])
            return dict(json.loads(file.readline()))

    @cached_property
    def desirable(self) -> NDArray[np.bool_]:
        """Each unpaired row's label."""
        with (self.folder / _COLUMNS).open("rb") as file:
            return np.fromiter((json.loads(line)[LABEL] for line in file), np.bool_)

    def open_test(self) -> "TokenDataset":
        return self.open(self.folder / TEST)

    def row_tokens(self) -> Indices:
        return np.diff(self.sequence_starts[self.row_starts])

    def row_lengths(self) -> Indices:
        """The length of each row's longest sequence."""
        return np.maximum.reduceat(np.diff(self.sequence_starts), self.row_starts[:-1])

    def histogram(self, bins: int = 10) -> list[HistogramBin]:
        """A histogram of the training rows' lengths."""
        lengths = self.row_lengths()[self.train]
        low = int(lengths.min())
        width = (int(lengths.max()) - low) // bins + 1
        counts = np.bincount((lengths - low) // width)
        return [
            HistogramBin(low=low + n * width, high=low + (n + 1) * width - 1, rows=int(rows))
            for n, rows in enumerate(counts)
        ]

    def longest(self) -> int:
        return int(np.diff(self.sequence_starts).max())

    def longest_prompt(self) -> int:
        """For prompt rows. Their labels are their own completions, which the model never runs on."""
        return int((self.row_tokens() - self.row_labels).max())
