"""Runs the model over one split's rows: the objective's metrics, greedy completions, and KL from the base model."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.eval_prompts import EvalPrompt, decode_completion
from lorakeet_trainer.data.image_tokens import distinct_images
from lorakeet_trainer.evaluation.classes import training_labels
from lorakeet_trainer.evaluation.generation import Sampling, generate
from lorakeet_trainer.evaluation.scoring import decoded, stripped
from lorakeet_trainer.ipc import WorkerConfig
from lorakeet_trainer.planning.memory import generation_tokens
from lorakeet_trainer.runs.directory import DECODER
from lorakeet_trainer.runs.eval_results import Sample
from lorakeet_trainer.runs.eval_rows import BaseSample, Completion, EvalRows, RowValues
from lorakeet_trainer.training.objectives.base import Objective, in_chunks

_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 8, 64, 2000
_KL_TOKENS = 32  # Per prompt.


class SplitRunner:
    def __init__(
        self, objective: Objective, config: WorkerConfig, on_progress: Callable[[str, int, int], None]
    ) -> None:
        """`on_progress` gets a description with {} for the split's name, the number done, and the total."""
        self._objective, self._state, self._rows = objective, objective.state, objective.tokens.validation
        self._config, self._settings, self._on_progress = config, config.spec.effective_evaluation, on_progress
        self._decoder = Tokenizer.from_file(str(config.tokens / DECODER))

    def run(self, baseline: EvalRows | None, *, is_baseline: bool) -> EvalRows:
        values, scored = self._row_values(), self._settings.scores_completions
        if not np.isfinite(values["loss"].sums).all():  # The caller reports it. Generating could only fail too.
            return EvalRows.model_construct(values=values)
        # Without a metric that needs them all, only the samples are generated, evenly spread: the data may be sorted.
        prompts = self._prompts(1 if scored else -(-len(self._rows) // _SAMPLES))
        shown = slice(None, None, -(-len(prompts) // _SAMPLES) or 1)
        completions = self._complete(prompts if scored else prompts[shown], None if scored else _SAMPLE_TOKENS)
        samples = [
            Sample(
                prompt=each.prompt[-_SAMPLE_CHARACTERS:],
                expected=each.reference[:_SAMPLE_CHARACTERS],
                answer=each.text[:_SAMPLE_CHARACTERS],
                images=each.images,
            )
            for each in (completions[shown] if scored else completions)
        ]
        rows = EvalRows(values=values, samples=samples, completions=[*map(stripped, completions)] if scored else [])
        if "macroF1" in self._settings.wanted:
            rows = rows.replace(labels=baseline.labels if baseline else self._labels())
        if "kl" in self._settings.wanted and "kl" not in values:
            rows = self._with_kl(rows, None if is_baseline else baseline)
        return rows

    def _row_values(self) -> dict[str, RowValues]:
        chunks, done = [], 0
        for number, rows in enumerate(in_chunks(self._rows)):
            self._on_progress("Computing the {} loss", done, len(self._rows))
            chunks.append(self._objective.row_values(rows, number))
            done += len(rows)
        joined = {name: np.concatenate([chunk[name] for chunk in chunks], axis=1).tolist() for name in chunks[0]}
        # Not validated, since a diverged model's values are not finite.
        return {name: RowValues.model_construct(sums=sums, counts=counts) for name, (sums, counts) in joined.items()}

    def _prompts(self, stride: int) -> list[tuple[int, EvalPrompt]]:
        """Returns the prompts of every `stride`-th row, each with its row's position."""
        rows, prompts_of = self._rows, self._objective.eval_prompts
        return [(row, prompt) for row in range(0, len(rows), stride) for prompt in prompts_of(rows[row : row + 1])]

    def _text(self, ids: list[int]) -> str:
        return decode_completion(self._decoder, ids, self._config.stop_ids)

    def _labels(self) -> list[str]:
        return sorted({self._text(list(ids)).strip() for ids in training_labels(self._config.tokens)})

    def _limit(self, prompt: EvalPrompt, cap: int | None) -> int:
        rollouts = self._config.spec.objective.rollouts
        expected = len(prompt.expected) or _SAMPLE_TOKENS
        # A grader can accept a completion that is worded differently, and so is longer than the reference.
        graded = rollouts.max_new_tokens if rollouts else expected + max(expected, 32)
        limit = self._settings.max_new_tokens or (graded if self._settings.graders else expected * 5 // 4 + 8)
        return self._within_context(prompt, min(limit, cap or limit))

    def _within_context(self, prompt: EvalPrompt, limit: int) -> int:
        context = getattr(self._state.model.config, "max_position_embeddings", None)
        return max(1, min(limit, context - len(prompt.prompt))) if context else limit

    def _generate(
        self, what: str, prompts: list[EvalPrompt], limits: list[int], sampling: Sampling | None = None
    ) -> list[list[int]]:
        if not prompts:
            return []
        plan = self._state.plan
        self._on_progress(what, 0, len(prompts))
        return generate(
            self._state.model,
            prompts,
            limits,
            self._config.stop_ids,
            generation_tokens(plan),
            self._objective.group,
            synced=plan.zero_stage == 3,
            sampling=sampling,
            on_progress=lambda done: self._on_progress(what, done, len(prompts)),
            heartbeat=self._objective.heartbeat,
        )

    def _complete(self, numbered: list[tuple[int, EvalPrompt]], cap: int | None) -> list[Completion]:
        prompts = [prompt for _, prompt in numbered]
        outputs = self._generate("Generating {} completions", prompts, [self._limit(each, cap) for each in prompts])
        stop_ids = self._config.stop_ids
        completions = [
            decoded(self._decoder, stop_ids, *item, ids) for item, ids in zip(numbered, outputs, strict=True)
        ]
        if not (images := self._state.model.images):
            return completions
        digests = ([*map(images.tower.archive.digest, distinct_images(each.prompt))] for each in prompts)
        return [each.replace(images=own) for each, own in zip(completions, digests, strict=True)]

    def _with_kl(self, rows: EvalRows, baseline: EvalRows | None) -> EvalRows:
        """Adds KL(base || model) per token: the mean of log p_base - log p_model, over tokens sampled from the base.

        The samples and their logprobs are stored before training, so no second model is ever held in memory.
        """
        numbered = self._prompts(1)
        prompts = [prompt for _, prompt in numbered]
        if baseline:
            sampled = [each.ids for each in baseline.base_samples]
        else:
            limits = [self._within_context(each, _KL_TOKENS) for each in prompts]
            rollouts = self._config.spec.objective.rollouts  # The model's logprobs are at this temperature.
            sampling = Sampling(rollouts.temperature if rollouts else 1.0, [0])
            sampled = self._generate("Sampling {} completions for kl", prompts, limits, sampling)
        logprobs = self._logprobs(prompts, sampled)
        samples = [BaseSample(ids=ids, logprob=logprob) for ids, logprob in zip(sampled, logprobs, strict=True)]
        sums, counts = np.zeros((2, len(self._rows)))
        for (row, _), base, own in zip(numbered, baseline.base_samples if baseline else samples, samples, strict=True):
            sums[row] += base.logprob - own.logprob
            counts[row] += len(own.ids)
        values = rows.values | {"kl": RowValues(sums=sums.tolist(), counts=counts.tolist())}
        return rows.replace(values=values, base_samples=[] if baseline else samples)

    def _logprobs(self, prompts: list[EvalPrompt], completions: list[list[int]]) -> list[float]:
        pairs = zip(prompts, completions, strict=True)
        sequences = [TokenSequence.from_completion(item.prompt, ids) for item, ids in pairs]
        on_batch = partial(self._on_progress, "Computing the {} kl, in batches")
        return list(self._objective.sequence_logprobs(sequences, on_batch).tolist())
