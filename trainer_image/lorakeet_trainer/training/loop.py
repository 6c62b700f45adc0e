"""The training loop."""

import gc
import logging
import math
import time
from functools import partial

import torch

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec_evaluation import Split, gain
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.ipc import Evaluated, RankEvent, Resume, Started, Stepped, Warned, WorkerConfig
from lorakeet_trainer.models.fused import torch_compile
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.runs.directory import METRICS
from lorakeet_trainer.runs.eval_results import EvalResult
from lorakeet_trainer.runs.suspension import suspension_step
from lorakeet_trainer.training.checkpointing.checkpointer import Checkpointer, ShardedCheckpointer, diverged
from lorakeet_trainer.training.engine.setup import build_train_state
from lorakeet_trainer.training.evaluator import Evaluator
from lorakeet_trainer.training.launcher_client import LauncherClient
from lorakeet_trainer.training.objectives.base import CannotContinueError, Objective, ObjectiveContext
from lorakeet_trainer.training.objectives.factory import create_objective
from lorakeet_trainer.training.preemption import UpdateBarrier, save_on_stop
from lorakeet_trainer.training.schedule import evaluation_count, learning_rate, update_count

log = logging.getLogger(__name__)

_LOG_STEPS = 500


def train(worker_config: WorkerConfig, group: RankGroup, launcher: LauncherClient) -> None:
    resume = group.broadcast(worker_config.resume)
    if resume and resume.step > worker_config.plan.total_steps:
        message = f"An older trainer ran past this run's last step, to {resume.step}. Change runKey to train again."
        raise JobError(Reason.INPUT_CHANGED, message)
    loop = TrainingLoop(worker_config, group, launcher)
    try:
        _run(loop, worker_config, resume)
    except CannotContinueError:
        loop.save_last_step()
        raise


def _run(loop: "TrainingLoop", worker_config: WorkerConfig, resume: Resume | None) -> None:
    loop.begin()
    if resume is None or resume.needs_baseline:
        loop.evaluate(0)
    if worker_config.spec.evaluates_only:
        return
    loop.start(resume)
    if resume and resume.evaluate_only:
        loop.evaluate(resume.step)
        return

    step = resume.step if resume else 0
    # The last attempt may have stopped before evaluating this step, or before saving the checkpoint marked as last.
    finished = bool(
        resume
        and loop.should_evaluate(step)
        and (not resume.evaluated or loop.is_finished(step))
        and loop.evaluate_and_save(step)
    )
    suspend_at = suspension_step(worker_config.spec, worker_config.plan.total_steps) or math.inf
    while not finished and step < suspend_at:
        step += 1
        time_to_save = loop.step(step)
        if step == worker_config.plan.total_steps:
            loop.save_before_evaluating(step)
        if loop.should_evaluate(step):
            finished = loop.evaluate_and_save(step)
        elif step < suspend_at and (time_to_save or _is_multiple(step, worker_config.spec.checkpoints.every_steps)):
            loop.save(step)
    if not loop.should_evaluate(step):
        loop.evaluate_to_suspend(step)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


