"""The run record (run.json): everything that is known about a run, and that is needed to repeat it."""

from typing import Literal

from lorakeet.api.base import Json, Record
from lorakeet.api.objectives import OBJECTIVES, ObjectiveInfo
from lorakeet.api.plan import Experts
from lorakeet.api.spec import Spec
from lorakeet.api.spec_evaluation import Split
from lorakeet.api.status import Checkpoint, DataCounts, Pins, Result
from lorakeet.protocol.check_result import HistogramBin
from lorakeet.storage.layout import MODEL
from lorakeet.storage.store import FileDigest
from lorakeet_trainer.planning.sizes import ModelProfile, Sizes
from lorakeet_trainer.runs.eval_results import EvalResult, EvalResults, grader_hash
from lorakeet_trainer.runs.run_id import hash_test_sources
from lorakeet_trainer.storage.model_download import PinnedModel

FORMAT_VERSION = 1


class ParameterCounts(Record):
    trainable: int
    total: int


class ParameterNaming(Record):
    """How an export names parameters, so that it loads in both the checkpoint's own class and the training class."""

    auto_class: str = "AutoModelForCausalLM"
    """The transformers auto class that loads the checkpoint's own class."""
    prefixes: dict[str, str] = {}  # noqa: RUF012 - pydantic copies defaults
    """Maps name prefixes in the training class to those in the checkpoint's own class. A LoRA on images trains in
    that class itself, and this maps to the text-only class."""
    aliases: dict[str, str] = {}  # noqa: RUF012
    """Maps each layer that PEFT would not load under its real name to a name under which it does."""
    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None

    def serving_name(self, name: str) -> str:
        """Translates a name in the training class to the name in the checkpoint's own class."""
        return next((new + name.removeprefix(old) for old, new in self.prefixes.items() if name.startswith(old)), name)


class TrainedTokens(Record):
    """The tokens whose embeddings are trained. An adapter stores this in a file, so that it can be trained further."""

    ids: dict[str, int] = {}  # noqa: RUF012 - pydantic copies defaults
    in_data: list[str] = []  # noqa: RUF012
    """The added tokens that are not escaped when their text appears in the data."""
    eos: str | None = None
    """The EOS token that replaces the tokenizer's."""
    size: int | None = None
    """The new number of embedding rows, if the embeddings are resized."""
    rows: list[int] = []  # noqa: RUF012
    """The embedding rows to train: those of `ids`, and every row that resizing adds."""
    starts: dict[int, list[int]] = {}  # noqa: RUF012
    """Maps a new token's id to the ids whose mean embedding initializes it."""


class RunImages(Record):
    """How a run with images uses its model."""

    sample: list[int]
    """The row that models/vision/sample.py describes."""
    unquantized: list[str]
    """The modules that `model.quantization` leaves as they are: the vision tower, its projector and the LM head."""


class PreparedTest(Record):
    """The prepared test rows. They are not part of the run id, so they can be added or replaced later."""

    sources: str
    """A hash of `data.test`."""
    digest: str
    """A hash of `sources` and of the files' content."""
    files: dict[str, str]
    """Each file's SHA-256, by URI."""
    completions: int
    calls: int


