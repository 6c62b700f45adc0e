"""Detects a data file's objective and columns: `python -m lorakeet_trainer.commands.detect_format FILE [FORMAT...]`.

Given formats, as JSON, it picks the first that fits. It does not import torch.
"""

import os
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lorakeet.api.objectives import RowType, default_objective
from lorakeet.api.spec import Spec
from lorakeet.api.uris import IMAGE_SUFFIXES
from lorakeet.protocol.check_result import Classes, DetectedFormat
from lorakeet_trainer.data.file_formats.dispatch import read_rows, suffix_of
from lorakeet_trainer.data.row_formats.columns import UNKNOWN
from lorakeet_trainer.data.row_formats.parse import as_row, read_example
from lorakeet_trainer.data.types import (
    Conversation,
    Document,
    Example,
    FileError,
    RawRow,
    RowError,
    RowFormatError,
    UnclearImageError,
    Unpaired,
)

_SAMPLE_ROWS = 20
_MAX_CLASSES, _MAX_LABEL_CHARACTERS, _MAX_PARSED_ROWS = 1000, 100, 100_000
_MAX_UNSEEN_SHARE = 0.05
_SETTINGS_SUFFIXES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env", ".py", ".ipynb", ".sh"}


def reading_spec(data_format: DetectedFormat) -> Spec:
    """Returns a spec that is good only for parsing rows. Its one source has the format's columns."""
    data = {"train": [{"uri": "file", "columns": data_format.columns}]}
    spec = Spec.model_validate({"model": {"uri": "model"}, "data": data})
    return spec.replace(objective=spec.objective.replace(type=data_format.objective))


def _raw_rows(path: Path, spec: Spec) -> Iterator[RawRow]:
    with tempfile.TemporaryDirectory() as scratch:
        row_type = spec.objective.info.row_type
        yield from read_rows(path, path.name, spec.data.train[0], Path(scratch), row_type, warn=lambda _: None)


def _read(value: Any, spec: Spec, sources: list[str] | None = None) -> Example:
    """Adds the row's image sources to `sources`. No image is opened, so its number is a hash of its source."""

    def look_up(source: str) -> int:
        if sources is not None:
            sources.append(source)
        return hash(source)

    read = partial(read_example, value, spec.data.train[0].columns, spec, lambda _: None)
    try:
        return read(look_up)[0]
    except UnclearImageError:
        return read(None)[0]


def _read_as(path: Path, row_type: RowType, columns: dict[str, str]) -> DetectedFormat:
    return _try_format(path, DetectedFormat(objective=default_objective(row_type), columns=columns))


def _try_format(path: Path, data_format: DetectedFormat) -> DetectedFormat:
    """Raises the first row's error if none of the first few rows is valid. Plain text changes the objective."""
    spec, errors, examples, sources = reading_spec(data_format), [], [], list[str]()
    try:
        for line, value in islice(_raw_rows(path, spec), _SAMPLE_ROWS):
            try:
                examples.append(_read(value, spec, sources))
            except RowError as error:
                errors.append((line, error))
    except FileError:
        if not examples:  # Preflight reports damage further down the file.
            raise
    if examples:
        objective = default_objective("text") if isinstance(examples[0], Document) else data_format.objective
        return data_format.replace(objective=objective, images=bool(sources))
    if not errors:
        raise FileError("has no rows")
    raise FileError(f"line {errors[0][0]}: {errors[0][1]}") from errors[0][1]


def _suggestion(error: FileError) -> dict[str, str]:
    return error.__cause__.suggestion if isinstance(error.__cause__, RowFormatError) else {}


def first_fitting(path: Path, candidates: list[DetectedFormat]) -> DetectedFormat:
    """Returns the first format that reads the file. Errors name the --column option, since there is no manifest."""
    if not path.is_file():
        raise FileError("is not a regular file. Save the rows to one")
    errors = []
    for candidate in candidates:
        try:
            return _try_format(path, candidate)
        except FileError as error:
            errors.append(error)
    # A format whose columns all exist has the most useful error.
    problem = next((each for each in errors if not isinstance(each.__cause__, RowFormatError)), errors[0])
    if not isinstance(problem.__cause__, RowFormatError):
        raise problem
    suggestion = next(filter(None, map(_suggestion, errors)), {"ROLE": UNKNOWN})
    options = " ".join(f"--column {shlex.quote(f'{role}={name}')}" for role, name in suggestion.items())
    raise FileError(f"{str(problem).partition('. Add `columns`')[0]}. Name the columns, such as with {options}")


