"""Reads the rows once to fetch their images, before the run id is computed, since the id includes their bytes."""

import hashlib
import re
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Columns
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.data.file_formats.dispatch import read_rows
from lorakeet_trainer.data.images.archive import ImageWriter
from lorakeet_trainer.data.images.locations import ImageReader
from lorakeet_trainer.data.images.sources import CollectedImages, source_key
from lorakeet_trainer.data.row_formats.image_column import image_column
from lorakeet_trainer.data.row_formats.parse import as_row, read_example
from lorakeet_trainer.data.sources.fetch import DataFile, FetchedData, FetchedSource
from lorakeet_trainer.data.types import FileError, ImageError, RawRow, RowError, RowFormatError, RowImageError
from lorakeet_trainer.process.activity import report_activity

_THREADS = 8
# An image column's name, a part's type or a MIME type, in JSON or in JSON text within it.
_MENTION = re.compile(r"""image(s?\s*\\*["']|_url|\\*/)""")


def may_have_images(value: Any, columns: Columns) -> bool:
    """A quick test, so that rows of text are not parsed twice."""
    if columns.image or (isinstance(value, dict) and image_column(tuple(value), columns)):
        return True
    return bool(_MENTION.search(str(value).lower()))


def image_sources(value: Any, columns: Columns, spec: Spec, warnings: Counter[str]) -> list[str] | None:
    """Returns the sources of a row's images, or None if it has images but is invalid. Tokenizing it reports why."""
    sources: list[str] = []

    def record(source: str) -> int:
        sources.append(source)
        return 0

    try:
        read_example(value, columns, spec, lambda text: warnings.update([text] * ("columns.image" in text)), record)
    except RowError as error:
        suggests_image = isinstance(error, RowFormatError) and "image" in error.suggestion
        if not sources and (suggests_image or isinstance(error, RowImageError)):
            return None
    return sources


class _Collector:
    def __init__(self, config: TrainerConfig, scratch: Path, pool: ThreadPoolExecutor) -> None:
        self._config, self._scratch, self._pool = config, scratch, pool
        self.images = CollectedImages(ImageWriter(scratch))
        self.has_images = False

    def add(self, fetched: FetchedSource) -> FetchedSource:
        source, warnings = fetched.source, Counter[str]()
        self.has_images |= bool(source.columns.image)
        reader = ImageReader(self._config, source, fetched.commit, self._scratch)
        self._remaining, self._column_names, self._has_column = source.max_rows, dict[str, None](), False
        files = [self._add_file(file, self._rows(file, fetched), fetched, reader, warnings) for file in fetched.files]
        if source.columns.image and self._column_names and not self._has_column:
            listed = ", ".join(repr(name[:40]) for name in islice(self._column_names, 20))
            problem = f"has no column {source.columns.image!r}, which columns.image names. Its columns are {listed}."
            raise JobError(Reason.INVALID_DATA, f"{source.uri} {problem}")
        found = [f"Rows that {phrase}: {count:,}." for phrase, count in warnings.items()]
        return replace(fetched, files=files, row_warnings=found)

    def _rows(self, file: DataFile, fetched: FetchedSource) -> Iterator[RawRow]:
        source, row_type = fetched.source, self._config.spec.objective.info.row_type
        rows = read_rows(file.path, file.uri, source, self._scratch.parent, row_type, warn=lambda _: None)
        with suppress(FileError):  # It is reported when the file is tokenized.
            for row in islice(rows, self._remaining):
                self._remaining = self._remaining and self._remaining - 1
                if source.columns.image and not self._has_column:
                    with suppress(RowError):
                        self._column_names |= dict.fromkeys(names := tuple(as_row(row.value)))
                        self._has_column = bool(image_column(names, source.columns))
                if may_have_images(row.value, source.columns):
                    yield row

    def _add_file(
        self,
        file: DataFile,
        rows: Iterator[RawRow],
        fetched: FetchedSource,
        reader: ImageReader,
        warnings: Counter[str],
    ) -> DataFile:
        digest, found = hashlib.sha256(), self.images.found
        pending: deque[tuple[bytes, int, Future[tuple[bytes, str]]]] = deque()

        def finish_oldest() -> None:
            key, line, future = pending.popleft()
            try:
                content, name = future.result()
                found[key], sha256 = self.images.writer.add(content, name or f"{file.uri} line {line}")
            except ImageError as error:
                found[key], sha256 = str(error), bytes(32)
            except JobError as error:
                raise JobError(error.reason, f"{file.uri} line {line}: {error.message}") from None
            digest.update(sha256)
            report_activity(f"Fetching the images: {len(self.images.writer.names):,} so far")

        seen: set[bytes] = set()
        for line, value in rows:
            sources = image_sources(value, fetched.source.columns, self._config.spec, warnings)
            self.has_images |= sources != []
            for source in sources or []:
                if (key := source_key(file.uri, source)) not in seen:
                    seen.add(key)
                    pending.append((key, line, self._pool.submit(reader.read, source, file.uri)))
                if len(pending) > 2 * _THREADS:
                    finish_oldest()
        while pending:
            finish_oldest()
        return replace(file, images_sha256=digest.hexdigest()) if seen else file


def collect_images(config: TrainerConfig, data: FetchedData, scratch: Path) -> FetchedData:
    """Returns `data` with its images and their digests, or unchanged if no row has an image."""
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(_THREADS) as pool:
        collector = _Collector(config, scratch, pool)
        train, validation = ([*map(collector.add, sources)] for sources in (data.train, data.validation))
        only_text = (train or validation) and not collector.has_images
        test = [*map(collector.add, data.test)]
    if only_text and collector.has_images:
        message = "data.test has images, but the training and validation rows have none. Score it in a job of its own."
        raise JobError(Reason.INVALID_DATA, message)
    images = collector.images if collector.has_images else None
    return replace(data, train=train, validation=validation, test=test, images=images)