class RunRecord(Record):
    format_version: Literal[1]
    run_id: str
    semantics: int = 1
    """The `SEMANTICS` version of the trainer that prepared the run."""
    spec: Json
    """The spec fields that affect the trained weights, with every default filled in."""
    pins: Pins
    model: PinnedModel
    others: dict[str, PinnedModel]
    """The other pinned models, if any: an initial adapter, a reward model or a teacher, and that model's base."""
    data_files: dict[str, str]
    """Each data file's SHA-256, by URI, and a digest of its images."""
    libraries: dict[str, str]
    data: DataCounts
    lengths: list[HistogramBin] = []  # noqa: RUF012 - pydantic copies defaults
    warnings: list[str]
    parameters: ParameterCounts
    footprint: ModelProfile
    naming: ParameterNaming = ParameterNaming()
    trained_tokens: TrainedTokens = TrainedTokens()
    images: RunImages | None = None
    provable: bool = True
    """Whether the export can be verified. False for a reward model that no transformers class loads."""
    experts: Experts | None = None
    balances_routers: bool = False
    longest_row: int
    """The token count of the longest row, summed over its sequences."""
    shared_prefix: int
    total_steps: int
    stop_ids: list[int]
    added_tokens: dict[str, int] = {}  # noqa: RUF012
    """The tokenizer's added tokens that are trained on as labels."""
    closing_ids: list[int]
    """The tokens that are appended to a completion before a reward model scores it."""
    validation_answers: int
    validation_calls: int
    """How many validation completions are tool calls that can be parsed."""
    prepared: dict[str, FileDigest]
    keeps_columns: bool = False
    """Whether the prepared rows have their other columns, which some graders read."""
    checked_graders: list[str] = []  # noqa: RUF012
    """The hashes of the graders that preflight has tried on the data."""
    test: PreparedTest | None = None
    eval_warnings: list[str] = []  # noqa: RUF012
    """Warnings about the test rows and the graders. Unlike `warnings`, they change with the evaluation settings."""
    # The remaining fields are written at export, with URIs relative to the run folder.
    checkpoints: list[Checkpoint] | None = None
    measurements: EvalResults | None = None
    evaluation: Json | None = None
    """The spec's `evaluation`, as written, which `measurements` and the report follow."""
    chosen_step: int | None = None
    last_step: int | None = None
    final_loss: float | None = None
    adapter_files: dict[str, FileDigest] | None = None
    model_files: dict[str, FileDigest] | None = None
    model_dtype: str | None = None
    """The output.dtype with which the merged or full model was exported."""
    gpu_seconds: int | None = None
    """The GPU time of all the run's attempts, from the start of the trainer to the export. None on CPUs."""
    result: Result | None = None
    result_warnings: list[str] | None = None

    @property
    def model_directory(self) -> str:
        return (self.result and self.result.model_uri) or MODEL

    @property
    def objective(self) -> ObjectiveInfo:
        return OBJECTIVES[self.spec["objective"]["type"]]

    def is_prepared_for(self, spec: Spec) -> bool:
        """Whether the prepared files have what the spec's evaluation needs. An edit can add test rows or graders."""
        has_test = not spec.data.test or (self.test and self.test.sources == hash_test_sources(spec))
        checked = self.checked_graders == [*map(grader_hash, spec.effective_evaluation.graders or [])]
        return bool(has_test and checked and (self.keeps_columns or not spec.effective_evaluation.reads_columns))

    def splits(self, spec: Spec) -> list[Split]:
        """The splits that are evaluated."""
        present: dict[Split, object] = {"validation": self.data.validation_rows, "test": spec.data.test}
        return [split for split, has_rows in present.items() if has_rows]

    def is_incomplete(self, result: EvalResult, spec: Spec) -> bool:
        """Whether `result` lacks a score that the spec asks for, or has one for other test rows."""
        other_rows = spec.data.test and result.split("test").data_digest != (self.test.digest if self.test else "")
        return bool(other_rows) or any(
            result.split(each).is_incomplete(spec.effective_evaluation) for each in self.splits(spec)
        )

    def lacks_scores(self, results: EvalResults, spec: Spec) -> bool:
        needed = [results.after] if spec.evaluates_only else [results.before, results.after]
        return any(self.is_incomplete(each, spec) for each in needed)

    def sizes(self, spec: Spec) -> Sizes:
        return Sizes(
            model=self.footprint,
            longest=self.data.longest,
            longest_row=self.longest_row,
            shared_prefix=self.shared_prefix,
            generates=bool(
                spec.objective.rollouts
                or ((self.validation_answers or self.test) and spec.objective.info.head != "reward")
            ),
        )
