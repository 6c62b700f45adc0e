"""Chooses the attention implementation by testing it on the real model, since a wrong one raises no error.

A tiny packed batch (a prefix tree) must match the same rows padded under the model's own attention, and changing one
row must not affect the others. ALiBi models, for example, fail this and train on padded batches. A packed batch of the
job's real size must then match too, since some models behave differently beyond a certain length.
"""

import numpy as np
import torch
from torch import Tensor

from lorakeet.api.plan import MLP_TILE_TOKENS
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_hardware import Attention
from lorakeet_trainer.data.batching.collate import collate
from lorakeet_trainer.data.batching.prefix_tree import Ids
from lorakeet_trainer.data.batching.scan_layout import MIN_SAVED, MIN_SHARED
from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.image_tokens import without_images
from lorakeet_trainer.models.attention.kernel import UnsupportedAttentionError
from lorakeet_trainer.models.attention.kernel_selection import (
    KernelSelector,
    activate_newer_flash,
    deactivate_newer_flash,
    why_no_flash,
    without_newer_flash,
)
from lorakeet_trainer.models.causality import not_causal
from lorakeet_trainer.models.fused.chunked_logprobs import LogitTransform
from lorakeet_trainer.models.introspection import attention_windows
from lorakeet_trainer.models.layer_types import one_layer_of_each_kind
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.process.errors import classify_infra_error

_MAX_COMPARED_TOKENS = 1024  # Limits memory: the model's own attention may store a score per pair of tokens.


@torch.no_grad()
def choose_attention(
    model: LogProbModel,
    requested: Attention | None,
    sample: TokenSequence,
    longest: int,
    group: RankGroup,
    *,
    first: bool = True,
    batch_tokens: int = 0,
) -> list[str]:
    """Sets the model's attention and returns warnings. Only a process's `first` model turns FA3 or FA4 on."""
    no_flash = why_no_flash(group.device, model.dtype)
    if requested == "flash" and no_flash:
        raise JobError(Reason.INVALID_SPEC, f"runtime.attention: flash cannot be used: {no_flash}. Remove it.")

    text = without_images(sample.ids)
    ids = np.resize(text, 24)
    rows = _as_sequences(ids[:12], ids[:4:-1], np.concatenate([ids[:5], ids[:14:-1]]), ids[:9])
    model.set_attention("padded")
    with without_newer_flash():
        expected, logits = model.hidden_states(collate(rows, group.device, "padded"))
        _check_head(model, expected[0], logits)
        # The last row is a prefix of the first, so a causal model gives both the same hidden states.
        lookahead_error = relative_errors(expected[-8:], expected[:8]).median()
        if lookahead_error > (1e-3 if model.dtype == torch.float32 else 0.2):
            raise not_causal(None, "its tokens see later ones")
        if requested == "padded":
            return []
        # The noise floor. Padded rows are independent, but a change in expert routing can change rounding in others.
        noise_floor = max(3 * _cross_row_leak(model, ids, group.device), 1e-4 if model.dtype == torch.float32 else 0.02)

    if first and requested != "sdpa" and not no_flash and group.device.type == "cuda":
        activate_newer_flash(group.device)
    model.selector = KernelSelector(flash=requested != "sdpa")
    model.set_attention("sdpa")
    problem = _check_small_batch(model, rows, expected, longest)
    # Every rank must run the same forward passes, as ZeRO-3 requires.
    if not on_any_rank(problem, group) and _cross_row_leak(model, ids, group.device) > noise_floor:
        problem = "rows in a packed batch affect each other"
    if not on_any_rank(problem, group):
        problem = _check_full_batch(model, text, longest, batch_tokens, group.device)
    if not on_any_rank(problem, group):
        model.set_attention("flash" if model.selector.uses_flash else "sdpa")
        return model.selector.warnings
    problem = problem or "the check failed on another rank"
    if requested:
        raise JobError(Reason.INVALID_SPEC, f"runtime.attention: {requested} cannot be used: {problem}. Remove it.")
    model.set_attention("padded")
    deactivate_newer_flash()
    return [f"This model trains on padded batches, which is slower: {problem}."]


def on_any_rank(problem: str | None, group: RankGroup) -> bool:
    return bool(group.all_sum(torch.tensor(float(problem is not None), device=group.device)))


