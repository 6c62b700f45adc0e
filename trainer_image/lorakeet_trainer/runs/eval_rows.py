"""One model's results on each row of one split. They are stored in the run folder, beside the summary in run.json."""

import gzip
import hashlib
import zlib
from contextlib import suppress

from pydantic import Field

from lorakeet.api.base import Json, Record
from lorakeet.storage.store import Store
from lorakeet_trainer.runs.eval_results import Sample

EVALUATIONS = "evaluations"


class Completion(Record):
    """A greedy completion of one assistant turn, and its scores."""

    row: int
    """The position in the split. A conversation has one completion per assistant turn."""
    prompt: str
    reference: str
    text: str
    stopped: bool
    """False if generation was cut off at the token limit."""
    images: list[str] = Field(default=[])
    """The digests of the prompt's images."""
    columns: Json = Field(default={})
    """The row's other columns. They are filled in for a grader that reads them, and are not stored."""
    scores: dict[str, float] = Field(default={})
    """By metric. A metric is absent if it does not apply to this completion, or if its grader failed."""
    errors: dict[str, str] = Field(default={})
    """Why a grader failed, by its name."""


class BaseSample(Record):
    """A completion sampled from the base model, for estimating KL."""

    ids: list[int]
    logprob: float


class RowValues(Record):
    """A metric's sum and count in each row. The score is sum(sums) / sum(counts)."""

    sums: list[float]
    counts: list[float]


class EvalRows(Record):
    values: dict[str, RowValues] = Field(default={})
    """The metrics that need the model, such as the loss."""
    completions: list[Completion] = Field(default=[])
    graders: dict[str, str] = Field(default={})
    """A hash of the settings of each grader that has scored the completions."""
    samples: list[Sample] = Field(default=[])
    labels: list[str] = Field(default=[])
    """The distinct completions in the training rows, if there are few enough to be class labels."""
    base_samples: list[BaseSample] = Field(default=[])

    def pack(self) -> tuple[str, bytes]:
        """Returns a file name and content. The name is a digest, so two pods cannot overwrite each other's file."""
        content = gzip.compress(self.model_dump_json(exclude_defaults=True).encode(), 3, mtime=0)
        return f"{EVALUATIONS}/{hashlib.sha256(content).hexdigest()[:16]}.json.gz", content


def baseline_name(key: str) -> str:
    """The file of the untrained model's rows is named by its inputs, so that other attempts and runs can find it."""
    return f"{EVALUATIONS}/base-{key}.json.gz"


def is_baseline_name(name: str) -> bool:
    return name.startswith(f"{EVALUATIONS}/base-")


def unpack_rows(content: bytes) -> EvalRows:
    return EvalRows.model_validate_json(gzip.decompress(content))


def read_eval_rows(folder: Store, name: str | None) -> EvalRows | None:
    """Returns None if the file is missing or damaged."""
    if name and name.startswith(f"{EVALUATIONS}/") and ".." not in name and (content := folder.read(name)):
        with suppress(ValueError, OSError, EOFError, zlib.error):
            return unpack_rows(content)
    return None
