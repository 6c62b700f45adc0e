"""A KV cache with one slot per token, and the forward pass that fills and reads it.

The model sees one flat row: the new tokens of the entering prompts, packed as a prefix tree, followed by the latest
token of each decoding row. It runs without transformers' cache, and our attention function keeps the keys and values.
Prompts go through the same tree attention kernels as training.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from lorakeet_trainer.data.batching.attention_layout import AttentionLayout, Block, to_device
from lorakeet_trainer.data.batching.prefix_tree import PrefixTree, build_tree
from lorakeet_trainer.data.dataset import Indices
from lorakeet_trainer.evaluation.decode_attention import DecodeLayout, decode_attention
from lorakeet_trainer.evaluation.scheduler import Row, Step
from lorakeet_trainer.models.attention.bidirectional import ImageSpans
from lorakeet_trainer.models.attention.kernel_selection import LayerShape
from lorakeet_trainer.models.attention.tree_attention import attend
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.rope_scaling import scale_by_position

if TYPE_CHECKING:
    from lorakeet_trainer.models.vision.inputs import ImageInputs

_NAME = "lorakeet_cached"


class _PrefillLayout(AttentionLayout):
    """A tree whose first `skipped` tokens are in the cache, so they are keys but need no output."""

    def __init__(self, tree: PrefixTree, cached_slots: Tensor) -> None:
        self.cached_slots, self.skipped = cached_slots, len(cached_slots)
        segments = [tree.segments[0]._replace(start=self.skipped), *tree.segments[1:]]
        super().__init__(replace(tree, segments=segments), cached_slots.device)

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for block in super().blocks if block.queries.stop > self.skipped]


@dataclass
class KvCache:
    model: LogProbModel
    capacity: int
    token_budget: int
    device: torch.device
    layers: dict[torch.nn.Module, list[Tensor]] = field(default_factory=dict)
    """Each attention module's keys and values, [kv_heads, capacity, head_dim]."""
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that the layers have asked for."""
    reused: bool = False
    """Whether a layer ran twice in one pass or took another layer's keys. The cache handles neither."""

    def forward(self, step: Step) -> tuple[list[Row], Tensor]:
        """Returns the step's rows and their next-token logits, [rows, vocabulary]. Call it in `cached_attention`."""
        tokens = np.zeros((3, 0), np.int64)  # Each token's id, position and slot.
        prefill, decode = None, None
        rows, last_tokens = list(step.entering), list[int]()
        if step.entering:
            tree = build_tree([row.prompt for row in step.entering])
            slots = np.empty(len(tree.ids), np.int64)
            for row, path in zip(step.entering, tree.paths, strict=True):
                slots[path] = row.slots[: len(path)]
                last_tokens.append(int(path[-1]) - step.cached)
            prefill = _PrefillLayout(tree, to_device(slots[: step.cached], self.device))
            tokens = np.stack([tree.ids, tree.positions, slots])[:, step.cached :]
        if step.decoding:
            decode = DecodeLayout(step.decoding, self.token_budget, self.device)
            rows += decode.rows
            last_tokens += range(tokens.shape[1], tokens.shape[1] + len(decode.rows))
            latest = [(row.completion[-1], row.length - 1, row.slots[row.length - 1]) for row in decode.rows]
            tokens = np.concatenate([tokens, np.array(latest).T], axis=1)
        ids, positions, written = to_device(np.ascontiguousarray(tokens), self.device).unbind()
        wanted = to_device(last_tokens, self.device)

        inputs, spans = {"input_ids": ids[None], "position_ids": positions[None]}, None
        if images := self.model.images:
            axes = _image_positions(images, step, tree if step.entering else None, rows[len(step.entering) :])
            inputs |= images.for_packed(ids, tokens[0].astype(np.uint32), axes)
            spans = images.spans(tree, self.device, step.cached) if step.entering else None

        previous = _current_pass.set(_Pass(self, positions, written, prefill, decode, spans))
        try:
            # Not every model takes `logits_to_keep`, so the head's input is cut down instead.
            with self.model.head.register_forward_pre_hook(lambda _, args: args[0].index_select(1, wanted)):
                output = self.model.base(**inputs, use_cache=False)
        finally:
            _current_pass.reset(previous)
        return rows, output.logits[0]