def _as_sequences(*rows: Ids) -> list[TokenSequence]:
    return [TokenSequence(row, np.ones(len(row), np.uint8)) for row in rows]


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative error per token, [tokens, width] -> [tokens], so that an error in a few tokens is not averaged away."""
    return torch.div((actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1).clamp(min=1e-30))


def _cross_row_leak(model: LogProbModel, ids: Ids, device: torch.device) -> float:
    """Changes every second row, and returns the median relative change in the first token of the unchanged rows."""
    first_tokens = []
    for shift in (1, 2):
        changed = (ids + shift) % model.base.get_input_embeddings().num_embeddings
        rows = [source[start : start + 4] for start in range(0, 20, 4) for source in (changed, ids)]
        hidden, _ = model.hidden_states(collate(_as_sequences(*rows), device, "padded"))  # In order, with no sharing.
        first_tokens.append(hidden.unflatten(0, (len(rows), -1))[1::2, 0])
    return float(relative_errors(first_tokens[0], first_tokens[1]).median())


def _check_small_batch(model: LogProbModel, rows: list[TokenSequence], expected: Tensor, longest: int) -> str | None:
    """Returns why the packed `rows` do not give the `expected` hidden states, [labels, hidden_size], or None."""
    batch = collate(rows, expected.device)
    try:
        actual = model.hidden_states(batch)[0][batch.labels]
    except UnsupportedAttentionError as error:
        return str(error)
    except Exception as error:  # The same rows have just passed when padded, so the layout is the cause.
        if classify_infra_error(error):
            raise
        return f"it cannot run without a mask ({type(error).__name__})"
    # Hybrid models are exempt, since they may have layers that are only an MLP.
    if len(model.kernels) < model.config.num_hidden_layers and not model.recurrences.calls:
        return "some of its layers do not use transformers' attention interface"
    # These rows are too short to reveal a window that the model applies only through its mask.
    kernel_windows = [kernel.window for kernel in model.kernels]
    for name, window in attention_windows(model.config).items():
        if window < longest and window not in kernel_windows:
            return f"its {name} is not passed to its attention"
    errors = relative_errors(actual, expected)
    if model.dtype == torch.float32:
        agrees = bool((errors <= 1e-3).all())
    else:  # Rounding can route a token to another expert, so only each row's median error must be small.
        agrees = all(part.median() <= 0.1 for part in errors.split([len(row.ids) - 1 for row in rows]))
    return None if agrees else "a packed batch gives different results from the same rows padded"


def _check_full_batch(
    model: LogProbModel, ids: Ids, longest: int, batch_tokens: int, device: torch.device
) -> str | None:
    """Checks that two rows at the end of a full micro-batch give the same hidden states as each does alone."""
    rng, length = np.random.default_rng(0), min(longest, _MAX_COMPARED_TOKENS)
    prefix = rng.choice(ids, length // 2)
    compared = [rng.choice(ids, 6), np.concatenate([prefix, rng.choice(ids, length - len(prefix))])]
    # Enough short rows for a recurrence to share the prefix's state.
    branches = [np.append(prefix, [token, token]) for token in range(MIN_SAVED // max(len(prefix), MIN_SHARED) + 2)]
    fillers = [rng.choice(ids, longest) for _ in range(max(1, batch_tokens // longest))]
    rows = _as_sequences(*(row.astype(np.uint32) for row in [*compared, *branches, *fillers]))
    for row in rows[len(compared) + len(branches) :]:
        row.ids[0] = 0  # The tree sorts its rows, so this puts the row before the compared ones.
    model.fusion.tile(MLP_TILE_TOKENS)
    with one_layer_of_each_kind(model.base):
        batch = collate(rows, device, "sdpa", model.long_rope.threshold)
        actual = model.hidden_states(batch)[0][batch.labels[: sum(len(row) - 1 for row in compared)]]
        model.set_attention("padded")
        with without_newer_flash():
            expected = [
                model.hidden_states(collate([row], device, "padded", model.long_rope.threshold))[0] for row in rows[:2]
            ]
    model.fusion.tile(None)
    errors = relative_errors(actual, torch.cat(expected)).split([len(hidden) for hidden in expected])
    # Medians of slices: a length threshold may affect only a row's end, and one token may go to another expert.
    worst = max(float(part.median()) for part in [errors[0], *errors[1].split(max(8, length // 8))] if len(part) > 4)
    agrees = worst <= (1e-3 if model.dtype == torch.float32 else 0.06)
    return None if agrees else "a large packed batch gives different results from its rows alone"


def _check_head(model: LogProbModel, hidden: Tensor, model_logits: Tensor) -> None:
    """Sets the logit transform that reproduces `model_logits` [vocab] from `hidden` [hidden_size], or raises."""
    head = model.head
    raw = head(hidden.to(head.weight.dtype)).float()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    # Some configs name a scale that the model applies before its head, or not at all.
    for transform in (model.logit_transform, LogitTransform()):
        if raw.shape == model_logits.shape and relative_errors(transform.apply(raw), model_logits) <= tolerance:
            model.logit_transform = transform
            return
    message = "This model changes its logits in a way that the trainer does not support. Choose another model."
    raise JobError(Reason.INVALID_MODEL, message)
