"""A FineTuneJob's status, which summarizes the run folder and is the operator's only persistent state."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from lorakeet.api.base import Count, Record, Uri, Word
from lorakeet.api.operator_state import OperatorState
from lorakeet.api.plan import Plan
from lorakeet.api.spec_evaluation import MAX_METRICS
from lorakeet.api.termination import Message, Termination

MAX_CHECKPOINTS = 24
MAX_HISTORY = 10
SAMPLE_CHARACTERS = 300
MAX_WARNINGS = 8


class Phase(StrEnum):
    PENDING = "Pending"
    CHECKING = "Checking"
    QUEUED = "Queued"
    RUNNING = "Running"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(Record):
    type: Word
    """The condition type: Ready, Reconciling or Stalled, as in kstatus; or Complete or Failed, as on a Job."""
    status: Literal["True", "False"]
    """Whether the condition is True or False."""
    reason: Word
    """A CamelCase reason for the condition."""
    message: Message
    """A human-readable explanation of the condition."""
    last_transition_time: AwareDatetime
    """When the condition's status last changed."""
    observed_generation: int
    """The metadata.generation that the condition was set for."""


class Pins(Record):
    model: Word
    """The base model's commit on the Hugging Face Hub, or the digest of its folder."""
    adapter: Word | None = None
    """The commit or digest of model.adapter, if the run continues training an adapter."""
    reward: Word | None = None
    """The commit or digest of the reward model."""
    reward_base: Word | None = None
    """The commit or digest of the reward model's base model, if that differs from the job's."""
    teacher: Word | None = None
    """The commit or digest of the teacher."""
    teacher_base: Word | None = None
    """The commit or digest of the teacher's base model, if that differs from the job's."""
    data: Word
    """The digest of all dataset files."""
    output: Uri
    """The output URI that contains the run folder."""


class DataCounts(Record):
    rows: Count
    """The number of training rows."""
    tokens: Count
    """The number of tokens in the training rows."""
    labelled_tokens: Count
    """The number of training tokens that the loss is computed on."""
    validation_rows: Count
    """The number of validation rows."""
    test_rows: Count | None = None
    """The number of test rows."""
    images: Count | None = None
    """The number of distinct images in the training and validation rows."""
    image_tokens: Count | None = None
    """The number of tokens in the training rows that stand for images. They are part of `tokens`."""
    skipped_rows: Count = 0
    """The number of rows skipped because of data.onInvalidRow or data.onTooLong."""
    truncated_rows: Count = 0
    """The number of rows truncated because of data.onTooLong."""
    longest: Count
    """The tokens in the longest sequence, pair, or prompt with its completion, which must be computed at once."""


class RolloutSample(Record):
    prompt: Annotated[str, Field(max_length=SAMPLE_CHARACTERS)]
    """The end of the prompt, as the chat template renders it."""
    best: Annotated[str, Field(max_length=SAMPLE_CHARACTERS)]
    """The start of the prompt's completion with the highest reward."""
    best_reward: float
    """That completion's reward."""
    worst: Annotated[str, Field(max_length=SAMPLE_CHARACTERS)]
    """The start of the prompt's completion with the lowest reward."""
    worst_reward: float
    """That completion's reward."""


class Progress(Record):
    step: Count
    """The number of completed steps."""
    total_steps: Count
    """The total number of steps in the run."""
    loss: float | None = None
    """The last step's training loss."""
    metrics: Annotated[dict[Word, float], Field(max_length=16)] | None = None
    """The last step's other training metrics, such as accuracy and margin for preference pairs, or reward."""
    sample: RolloutSample | None = None
    """From the last step that graded several completions per prompt: the prompt whose rewards differ the most."""
    tokens_per_second: float | None = None
    """The training throughput in recent steps, summed over all ranks."""
    seconds_left: Count | None = None
    """The estimated remaining time in seconds, based on recent steps."""
    time_left: Word | None = None
    """The estimated remaining time in human-readable form, such as 1h05m."""
    activity: Word | None = None
    """What the pods are doing other than training steps, such as "Generating validation completions: 120/500"."""


class Checkpoint(Record):
    step: Count
    """The step after which the checkpoint was saved."""
    uri: Uri
    """The URI of the checkpoint's folder, which PEFT can load as an adapter."""
    scores: Annotated[dict[Word, float], Field(max_length=MAX_METRICS)] | None = None
    """The checkpoint's validation scores by metric, if it was evaluated."""


class Score(Record):
    metric: Word
    """The metric's name. All metrics except loss, margin, reward and kl are fractions from 0 to 1."""
    before: float | None = None
    """The score before this run's first step."""
    after: float | None = None
    """The score of the fine-tuned model, or with training.maxSteps: 0 of the model as it is."""
    rows: Count | None = None
    """The number of rows that were scored."""
    low: float | None = None
    """The lower bound of the 95% confidence interval of `after`."""
    high: float | None = None
    """The upper bound of that interval."""
    failed: Count | None = None
    """The number of completions that the grader could not score. They are not part of the score."""


