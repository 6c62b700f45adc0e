"""Generates completions, with the prompts spread over the ranks.

Rows use continuous batching (continuous_batching.py) where cache_probe.py has verified it for the model. All other
rows go through transformers' `generate` in padded batches.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from lorakeet_trainer.data.batching.attention_layout import to_device
from lorakeet_trainer.data.eval_prompts import EvalPrompt
from lorakeet_trainer.data.image_tokens import without_images
from lorakeet_trainer.evaluation.cache_probe import max_cached_length
from lorakeet_trainer.evaluation.continuous_batching import run_to_completion
from lorakeet_trainer.evaluation.kv_cache import KvCache
from lorakeet_trainer.evaluation.scheduler import Row, Scheduler, rows_of_rank
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.process.distributed import RankGroup

_MAX_BATCH_ROWS = 128
_SAMPLED_ROWS = 64  # Rows per chunk in sampling, which makes several fp64 copies of their logits.


class Sampling(NamedTuple):
    """Each prompt has its own random stream, so its completion is the same in any batch and on any rank.

    There is no top-k or top-p, because the objectives treat the full distribution as the policy.
    """

    temperature: float
    seed: list[int]

    def draws(self, index: int, count: int) -> NDArray[np.float64]:
        """Returns the first `count` uniform numbers of prompt `index`, one for each token."""
        return np.random.default_rng([*self.seed, index]).random(count)

    def choose(self, logits: Tensor, draws: list[float]) -> tuple[Tensor, Tensor]:
        """Returns the tokens and their logprobs, both [rows], for `logits` [rows, vocabulary]."""
        points, tokens, probs = to_device(draws, logits.device, np.float64)[:, None], [], []
        for chunk, chunk_points in zip(logits.split(_SAMPLED_ROWS), points.split(_SAMPLED_ROWS), strict=True):
            pmf = (chunk.double() / self.temperature).softmax(dim=-1)  # [rows, vocabulary]
            cdf = pmf.cumsum(dim=-1)
            tokens.append(torch.searchsorted(cdf, chunk_points * cdf[:, -1:], right=True).clamp_(max=cdf.shape[1] - 1))
            probs.append(pmf.gather(1, tokens[-1]))
        return torch.cat(tokens).squeeze(1), torch.cat(probs).squeeze(1).log_()


class GenerationSettings(NamedTuple):
    model: LogProbModel
    stop_ids: list[int]
    token_budget: int
    group: RankGroup
    synced: bool
    sampling: Sampling | None
    heartbeat: Callable[[], None]


def generate(
    model: LogProbModel,
    prompts: list[EvalPrompt],
    limits: list[int],
    stop_ids: list[int],
    token_budget: int,
    group: RankGroup,
    *,
    synced: bool = False,
    sampling: Sampling | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
    heartbeat: Callable[[], None] = lambda: None,
) -> list[list[int]]:
    """Returns each prompt's completion, up to its limit or first stop token. Decoding is greedy without `sampling`.

    Set `synced` if all ranks must run every forward pass together, as under ZeRO-3.
    `on_progress` receives the number of finished prompts whenever it grows. With several ranks it is an estimate.
    """
    rows = [Row(index, item.prompt, limit) for index, (item, limit) in enumerate(zip(prompts, limits, strict=True))]
    if rows:
        settings = GenerationSettings(model, stop_ids, token_budget, group, synced, sampling, heartbeat)
        complete_rows(settings, rows, on_progress)
    return [row.completion for row in rows]


def complete_rows(
    settings: GenerationSettings, rows: list[Row], on_progress: Callable[[int], None] = lambda _: None
) -> None:
    """Fills in every row's completion and logprobs, on every rank."""
    model, group = settings.model, settings.group
    settings = settings._replace(synced=settings.synced and group.size > 1)
    max_length = max_cached_length(model, without_images(max((row.prompt for row in rows), key=len)), group)
    short, long, padded = _split_by_path(rows, max_length, model.long_rope.threshold)
    reported = 0

    def report(earlier: int, finished: int) -> None:
        nonlocal reported
        if earlier + finished > reported:
            reported = earlier + finished
            on_progress(reported)

    earlier = 0
    for complete, part in ((_complete_continuously, short), (_complete_continuously, long), (_complete_padded, padded)):
        if part:
            complete(settings, part, partial(report, earlier))
            earlier += len(part)
    local = {row.index: (row.completion, row.logprobs) for row in rows if row.completion}
    gathered = [local] * group.size
    if group.size > 1:
        group.barrier(settings.heartbeat)  # Another rank's completions can take longer than the stall timeout.
        dist.all_gather_object(gathered, local, group.cpu_group)
    report(0, len(rows))
    results = {index: result for rank_part in gathered for index, result in rank_part.items()}
    for row in rows:
        row.completion, row.logprobs = results[row.index]


def _split_by_path(rows: list[Row], max_length: int, long_rope: int | None) -> tuple[list[Row], list[Row], list[Row]]:
    """Returns the rows for continuous batching with LongRoPE's short factors, with its long ones, and the others.

    A forward pass has one set of factors. A row that may cross the threshold is left to transformers, whose models
    each have their own rule for the keys that are already cached.
    """
    short: list[Row] = []
    long: list[Row] = []
    padded: list[Row] = []
    for row in rows:
        if row.max_length > max_length or (long_rope and len(row.prompt) <= long_rope < row.max_length):
            padded.append(row)
        else:
            (long if long_rope and len(row.prompt) > long_rope else short).append(row)
    return short, long, padded


