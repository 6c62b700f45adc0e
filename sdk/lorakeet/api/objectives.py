"""The registry of objectives: the properties that code outside an objective's own module may depend on.

To add an objective, describe it here, add its settings to spec_objective.py, and implement its loss in the trainer's
training/objectives/.
"""

from dataclasses import dataclass
from typing import Literal

from lorakeet.api.spec_evaluation import MATCHES, Metric

ObjectiveType = Literal["sft", "pretrain", "reward", "dpo", "ppo", "grpo", "distill", "kto", "orpo", "simpo"]
_GENERATED: tuple[Metric, ...] = (*MATCHES, "macroF1", "kl")
RowType = Literal["completion", "text", "pair", "unpaired", "prompt"]


@dataclass(frozen=True)
class ObjectiveInfo:
    row_type: RowType
    """What a dataset row holds: completions to train on, plain text, a preference pair, a completion with a
    true or false label, or a prompt."""
    metrics: tuple[Metric, ...] = ()
    """The validation metrics that the objective always reports, besides the loss."""
    optional_metrics: tuple[Metric, ...] = ()
    """The additional validation metrics that a job can request."""
    head: Literal["lm", "reward", "lm_and_value"] = "lm"
    """The trained model's outputs: logits, a scalar reward, or logits and a critic's values."""
    frozen_models: tuple[Literal["reference", "reward", "teacher"], ...] = ()
    """The auxiliary models that each rank holds besides the trained model. ZeRO-3 cannot shard them."""
    caches_reference: bool = False
    """Whether the reference log-probabilities are computed once, and kept in the run folder."""
    relative_metrics: tuple[Metric, ...] = ()
    """The metrics that compare the model with the one that the run started from, and so mean nothing at step 0."""
    keeps_columns: bool = False
    """Whether a tokenized row keeps the dataset's other columns."""
    keeps_answer: bool = False
    """Whether a prompt row keeps its own completion, as the reference for graders and metrics."""
    training_metrics: tuple[str, ...] = ()
    """The other keys of metrics.jsonl that the report draws."""
    learning_rate_divisor: int = 1
    """The objective's default learning rate is the method's default divided by this."""

    @property
    def takes_images(self) -> bool:
        """Reward models and teachers have no vision tower of their own, and plain text has no place for an image."""
        return self.head == "lm" and self.row_type != "text" and "teacher" not in self.frozen_models


OBJECTIVES: dict[ObjectiveType, ObjectiveInfo] = {
    "sft": ObjectiveInfo("completion", optional_metrics=_GENERATED),
    "pretrain": ObjectiveInfo("text", optional_metrics=_GENERATED),
    "reward": ObjectiveInfo("pair", ("accuracy", "margin"), head="reward"),
    "dpo": ObjectiveInfo(
        "pair",
        ("accuracy", "margin"),
        _GENERATED,
        caches_reference=True,
        relative_metrics=("loss", "accuracy", "margin"),
        learning_rate_divisor=10,
    ),
    "ppo": ObjectiveInfo(
        "prompt",
        ("reward", "kl"),
        head="lm_and_value",
        frozen_models=("reference", "reward"),
        relative_metrics=("kl",),
        keeps_columns=True,
        learning_rate_divisor=10,
    ),
    "grpo": ObjectiveInfo(
        "prompt",
        ("reward",),
        _GENERATED,
        keeps_columns=True,
        keeps_answer=True,
        training_metrics=("equalRewards", "completionLength", "cutOff", "entropy", "logprobGap"),
        learning_rate_divisor=10,
    ),
    "distill": ObjectiveInfo(
        "prompt",
        optional_metrics=_GENERATED,
        frozen_models=("teacher",),
        keeps_answer=True,
        training_metrics=("completionLength", "cutOff", "entropy"),
    ),
    "kto": ObjectiveInfo(
        "unpaired",
        ("accuracy", "margin"),
        _GENERATED,
        caches_reference=True,
        relative_metrics=("loss", "accuracy", "margin"),
        keeps_columns=True,
        training_metrics=("referencePoint",),
        learning_rate_divisor=10,
    ),
    "orpo": ObjectiveInfo("pair", ("accuracy", "margin"), _GENERATED),
    "simpo": ObjectiveInfo("pair", ("accuracy", "margin"), _GENERATED, learning_rate_divisor=10),
}


def default_objective(row_type: RowType) -> ObjectiveType:
    """Returns the objective that `lorakeet init` suggests for a row type, which is never the reward objective."""
    return next(name for name, info in OBJECTIVES.items() if info.row_type == row_type and info.head != "reward")
