"""Builds a rank's training state: loads the model, applies the method, chooses attention and starts the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig

from lorakeet.api.plan import Plan
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Training
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.ipc import WorkerConfig
from lorakeet_trainer.models.attention_probe import choose_attention
from lorakeet_trainer.models.auto_classes import serving_class
from lorakeet_trainer.models.fused.patch import patch_model
from lorakeet_trainer.models.load import DTYPES, load_base, sharding, slow_kernel_warnings
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.methods.apply import apply_method, trainable
from lorakeet_trainer.models.router_loss import RouterLoss
from lorakeet_trainer.models.untrained_tokens import untrained_token_warnings
from lorakeet_trainer.models.value_head import ValueHead, find_head, width_of
from lorakeet_trainer.planning.autotune import rank_tokens
from lorakeet_trainer.planning.memory import MAX_MICRO_BATCH_TOKENS
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.training.checkpointing.weight_files import WeightFiles
from lorakeet_trainer.training.checkpointing.zero_state import WEIGHTS, ShardedState
from lorakeet_trainer.training.engine.auxiliary_models import (
    AuxiliaryModels,
    copy_sharing_weights,
    frozen_model,
    load_auxiliary,
    load_reward_model,
)
from lorakeet_trainer.training.engine.deepspeed_engine import Engine, adamw, connect_deepspeed
from lorakeet_trainer.training.engine.memory_plan import apply_plan, refit

MakeOptimizer = Callable[[list[torch.nn.Parameter], Training], torch.optim.Optimizer]


@dataclass(frozen=True)
class TrainState:
    model: LogProbModel
    engine: Engine
    files: WeightFiles
    plan: Plan
    warnings: list[str]
    auxiliary: AuxiliaryModels


def build_train_state(
    config: WorkerConfig,
    tokens: TokenDataset,
    group: RankGroup,
    make_optimizer: MakeOptimizer = adamw,
    load: Callable[..., Any] = load_base,
) -> TrainState:
    spec, adapter = config.spec, config.extra_models.get("adapter")
    info, rollouts = spec.objective.info, spec.objective.rollouts
    is_reward = info.head == "reward"
    plan, warnings = _fit_precision(config, group)
    connect_deepspeed()
    with sharding(spec, plan):
        base = load(config.model, spec, plan, group.device, scores=is_reward, images=config.images)
        reward, head, teacher = None, None, None
        if "reward" in info.frozen_models:
            reward, head = load_reward_model(base, spec, config.folders, plan, group.device)
        if "teacher" in info.frozen_models:
            teacher = load_auxiliary(base, spec, "teacher", config.folders, plan, group.device)
        initial_head = _initial_head(config, width_of(base), head)
        model = apply_method(base, spec, adapter, initial_head, config.naming, config.trained_tokens)
    warnings += slow_kernel_warnings(base, group.device) + _older_names(config)
    reference = copy_sharing_weights(model, copy_trainable=True) if "reference" in info.frozen_models else None
    base_ref = config.base_name, config.base_revision
    files = WeightFiles(model, spec, config.naming, config.trained_tokens, base_ref)

    policy = LogProbModel(model, DTYPES[plan.precision], spec.training.neftune_alpha, logits=not is_reward).eval()
    policy.fusion = patch_model(policy.base, policy.dtype, group.device, sharded=plan.zero_stage == 3)
    optimizer = make_optimizer(list(trainable(model).values()), spec.training)
    engine = Engine(policy, optimizer, plan, spec.training.max_grad_norm, group)
    if config.balances_routers:
        engine.router_loss = RouterLoss(policy.base, spec.training.router_aux_loss_coefficient)
    sample = tokens.sequences(tokens.train[:1])[0]
    datasets = [tokens, tokens.open_test()] if spec.data.test else [tokens]
    longest = max(each.longest_prompt() + rollouts.max_new_tokens if rollouts else each.longest() for each in datasets)
    max_tokens = min(MAX_MICRO_BATCH_TOKENS, rank_tokens(spec, config.sizes, group.size)) if config.sizes else 0
    # A plan with no estimate follows an out-of-memory error, and refit keeps its size.
    budget = (spec.runtime.micro_batch_tokens or max_tokens) if plan.memory else plan.micro_batch_tokens
    max_tokens = min(max_tokens, budget)
    if config.images:
        from lorakeet_trainer.training.engine import vision  # It is slow to import.

        vision.add_images(policy, config, group)
    # A tower calls SDPA itself, which would reach FlashAttention 3 or 4 by a path that we do not check.
    warnings += choose_attention(
        policy, spec.runtime.attention, sample, longest, group, first=not config.images, batch_tokens=max_tokens
    )
    warnings += vision.probe_images(policy, config, group) if config.images else []
    warnings += untrained_token_warnings(policy, config.added_tokens)
    policy.train()
    plan = plan.replace(attention=policy.attention, long_rope_tokens=policy.long_rope.threshold)
    plan = refit(plan, spec, config.sizes, config.gpu_bytes, policy, group)
    apply_plan(plan, policy)
    if adapter:
        ShardedState(engine, group).restore({WEIGHTS: files.read(adapter, as_start=True)}, 0)

    if rollouts:  # The trainer must score tokens under the distribution that they were sampled from.
        policy.logit_transform = policy.logit_transform.at_temperature(rollouts.temperature)
    frozen = {}
    for role, other in (("reward", reward), ("teacher", teacher)):
        if other:
            frozen[role] = frozen_model(other, plan, group.device, logits=role != "reward")
            found = choose_attention(frozen[role], None, sample, longest + len(config.closing_ids), group, first=False)
            if found := [f"The {role} model: {text}" for text in found if text not in warnings]:
                warnings += found
                policy.selector.chosen.clear()  # Its probe may have disabled the kernel that the policy chose.
    if reference:
        frozen["reference"] = _reference_model(reference, policy, plan, group)
    for each in frozen.values():
        each.fusion.tile(plan.mlp_tile_tokens)
    pad_id = getattr(frozen["reward"].config, "pad_token_id", None) if head and head.is_classifier else None
    auxiliary = AuxiliaryModels(**frozen, pad_id=pad_id)
    return TrainState(policy, engine, files, plan, warnings, auxiliary)


def _older_names(worker_config: WorkerConfig) -> list[str]:
    """Warns if a run begun under semantics 1 resumes with the training class's parameter names, not the model's."""
    spec = worker_config.spec
    config = AutoConfig.from_pretrained(worker_config.model, trust_remote_code=spec.model.trust_remote_code)
    if spec.objective.info.head == "reward" or serving_class(config).__name__ == worker_config.naming.auto_class:
        return []
    problem = f"This run began under an older trainer, and its result will not work with {config.architectures[0]}"
    return [f"{problem} or in a server. Change runKey to train it again."]


def _initial_head(worker_config: WorkerConfig, width: int, reward_head: ValueHead | None) -> ValueHead | None:
    """Returns the value head to start from: the reward model's for PPO, or the existing one for reward training."""
    if worker_config.spec.objective.info.head == "reward":
        role = "adapter" if "adapter" in worker_config.extra_models else "model"
        return find_head(worker_config.folders[role], width, worker_config.spec.models[role].uri)
    return reward_head if reward_head and reward_head.weight.shape[1] == width else None


