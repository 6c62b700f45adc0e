"""What `lorakeet check`, `init` and `submit` exchange with the trainer, besides the status."""

from lorakeet.api.base import Record
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Source
from lorakeet.api.spec_objective import ObjectiveType


class HistogramBin(Record):
    low: int
    high: int
    rows: int


class Span(Record):
    text: str
    trained: bool


class CheckResult(Record):
    histogram: list[HistogramBin]
    """The histogram of the training rows' lengths in tokens."""
    rows: list[list[list[Span]]]
    """The first training rows as the model sees them, indexed by `[row][sequence][span]`."""
    notes: list[str] = []  # noqa: RUF012 - pydantic copies defaults
    """For each row, how the objective uses it, if the trained tokens alone do not show that."""


class Classes(Record):
    count: int
    """The number of distinct completions."""
    rows: int
    """The number of distinct rows."""


class DetectedFormat(Record):
    """The objective and columns that `lorakeet init` detects in a dataset file."""

    objective: ObjectiveType
    columns: dict[str, str]
    """The value for the dataset's `columns` field. It is empty if the file uses standard column names."""
    images: bool = False
    """Whether one of the first rows has an image."""
    classes: Classes | None = None
    """Set if the completions are class labels."""


class PathsRequest(Record):
    """Asks which image files the local `files` of one of a spec's sources name."""

    spec: Spec
    source: Source
    files: list[str]