class TrainingLoop:
    def __init__(self, worker_config: WorkerConfig, group: RankGroup, launcher: LauncherClient) -> None:
        self._spec, self._group, self._launcher = worker_config.spec, group, launcher
        self._tokens = TokenDataset.open(worker_config.tokens)
        state = build_train_state(worker_config, self._tokens, group)
        self._plan = state.plan
        context = ObjectiveContext(self._spec.training, self._tokens, state, group, launcher.heartbeat)
        self._objective = create_objective(worker_config, context)
        args = state.files, state.engine, worker_config.staging, group, launcher
        is_lora = self._spec.method.type == "lora"
        self._checkpointer = Checkpointer(*args, self._objective.updates) if is_lora else ShardedCheckpointer(*args)
        self._objectives: dict[Split, Objective] = {"validation": self._objective}
        if self._spec.data.test:
            test_context = context._replace(tokens=self._tokens.open_test())
            self._objectives["test"] = create_objective(worker_config, test_context, caches=False)
        self._evaluator = Evaluator(self._objectives, worker_config, launcher)
        self._computed_tokens = self._total_tokens = 0
        state.model.base.get_input_embeddings().register_forward_pre_hook(lambda *_: launcher.heartbeat())
        self._evaluations_until = partial(evaluation_count, self._spec, len(self._tokens.train))
        self._best: tuple[int, float] | None = None
        self._grader_failed = False
        self._barrier = UpdateBarrier(0)
        self._saved_at = time.monotonic()
        self._unsaved_step: int | None = None
        gc.collect()
        gc.freeze()  # Otherwise a full collection would occasionally stall a step, on every rank.
        if group.rank == 0 and not self._spec.evaluates_only:
            plan = state.plan
            fraction = plan.trainable_parameters / plan.total_parameters
            log.info(
                f"Trainable parameters: {plan.trainable_parameters:,} of {plan.total_parameters:,} ({fraction:.2%}). "
                f"Ranks: {group.size} on {plan.device}, DeepSpeed ZeRO-{plan.zero_stage}, {plan.precision}, "
                f"{plan.attention} attention." + (f" The routed experts are {plan.experts}." if plan.experts else "")
            )
        self._send(Started(plan=state.plan, warnings=state.warnings))
        if state.model.images:
            from lorakeet_trainer.training.image_features import cache_features

            cache_features(state.model.images, worker_config, self._tokens, group, launcher)

    def _send(self, event: RankEvent) -> None:
        if self._group.rank == 0:
            self._launcher.send(event)

    def begin(self) -> None:
        for objective in self._objectives.values():
            objective.begin(self._send)

    def start(self, resume: Resume | None) -> None:
        """Restores the checkpoint, if there is one. From then on, a stop signal saves a checkpoint."""
        if resume:
            updates = update_count(self._spec, len(self._tokens.train), resume.step)
            folder = resume.folder if self._group.rank == 0 else None
            self._checkpointer.restore(folder, resume.step, updates)
            self._objective.restore(folder / METRICS if folder else None)
            self._barrier, self._best = UpdateBarrier(resume.step), resume.best
        save_on_stop(self._barrier, self._group, self._launcher, self._checkpointer.save)

    def step(self, step: int) -> bool:
        """Trains one step. Returns whether `checkpoints.everyMinutes` makes a checkpoint due."""
        started, training = time.perf_counter(), self._spec.training
        lr = learning_rate(training, self._plan.total_steps, step)
        minutes = self._spec.checkpoints.every_minutes
        due = minutes > 0 and time.monotonic() - self._saved_at >= 60 * minutes
        torch.manual_seed(hash((training.seed, step, self._group.rank)))  # Keeps noise reproducible after a resume.
        # A step with several updates passes the barrier after its last one. A stop before then saves the snapshot.
        if self._objective.updates == 1:
            self._objective.state.engine.before_update = lambda: self._barrier.begin(step)
        # Ranks' clocks differ, so `due` is all-reduced together with the loss.
        result = self._objective.step(step, lr, due)
        if not math.isfinite(result.grad_norm):
            raise diverged(step)
        if self._objective.updates > 1:
            self._barrier.begin(step)
        self._checkpointer.end_step()
        while torch_compile.WARNINGS:
            self._send(Warned(message=torch_compile.WARNINGS.pop()))
        self._computed_tokens += result.computed_tokens
        self._total_tokens += result.tokens
        if self._group.rank == 0 and (step in (1, self._plan.total_steps) or step % _LOG_STEPS == 0):
            saved = 1 - self._computed_tokens / self._total_tokens
            log.info(f"Step {step}: sharing prefixes has saved {saved:.0%} of the tokens.")
        metrics = dict(zip(self._objective.metric_names, result.metrics, strict=True))
        self._send(
            Stepped(
                step=step,
                loss=result.loss,
                seconds=time.perf_counter() - started,
                learning_rate=lr,
                grad_norm=result.grad_norm,
                tokens=result.tokens,
                labelled_tokens=result.labels,
                computed_tokens=result.computed_tokens,
                metrics=metrics | (result.named_metrics or {}),
                sample=result.sample,
            )
        )
        self._unsaved_step = step
        self._barrier.end(step)
        return result.should_checkpoint

    def _is_last(self, step: int) -> bool:
        return step >= self._plan.total_steps or self._objective.has_converged

    def should_evaluate(self, step: int) -> bool:
        return self._is_last(step) or self._evaluations_until(step) > self._evaluations_until(step - 1)

    def is_finished(self, step: int) -> bool:
        """Returns whether the last step or the early-stopping patience is reached. Call it after evaluating `step`."""
        patience = None if self._grader_failed else self._spec.evaluation.patience  # An incomplete score can't end it.
        since_best = self._evaluations_until(step) - self._evaluations_until(self._best[0]) if self._best else 0
        return self._is_last(step) or bool(patience and since_best >= patience)

    def evaluate(self, step: int) -> None:
        self._send(Evaluated(step=step, result=self._evaluator.evaluate(step)))

    def save_before_evaluating(self, step: int) -> None:
        """Saves the last step now, so that a crash in its evaluation costs no training. It is saved again with scores.

        A full model's checkpoint is large, so it is saved twice only if the evaluation generates every completion.
        """
        evaluates = len(self._tokens.validation) or self._spec.data.test
        if evaluates and (self._spec.method.type == "lora" or self._spec.effective_evaluation.scores_completions):
            self.save(step)
            self._checkpointer.allow_saving_again()

    def evaluate_and_save(self, step: int) -> bool:
        """Returns whether training is finished."""
        metric = self._spec.evaluation.select_by or ""

        def may_be_result(result: EvalResult) -> bool:
            score = result.worst_and_best(metric)[0]  # As in `CheckpointManifest.selection_score`.
            if metric in result.scores and (self._best is None or gain(metric, self._best[1], score) > 0):
                self._best = step, score
            self._grader_failed = bool(metric in result.details and result.details[metric].failed)
            if self._grader_failed:
                self._send(Warned(message=f"{metric} left some completions ungraded. selectBy counted them as 0."))
            return self._best[0] == step if self._best else self.is_finished(step)

        self._send(Evaluated(step=step, result=self._evaluator.evaluate(step, may_be_result)))
        finished = self.is_finished(step)
        self.save(step, last=finished)
        return finished

    def evaluate_to_suspend(self, step: int) -> None:
        """Evaluates and saves between the periodic evaluations. This counts for neither selectBy nor patience."""
        self._send(Evaluated(step=step, result=self._evaluator.evaluate(step, lambda _: False), selectable=False))
        self.save(step)

    def save(self, step: int, *, last: bool = False) -> None:
        is_best = self._best is not None and self._best[0] == step
        is_needed = is_best or step >= (suspension_step(self._spec, self._plan.total_steps) or math.inf)
        if last or self._checkpointer.make_room(optional=not is_needed):
            self._checkpointer.save(step, last=last)
            self._saved_at, self._unsaved_step = time.monotonic(), None

    def save_last_step(self) -> None:
        """Saves before a failure, so that the next attempt repeats no step."""
        if self._unsaved_step:
            self._checkpointer.make_room(optional=False)
            self._checkpointer.save(self._unsaved_step)
        self._group.barrier(self._launcher.heartbeat)  # The first rank to fail has the others killed.
