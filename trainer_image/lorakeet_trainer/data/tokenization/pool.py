"""Tokenizes in worker processes, to use every core and to limit a template's memory."""

import gc
import multiprocessing
import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Columns
from lorakeet_trainer.data import limits
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.tokenization.rows import RowTokenizer, TokenizedChunk
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import FileError, RawRow
from lorakeet_trainer.process.cpu_quota import usable_cores

_MAX_WORKERS = 8
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 1 << 19

_worker_args: tuple[Spec, TokenizerInfo, ProcessedImages | None]


def _start_worker(spec: Spec, tokenizer_info: TokenizerInfo, images: ProcessedImages | None, parent: int) -> None:
    global _worker_args
    _worker_args = spec, tokenizer_info, images
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # Otherwise each collection would traverse everything that the parent imported.

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(OSError, ValueError):  # Not Linux, or a tighter limit is already set.
        max_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + limits.WORKER_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


@cache
def _tokenizer() -> RowTokenizer:
    return RowTokenizer(*_worker_args)


def _tokenize(chunk: list[RawRow], columns: Columns, data_uri: str) -> TokenizedChunk:
    return _tokenizer().tokenize(chunk, columns, data_uri)


def _chunks(rows: Iterable[RawRow]) -> Iterator[list[RawRow]]:
    chunk: list[RawRow] = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += len(row.value if isinstance(row.value, str) else str(row.value))
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class TokenizerPool:
    def __init__(
        self, spec: Spec, tokenizer_info: TokenizerInfo, data_bytes: int, images: ProcessedImages | None = None
    ) -> None:
        # Each worker holds its own tokenizer, so a small dataset gets few workers.
        self._count = min(usable_cores(), _MAX_WORKERS, 1 + data_bytes // _CHUNK_CHARACTERS)
        context = multiprocessing.get_context("fork")
        arguments = spec, tokenizer_info, images, os.getpid()
        self._pool = ProcessPoolExecutor(self._count, context, _start_worker, arguments)
        self._pool.submit(int).result()  # Forks now, before a reader starts threads.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def tokenize(self, rows: Iterable[RawRow], columns: Columns, data_uri: str = "") -> Iterator[TokenizedChunk]:
        """Yields tokenized chunks in input order, with only a few in memory at once."""
        pending: deque[Future[TokenizedChunk]] = deque()
        longest = (0, 0)
        try:
            for chunk in _chunks(rows):
                longest = max(longest, (len(str(chunk[-1].value)), chunk[-1].line))  # A long row ends its chunk.
                pending.append(self._pool.submit(_tokenize, chunk, columns, data_uri))
                if len(pending) > 2 * self._count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except (BrokenProcessPool, MemoryError):
            message = f"ran out of memory while tokenizing. Split very long rows, such as line {longest[1]}"
            raise FileError(message) from None
