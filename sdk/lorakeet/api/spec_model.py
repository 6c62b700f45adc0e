"""`spec.model` and `spec.method`: the base model, and which of its weights are trained."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from lorakeet.api.base import Json, Name, NewAttempt, NewRun, ObjectName, Rule, Strict
from lorakeet.api.uris import DataUri, ModelUri, parse_uri

Names = Annotated[list[Name], Field(min_length=1, max_length=64)]

_URI_OR_FROM_JOB = Rule(
    "has(self.uri) != has(self.fromJob)",
    lambda model: (model.uri is None) != (model.from_job is None),
    "give either uri or fromJob",
)
_REVISION_ON_HUB = Rule(
    "!has(self.revision) || (has(self.uri) && (self.uri.startsWith('hf://') || !self.uri.contains('://')))",
    lambda model: model.revision is None or (model.uri and parse_uri(model.uri).scheme in ("hf", "")),
    "revision is only for the Hub; remove it",
)


class ChatTemplate(Strict):
    name: NewRun[Literal["chatml"] | None] = None
    """A built-in chat template. chatml renders tools, calls and reasoning; the model learns any tokens it lacks."""
    uri: NewRun[DataUri | None] = None
    """The URI of a Jinja chat template file. It accepts the same schemes as a dataset URI."""
    inline: NewRun[Annotated[str, Field(min_length=1, max_length=100_000)] | None] = None
    """The Jinja source of the chat template."""
    kwargs: NewRun[Json | None] = None
    """Variables passed to the chat template, such as enable_thinking. They become the exported template's defaults.
    Limited to 100,000 characters as JSON."""
    credentials_secret: NewAttempt[ObjectName | None] = None
    """The Secret with credentials for the template's URI. Defaults to spec.credentialsSecret."""

    rules = (
        Rule(
            "!(has(self.uri) && has(self.inline))",
            lambda template: not (template.uri and template.inline),
            "give either uri or inline",
        ),
        Rule(
            "!(has(self.name) && (has(self.uri) || has(self.inline)))",
            lambda template: not (template.name and (template.uri or template.inline)),
            "name cannot be used with uri or inline; remove one",
        ),
    )


class Stored(Strict):
    uri: NewRun[ModelUri | None] = None
    from_job: NewRun[ObjectName | None] = None
    revision: NewRun[Name | None] = None
    """The branch, tag or commit on the Hugging Face Hub. Defaults to main."""
    credentials_secret: NewAttempt[ObjectName | None] = None
    """The Secret with credentials for this URI. Defaults to spec.credentialsSecret."""

    rules: ClassVar[tuple[Rule, ...]] = (_URI_OR_FROM_JOB, _REVISION_ON_HUB)


class Adapter(Stored):
    uri: NewRun[ModelUri | None] = None
    """The URI of a PEFT LoRA adapter. It accepts the same schemes as model.uri."""
    from_job: NewRun[ObjectName | None] = None
    """An upstream FineTuneJob in this namespace whose adapter to use. This job waits for it, and starts a new run
    whenever it has a new result."""


class Model(Strict):
    uri: NewRun[ModelUri | None] = None
    """The base model's URI: a Hugging Face Hub repository (hf://org/name or org/name), or a folder in a bucket
    (s3://, gs:// or az://) or on a PVC (pvc://name/path)."""
    from_job: NewRun[ObjectName | None] = None
    """An upstream FineTuneJob in this namespace whose merged or full model to use as the base model. This job waits for
    it, and starts a new run whenever it has a new result."""
    revision: NewRun[Name | None] = None
    """The branch, tag or commit on the Hugging Face Hub, pinned to a commit when the run starts. Defaults to main."""
    quantization: NewRun[Literal["none", "nf4", "int8"]] = "none"
    """Quantize the base model to 4 bits (nf4) or 8 bits (int8) with bitsandbytes, as in QLoRA."""
    adapter: NewRun[Adapter | None] = None
    """An existing LoRA adapter to continue training. Defaults to a new adapter."""
    chat_template: NewRun[ChatTemplate] = ChatTemplate()
    """The chat template that renders conversations. Defaults to the adapter's, the model's, or else a plain one."""
    add_tokens: NewRun[Annotated[list[Name], Field(min_length=1, max_length=1024)] | None] = None
    """Tokens to train, either new or already in the tokenizer. Their text in the dataset is tokenized as these tokens,
    and their rows in the embeddings and the LM head are trained."""
    trust_remote_code: NewRun[bool] = False
    """Run the Python code that comes with the model. On a cluster, the FineTuneClass needs limits.allowRemoteCode."""
    credentials_secret: NewAttempt[ObjectName | None] = None
    """The Secret with credentials for the model's URI. Defaults to spec.credentialsSecret."""

    rules = (
        _URI_OR_FROM_JOB,
        _REVISION_ON_HUB,
        Rule(
            "!(has(self.adapter) && has(self.addTokens))",
            lambda model: not (model.adapter and model.add_tokens),
            "an existing adapter keeps its own tokens; remove addTokens",
        ),
    )


