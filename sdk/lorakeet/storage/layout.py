"""The file names in a run folder that readers rely on. docs/architecture.md shows the full layout."""

from pydantic import AwareDatetime

from lorakeet.api.base import Record

RUN_RECORD = "run.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
PREDICTIONS = "predictions.jsonl"
THUMBNAILS = "thumbnails.json"
SWEEP_RECORD = "sweep.json"  # In the run of a sweep's winner.
PUBLISHED = "published"  # An empty file, in a run whose result was published.
CHECKPOINT_MANIFEST = "commit.json"
UPLOADS = "uploads"  # Beside a job's run folders.
ADAPTER = "adapter"
MODEL = "model"
PREPARED = "prepared"
TOKENIZER = "tokenizer"  # Within PREPARED.


class StoredLog(Record):
    """One line of a node's log file: the log of an attempt that ended early. `work` is the child Job's name."""

    work: str
    start: AwareDatetime
    lines: list[str]


def log_name(node: int) -> str:
    return f"logs/node-{node}.jsonl"
