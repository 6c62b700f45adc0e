"""Tree attention as an implementation of transformers' attention interface."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from lorakeet_trainer.data.batching.attention_layout import AttentionLayout
from lorakeet_trainer.models.attention.bidirectional import ImageSpans
from lorakeet_trainer.models.attention.kernel import Kernel, UnsupportedAttentionError
from lorakeet_trainer.models.attention.kernel_selection import KernelSelector, LayerShape
from lorakeet_trainer.models.attention.tree_attention import attend
from lorakeet_trainer.models.rope_scaling import scale_by_position

NAME = "lorakeet"


@dataclass(frozen=True)
class ForwardContext:
    """The state of one forward pass, which the model passes down to its attention as the `tree` argument."""

    layout: AttentionLayout
    selector: KernelSelector
    images: ImageSpans | None = None
    kernels: list[Kernel[Any]] = field(default_factory=list)
    """One entry per attention call so far. The probe counts them to check that every layer used tree attention."""


def share_forward_context(model: torch.nn.Module) -> list[ForwardContext | None]:
    """Gives all attention modules one slot for the current context, since some families do not pass kwargs down."""
    latest: list[ForwardContext | None] = [None]
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            vars(module)["latest_pass"] = latest
    return latest


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,  # [1, kv_heads, tokens, value_dim]
    attention_mask: Tensor | None,
    *,
    tree: ForwardContext | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads], the attention sinks
    **kwargs: Any,
) -> tuple[Tensor, None]:  # [1, tokens, heads, value_dim]
    if (tree := tree or vars(module).get("latest_pass", [None])[0]) is None:
        raise UnsupportedAttentionError("its layers do not pass arguments on to their attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise UnsupportedAttentionError("its attention has a bias or a mask of its own")
    # Rotary embeddings and norms can leave queries and keys in fp32 under autocast.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    query = scale_by_position(module, query, tree.layout.positions)
    sizes = query.shape[1], key.shape[1], query.shape[2], value.shape[2]
    shape = LayerShape(value.dtype, *sizes, bool(sliding_window), bool(softcap), s_aux is not None)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    kernel = tree.selector.kernel_for(shape, value.device)(tree.layout, scale, sliding_window, softcap)
    tree.kernels.append(kernel)
    output = attend(query, key, value, kernel, s_aux)
    if tree.images and module in tree.images.layers:
        if softcap or s_aux is not None:
            raise UnsupportedAttentionError("it attends both ways within an image, with soft-capping or sinks")
        output = tree.images.attend(output, query, key, value, scale, sliding_window)
    return output[None], None


AttentionInterface.register(NAME, tree_attention)
