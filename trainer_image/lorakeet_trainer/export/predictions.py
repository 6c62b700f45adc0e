"""Builds predictions.jsonl: every scored completion, before and after fine-tuning."""

from collections.abc import Iterator
from functools import cache
from itertools import zip_longest
from typing import Annotated

from pydantic import Field, PlainSerializer

from lorakeet.api.base import Record
from lorakeet.api.spec_evaluation import Split
from lorakeet.storage.layout import PREDICTIONS
from lorakeet.storage.store import Store
from lorakeet_trainer.export.gates import SPLITS
from lorakeet_trainer.export.thumbnails import Thumbnail, read_thumbnails
from lorakeet_trainer.runs.eval_results import EvalResults
from lorakeet_trainer.runs.eval_rows import read_eval_rows


class Prediction(Record):
    split: Split
    row: int
    prompt: str
    images: list[Annotated[Thumbnail, PlainSerializer(lambda each: each.name)]] = Field(default=[])
    reference: str
    before: str | None
    """None if the job only evaluates."""
    after: str
    scores: dict[str, float]
    """The scores of `after`, by metric."""
    scores_before: dict[str, float] = Field(default={})
    errors: dict[str, str] = Field(default={})
    """Why a grader could not score `after`, by its name."""
    cut_off: bool = False


def load_predictions(folder: Store, results: EvalResults) -> Iterator[Prediction]:
    thumbnails = cache(lambda: read_thumbnails(folder))
    for split in SPLITS:
        before, after = (
            read_eval_rows(folder, each.split(split).rows_file) for each in (results.before, results.after)
        )
        for new, old in zip_longest(after.completions if after else [], before.completions if before else []):
            if new:
                yield Prediction(
                    split=split,
                    row=new.row,
                    prompt=new.prompt,
                    images=[thumbnails().get(each) or Thumbnail(name=each) for each in new.images],
                    reference=new.reference,
                    before=old and old.text,
                    after=new.text,
                    scores=new.scores,
                    scores_before=old.scores if old else {},
                    errors=new.errors,
                    cut_off=not new.stopped,
                )


def write_predictions(folder: Store, results: EvalResults) -> None:
    if lines := [each.model_dump_json(exclude_defaults=True) for each in load_predictions(folder, results)]:
        folder.write(PREDICTIONS, "\n".join([*lines, ""]).encode())
