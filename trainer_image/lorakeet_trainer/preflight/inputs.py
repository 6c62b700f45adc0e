"""Fetches a job's data and pins its models, which determines the run id."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.status import Pins
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.data.images.collect import collect_images
from lorakeet_trainer.data.sources.fetch import FetchedData, fetch_data
from lorakeet_trainer.process.activity import report_activity
from lorakeet_trainer.runs.run_id import (
    SEMANTICS,
    compute_run_id,
    data_digest,
)
from lorakeet_trainer.storage.model_download import PinnedModel, fetch_model, pin_model


@dataclass(frozen=True)
class PinnedInputs:
    run_ids: dict[int, str]
    """The candidate run id for each semantics version. Which applies is known only after reading the model and data."""
    pins: Pins
    model: PinnedModel
    others: dict[str, PinnedModel]
    data: FetchedData


def pin_inputs(config: TrainerConfig, scratch: Path) -> PinnedInputs:
    report_activity("Downloading the data")
    data = fetch_data(config, scratch / "data")
    report_activity("Checking the model's files")
    model = pin_model(config)
    if _has_vision_tower(config, model, scratch):
        data = collect_images(config, data, scratch / "images")
    if data.images and not config.spec.objective.info.takes_images:
        problem = f"The rows have images, which objective.type: {config.spec.objective.type} cannot train on"
        raise JobError(Reason.INVALID_DATA, f"{problem}. Remove them, or use sft, dpo or grpo.")
    output = config.pins.output if config.pins else config.output
    others = {role: pin_model(config, role) for role, ref in config.spec.models.items() if role != "model" and ref.uri}
    revisions = {role: each.revision for role, each in others.items()}
    pins = Pins(model=model.revision, data=data_digest(data), output=output).replace(**revisions)
    run_id = partial(compute_run_id, config.spec, pins.model, pins.data, *revisions.values())
    run_ids = {each: run_id(semantics=each) for each in range(SEMANTICS, 0, -1)}
    return PinnedInputs(run_ids, pins, model, others, data)


def _has_vision_tower(config: TrainerConfig, model: PinnedModel, scratch: Path) -> bool:
    if not any(name.endswith("processor_config.json") for name in model.files):
        return False
    folder = fetch_model(config, model, scratch / "model", weights=False)
    return b'"vision_config"' in (folder / "config.json").read_bytes()
