"""Opens a job's images with the model's own processor, and records what training and the export need to know."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoConfig

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.storage.layout import THUMBNAILS, TOKENIZER
from lorakeet_trainer.data.chat_template.content_parts import default_template
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.image_tokens import is_image
from lorakeet_trainer.data.images.decode import open_image
from lorakeet_trainer.data.images.sources import CollectedImages, Expansion, ProcessedImages
from lorakeet_trainer.data.types import ImageError
from lorakeet_trainer.export.thumbnails import write_thumbnails
from lorakeet_trainer.export.tokenizer import copy_tokenizer
from lorakeet_trainer.models.vision.processor import expansion_of, load_processor
from lorakeet_trainer.models.vision.resolution import PROCESSOR_FILES, bounded_settings, export_processor
from lorakeet_trainer.models.vision.sample import sample_of
from lorakeet_trainer.planning.memory import MAX_FEATURE_CACHE_BYTES, feature_cache_bytes
from lorakeet_trainer.planning.sizes import VisionProfile
from lorakeet_trainer.process.activity import report_activity
from lorakeet_trainer.process.cpu_quota import usable_cores

_MAX_THREADS, _CHUNK = 4, 64  # A decoded image can take 200 MB.
_MANY_TOKENS = 2048
_LARGE = (3000, 3000)


@dataclass(frozen=True)
class BoundedProcessor:
    processor: Any
    token_id: int
    folder: Path
    """It has the processor's files as they will be exported."""


def bounded_processor(spec: Spec, model: Path, folder: Path) -> BoundedProcessor:
    """Loads the processor from its files after writing data.maxImagePixels there, so training uses what is exported."""
    uri, pixels, options = (
        spec.model.uri,
        spec.data.max_image_pixels,
        {"trust_remote_code": spec.model.trust_remote_code},
    )
    try:
        own, token_id = load_processor(model, **options), AutoConfig.from_pretrained(model, **options).image_token_id
        folder.parent.mkdir(parents=True, exist_ok=True)
        copy_tokenizer(model, folder, None)
        export_processor(
            model, folder, type(own).__name__, bounded_settings(own.image_processor, pixels) if pixels else {}
        )
        processor = load_processor(folder, **options)
        seen = expansion_of(processor, Image.new("RGB", _LARGE if pixels else (256, 256)), token_id)
    except Exception as error:  # A damaged config can raise any type of error.
        problem = " ".join(str(error).split())[:300]
        raise JobError(Reason.INVALID_MODEL, f"The processor of {uri} cannot be used: {problem}") from error
    if pixels and seen.pixels > pixels:
        problem = f"data.maxImagePixels is {pixels}, but the processor of {uri} cannot go below {seen.pixels}"
        raise JobError(Reason.INVALID_SPEC, f"{problem}. Raise it, or remove it.")
    return BoundedProcessor(processor, token_id, folder)


def process_images(collected: CollectedImages, processor: Any, token_id: int) -> ProcessedImages:
    """Decodes every image in full. The processor runs once for each size, which is all that the tokens depend on."""
    by_size: dict[tuple[int, int], Expansion] = {}
    lock = Lock()

    def process(number: int) -> Expansion | str:
        try:
            image = open_image(collected.writer.read(number))
            with lock:  # The processor can take a gigabyte for one photo.
                if image.size not in by_size:
                    expansion = expansion_of(processor, image, token_id)
                    by_size[image.size] = expansion._replace(text=sys.intern(expansion.text))
        except ImageError as error:
            return str(error)
        except (ValueError, ArithmeticError) as error:
            return f"is rejected by the model's processor: {str(error)[:150]}"
        return by_size[image.size] if by_size[image.size].tokens else "is too small to become a token; enlarge it"

    def process_all(count: int) -> Iterator[Expansion | str]:
        with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
            for start in range(0, count, _CHUNK):
                report_activity(f"Opening the images: {start:,}/{count:,}")
                yield from pool.map(process, range(start, min(start + _CHUNK, count)))

    expansions = list(process_all(len(collected.writer.names)))
    return ProcessedImages(collected, expansions, default_template(processor), processor.image_token, token_id)


def store_images(
    images: ProcessedImages, bounded: BoundedProcessor, tokens: TokenDataset, *, has_test: bool
) -> list[int]:
    """Adds the images and the processor to the prepared files, and writes thumbnails. Returns `RunImages.sample`."""
    sample = _first_sample(tokens)
    prepared, archive = tokens.folder, images.store(tokens.folder)
    for name in (name for name in PROCESSOR_FILES if (bounded.folder / name).exists()):
        (prepared / TOKENIZER / name).write_bytes((bounded.folder / name).read_bytes())
    splits = [tokens, tokens.open_test()] if has_test else [tokens]
    evaluated = [sorted(each.images_of(each.validation)) for each in splits]
    write_thumbnails(prepared.parent / THUMBNAILS, archive, images.collected.writer.names, evaluated)
    return sample


def _first_sample(tokens: TokenDataset) -> list[int]:
    for row in np.concatenate([tokens.train, tokens.validation]):
        for sequence in tokens.sequences([row]):
            if is_image(sequence.ids).any():
                return sample_of(sequence.ids)
    raise JobError(
        Reason.INVALID_DATA,
        "No usable row has an image. Check the image column, or remove data.onInvalidRow and onTooLong.",
    )


def image_warnings(spec: Spec, images: ProcessedImages, vision: VisionProfile) -> list[str]:
    warnings, largest = [], max(each.tokens for each in images.usable)
    if largest > _MANY_TOKENS and not spec.data.max_image_pixels:
        warnings.append(f"The largest image takes {largest:,} tokens. Set data.maxImagePixels to scale images down.")
    size = feature_cache_bytes(vision, spec.runtime.precision or ("bf16" if spec.resources.gpus else "fp32"))
    if size > MAX_FEATURE_CACHE_BYTES:
        warnings.append(
            f"The images' features take {size >> 30:,} GiB, and only {MAX_FEATURE_CACHE_BYTES >> 30} GiB are cached. "
            "The other images are encoded each time. Set data.maxImagePixels to make them smaller."
        )
    return warnings
