"""Converts an Axolotl config, one section of the spec after another."""

from math import prod

from lorakeet.importers import training_arguments as arguments
from lorakeet.importers.axolotl.datasets import carry_datasets
from lorakeet.importers.axolotl.method import carry_method
from lorakeet.importers.axolotl.objective import carry_objective
from lorakeet.importers.axolotl.other_keys import classify_other_keys
from lorakeet.importers.axolotl.templates import carry_chat_template, carry_tokens
from lorakeet.importers.locations import carry_model
from lorakeet.importers.parallelism import carry_sharding, global_batch, rows_in_packed_batch
from lorakeet.importers.section import Section

_TOO_LONG = {"drop": "skip", "truncate": "truncate", "raise": "fail"}
_SHARED_BATCH = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree")
_OWN_BATCH = ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")


def convert(config: Section) -> None:
    carry_model(config, "base_model", "revision_of_model" if "revision_of_model" in config else "model_revision")
    config.carry("trust_remote_code", "model.trustRemoteCode", bool)
    carry_objective(config)
    carry_chat_template(config, carry_datasets(config))
    carry_method(config)
    carry_tokens(config)
    _carry_row_settings(config)
    _carry_batch_size(config)
    _carry_optimization(config)
    _carry_evaluation(config)
    arguments.carry_checkpoints(config, "saves_per_epoch")
    arguments.carry_hub_repository(config)
    _carry_trackers(config)
    carry_sharding(config)
    if config.get("float32", bool):
        config.set("float32", "runtime.precision", "fp32")
    classify_other_keys(config)


def _carry_row_settings(config: Section) -> None:
    if "processor_type" in config:
        _carry_images(config)
    else:
        config.carry("sequence_len", "data.maxLength", int, 512)
        config.needless("image_size image_resize_algorithm", "it applies only to images")
    if (strategy := config.get("excess_length_strategy", str) or "drop") not in _TOO_LONG:
        raise config.error("excess_length_strategy", "must be drop, truncate or raise")
    if config.draft.objective == "pretrain":
        config.needless("excess_length_strategy", "long texts are split")
    else:
        config.set("excess_length_strategy", "data.onTooLong", _TOO_LONG[strategy])
    if config.draft.objective == "sft":
        config.carry("train_on_inputs", "data.trainOnPrompts", bool)
    else:
        config.needless("train_on_inputs", "it has no effect with this objective")
    arguments.carry_validation_size(config, "val_set_size")


def _carry_images(config: Section) -> None:
    config.approximated("processor_type", "rows may have images but no audio; see method.trainVisionTower")
    config.needless("sequence_len", "Axolotl does not apply it to a model with a processor")
    config.approximated("image_resize_algorithm", "the processor's own applies")
    size = config.values.get("image_size")
    if isinstance(size, list) and len(size) == 2 and all(type(side) is int for side in size):
        pixels = size[0] * size[1]
    else:
        pixels = (config.count("image_size") or 0) ** 2
    if pixels:
        config.set("image_size", "data.maxImagePixels", pixels, "limits the area, and images keep their shape")


def _carry_batch_size(config: Section) -> None:
    draft, total = config.draft, config.count("batch_size")
    micro_batch, accumulation = config.count("micro_batch_size") or 1, config.count("gradient_accumulation_steps")
    if accumulation:
        config.needless("batch_size", "gradient_accumulation_steps overrides it")
    else:
        accumulation = max(1, (total or 1) // micro_batch)
        config.carried("batch_size")
    config.carried("micro_batch_size gradient_accumulation_steps")

    shared = prod(config.count(key) or 1 for key in _SHARED_BATCH)
    implied = shared * prod(config.count(key) or 1 for key in _OWN_BATCH)
    if config.get("use_ray", bool):
        implied = config.count("ray_num_workers") or implied
        config.carried("ray_num_workers")
    note = "counts towards the GPUs, but Lorakeet uses only data parallelism and ZeRO"
    config.approximated(" ".join((*_SHARED_BATCH, *_OWN_BATCH)), note)

    size = global_batch(draft, micro_batch, accumulation, implied, shared)
    if draft.objective == "grpo":  # TRL counts completions, and Lorakeet prompts.
        size = max(1, size // (draft.get("objective.grpo.samples") or 8))
    if config.get("sample_packing", bool):
        size = rows_in_packed_batch(config, "sample_packing", size)
    else:
        config.carried("sample_packing")
    config.set("micro_batch_size", "training.globalBatchSize", size)


def _carry_optimization(config: Section) -> None:
    arguments.carry_length(config, "num_epochs", 1)
    config.set("learning_rate", "training.learningRate", config.require("learning_rate", float))
    arguments.carry_schedule(config, "lr_scheduler", "cosine")
    is_constant = config.get("lr_scheduler", str) == "constant"
    if not (is_constant or "warmup_steps" in config or "warmup_ratio" in config):
        config.draft.set("training.warmupRatio", 0.03)
        config.draft.assumptions.append("The warmup is Axolotl's default of 3%, without its limit of 100 steps.")
    elif config.get("warmup_steps", float) == 0:
        config.set("warmup_steps", "training.warmupRatio", 0)
        config.needless("warmup_ratio", "warmup_steps overrides it")
    if config.get("lr_scheduler", str) in (None, "cosine"):
        config.carry("cosine_min_lr_ratio", "training.finalLearningRateRatio", float)
    else:
        config.needless("cosine_min_lr_ratio", "the schedule is not cosine")
    arguments.carry_optimizer(config, "optimizer")


def _carry_evaluation(config: Section) -> None:
    strategy = arguments.evaluation_strategy(config)
    if not config.draft.has_validation:
        config.needless("evals_per_epoch", "there are no validation rows")
    elif times := config.get("evals_per_epoch", int):
        config.set("evals_per_epoch", "evaluation.timesPerEpoch", times)
        strategy = "no"
    else:
        config.carried("evals_per_epoch")
        strategy = "steps" if "eval_steps" in config else strategy
    arguments.carry_evaluation(config, strategy, "early_stopping_patience")


def _carry_trackers(config: Section) -> None:
    project, entity = config.get("wandb_project", str), config.get("wandb_entity", str)
    is_offline = config.get("wandb_mode", str) in ("offline", "disabled")
    if (project or config.get("use_wandb", bool)) and not is_offline:
        project = f"{entity}/{project}" if entity and project else project
        arguments.add_tracker(config, "use_wandb wandb_project wandb_entity", "wandb", project)
    experiment = config.get("mlflow_experiment_name", str)
    if experiment or config.get("use_mlflow", bool):
        arguments.add_tracker(config, "use_mlflow mlflow_experiment_name", "mlflow", experiment)
