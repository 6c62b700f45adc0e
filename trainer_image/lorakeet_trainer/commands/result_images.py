"""Gives images to a result, for `lorakeet chat` and `lorakeet predict`."""

from pathlib import Path
from typing import Any

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.local.results import LocalResult
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.commands.result_model import ModelLocation, loading
from lorakeet_trainer.data.images.collect import collect_images
from lorakeet_trainer.data.images.sources import CollectedImages
from lorakeet_trainer.data.sources.fetch import DataFile, FetchedData, FetchedSource
from lorakeet_trainer.data.types import ImageError


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def result_processor(result: LocalResult, location: ModelLocation) -> Any:
    """Returns the processor that the run exported, or else the base model's with the result's chat template."""
    from lorakeet_trainer.models.vision.processor import load_processor

    folder = result.tokenizer_folder
    is_exported = folder and any(folder.glob("*processor_config.json"))
    source = ModelLocation(str(folder), None, location.trust_remote_code) if is_exported else location
    with loading(f"The processor of {source.name}"):
        processor = load_processor(source.name, **source.options)
    processor.chat_template = (None if is_exported else result.template) or processor.chat_template or result.template
    return processor


def images_of_file(data: Path, spec: Spec, scratch: Path) -> CollectedImages | None:
    config = TrainerConfig(namespace="default", name="predict", job_name="predict", output="", local=True, spec=spec)
    source = FetchedSource(spec.data.train[0], [DataFile(str(data), data, "")])
    return collect_images(config, FetchedData([source], []), scratch / "images").images


def open_image_file(path: Path) -> Any:
    from lorakeet_trainer.data.images.decode import open_image

    try:
        return open_image(path.expanduser().read_bytes())
    except (ImageError, OSError) as error:
        problem = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
        raise JobError(Reason.INVALID_DATA, f"{path} {problem}.") from None