def count_classes(path: Path, data_format: DetectedFormat) -> Classes | None:
    """Returns None unless the completions are a small closed set of short texts."""
    spec, labels, seen = reading_spec(data_format), Counter[str](), set[int]()
    rows = _raw_rows(path, spec)
    for _, value in islice(rows, _MAX_PARSED_ROWS):
        with suppress(RowError):  # Preflight reports it.
            example = _read(value, spec)
            if not isinstance(example, Conversation) or len(example.trained) > 1:
                return None
            label = example.messages[-1]["content"].strip()
            if "tool_calls" in example.messages[-1] or len(label) > _MAX_LABEL_CHARACTERS or len(labels) > _MAX_CLASSES:
                return None
            # Duplicate rows count once, as they do in the validation split.
            if (digest := hash((example.as_json, example.images))) not in seen:
                seen.add(digest)
                labels[label] += 1
    # The share of rows whose label occurs once estimates how often a new row has an unseen label (Good-Turing).
    singletons = sum(count == 1 for count in labels.values())
    if not 2 <= len(labels) <= len(seen) / 2 or singletons > max(1, _MAX_UNSEEN_SHARE * len(seen)):
        return None
    return Classes(count=len(labels), rows=len(seen) + sum(1 for _ in rows))


def _has_labels(path: Path) -> bool:
    """Whether the rows are completions with a true or false label, and not with a rating or a class's number."""
    spec, seen = reading_spec(DetectedFormat(objective=default_objective("unpaired"), columns={})), set()
    with suppress(FileError, RowError):
        for count, (_, value) in enumerate(islice(_raw_rows(path, spec), _MAX_PARSED_ROWS), 1):
            example = _read(value, spec)
            assert isinstance(example, Unpaired)
            seen.add((str(example.conversation.messages[-1]), example.desirable))
            if count >= _SAMPLE_ROWS and len(seen) > 2:
                break
        # Only two completions, each always with the same label, are the names of two classes.
        return bool(seen) and not (count > len(seen) == len(dict(seen)) == 2)
    return False


def detect_format(path: Path) -> DetectedFormat:
    if suffix_of(path.name) in _SETTINGS_SUFFIXES:
        raise FileError("holds settings, not rows to train on. Pass the data file that it names")
    try:
        return _read_as(path, "pair", {})
    except FileError as error:
        pair_error = error
    if _has_labels(path):
        return _read_as(path, "unpaired", {})
    try:
        return _read_as(path, "completion", {})
    except FileError as error:
        if not (suggestion := _suggestion(error)):
            raise
        if "chosen" not in _suggestion(pair_error):  # The pair columns exist, so report why pairs failed.
            raise pair_error from None
        if UNKNOWN in suggestion.values():
            raise
        return _read_as(path, "completion", suggestion)


def _with_image_paths(path: Path, found: DetectedFormat) -> DetectedFormat:
    """Takes a column whose values all name image files for the image column, whatever it is called."""
    rows = [as_row(value) for _, value in islice(_raw_rows(path, reading_spec(found)), _SAMPLE_ROWS)]
    for name in rows[0]:
        values = [str(row[name]).strip() for row in rows if row.get(name)]
        is_local = name == found.columns.get("prompt") or any(os.path.exists(path.parent / each) for each in values)  # noqa: PTH110
        if values and is_local and all(each.lower().endswith(IMAGE_SUFFIXES) for each in values):
            others = {role: column for role, column in found.columns.items() if column != name}
            return _try_format(path, found.replace(columns={"image": name} | others))
    return found


def _main(path: Path, candidates: list[str]) -> DetectedFormat:
    if candidates:
        return first_fitting(path, [DetectedFormat.model_validate_json(each) for each in candidates])
    detected = detect_format(path)
    with suppress(FileError, RowError):
        detected = detected if detected.images else _with_image_paths(path, detected)
    with suppress(FileError):  # Preflight reports damage further down the file.
        return detected.replace(classes=count_classes(path, detected))
    return detected


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_main(Path(sys.argv[1]), sys.argv[2:]).dump())
    except (FileError, PermissionError, ModuleNotFoundError) as problem:
        remedy = "needs the trainer's libraries. Install lorakeet[trainer], or save it as CSV"
        print(f"{sys.argv[1]} {remedy if isinstance(problem, ImportError) else problem}", file=sys.stderr)
        sys.exit(2)
