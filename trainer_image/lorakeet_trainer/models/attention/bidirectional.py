"""Attention in both directions within an image, as in Gemma.

The kernels are causal. So the image's queries are computed again here, over their ancestors and the whole image, and
replace the kernel's output. Rows share all of an image or none of it, so its tokens are consecutive in the tree.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lorakeet_trainer.data.batching.attention_layout import to_device
from lorakeet_trainer.data.batching.prefix_tree import PrefixTree
from lorakeet_trainer.data.image_tokens import is_image


@dataclass(frozen=True)
class ImageSpans:
    layers: set[torch.nn.Module]
    """The attention modules that attend both ways. In Gemma 4, only those with a sliding window do."""
    queries: list[Tensor]  # [spans][tokens], tree indices
    keys: list[Tensor]  # [spans][ancestors + tokens], tree indices, in the order of their positions

    @classmethod
    def of(cls, tree: PrefixTree, layers: set[torch.nn.Module], device: torch.device, skipped: int) -> "ImageSpans":
        """The tree's first `skipped` tokens need no output."""
        keys, lengths = [], []
        for segment in tree.segments:
            first, ancestors = max(segment.start, skipped), len(segment.path) - segment.stop
            edges = np.flatnonzero(np.diff(is_image(tree.ids[first : segment.stop]), prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2) + first:
                keys.append(to_device(segment.path[: ancestors + stop], device))
                lengths.append(stop - start)
        return cls(layers, [each[-length:] for each, length in zip(keys, lengths, strict=True)], keys)

    def attend(
        self, causal: Tensor, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Returns `causal`, the kernel's output, with the images' rows replaced. All are [tokens, heads, head_dim]."""
        if not self.keys:
            return causal
        # The gathered keys are not saved, or memory would grow with the number of images times their prefix.
        outputs = [
            checkpoint(partial(_attend, queries, keys, scale, window), query, key, value, use_reentrant=False)
            for queries, keys in zip(self.queries, self.keys, strict=True)
        ]
        return causal.index_copy(0, torch.cat(self.queries), torch.cat(outputs).to(causal.dtype))


def _attend(
    queries: Tensor, keys: Tensor, scale: float, window: int | None, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    mask = None
    if window and len(keys) > window:  # A window limits only how far back a token sees.
        keys = keys[-(len(queries) + window) :]
        positions = torch.arange(len(keys), device=keys.device)
        mask = positions > positions[-len(queries) :, None] - window
    group = query.shape[1] // key.shape[1]
    key, value = (x.index_select(0, keys).repeat_interleave(group, dim=1) for x in (key, value))
    query, key, value = (x.transpose(0, 1)[None] for x in (query.index_select(0, queries), key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)[0].transpose(0, 1)