def _image_positions(images: "ImageInputs", step: Step, tree: PrefixTree | None, decoding: list[Row]) -> Indices | None:
    """Returns the pass's position ids, [axes, tokens], or None if each is the token's index in its row."""
    prefill = images.tree_positions(tree) if tree else None
    if tree and prefill is not None:
        for row, path in zip(step.entering, tree.paths, strict=True):
            row.position_offset = int(prefill[:, path].max()) + 1 - len(path)
    elif any(row.position_offset for row in decoding):
        prefill = np.tile(tree.positions if tree else np.zeros(0, np.int64), (images.axes, 1))
    else:
        return None
    latest = np.array([row.length - 1 + row.position_offset for row in decoding], np.int64)
    return np.concatenate([prefill[:, step.cached :], np.tile(latest, (len(prefill), 1))], axis=1)


@dataclass(frozen=True)
class _Pass:
    cache: KvCache
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    prefill: _PrefillLayout | None
    decode: DecodeLayout | None
    images: ImageSpans | None
    seen: WeakValueDictionary[int, object] = field(default_factory=WeakValueDictionary)
    """The attention modules and key tensors of this pass so far, by id."""

    def store(self, module: torch.nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """Writes `key` and `value`, [1, kv_heads, tokens, head_dim], to the module's cache, and returns that cache."""
        cache = self.cache
        cache.reused |= id(module) in self.seen or id(key) in self.seen
        self.seen[id(module)], self.seen[id(key)] = module, key
        if module not in cache.layers:
            cache.layers[module] = [value.new_empty(x.shape[1], cache.capacity, x.shape[3]) for x in (key, value)]
        for stored, new in zip(cache.layers[module], (key, value), strict=True):
            stored.index_copy_(1, self.slots, new[0].to(value.dtype))
        return cache.layers[module]


# Not a keyword argument of the model, since some families do not pass those down to their attention.
_current_pass: ContextVar[_Pass] = ContextVar("current_pass")


def _attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,  # [1, kv_heads, tokens, value_dim]
    _mask: Tensor | None,  # None: the attention probe has refused models that make their own.
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads], the attention sinks
    **_: Any,
) -> tuple[Tensor, None]:  # [1, tokens, heads, value_dim]
    current = _current_pass.get()
    current.cache.windows.add(sliding_window)
    keys, values = current.store(module, key, value)
    query = scale_by_position(module, query[0].transpose(0, 1).to(value.dtype), current.positions)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs, count = [], 0
    if layout := current.prefill:
        count = len(layout.tree.ids) - layout.skipped
        slots = torch.cat([layout.cached_slots, current.slots[:count]])
        key, value = (x.transpose(0, 1).index_select(0, slots) for x in (keys, values))
        sizes = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
        shape = LayerShape(value.dtype, *sizes, bool(sliding_window), bool(softcap), s_aux is not None)
        kernel = current.cache.model.selector.kernel_for(shape, value.device)(layout, scale, sliding_window, softcap)
        queries = F.pad(query[:count], (0, 0, 0, 0, layout.skipped, 0))  # Kernels index queries by place in the tree.
        output = attend(queries, key, value, kernel, s_aux)[-count:]
        if current.images and module in current.images.layers:
            output = F.pad(output, (0, 0, 0, 0, layout.skipped, 0))
            output = current.images.attend(output, queries, key, value, scale, sliding_window)[-count:]
        outputs.append(output)
    if current.decode:
        queries = query[count:].transpose(0, 1)
        outputs.append(decode_attention(queries, keys, values, current.decode, scale, sliding_window, softcap, s_aux))
    return torch.cat(outputs)[None], None


AttentionInterface.register(_NAME, _attention)


@contextmanager
def cached_attention(model: LogProbModel) -> Iterator[None]:
    attention = model.attention
    model.set_attention("padded")  # Clears what the last training batch left in the fused layers.
    model.set_implementation(_NAME)
    try:
        with torch.no_grad(), model.autocast():
            model.fusion.begin_pass()
            yield
    finally:
        model.set_attention(attention)
