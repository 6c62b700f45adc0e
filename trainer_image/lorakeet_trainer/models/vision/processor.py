"""Loads a model's processor, and runs it on one image."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from transformers import AutoProcessor, ProcessorMixin

from lorakeet_trainer.data.images.sources import Expansion

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
"""The names under which families take a mark for each image token."""
GRID = "image_grid_thw"


def load_processor(name: Path | str, **options: Any) -> Any:
    """Leaves out the parts for video and audio, which need torchvision. Pillow resizes, wherever the job runs."""
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        return AutoProcessor.from_pretrained(
            name, video_processor=False, feature_extractor=False, backend="pil", **options
        )


def _process(processor: Any, image: Image.Image, **options: Any) -> Any:
    return processor(text=[processor.image_token], images=[[image]], add_special_tokens=False, **options)


def pixel_inputs(processor: Any, image: Image.Image) -> dict[str, Any]:
    settings = getattr(processor, "images_kwargs", {})
    return dict(processor.image_processor([[image]], return_tensors="pt", **settings))


def expansion_of(processor: Any, image: Image.Image, token_id: int) -> Expansion:
    output = _process(processor, image, return_text_replacement_offsets=True)
    ((replaced,),) = output["text_replacement_offsets"]
    values = sum(torch.as_tensor(each).numel() for each in output["pixel_values"])
    frames = getattr(processor.image_processor, "temporal_patch_size", 1)  # Qwen repeats an image, as a video.
    grid = tuple(map(int, output[GRID][0])) if GRID in output else (0, 0, 0)
    return Expansion(replaced["replacement"], list(output["input_ids"][0]).count(token_id), values // 3 // frames, grid)


def stock_inputs(processor: Any, image: Image.Image, before: list[int], after: list[int]) -> dict[str, torch.Tensor]:
    """Returns the model's arguments for an image between two texts, as a user of transformers would pass them."""
    inputs = dict(_process(processor, image, return_tensors="pt"))
    inputs.pop("attention_mask", None)
    inputs["input_ids"] = torch.tensor([[*before, *inputs["input_ids"][0].tolist(), *after]])
    for name in inputs.keys() & set(TOKEN_TYPES):
        inputs[name] = torch.nn.functional.pad(inputs[name], (len(before), len(after)))
    return inputs
