"""A step's rows and learning rate are pure functions of the step, so resuming needs one integer."""

import math
from functools import lru_cache

import numpy as np

from lorakeet.api.spec import Spec, Training
from lorakeet_trainer.data.dataset import Indices


def total_steps(training: Training, rows: int) -> int:
    limits = [] if training.max_steps is None else [training.max_steps]
    if training.epochs:
        # Round first, or floating-point error could add a step to a product that should be an integer.
        limits.append(max(1, math.ceil(round(training.epochs * math.ceil(rows / training.global_batch_size), 6))))
    return min(limits)


def evaluation_count(spec: Spec, rows: int, steps: int) -> int:
    """Counts the periodic evaluations in the first `steps` steps."""
    evaluation, steps_per_epoch = spec.evaluation, math.ceil(rows / spec.training.global_batch_size)
    if evaluation.every_steps:
        return steps // evaluation.every_steps
    per_epoch = evaluation.times_per_epoch or (1 if evaluation.select_by else 0)
    return steps * min(per_epoch, steps_per_epoch) // steps_per_epoch


def update_count(spec: Spec, rows: int, steps: int) -> int:
    """Counts the optimizer updates in the first `steps` steps. An empty PPO mini-batch makes no update."""
    if not (rollouts := spec.objective.rollouts):
        return steps
    batch_size = spec.training.global_batch_size
    steps_per_epoch = math.ceil(rows / batch_size)
    last_rows, epochs = rows - (steps_per_epoch - 1) * batch_size, steps // steps_per_epoch
    batches = rollouts.mini_batches
    return rollouts.epochs * ((steps - epochs) * min(batch_size, batches) + epochs * min(last_rows, batches))


def step_rows(training: Training, rows: int, step: int) -> Indices:
    """Returns a step's indices into the training rows. Steps count from 1, and an epoch's last step may be short."""
    batch_size = training.global_batch_size
    epoch, offset = divmod(step - 1, math.ceil(rows / batch_size))
    return _shuffled(rows, training.seed, epoch)[offset * batch_size : (offset + 1) * batch_size]


def used_rows(training: Training, train: Indices, steps: int) -> Indices:
    """Returns the distinct rows of `train` that the first `steps` steps use."""
    steps = min(steps, math.ceil(len(train) / training.global_batch_size))
    return np.unique(
        np.concatenate([train[:0], *(train[step_rows(training, len(train), n + 1)] for n in range(steps))])
    )


@lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> Indices:
    # NumPy keeps a bit generator's raw stream stable across versions, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, epoch]).random_raw(rows), kind="stable")


def learning_rate(training: Training, steps: int, step: int) -> float:
    """Returns the learning rate of a step. It is never zero, since that step would be wasted."""
    assert training.learning_rate is not None
    warmup = math.ceil(round(training.warmup_ratio * steps, 6))
    warmup = warmup if training.warmup_steps is None else training.warmup_steps
    if step <= warmup:
        return training.learning_rate * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    final = training.final_learning_rate_ratio
    return training.learning_rate * (final + (1 - final) * factors[training.schedule])