def _complete_continuously(settings: GenerationSettings, rows: list[Row], on_progress: Callable[[int], None]) -> None:
    group, sampling = settings.group, settings.sampling
    local = rows_of_rank(rows, group.rank, group.size)
    scheduler = Scheduler(local, settings.stop_ids, settings.token_budget)
    draws = {row: sampling.draws(row.index, row.limit) for row in local} if sampling else {}

    def choose(running: list[Row], logits: Tensor) -> Tensor:
        if not sampling:
            return logits.argmax(dim=-1)
        return _sample(sampling, running, logits, [draws[row][len(row.completion)] for row in running])

    run_to_completion(
        scheduler,
        KvCache(settings.model, scheduler.capacity, settings.token_budget, group.device),
        choose,
        synced_with=group if settings.synced else None,
        after_step=lambda: on_progress(len(rows) * (len(local) - scheduler.unfinished) // len(local)),
    )


def _complete_padded(settings: GenerationSettings, rows: list[Row], on_progress: Callable[[int], None]) -> None:
    model, stop_ids, group = settings.model, settings.stop_ids, settings.group
    context = getattr(model.config, "max_position_embeddings", None)
    batches = _batches(rows, settings.token_budget, model.long_rope.threshold, context)
    with model.padded_mode(), _default_generation_config(model):
        for first in range(0, len(batches), group.size):
            # With `synced`, a rank that has no batch left repeats the last one.
            if first + group.rank >= len(batches) and not settings.synced:
                break
            batch = batches[min(first + group.rank, len(batches) - 1)]
            width, limit = max(len(row.prompt) for row in batch), max(row.limit for row in batch)
            ids, mask = np.full((len(batch), width), stop_ids[0]), np.zeros((len(batch), width), np.int64)
            for index, row in enumerate(batch):
                ids[index, -len(row.prompt) :], mask[index, -len(row.prompt) :] = row.prompt, 1
            processors = [_logits_processor(settings.sampling, batch, width, limit)] if settings.sampling else []
            inputs = {"input_ids": torch.from_numpy(ids).to(group.device)}
            if model.images:
                inputs = model.images.for_padded(inputs["input_ids"], ids.ravel().astype(np.uint32))
            output = model.base.generate(
                **inputs,
                attention_mask=torch.from_numpy(mask).to(group.device),
                max_new_tokens=limit,
                logits_processor=LogitsProcessorList(processors),
                do_sample=False,
                use_cache=True,
                eos_token_id=stop_ids,
                pad_token_id=stop_ids[0],
                synced_gpus=settings.synced,
            )
            for row, tokens in zip(batch, output[:, width:].tolist(), strict=True):
                end = next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
                row.completion = tokens[: min(end, row.limit)]
                row.logprobs = row.logprobs[: len(row.completion)]
            on_progress(sum(map(len, batches[: first + group.size])))


def _sample(sampling: Sampling, rows: list[Row], logits: Tensor, draws: list[float]) -> Tensor:
    tokens, logprobs = sampling.choose(logits, draws)
    for row, logprob in zip(rows, logprobs.tolist(), strict=True):
        row.logprobs.append(logprob)
    return tokens


def _logits_processor(
    sampling: Sampling, batch: list[Row], width: int, limit: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a logits processor that samples a token and makes the logits one-hot, so greedy decoding picks it."""
    draws = np.stack([sampling.draws(row.index, limit) for row in batch])

    def process(ids: Tensor, logits: Tensor) -> Tensor:
        tokens = _sample(sampling, batch, logits, draws[:, ids.shape[1] - width].tolist())
        return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

    return process


def _batches(rows: list[Row], token_budget: int, long_rope: int | None, context_length: int | None) -> list[list[Row]]:
    """Groups rows into batches of similar length, to minimize padding."""
    batches: list[list[Row]] = []
    width = max_new = 0
    for row in sorted(rows, key=lambda row: (-len(row.prompt), -row.limit)):
        max_new = max(max_new, row.limit)
        # LongRoPE switches factors for the entire batch as soon as one row passes its threshold.
        incompatible = long_rope and len(row.prompt) <= long_rope < width + max_new
        # Every row runs to the batch's largest limit, and some models have no positions past their context length.
        incompatible = incompatible or (context_length and width + max_new > context_length)
        size = len(batches[-1]) + 1 if batches else 0
        if not 0 < size <= _MAX_BATCH_ROWS or size * (width + max_new) > token_budget or incompatible:
            batches.append([])
            width, max_new = len(row.prompt), row.limit
        batches[-1].append(row)
    return batches


@contextmanager
def _default_generation_config(model: LogProbModel) -> Iterator[None]:
    base, config = model.base, model.base.generation_config
    base.generation_config = GenerationConfig()  # The model's own config may sample or penalize repetition.
    try:
        yield
    finally:
        base.generation_config = config
