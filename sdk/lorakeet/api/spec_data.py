"""`spec.data`: the training, validation and test datasets."""

from typing import Annotated, Literal

from pydantic import Field

from lorakeet.api.base import Json, Name, NewAttempt, NewExport, NewRun, ObjectName, Rule, Strict
from lorakeet.api.uris import DataUri


class Columns(Strict):
    prompt: NewRun[Name | None] = None
    """The column with the user's message."""
    input: NewRun[Name | None] = None
    """A column that is appended to the prompt after a blank line, like input in the Alpaca format."""
    completion: NewRun[Name | None] = None
    """The column with the completion to train on."""
    chosen: NewRun[Name | None] = None
    """The column with the preferred completion, or the preferred conversation, of a preference pair."""
    rejected: NewRun[Name | None] = None
    """The column with the rejected completion, or the rejected conversation, of a preference pair."""
    label: NewRun[Name | None] = None
    """The column that marks an unpaired completion as good (true) or bad (false)."""
    system: NewRun[Name | None] = None
    """The column with a system prompt."""
    history: NewRun[Name | None] = None
    """The column with earlier turns, as [prompt, completion] pairs."""
    messages: NewRun[Name | None] = None
    """The column with a whole conversation, as a list of messages."""
    tools: NewRun[Name | None] = None
    """The column with the tools that the model may call."""
    text: NewRun[Name | None] = None
    """The column with plain text. Every token of it is trained on."""
    image: NewRun[Name | None] = None
    """The column with an image or a list of images: paths relative to the data file, URIs, data URLs or bytes."""

    rules = (
        Rule(
            "!has(self.messages)"
            " || !(has(self.prompt) || has(self.completion) || has(self.input) || has(self.history))",
            lambda c: not (c.messages and (c.prompt or c.completion or c.input or c.history)),
            "give either messages, or prompt and completion",
        ),
        Rule(
            "!has(self.text) || !(has(self.prompt) || has(self.completion) || has(self.input) || has(self.history)"
            " || has(self.messages) || has(self.system) || has(self.tools) || has(self.chosen) || has(self.rejected)"
            " || has(self.label) || has(self.image))",
            lambda columns: not columns.text or len(columns.to_json()) == 1,
            "text cannot be used with any other column",
        ),
    )


class Source(Strict):
    uri: NewRun[DataUri]
    """The dataset's URI: a file, folder or glob in a bucket (s3://, gs:// or az://), a PVC (pvc://) or a ConfigMap
    (configmap://name/key); a Hugging Face dataset (hf://org/name) or files in it; or a file at https://host/path."""
    subset: NewRun[Name | None] = None
    """The subset of a Hugging Face Hub dataset, or the sheet of a spreadsheet."""
    split: NewRun[Name | None] = None
    """The split of a Hugging Face Hub dataset. Defaults to train; in data.validation, to validation or else test;
    in data.test, to test."""
    revision: NewRun[Name | None] = None
    """The branch, tag or commit of a Hugging Face Hub dataset. Defaults to main."""
    columns: NewRun[Columns] = Columns()
    """The dataset's column names. Needed only if they are not standard names, which are detected."""
    encoding: NewRun[Name | None] = None
    """The encoding of a text file with no byte-order mark, such as cp1250. Defaults to automatic detection."""
    max_rows: NewRun[int | None] = Field(default=None, ge=1)
    """Read only this many rows from the start of the dataset. Defaults to all rows."""
    repeat: NewRun[int] = Field(default=1, ge=1, le=1000)
    """How many times each row of this dataset is trained on per epoch."""
    credentials_secret: NewAttempt[ObjectName | None] = None
    """The Secret with credentials for the dataset's URI. Defaults to spec.credentialsSecret."""

    rules = (
        Rule(
            "!(has(self.split) || has(self.revision)) || self.uri.startsWith('hf://')",
            lambda source: not (source.split or source.revision) or source.uri.startswith("hf://"),
            "split and revision are only for a dataset on the Hub; remove them",
        ),
        Rule(
            "!has(self.credentialsSecret) || !self.uri.startsWith('https://')",
            lambda source: not (source.credentials_secret and source.uri.startswith("https://")),
            "no credentials are sent to an https:// address; use a signed URL",
        ),
    )


class Data(Strict):
    train: NewRun[list[Source]] = Field(default=[], min_length=1, max_length=32)
    """The training datasets. Required unless training.maxSteps is 0."""
    validation: NewRun[Annotated[list[Source], Field(min_length=1, max_length=32)] | None] = None
    """The validation datasets. Defaults to rows held out from the training data: see validationFraction."""
    test: NewExport[Annotated[list[Source], Field(min_length=1, max_length=32)] | None] = None
    """The test datasets. They are scored before and after training, and never used to choose a checkpoint."""
    validation_fraction: NewRun[float | None] = Field(default=None, ge=0, le=0.5)
    """The fraction of training rows to hold out for validation, chosen by a hash of their content. 0 disables
    validation. Defaults to 5%, up to 500 rows."""
    system_prompt: NewRun[Annotated[str, Field(min_length=1, max_length=100_000)] | None] = None
    """A system prompt for every conversation that has none of its own."""
    train_on: NewRun[Literal["allAnswers", "lastAnswer"]] = "allAnswers"
    """Which assistant turns of a conversation the loss is computed on: all of them, or only the last."""
    train_on_prompts: NewRun[bool] = False
    """Compute the training loss on the prompts too. The validation loss stays on the completions. Only for sft."""
    max_length: NewRun[int | None] = Field(default=None, ge=2, le=1 << 24)
    """The maximum number of tokens in a row. Defaults to what the data needs, up to the model's context length."""
    max_image_pixels: NewRun[int | None] = Field(default=None, ge=1024, le=1 << 26)
    """The most pixels that the model sees of one image, summed over its tiles. Larger images are scaled down, also by
    the exported processor. Defaults to the limit of the model's own processor."""
    on_too_long: NewRun[Literal["fail", "skip", "truncate"]] = "fail"
    """What to do with a conversation longer than maxLength. Plain text is always split, so none of it is lost."""
    on_invalid_row: NewRun[Literal["fail", "skip"]] = "fail"
    """What to do with an invalid row: fail the job, or skip the row."""

    rules = (
        Rule(
            "!(has(self.validation) && has(self.validationFraction))",
            lambda data: data.validation is None or data.validation_fraction is None,
            "give either validation or validationFraction",
        ),
        Rule(
            "!has(self.validation) || self.validation.all(each, !has(each.repeat) || each.repeat == 1)",
            lambda data: all(each.repeat == 1 for each in data.validation or []),
            "repeat is only for training rows; remove it under validation",
        ),
        Rule(
            "!has(self.test) || self.test.all(each, !has(each.repeat) || each.repeat == 1)",
            lambda data: all(each.repeat == 1 for each in data.test or []),
            "repeat is only for training rows; remove it under test",
        ),
    )

    def extra_run_values(self) -> Json:
        """With no other rows, the test rows are what identifies the run."""
        only_test = [] if self.train or self.validation else self.test or []
        return {"test": [each.replace(credentials_secret=None).as_written() for each in only_test]} if only_test else {}
