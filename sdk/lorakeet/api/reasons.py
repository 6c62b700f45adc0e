"""Why a job is where it is. docs/failures.md gives each reason's remedy."""

from enum import Enum, StrEnum, auto
from typing import Self


class Kind(Enum):
    PROGRESS = auto()  # Nothing is wrong.
    WAIT = auto()  # Something is missing, and the job goes on when it appears.
    MISTAKE = auto()  # Trying again would end the same way.
    DISRUPTION = auto()  # No fault of the job's.
    FAULT = auto()  # It may not happen again.


class Reason(StrEnum):
    kind: Kind

    def __new__(cls, value: str, kind: Kind = Kind.FAULT) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.kind = kind
        return member

    CHECKING = "Checking", Kind.PROGRESS
    CHECKED = "Checked", Kind.PROGRESS
    STARTING = "Starting", Kind.PROGRESS
    TRAINING = "Training", Kind.PROGRESS
    QUEUED = "Queued", Kind.PROGRESS
    STOPPING = "Stopping", Kind.PROGRESS
    SUSPENDED = "Suspended", Kind.PROGRESS
    EDITED = "Edited", Kind.PROGRESS
    WAITING_FOR_SOURCE = "WaitingForSource", Kind.PROGRESS
    SUCCEEDED = "Succeeded", Kind.PROGRESS

    CLASS_NOT_FOUND = "ClassNotFound", Kind.WAIT
    CLAIM_NOT_FOUND = "ClaimNotFound", Kind.WAIT
    SECRET_NOT_FOUND = "SecretNotFound", Kind.WAIT
    CONFIG_MAP_NOT_FOUND = "ConfigMapNotFound", Kind.WAIT
    SOURCE_NOT_FOUND = "SourceNotFound", Kind.WAIT
    SOURCE_FAILED = "SourceFailed", Kind.WAIT
    CIRCULAR_SOURCE = "CircularSource", Kind.WAIT
    NOT_ALLOWED = "NotAllowed", Kind.WAIT
    NO_OUTPUT = "NoOutput", Kind.WAIT
    IMAGE_NOT_FOUND = "ImageNotFound", Kind.WAIT
    UNSCHEDULABLE = "Unschedulable", Kind.WAIT
    QUOTA_EXCEEDED = "QuotaExceeded", Kind.WAIT
    POD_REFUSED = "PodRefused", Kind.WAIT
    POD_NOT_STARTED = "PodNotStarted", Kind.WAIT
    GROUP_INCOMPLETE = "GroupIncomplete", Kind.WAIT

    INVALID_SPEC = "InvalidSpec", Kind.MISTAKE
    INVALID_DATA = "InvalidData", Kind.MISTAKE
    ROW_TOO_LONG = "RowTooLong", Kind.MISTAKE
    INVALID_TEMPLATE = "InvalidTemplate", Kind.MISTAKE
    NOT_FOUND = "NotFound", Kind.MISTAKE
    ACCESS_DENIED = "AccessDenied", Kind.MISTAKE
    GATED_MODEL = "GatedModel", Kind.MISTAKE
    INVALID_MODEL = "InvalidModel", Kind.MISTAKE
    INPUT_CHANGED = "InputChanged", Kind.MISTAKE
    CLAIM_NOT_SHAREABLE = "ClaimNotShareable", Kind.MISTAKE
    GPU_NOT_FOUND = "GpuNotFound", Kind.MISTAKE
    DOES_NOT_FIT = "DoesNotFit", Kind.MISTAKE
    DISK_FULL = "DiskFull", Kind.MISTAKE
    DIVERGED = "Diverged", Kind.MISTAKE
    EXPORT_MISMATCH = "ExportMismatch", Kind.MISTAKE
    GATE_FAILED = "GateFailed", Kind.MISTAKE
    ALREADY_PUBLISHED = "AlreadyPublished", Kind.MISTAKE
    DEADLINE_EXCEEDED = "DeadlineExceeded", Kind.MISTAKE
    OUT_OF_MEMORY = "OutOfMemory", Kind.MISTAKE  # Once no smaller plan is left to try.

    STOPPED = "Stopped", Kind.DISRUPTION
    EVICTED = "Evicted", Kind.DISRUPTION
    NODE_LOST = "NodeLost", Kind.DISRUPTION

    STORAGE_UNAVAILABLE = "StorageUnavailable", Kind.FAULT
    HUNG = "Hung", Kind.FAULT
    PEER_LOST = "PeerLost", Kind.FAULT
    CRASHED = "Crashed", Kind.FAULT


class JobError(Exception):
    """A failure that the user can mend. Its message names the cause and the remedy.

    Any other exception is our bug, and keeps its traceback.
    """

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


def exit_code(reason: Reason) -> int:
    """Of a trainer process, and of the CLI. Stopping is not success: the work is not done."""
    return {Kind.PROGRESS: 0, Kind.FAULT: 1, Kind.MISTAKE: 2, Kind.WAIT: 2, Kind.DISRUPTION: 143}[reason.kind]
