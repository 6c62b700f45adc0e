"""The one row with an image on which the trainer and the export are compared with stock transformers."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.data.image_tokens import IMAGE, Ids, image_numbers, is_image, without_images
from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.data.images.decode import open_image
from lorakeet_trainer.models.vision.processor import stock_inputs

_TEXT_TOKENS = 32


class Sample(NamedTuple):
    ids: Ids
    """As our sequences have them."""
    inputs: dict[str, Tensor]
    """The same row from the processor, with its pixels."""
    tokens_after: int


def sample_of(row: Ids) -> list[int]:
    """Returns some of a row's text, with a single token for its first image."""
    first = int(is_image(row).argmax())
    before, after = row[:first][:_TEXT_TOKENS], without_images(row[first:])[-_TEXT_TOKENS:]
    return [*before.tolist(), int(row[first]), *after.tolist()]


def process_sample(sample: list[int], processor: Any, archive: ImageArchive, token_id: int) -> Sample:
    row = np.array(sample, np.uint32)
    place, number = int(is_image(row).argmax()), int(image_numbers(row)[0])
    inputs = stock_inputs(processor, open_image(archive.read(number)), sample[:place], sample[place + 1 :])
    ids = inputs["input_ids"][0].numpy()
    if (count := int((ids == token_id).sum())) != archive.tokens[number]:
        problem = f"The processor makes {count} tokens of an image, and in preflight it made {archive.tokens[number]}"
        raise JobError(Reason.INPUT_CHANGED, f"{problem}. Use the trainer image that began the run, or change runKey.")
    return Sample(np.where(ids == token_id, IMAGE | number, ids).astype(np.uint32), inputs, len(sample) - place - 1)
