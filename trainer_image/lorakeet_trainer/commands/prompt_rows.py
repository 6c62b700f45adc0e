"""Reads a data file's rows as prompts for `lorakeet predict`, and tokenizes them as training does."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorakeet.api.base import Json
from lorakeet.api.objectives import OBJECTIVES
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.local.results import LocalResult
from lorakeet.protocol.check_result import DetectedFormat
from lorakeet_trainer.commands.detect_format import first_fitting, reading_spec
from lorakeet_trainer.data.file_formats.dispatch import read_rows
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.invalid_rows import describe_row_count
from lorakeet_trainer.data.row_formats.image_parts import is_image_file
from lorakeet_trainer.data.row_formats.json_values import parse_json
from lorakeet_trainer.data.row_formats.parse import read_example
from lorakeet_trainer.data.tokenization.image_encoder import ImageEncoder
from lorakeet_trainer.data.tokenization.loss_mask import LossMasker
from lorakeet_trainer.data.tokenization.rows import prompt_length
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import CORRECTED, Document, Example, FileError, Prompt, RowError

_COMPLETION_ROLES = ("completion", "chosen", "rejected", "label")
_PROMPTS = next(name for name, info in OBJECTIVES.items() if info.row_type == "prompt" and info.takes_images)
_MAX_LISTED_ERRORS = 5


class PromptRow(NamedTuple):
    columns: Json
    """The row as the file has it."""
    ids: NDArray[np.uint32]


def prompt_spec(result: LocalResult, data: Path, columns: dict[str, str], system: str | None) -> Spec:
    """Returns how to read `data`: with `columns`, or else the run's if the file has them, or else its own names."""
    recorded = [columns] if columns else result.columns
    prompt_only = [{role: each[role] for role in each if role not in _COMPLETION_ROLES} for each in recorded]
    mappings = [*filter(None, prompt_only), *recorded, *([] if columns else [{}])]
    # Read the rows as prompts with no completion. A model that was pre-trained continues plain text instead.
    candidates = [DetectedFormat(objective=_PROMPTS, columns=each) for each in mappings]
    if OBJECTIVES[result.objective].row_type == "text":
        candidates = [*(each.replace(objective=result.objective) for each in candidates), *candidates]
    try:
        spec = reading_spec(first_fitting(data, candidates))
    except FileError as error:
        raise JobError(Reason.INVALID_DATA, f"{data} {error}") from None
    return spec.replace(data=spec.data.replace(system_prompt=result.system_prompt if system is None else system))


def read_prompt_rows(
    data: Path, spec: Spec, info: TokenizerInfo, warn: Callable[[str], None], images: ProcessedImages | None = None
) -> list[PromptRow]:
    """Raises if any row cannot be used, so that the answers always line up with the file's rows."""
    encoder = ImageEncoder(images) if images else None
    look_up = partial(encoder.look_up, str(data)) if encoder else None
    source, masker = spec.data.train[0], LossMasker(info, lambda _: None, info.context_length, encoder)
    rows, errors = list[PromptRow](), list[str]()

    def warn_about_file(text: str) -> None:
        if text != CORRECTED:
            warn(f"Warning: {data} {text}.")

    with tempfile.TemporaryDirectory() as scratch:
        try:
            row_type = spec.objective.info.row_type
            for line, value in read_rows(data, data.name, source, Path(scratch), row_type, warn=warn_about_file):
                try:
                    columns = _as_json(value)
                    example, _ = read_example(value, source.columns, spec, lambda _: None, look_up)
                    rows.append(PromptRow(columns, _tokenize(example, masker, info.context_length)))
                except RowError as error:
                    errors.append(f"\n  {data} line {line}: {error}")
        except FileError as error:
            raise JobError(Reason.INVALID_DATA, f"{data} {error}") from None
    if errors:
        listed = "".join(errors[:_MAX_LISTED_ERRORS])
        raise JobError(Reason.INVALID_DATA, f"{describe_row_count(len(errors))} cannot be used. Fix the data.{listed}")
    return rows


def _without_image_bytes(value: Json) -> Json:
    """Parquet's image files are not JSON."""
    return {key: None if isinstance(each, str) and is_image_file(each) else each for key, each in value.items()}


def _as_json(value: Any) -> Json:
    """Copies a raw row, which parsing would change in place. Dates become text, and NaN becomes null."""
    if isinstance(value, RowError):
        raise value
    row = parse_json(value) if isinstance(value, str) else value
    row = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None, object_hook=_without_image_bytes)
    return row if isinstance(row, dict) else {"messages": row}


def _tokenize(example: Example, masker: LossMasker, context_length: int | None) -> NDArray[np.uint32]:
    if isinstance(example, Document):
        ids = masker.label_document(example, truncate=True).ids[:-1]  # Without the EOS.
    else:
        assert isinstance(example, Prompt)
        (tokens,) = masker.label(example.conversation)
        ids = tokens.ids[: prompt_length(tokens.loss_mask)]  # Up to the placeholder completion.
    if context_length and len(ids) >= context_length:
        raise RowError(f"leaves no room for an answer in the model's context of {context_length} tokens; shorten it")
    return np.array(ids, np.uint32)
