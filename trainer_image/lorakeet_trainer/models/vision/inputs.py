"""Turns token ids that name images (data/image_tokens.py) into the arguments of a vision-language model."""

import inspect
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lorakeet_trainer.data.batching.attention_layout import to_device
from lorakeet_trainer.data.batching.prefix_tree import PrefixTree
from lorakeet_trainer.data.dataset import Indices
from lorakeet_trainer.data.image_tokens import IMAGE, Ids, image_numbers, is_image
from lorakeet_trainer.models.attention.bidirectional import ImageSpans
from lorakeet_trainer.models.vision.feature_cache import FeatureCache
from lorakeet_trainer.models.vision.processor import GRID, TOKEN_TYPES
from lorakeet_trainer.models.vision.tower import Tower


class ImageInputs:
    def __init__(self, base: Any, tower: Tower, *, sharded: bool = False) -> None:
        """With `sharded` (ZeRO-3 on several ranks), all ranks must make the same calls together."""
        self.tower, self.cache = tower, FeatureCache(tower.archive, tower.dtype)
        self.token_id: int = base.config.image_token_id
        self.bidirectional: set[torch.nn.Module] = set()
        """The attention modules that attend both ways within an image. The probe finds them."""
        self.sharded, self._tokens = sharded, tower.archive.tokens
        self._smallest = int(np.where(self._tokens > 0, self._tokens, np.inf).argmin())
        arguments = inspect.signature(base.forward).parameters
        self._token_types = next((name for name in TOKEN_TYPES if name in arguments), None)
        self._takes_grid = GRID in arguments
        self._rope_index = getattr(base.base_model, "get_rope_index", None)
        self.axes = 1
        """How many axes the last `row_positions` had."""
        self._zero: Tensor | None = None
        base.get_input_embeddings().register_forward_hook(self._add_spare_images)

    def _images_in(self, ids: Ids) -> list[int]:
        """Returns the number of each image in turn. Neither a tree nor a batch ever holds part of an image."""
        numbers, images, start = image_numbers(ids), [], 0
        while start < len(numbers):
            images.append(int(numbers[start]))
            start += int(self._tokens[images[-1]])
        return images

    def _features(self, images: list[int]) -> list[Tensor]:
        distinct, device = dict.fromkeys(images), self.tower.device
        features = {number: self.cache.read(number, device) for number in distinct if number in self.cache}
        missing = [number for number in distinct if number not in features]
        # Ranks reduce a trained tower's gradients together, so one with no image still runs it, on a spare image.
        calls = max(len(missing), self.tower.is_trained and torch.is_grad_enabled())
        if self.sharded:
            dist.all_reduce(most := torch.tensor(int(calls), device=device), dist.ReduceOp.MAX)
            calls = int(most)
        encoded = list(self.tower.encode(missing + [self._smallest] * (calls - len(missing))))
        spare = [each.float().mean() for each in encoded[len(missing) :] if each.requires_grad]
        self._zero = 0 * torch.stack(spare).sum() if spare else None
        features |= zip(missing, encoded, strict=False)
        return [features[number] for number in images]

    def _add_spare_images(self, _: object, __: object, embeddings: Tensor) -> Tensor:
        """Adds zero where real features enter, so that every rank's backward pass goes through the same modules."""
        zero, self._zero = self._zero, None
        return embeddings if zero is None else embeddings + zero.to(embeddings.dtype)

    def _arguments(self, ids: Tensor, images: list[int]) -> dict[str, Any]:
        features = self._features(images)
        outputs = {"mm_encoder_outputs": {"image": self.tower.as_output(features)}} if features else {}
        ids = torch.where(ids == self.token_id, 0, ids)  # The model can sample its placeholder, which has no features.
        return {"input_ids": torch.where(ids >= IMAGE, self.token_id, ids), **outputs}

    def for_padded(self, ids: Tensor, host_ids: Ids) -> dict[str, Any]:
        """`ids` is [rows, length], and `host_ids` its rows in turn. The model makes its own masks and positions."""
        images = self._images_in(host_ids)
        arguments = self._arguments(ids, images)
        if images and self._token_types:
            arguments[self._token_types] = (ids >= IMAGE).long()
        if images and self._takes_grid:
            arguments[GRID] = to_device(self.tower.archive.grids[images], ids.device)
        return arguments

    def for_packed(self, ids: Tensor, host_ids: Ids, positions: Indices | None) -> dict[str, Any]:
        """`ids` and `host_ids` are [tokens]. `positions` are those of `tree_positions`."""
        arguments = self._arguments(ids[None], self._images_in(host_ids))
        return (
            arguments if positions is None else arguments | {"position_ids": to_device(positions[:, None], ids.device)}
        )

    def row_positions(self, row: Ids) -> Indices | None:
        """Returns [axes, tokens], or None if a token's position is just its index. Qwen has three axes in an image."""
        if not (self._rope_index and (images := self._images_in(row))):
            return None
        marks = torch.from_numpy(is_image(row))[None]
        ids = torch.where(marks, self.token_id, torch.from_numpy(row.astype(np.int64)))
        grids = torch.from_numpy(self.tower.archive.grids[images])
        positions: Indices = self._rope_index(ids, mm_token_type_ids=marks.long(), **{GRID: grids})[0][:, 0].numpy()
        self.axes = len(positions)
        return positions

    def tree_positions(self, tree: PrefixTree) -> Indices | None:
        """Returns [axes, tokens], or None if `tree.positions` apply."""
        result = None
        for segment in tree.segments:
            if (positions := self.row_positions(tree.ids[segment.path])) is not None:
                result = np.tile(tree.positions, (len(positions), 1)) if result is None else result
                result[:, segment.path] = positions
        return result

    def spans(self, tree: PrefixTree, device: torch.device, skipped: int = 0) -> ImageSpans | None:
        return ImageSpans.of(tree, self.bidirectional, device, skipped) if self.bidirectional else None
