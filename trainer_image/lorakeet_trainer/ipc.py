"""Messages between the launcher and its child processes (ranks, export and trackers), one line of JSON each."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from lorakeet.api.base import Record
from lorakeet.api.plan import Plan
from lorakeet.api.spec import Spec, Tracker
from lorakeet.api.spec_evaluation import Split
from lorakeet.api.status import RolloutSample
from lorakeet.api.termination import Termination
from lorakeet_trainer.planning.sizes import Sizes
from lorakeet_trainer.runs.eval_results import EvalResult, EvalResults
from lorakeet_trainer.runs.record import ParameterNaming, RunImages, TrainedTokens
from lorakeet_trainer.storage.grader_access import GraderAccess


class Resume(Record):
    """The checkpoint to resume from."""

    step: int
    folder: Path
    evaluated: bool
    needs_baseline: bool
    """Whether the spec asks for scores that were not computed before the first step."""
    evaluate_only: bool
    """Whether training has finished and this checkpoint is its result, so that only evaluation remains."""
    best: tuple[int, float] | None = None
    """The best step so far by `selectBy`, and its score."""


class WorkerConfig(Record):
    """Sent to each rank once its files are on the local disk."""

    spec: Spec
    plan: Plan
    sizes: Sizes | None = None
    """If set, the ranks refit the plan to the GPU memory that is actually free."""
    gpu_bytes: int | None = None
    base_name: str
    base_revision: str | None = None
    model: Path
    extra_models: dict[str, Path] = Field(default={})
    """The folders of the spec's other `models`."""
    reference: Path | None = None
    """The folder of reference logprobs that earlier attempts cached. It is set only on the first node."""
    stop_ids: list[int]
    added_tokens: dict[str, int] = Field(default={})
    naming: ParameterNaming = ParameterNaming()
    trained_tokens: TrainedTokens = TrainedTokens()
    images: RunImages | None = None
    features: Path | None = None
    """The folder of image features that earlier attempts cached."""
    balances_routers: bool = False
    closing_ids: list[int] = Field(default=[])
    tokens: Path
    staging: Path
    """The folder where ranks write checkpoints for the launcher to upload."""
    resume: Resume | None = None
    baseline_keys: dict[Split, str] = Field(default={})
    """For each split that is evaluated, a hash of what the untrained model's results depend on."""
    test_digest: str | None = None
    baselines: dict[Split, Path] = Field(default={})
    """Files of the untrained model's `EvalRows`, from this run or an earlier one. Only the first node has them."""
    grader_access: GraderAccess = GraderAccess()

    @property
    def folders(self) -> dict[str, Path]:
        """The folder of each of the spec's models."""
        return {"model": self.model} | self.extra_models


class ExportConfig(Record):
    """Sent to the export process, which builds and verifies the result."""

    spec: Spec
    plan: Plan
    model: Path
    naming: ParameterNaming = ParameterNaming()
    trained_tokens: TrainedTokens = TrainedTokens()
    images: RunImages | None = None
    tokens: Path | None = None
    """The prepared files, which have the images and the processor to export."""
    eval_results: EvalResults = EvalResults()
    checkpoint: Path
    full_model: bool = True
    """Whether to write a full model to `target`."""
    target: Path
    failure: Path
    """The file to which the process writes its error, if it fails."""

    @property
    def dtype(self) -> str | None:
        """The dtype of the full model. None means a LoRA merge in the base model's own 16-bit dtype."""
        trained = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[self.plan.precision]
        return self.spec.output.dtype or (None if self.spec.method.type == "lora" else trained)


class TrackerRun(Record):
    """The first line sent to a tracker process. Lines of metrics.jsonl follow, and finally the attempt's outcome."""

    tracker: Tracker
    key: str
    """Identifies the run in the tracker. It is the same in every attempt."""
    name: str
    settings: dict[str, str]


class Heartbeat(Record):
    event: Literal["alive"] = "alive"
    rank: int
    training: bool


class Started(Record):
    event: Literal["started"] = "started"
    plan: Plan
    """The final plan, including the choices that could only be made on the device."""
    warnings: list[str]


class Warned(Record):
    event: Literal["warned"] = "warned"
    message: str


class Activity(Record):
    """Says what the ranks are doing between training steps, and how far they have come."""

    event: Literal["activity"] = "activity"
    text: str


class Evaluated(Record):
    event: Literal["measured"] = "measured"
    step: int
    result: EvalResult
    selectable: bool = True


class Stepped(Record):
    """The metrics of one training step. Without `event`, this is a line of metrics.jsonl."""

    event: Literal["stepped"] = Field(default="stepped")
    step: int
    loss: float
    seconds: float
    learning_rate: float
    grad_norm: float
    tokens: int
    labelled_tokens: int
    computed_tokens: int
    """The tokens that the model ran on. This is less than `tokens`, since shared prefixes are computed once."""
    metrics: dict[str, float] = Field(default={})
    """The objective's extra metrics. In metrics.jsonl they are top-level keys."""
    sample: RolloutSample | None = None


class Computed(Record):
    """Announces a cache file to upload to the run folder, so that later attempts need not recompute it."""

    event: Literal["computed"] = "computed"
    file: Path
    name: str
    optional: bool = False
    """Whether checkpoints go first, and the attempt may end without it."""


class Saved(Record):
    event: Literal["saved"] = "saved"
    step: int
    last: bool
    folder: Path
    writer: str | None = None
    """For a sharded checkpoint, which every rank announces: an id of the writing ranks, the same on all nodes."""


class Failed(Record):
    event: Literal["failed"] = "failed"
    rank: int
    termination: Termination


RankEvent = Heartbeat | Started | Warned | Activity | Evaluated | Stepped | Computed | Saved | Failed
rank_events: TypeAdapter[RankEvent] = TypeAdapter(Annotated[RankEvent, Field(discriminator="event")])