class Suspension(Record):
    fraction: float
    """The value of spec.suspendAtFraction that this was recorded for."""
    step: Count
    """The step that was evaluated."""
    scores: Annotated[dict[Word, float], Field(max_length=MAX_METRICS)]
    """The validation scores by metric. With selectBy, they are those of the best evaluation so far. A completion that
    a grader could not score counts as 0."""


class Result(Record):
    adapter_uri: Uri | None = None
    """The URI of the folder with the adapter, its tokenizer and its model card."""
    model_uri: Uri | None = None
    """The URI of the folder with the merged model, or with the full model that the freeze or full method trained."""
    report_uri: Uri | None = None
    """The URI of the run's report, a single HTML file."""
    published_uri: Uri | None = None
    """The value of output.publishUri, once the result has been copied there."""
    published_digest: Word | None = None
    """The digest of the published image, or the commit of the published Hub repository."""
    step: Count | None = None
    """The step of the checkpoint that the result was exported from."""
    digest: Word
    """The SHA-256 of the adapter's weights file, or else the model's. For several files, a hash of their digests.
    With training.maxSteps: 0, the pin of the evaluated adapter or model."""
    base_revision: Word
    """The base model's commit or digest."""


class PastRun(Record):
    run_id: Word
    """The run's ID."""
    run_uri: Uri
    """The URI of the run folder."""
    run_hash: Word
    """A hash of the spec fields that the run was started with. Restoring those values resumes the run."""
    pins: Pins
    """The model revisions, dataset digest and output URI that the run is pinned to."""
    phase: Phase
    """The run's last phase, or Suspended if an edit stopped it."""
    step: Count
    """The last step that the run reached."""
    evaluation: list[Score] = Field(default=[], max_length=MAX_METRICS)
    """The run's validation scores."""
    result: Result | None = None
    """The run's exported adapter or model."""
    end_time: AwareDatetime
    """When the run ended."""


class Cost(Record):
    spent: float
    """The cost of gpuSeconds, each attempt at the price that it started with. If an attempt has another currency, the
    earlier GPU time is priced again."""
    expected: float | None = None
    """While the job trains, spent plus the cost of its estimated remaining time."""
    currency: Word
    """The FineTuneClass's gpu.currency."""


class Status(Record):
    observed_generation: int = -1
    """The metadata.generation that this status reflects."""
    phase: Phase | None = None
    """The job's phase: Pending, Checking, Queued, Running, Suspended, Succeeded or Failed."""
    reason: Word | None = None
    """A CamelCase reason for the current phase."""
    message: Message | None = None
    """A human-readable explanation of the current phase, with the remedy if there is a problem."""
    conditions: list[Condition] = Field(default=[], max_length=8)
    """The phase as standard Kubernetes conditions, for kubectl wait and GitOps tools."""
    class_name: Annotated[str, Field(max_length=253)] | None = None
    """The FineTuneClass that the job's latest pods were built from."""
    run_id: Word | None = None
    """The run's ID: a hash of all the inputs and settings that determine what the model learns."""
    run_uri: Uri | None = None
    """The URI of the run folder, which holds the checkpoints and the result."""
    new_run: Message | None = None
    """Why the job started a new run instead of resuming an earlier one."""
    pins: Pins | None = None
    """The model revisions, dataset digest and output URI that the run keeps, even if a branch or file changes later."""
    start_time: AwareDatetime | None = None
    """When the run was first observed."""
    completion_time: AwareDatetime | None = None
    """When the run succeeded or failed."""
    attempts: Count = 0
    """The number of attempts (training Jobs) started for this run."""
    retries: Count = 0
    """The number of failures so far that count toward maxRetries."""
    last_attempt: Termination | None = None
    """Why the last attempt ended, if it ended early."""
    run_seconds: Count = 0
    """The total run time in seconds of the attempts before the current one."""
    gpu_seconds: Count = 0
    """The GPU-seconds that the job's pods have held, summed over all attempts and runs."""
    cost: Cost | None = None
    """What the job's GPUs have cost, if its FineTuneClass has a price."""
    data: DataCounts | None = None
    """The row and token counts that preflight found in the datasets."""
    warnings: list[Message] = Field(default=[], max_length=MAX_WARNINGS)
    """Possible problems that do not stop the job."""
    plan: Plan | None = None
    """The resolved speed and memory settings, such as the precision and the ZeRO stage."""
    progress: Progress | None = None
    """The current step, loss, throughput and remaining time."""
    checkpoints: list[Checkpoint] = Field(default=[], max_length=MAX_CHECKPOINTS)
    """The newest checkpoints in storage, oldest first."""
    evaluation: list[Score] = Field(default=[], max_length=MAX_METRICS)
    """The validation scores before and after fine-tuning."""
    test: Annotated[list[Score], Field(max_length=MAX_METRICS)] | None = None
    """The scores on data.test before and after fine-tuning."""
    suspension: Suspension | None = None
    """The scores at spec.suspendAtFraction, once the run has reached it."""
    result: Result | None = None
    """The exported adapter or model of a successful run."""
    history: list[PastRun] = Field(default=[], max_length=MAX_HISTORY)
    """Earlier runs that an edit to the spec has replaced, oldest first."""
    ledger: OperatorState | None = None
    """The operator's internal state. Its format may change in any release."""

    @property
    def finished(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)
