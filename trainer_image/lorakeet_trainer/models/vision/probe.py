"""Checks on the real model that our batches with an image give what transformers computes from the pixels."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_hardware import Attention
from lorakeet_trainer.data.batching.collate import collate
from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.image_tokens import is_image
from lorakeet_trainer.models.attention.kernel import UnsupportedAttentionError
from lorakeet_trainer.models.attention.kernel_selection import deactivate_newer_flash, without_newer_flash
from lorakeet_trainer.models.attention_probe import on_any_rank, relative_errors
from lorakeet_trainer.models.fused.torch_compile import eager
from lorakeet_trainer.models.introspection import decoder_of
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.vision.sample import Sample, process_sample
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.process.errors import classify_infra_error


@torch.no_grad()
def check_images(
    model: LogProbModel, sample_ids: list[int], requested: Attention | None, group: RankGroup
) -> list[str]:
    """Call it after `choose_attention`. It may fall back to padded batches, and returns warnings."""
    assert model.images
    sample = process_sample(sample_ids, model.images.tower.processor, model.images.tower.archive, model.images.token_id)
    attention = model.attention
    with eager():
        expected, model.images.bidirectional = _stock_pass(model, sample, group.device)
        problem = _compare(model, sample, expected, group.device)
        if not on_any_rank(problem, group):
            return []
        problem = problem or "the check failed on another rank"
        if attention != "padded":
            if requested:
                message = f"runtime.attention: {requested} cannot be used with images: {problem}. Remove it."
                raise JobError(Reason.INVALID_SPEC, message)
            model.set_attention("padded")
            deactivate_newer_flash()
            if not on_any_rank(_compare(model, sample, expected, group.device), group):
                return [f"With images, this model trains on padded batches, which is slower: {problem}."]
    raise JobError(Reason.INVALID_MODEL, f"This model cannot be trained on images: {problem}. Choose another.")


def _stock_pass(model: LogProbModel, sample: Sample, device: torch.device) -> tuple[Tensor, set[torch.nn.Module]]:
    """Returns the head's input, [tokens - 1, hidden_size], and the layers in which an image token sees the next."""
    first, layers, hidden = int(is_image(sample.ids).argmax()), set[torch.nn.Module](), list[Tensor]()

    def read_mask(module: torch.nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 4:
            entry = mask[0, 0, first, first + 1]
            layers.update([module] * bool(entry if mask.dtype == torch.bool else entry == 0))

    def capture(_: torch.nn.Module, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0][0, :-1])
        return args[0][:, :1]  # The full logits would take gigabytes.

    with model.padded_mode(), ExitStack() as hooks:
        hooks.enter_context(model.head.register_forward_pre_hook(capture))
        for module in decoder_of(model.base).modules():
            if type(module).__name__.endswith("Attention"):
                hooks.enter_context(module.register_forward_pre_hook(read_mask, with_kwargs=True))
        model.base(**{name: value.to(device) for name, value in sample.inputs.items()}, use_cache=False)
    return hidden[0], layers


def _compare(model: LogProbModel, sample: Sample, expected: Tensor, device: torch.device) -> str | None:
    # A second row branches off before the image, so that the image's indices in the tree are not its positions.
    other = np.append(sample.ids[:1], np.zeros(7, np.uint32))
    rows = [TokenSequence(ids, np.ones(len(ids), np.uint8)) for ids in (sample.ids, other)]
    batch = collate(rows, device, model.attention)
    try:
        with without_newer_flash() if model.attention == "padded" else ExitStack():
            actual = model.hidden_states(batch)[0][batch.labels[: len(expected)]]
    except UnsupportedAttentionError as error:
        return str(error)
    except Exception as error:  # The same row has just passed with pixels.
        if classify_infra_error(error):
            raise
        return f"it does not run on image features ({type(error).__name__}: {str(error)[:120]})"
    errors, marks = relative_errors(actual, expected), torch.from_numpy(is_image(sample.ids[:-1]))
    if model.dtype == torch.float32:
        agrees = bool((errors <= 1e-3).all())
    else:  # Rounding can route a token to another expert, so only the medians must be small.
        agrees = all(part.median() <= 0.1 for part in (errors[marks.to(device)], errors[-sample.tokens_after :]))
    return None if agrees else "a batch with an image gives different results from transformers' own forward pass"