class Lora(Strict):
    rank: NewRun[int] = Field(default=16, ge=1, le=1024)
    """The rank of the LoRA matrices."""
    alpha: NewRun[int | None] = Field(default=None, ge=1, le=65536)
    """LoRA's scaling factor: the update is multiplied by alpha / rank. Defaults to twice the rank."""
    dropout: NewRun[float] = Field(default=0.0, ge=0, lt=1)
    """The dropout probability on the adapter's input. Above 0, the result depends on the number of ranks."""
    target_modules: NewRun[Names | None] = None
    """The linear layers to adapt, by name suffix. Defaults to all those in the language model except the LM head."""
    target_parameters: NewRun[Names | None] = None
    """Parameters to adapt outside linear layers, such as MoE experts: [experts.gate_up_proj, experts.down_proj]."""
    modules_to_save: NewRun[Names | None] = None
    """Modules to train in full and save with the adapter, such as lm_head or embed_tokens."""
    init: NewRun[Literal["default", "pissa"]] = "default"
    """How the adapter is initialized. pissa (PiSSA) starts from the base weights' principal singular vectors, and is
    exported as a plain LoRA of twice the rank."""
    rslora: NewRun[bool] = False
    """Use rank-stabilized LoRA, which scales the update by alpha / sqrt(rank)."""
    dora: NewRun[bool] = False
    """Use DoRA, which also trains the magnitude of each weight row."""

    rules = (
        Rule(
            "!(has(self.dora) && self.dora && has(self.init) && self.init == 'pissa')",
            lambda lora: not (lora.dora and lora.init == "pissa"),
            "dora with init: pissa cannot be exported for the unmodified base model; remove one",
        ),
        Rule(
            "!has(self.targetParameters) || !((has(self.dora) && self.dora)"
            " || (has(self.init) && self.init == 'pissa') || (has(self.dropout) && self.dropout > 0.0))",
            lambda lora: not (lora.target_parameters and (lora.dora or lora.init == "pissa" or lora.dropout)),
            "targetParameters cannot be used with dora, pissa or dropout; remove those",
        ),
    )


class Freeze(Strict):
    last_layers: NewRun[int] = Field(default=2, ge=1, le=1024)
    """The number of final layers to train. The layers before them are frozen."""


class Method(Strict):
    type: NewRun[Literal["lora", "freeze", "full"]] = "lora"
    """lora trains a low-rank adapter, freeze trains only the last layers, and full trains the whole language model."""
    lora: NewRun[Lora] = Lora()
    """The adapter's settings, for type: lora."""
    freeze: NewRun[Freeze] = Freeze()
    """The layers to train, for type: freeze."""
    train_vision_tower: NewRun[bool] = False
    """Also train the vision tower and its projector, by the same method. Every step then encodes its images again.
    Only for type: lora or full, on rows with images."""

    rules = (
        Rule(
            "!has(self.lora) || !has(self.type) || self.type == 'lora'",
            lambda method: "lora" not in method.model_fields_set or method.type == "lora",
            "lora is only for type: lora; remove it",
        ),
        Rule(
            "!has(self.freeze) || (has(self.type) && self.type == 'freeze')",
            lambda method: "freeze" not in method.model_fields_set or method.type == "freeze",
            "freeze is only for type: freeze; set that, or remove it",
        ),
        Rule(
            "!(has(self.trainVisionTower) && self.trainVisionTower && has(self.type) && self.type == 'freeze')",
            lambda method: not (method.train_vision_tower and method.type == "freeze"),
            "trainVisionTower is only for type: lora or full; remove it",
        ),
    )
