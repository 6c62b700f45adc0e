"""Reads, tokenizes and splits a job's data. Every skipped or truncated row is reported."""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Source
from lorakeet.api.status import MAX_WARNINGS, DataCounts
from lorakeet.api.termination import shorten
from lorakeet_trainer.data.dataset import TEST, Indices, TokenDataset, TokenWriter
from lorakeet_trainer.data.file_formats.dispatch import read_rows
from lorakeet_trainer.data.image_tokens import is_image
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.invalid_rows import InvalidRows, describe_row_count
from lorakeet_trainer.data.sources.fetch import DataFile, FetchedData, FetchedSource
from lorakeet_trainer.data.split import grouped_by_image, validation_mask
from lorakeet_trainer.data.tokenization.pool import TokenizerPool
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import EmptyFileError, FileError, RowFormatError
from lorakeet_trainer.process.activity import report_activity


@dataclass(frozen=True)
class PreparedData:
    tokens: TokenDataset
    counts: DataCounts
    warnings: list[str]
    uses_template: bool
    corrected: bool
    """Whether semantics version 1 produced different tokens (see SEMANTICS in runs/run_id.py)."""
    test_warnings: list[str]
    has_tool_calls: bool


def prepare(
    spec: Spec, data: FetchedData, tokenizer_info: TokenizerInfo, folder: Path, images: ProcessedImages | None = None
) -> PreparedData:
    max_length, context_length = spec.data.max_length, tokenizer_info.context_length
    if max_length and context_length and max_length > context_length:
        message = f"data.maxLength is {max_length}, but the model's context length is {context_length}. Lower it."
        raise JobError(Reason.INVALID_SPEC, message)
    # A job that only evaluates may have nothing but test rows. They then also serve to size and check the model.
    sources = data.train + data.validation or data.test
    builder, sizes = _tokenize(spec, sources, tokenizer_info, folder, images)
    warnings = builder.invalid_rows.check(any_usable=all(sizes)) + builder.warnings()

    hashes = np.frombuffer(builder.hashes, np.uint64)
    rows, train_rows = np.arange(len(hashes)), sum(sizes[: len(data.train)])
    fraction = spec.data.validation_fraction if data.train else 0
    groups = grouped_by_image(hashes, np.frombuffer(builder.image_hashes, np.uint64)) if images else hashes
    is_validation = rows >= train_rows if data.validation else validation_mask(groups, fraction)
    # Rows are repeated after the split, so that no row ends up in both training and validation.
    repeats = np.repeat([each.source.repeat for each in sources], sizes)
    train = np.repeat(rows[~is_validation], repeats[~is_validation]) if data.train else rows
    tokens = builder.writer.finish(train, rows[is_validation])
    train_hashes = hashes[~is_validation][:train_rows]
    test_rows, test_warnings = _prepare_test(spec, data, tokenizer_info, folder, train_hashes, images)

    if duplicates := train_rows - len(np.unique(hashes[:train_rows])):
        warnings.append(f"The training data has {describe_row_count(duplicates)} duplicating others.")
    if leaked := int(np.isin(hashes[is_validation], hashes[~is_validation]).sum()):
        warnings.append(
            f"The validation data has {describe_row_count(leaked)} also in the training data, which inflates scores."
        )
    if not is_validation.any() and fraction != 0 and not data.test:
        warnings.append("There are too few rows to hold any out, so nothing is evaluated. Set data.validation.")
    if spec.objective.info.row_type == "unpaired" and data.train:
        warnings += _label_warnings(tokens.desirable[train])
    warnings += [each for source in sources for each in source.warnings]
    if len(warnings) > MAX_WARNINGS:
        warnings[MAX_WARNINGS - 1 :] = [" ".join(warnings[MAX_WARNINGS - 1 :])]

    trained = train if data.train else train[:0]
    labels = int(tokens.row_labels[trained].sum())
    image_count, image_tokens = _count_images(tokens, trained) if images else (None, None)
    if spec.data.train_on_prompts:
        labels = int((tokens.row_tokens() - np.diff(tokens.row_starts))[trained].sum()) - (image_tokens or 0)
    references = labels if spec.objective.rollouts else 0  # A prompt row's labels are not trained on.
    counts = DataCounts(
        rows=len(trained),
        tokens=int(tokens.row_tokens()[trained].sum()) - references,
        labelled_tokens=labels - references,
        validation_rows=len(tokens.validation),
        test_rows=test_rows or None,
        images=image_count,
        image_tokens=image_tokens,
        skipped_rows=builder.invalid_rows.count,
        truncated_rows=builder.truncated,
        longest=_max_row_tokens(spec, tokens),
    )
    warnings = [shorten(warning) for warning in warnings]
    return PreparedData(
        tokens, counts, warnings, builder.conversations > 0, builder.corrected, test_warnings, builder.has_tool_calls
    )


def _tokenize(
    spec: Spec,
    sources: list[FetchedSource],
    tokenizer_info: TokenizerInfo,
    folder: Path,
    images: ProcessedImages | None,
) -> tuple["_DatasetBuilder", list[int]]:
    data_bytes = sum(file.path.stat().st_size for each in sources for file in each.files)
    with TokenizerPool(spec, tokenizer_info, data_bytes, images) as pool:
        builder = _DatasetBuilder(spec, pool, folder)
        return builder, [builder.add(source) for source in sources]


