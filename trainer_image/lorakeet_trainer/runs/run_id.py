"""Computes the run id, a content hash: the same inputs and the same settings give the same id anywhere."""

from typing import Any

from lorakeet.api.base import Json, Tier
from lorakeet.api.spec import Output, Spec
from lorakeet.api.spec_hash import fingerprint, values_in_tier
from lorakeet.api.uris import without_query
from lorakeet_trainer.data.sources.fetch import FetchedData

_ANY_URI = "\0"

SEMANTICS = 2
"""Increment this when a fix changes training results. A run id includes the last version that changed that run.

Version 2 fixed: completions under templates that add reasoning, render tool calls first or have no end-of-turn token;
adapters for checkpoints with a vision tower; untargeted experts that were adapted, and shared experts that were
skipped; an EOS token that generation did not stop on; LongRoPE and Llama 4's scaling by position; the gradient of
models that run their layers several times; routers trained without a load-balancing loss; turns marked as untrained,
Bedrock content parts, class labels and KTO's undesirable completions; PPO updates on empty mini-batches.
"""


def with_resolved_defaults(spec: Spec) -> Spec:
    """Returns the spec with the defaults that depend on other fields filled in."""
    training, lora = spec.training, spec.method.lora
    new_adapter = spec.method.type == "lora" and not spec.model.adapter
    method = spec.method.replace(lora=lora.replace(alpha=lora.alpha or 2 * lora.rank)) if new_adapter else spec.method
    return spec.replace(
        method=method,
        objective=spec.objective.with_defaults(),
        training=training.replace(
            epochs=training.epochs or (3.0 if training.max_steps is None else None),
            learning_rate=spec.peak_learning_rate,
        ),
    )


def recorded_spec(spec: Spec) -> Json:
    return values_in_tier(
        with_resolved_defaults(spec).with_uris(lambda uri, _: (without_query(uri), None)), Tier.RUN, lambda *_: True
    )


def _without_locations(values: Any) -> Any:
    """Removes URIs and revisions: an input's content is part of the run id, but its location is not."""
    if isinstance(values, dict):
        skipped = ("revision", "baseRevision") if values.get("uri") == _ANY_URI else ()
        return {k: _without_locations(each) for k, each in values.items() if each != _ANY_URI and k not in skipped}
    return [_without_locations(each) for each in values] if isinstance(values, list) else values


def data_digest(data: FetchedData) -> str:
    files = [[[file.digest for file in source.files] for source in side] for side in (data.train, data.validation)]
    if not any(files):  # A job with nothing but test rows.
        files = [[[file.digest for file in source.files] for source in data.test]]
    return fingerprint(files if data.template is None else [*files, data.template])


def hash_test_sources(spec: Spec) -> str | None:
    test = spec.with_uris(lambda uri, _: (without_query(uri), None)).data.test
    return fingerprint([each.replace(credentials_secret=None).to_json() for each in test]) if test else None


def digest_test_data(spec: Spec, data: FetchedData) -> str:
    return fingerprint([hash_test_sources(spec), [[file.digest for file in source.files] for source in data.test]])


def compute_run_id(spec: Spec, model_revision: str, data_digest: str, *other_revisions: str, semantics: int = 1) -> str:
    # The chat template's text is already in the data digest, wherever it came from.
    template = spec.model.chat_template.replace(uri=None, inline=None)
    spec = with_resolved_defaults(spec).replace(model=spec.model.replace(chat_template=template), output=Output())
    spec = spec.with_uris(lambda *_: (_ANY_URI, None))
    # Fields at their default are omitted, so that adding a field changes no id until the field is used.
    values = values_in_tier(
        spec, Tier.RUN, lambda part, name: getattr(part, name) != type(part).model_fields[name].default
    )
    return fingerprint([semantics, model_revision, data_digest, _without_locations(values), *other_revisions])
