"""Evaluates the model on the validation and test rows. Every rank takes part and gets the same scores."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from lorakeet.api.spec_evaluation import Split
from lorakeet_trainer.data.batching.collate import collate
from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.image_tokens import Ids, without_images
from lorakeet_trainer.evaluation.scoring import score_completions, summarize
from lorakeet_trainer.ipc import Activity, Computed, WorkerConfig
from lorakeet_trainer.models.fused.torch_compile import eager
from lorakeet_trainer.runs.eval_results import EvalResult, ScoredRow
from lorakeet_trainer.runs.eval_rows import EvalRows, baseline_name, unpack_rows
from lorakeet_trainer.training.checkpointing.checkpointer import diverged
from lorakeet_trainer.training.launcher_client import LauncherClient
from lorakeet_trainer.training.objectives.base import Objective
from lorakeet_trainer.training.split_runner import SplitRunner

log = logging.getLogger(__name__)

_REFERENCE_START, _REFERENCE_END = 32, 96


class Evaluator:
    def __init__(self, objectives: dict[Split, Objective], config: WorkerConfig, launcher: LauncherClient) -> None:
        """`objectives` has the training objective for the validation rows, and a copy that reads the test rows."""
        self._objectives, self._config, self._launcher = objectives, config, launcher
        self._objective = objectives["validation"]
        self._state, self._group = self._objective.state, self._objective.group
        self._baselines: dict[Split, EvalRows] = self._group.broadcast(
            {split: unpack_rows(path.read_bytes()) for split, path in config.baselines.items()}
        )
        self._last_report = (0.0, "")

    @torch.no_grad()
    def evaluate(self, step: int, needs_test: Callable[[EvalResult], bool] = lambda _: True) -> EvalResult:
        """`needs_test` gets the validation result, and says whether this step can become the run's result."""
        self._state.model.eval()
        result = self._evaluate_split("validation", step) if len(self._objective.tokens.validation) else EvalResult()
        if needs_test(result) and "test" in self._objectives:
            test = self._evaluate_split("test", step)
            result = result.replace(test=test.replace(samples=[], data_digest=self._config.test_digest))
        result = result.replace(
            step=step, reference=self._score_reference_rows(step), precision=self._state.plan.precision
        )
        self._state.model.train()
        return result

    def _evaluate_split(self, split: Split, step: int) -> EvalResult:
        objective, baseline = self._objectives[split], self._baselines.get(split)
        if step == 0 and baseline:
            if self._group.rank == 0:
                log.info("Reusing the stored %s results of the untrained model.", split)
            rows = baseline
        else:
            on_progress = partial(self._report, split, step)
            rows = SplitRunner(objective, self._config, on_progress).run(baseline, is_baseline=step == 0)
        if not math.isfinite(sum(rows.values["loss"].sums)):
            raise diverged(step)
        result = None
        if self._group.rank == 0:
            rows = score_completions(
                rows,
                self._config.spec.effective_evaluation,
                self._config.grader_access,
                lambda row: objective.tokens.columns(objective.tokens.validation[row]),
                lambda name, *counts: self._report(split, step, f"Grading {{}} completions with {name}", *counts),
            )
            result = summarize(rows, baseline if step else None, self._config.spec.effective_evaluation)
            result = result.replace(rows_file=self._store(rows, split, step))
        self._group.barrier(self._launcher.heartbeat)  # A remote grader can take longer than the stall timeout.
        if step == 0:
            self._baselines[split] = rows
        shared = self._group.broadcast(result)
        assert shared
        return shared

    def _store(self, rows: EvalRows, split: Split, step: int) -> str | None:
        """Hands the rows to the launcher to upload, if a later attempt or predictions.jsonl may need them."""
        name, content = rows.pack()
        if step == 0 and (key := self._config.baseline_keys.get(split)):
            name = baseline_name(key)
        elif not rows.completions:
            return None
        file = self._config.staging / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        self._launcher.send(Computed(file=file, name=name))
        return name

    def _report(self, split: Split, step: int, template: str, done: int, total: int) -> None:
        self._launcher.heartbeat()
        when = " before training" if step == 0 and self._state.plan.total_steps else ""
        what, (reported_at, reported) = template.format(split) + when, self._last_report
        if self._group.rank == 0 and (what != reported or time.monotonic() - reported_at >= 1):
            self._last_report = time.monotonic(), what
            self._launcher.send(Activity(text=f"{what}: {done}/{total}"))

    def _score_reference_rows(self, step: int) -> list[ScoredRow]:
        """Scores the start and end of two training rows, unbatched. Export verifies its result against these scores."""
        model, tokens, scored = self._state.model, self._objective.tokens, []
        for all_ids, _ in tokens.sequences(tokens.train[[0, -1]])[:2]:
            text = without_images(all_ids)
            ids = np.concatenate([text[:_REFERENCE_START], text[_REFERENCE_START:][-_REFERENCE_END:]])
            scored.append(ScoredRow(ids=ids.tolist(), scores=self._score_end(ids, len(ids) - 1, step)))
        if model.images and self._config.images:
            from lorakeet_trainer.models.vision.sample import process_sample

            tower, stored = model.images.tower, self._config.images.sample
            sample = process_sample(stored, tower.processor, tower.archive, model.images.token_id)
            scored.append(ScoredRow(ids=stored, scores=self._score_end(sample.ids, sample.tokens_after, step)))
        return scored

    def _score_end(self, ids: Ids, count: int, step: int) -> list[float]:
        """Scores the last `count` tokens."""
        model, row = self._state.model, TokenSequence(ids, (np.arange(len(ids)) >= len(ids) - count).astype(np.uint8))
        batch = collate([row], self._group.device, model.attention, model.long_rope.threshold)
        with eager():  # These batches are too small to be worth compiling.
            outputs = self._state.engine.forward(batch).view(-1, count)[0]
        if not outputs.isfinite().all():
            raise diverged(step)
        return [round(value, 4) for value in outputs.tolist()]
