"""Runs a model's vision tower and projector, one image at a time, so that no image depends on its batch."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.data.images.decode import open_image
from lorakeet_trainer.models.vision.parts import trains_vision, vision_parts
from lorakeet_trainer.models.vision.processor import pixel_inputs
from lorakeet_trainer.planning.memory import IMAGE_THREADS


def _as_rows(features: Tensor | list[Tensor]) -> Tensor:
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in features])


class Tower:
    """An image's features are [levels, tokens, width]. Levels after the first go to later layers, as in Qwen3-VL."""

    def __init__(self, base: Any, processor: Any, archive: ImageArchive, dtype: torch.dtype) -> None:
        self.processor, self.archive, self.dtype = processor, archive, dtype
        self.is_trained = trains_vision(base)
        self._model, self._parts = base.base_model, list(vision_parts(base).values())
        self.device = next(self._parts[0].parameters()).device
        self._arguments = inspect.signature(self._model.get_image_features).parameters.keys() - {"kwargs"}
        self._threads = ThreadPoolExecutor(IMAGE_THREADS)
        self._output_type: Any = None
        self._as_tensor = False

    def checkpoint_layers(self) -> None:
        """A tower has many patches for each token, so its activations would dwarf the language model's."""
        for part in self._parts:
            if getattr(part, "supports_gradient_checkpointing", False):
                part.activation_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
                part.disable_input_require_grads()  # type: ignore[operator]

    def encode(self, numbers: Iterable[int]) -> Iterator[Tensor]:
        """Threads open and resize the next few images meanwhile."""
        pending: deque[Future[dict[str, Any]]] = deque()
        for number in numbers:
            pending.append(self._threads.submit(self._pixels, number))
            if len(pending) > IMAGE_THREADS:
                yield self._encode(pending.popleft().result())
        while pending:
            yield self._encode(pending.popleft().result())

    def _pixels(self, number: int) -> dict[str, Any]:
        return pixel_inputs(self.processor, open_image(self.archive.read(number)))

    def _encode(self, pixels: dict[str, Any]) -> Tensor:
        if not self.is_trained:
            for part in self._parts:
                part.eval()
        inputs = {name: value.to(self.device) for name, value in pixels.items() if name in self._arguments}
        with (
            torch.set_grad_enabled(self.is_trained and torch.is_grad_enabled()),
            torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32),
        ):
            output = self._model.get_image_features(**inputs, return_dict=True)
        self._output_type, self._as_tensor = type(output), isinstance(output.pooler_output, Tensor)
        levels = [output.pooler_output, *(output.get("deepstack_features") or [])]
        return torch.stack([*map(_as_rows, levels)]).to(self.dtype)

    def as_output(self, images: list[Tensor]) -> Any:
        """Returns the features in the form that `get_image_features` gave them, which `encode` must have seen."""
        first, *deeper = ([each[level] for each in images] for level in range(len(images[0])))
        later = {"deepstack_features": deeper} if deeper else {}
        return self._output_type(pooler_output=torch.cat(first)[None] if self._as_tensor else first, **later)