def _reference_model(reference: Any, policy: LogProbModel, plan: Plan, group: RankGroup) -> LogProbModel:
    """Builds the reference model as a frozen copy of the initial policy.

    Disabling the adapter would not work, because PiSSA and continued adapters do not start at zero.
    """
    for name, parameter in trainable(reference).items():
        parameter.data.copy_(policy.model.get_parameter(name).data)
    model = frozen_model(reference, plan, group.device, logits=True)
    if policy.images:
        from lorakeet_trainer.training.engine.vision import share_images

        share_images(model, policy)
    model.set_attention(policy.attention)
    model.selector, model.logit_transform = policy.selector, policy.logit_transform
    return model


def _fit_precision(worker_config: WorkerConfig, group: RankGroup) -> tuple[Plan, list[str]]:
    """Falls back to fp16, with a warning, if any rank's GPU lacks bf16."""
    plan = worker_config.plan
    lacks_bf16 = plan.device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if plan.precision != "bf16" or not group.all_sum(torch.tensor(float(lacks_bf16), device=group.device)):
        return plan, []
    if worker_config.spec.runtime.precision:
        raise JobError(Reason.INVALID_SPEC, "These GPUs do not support bf16. Remove runtime.precision.")
    return plan.replace(precision="fp16"), ["These GPUs do not support bf16, so training uses fp16 with loss scaling."]