def _prepare_test(
    spec: Spec,
    data: FetchedData,
    tokenizer_info: TokenizerInfo,
    folder: Path,
    train_hashes: NDArray[np.uint64],
    images: ProcessedImages | None,
) -> tuple[int, list[str]]:
    """Returns the number of test rows, and warnings. They are tokenized apart, so they cannot affect training."""
    if not data.test:
        return 0, []
    builder, sizes = _tokenize(spec, data.test, tokenizer_info, folder / TEST, images)
    warnings = builder.invalid_rows.check(any_usable=all(sizes)) + builder.warnings()
    warnings += [each for source in data.test for each in source.warnings]
    rows = np.arange(sum(sizes))
    builder.writer.finish(rows[:0], rows)
    if leaked := int(np.isin(np.frombuffer(builder.hashes, np.uint64), train_hashes).sum()):
        warnings.insert(0, f"It has {describe_row_count(leaked)} also in the training data, which inflates scores.")
    return len(rows), [shorten(f"data.test: {each}") for each in warnings[:3]]


def _count_images(tokens: TokenDataset, trained: Indices) -> tuple[int, int]:
    """Returns the number of distinct images in all rows, and of image tokens in the `trained` rows."""
    image_tokens = sum(int(is_image(each.ids).sum()) for row in trained for each in tokens.sequences([row]))
    return len(tokens.images_of(range(len(tokens.row_labels)))), image_tokens


def _label_warnings(desirable: NDArray[np.bool_]) -> list[str]:
    if desirable.all() or not desirable.any():
        return [f"Every training row has label {str(desirable[0]).lower()}. Add rows with the other label."]
    return []


def _max_row_tokens(spec: Spec, tokens: TokenDataset) -> int:
    if spec.objective.info.row_type == "pair":
        return int(tokens.row_tokens().max())
    rollouts = spec.objective.rollouts
    return tokens.longest_prompt() + rollouts.max_new_tokens if rollouts else tokens.longest()


class _DatasetBuilder:
    """Tokenizes files in the worker pool, writes the tokens to disk, and collects counts and warnings."""

    def __init__(self, spec: Spec, pool: TokenizerPool, folder: Path) -> None:
        self._spec, self._pool = spec, pool
        self._scratch = folder.parents[folder.name == TEST]  # Outside the files that are uploaded.
        self.writer, self.invalid_rows, self.hashes = TokenWriter(folder), InvalidRows(spec.data), array("Q")
        self.image_hashes = array("Q")
        self.truncated = self.conversations = 0
        self.corrected = self.has_tool_calls = False
        self._row_warnings: Counter[str] = Counter()
        self._file_warnings: list[str] = []

    def add(self, fetched: FetchedSource) -> int:
        """Adds a source's files, and returns the number of usable rows."""
        rows_before, remaining = self.writer.rows, fetched.source.max_rows
        invalid_before = self.invalid_rows.count
        for file in fetched.files:
            if remaining == 0:
                break
            try:
                read = self._add_file(file, fetched.source, remaining)
            except FileError as error:
                if not (isinstance(error, EmptyFileError) and len(fetched.files) > 1):
                    raise JobError(Reason.INVALID_DATA, _file_message(file.uri, str(error))) from None
                self._file_warnings.append(f"{file.uri} has no rows.")
            else:
                remaining = None if remaining is None else remaining - read
        if self.writer.rows == rows_before and self.invalid_rows.count == invalid_before:
            raise JobError(Reason.INVALID_DATA, f"{fetched.source.uri} has no rows. Check the export that made it.")
        return self.writer.rows - rows_before

    def _add_file(self, file: DataFile, source: Source, max_rows: int | None) -> int:
        rows = read_rows(
            file.path,
            file.uri,
            source,
            self._scratch,
            self._spec.objective.info.row_type,
            warn=lambda text: self._file_warnings.append(_file_message(file.uri, text)),
        )
        read = 0
        for chunk in self._pool.tokenize(islice(rows, max_rows), source.columns, file.uri):
            format_errors = [error for _, error in chunk.invalid_rows if isinstance(error, RowFormatError)]
            if not read and not chunk.hashes and len(format_errors) * 2 > len(chunk.invalid_rows):
                raise FileError(str(format_errors[0]))
            read += chunk.read
            self.writer.append(chunk.rows)
            self.hashes += chunk.hashes
            self.image_hashes += chunk.image_hashes
            self.truncated += chunk.truncated
            self.conversations += chunk.conversations
            self.corrected |= chunk.corrected
            self.has_tool_calls |= chunk.has_tool_calls
            self._row_warnings += chunk.warnings
            for line, error in chunk.invalid_rows:
                self.invalid_rows.add(file.uri, line, error)
            report_activity(f"Tokenizing the data: {describe_row_count(self.writer.rows)} so far")
        if not read:
            raise EmptyFileError("has no rows. Check the export that made it")
        return read

    def warnings(self) -> list[str]:
        truncated = [f"Truncated {describe_row_count(self.truncated)} (data.onTooLong)."] if self.truncated else []
        row_warnings = [f"Rows that {phrase}: {count:,}." for phrase, count in self._row_warnings.most_common()]
        return truncated + self._file_warnings[:3] + row_warnings + self._file_warnings[3:]


def _file_message(uri: str, text: str) -> str:
    return f"{uri} {text}{'' if text.endswith('}') else '.'}"
