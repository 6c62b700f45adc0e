"""Refits the plan to the GPU memory that is actually free, and applies the plan to the model."""

import logging
from typing import Any

import torch
import torch.distributed as dist

from lorakeet.api.plan import Plan
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.models.introspection import decoder_layers, trained_layers
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.profiling.layer_profile import profile_layers
from lorakeet_trainer.models.profiling.model_profile import with_profiles
from lorakeet_trainer.planning.autotune import fit_plan, usable_bytes
from lorakeet_trainer.planning.memory import host_bytes
from lorakeet_trainer.planning.sizes import Sizes
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.process.errors import classify_infra_error

log = logging.getLogger(__name__)


def device_bytes(device: torch.device) -> int | None:
    """Returns the GPU memory that this process has reserved plus what is free. Other processes may share the GPU."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def refit(
    plan: Plan, spec: Spec, sizes: Sizes | None, gpu_bytes: int | None, model: LogProbModel, group: RankGroup
) -> Plan:
    """Refits all but the ZeRO stage. A plan with no estimate follows an out-of-memory error, and is not refitted."""
    limits = [limit for limit in (device_bytes(group.device), gpu_bytes) if limit]
    runtime = spec.runtime.replace(zero_stage=plan.zero_stage)
    if not model.base.supports_gradient_checkpointing:
        if runtime.gradient_checkpointing:
            message = "This model does not support gradient checkpointing. Remove runtime.gradientCheckpointing."
            raise JobError(Reason.INVALID_SPEC, message)
        runtime = runtime.replace(gradient_checkpointing=False)
        plan = plan.replace(gradient_checkpointing=False, checkpointed_layers=None, offload_activations=None)
    if not limits or sizes is None:
        return plan
    if plan.memory:
        sizes = _profile_on_device(sizes, model, group.device) if plan.zero_stage < 3 else sizes
        min_bytes = torch.tensor(min(limits))
        dist.all_reduce(min_bytes, dist.ReduceOp.MIN, group.cpu_group)
        plan = group.broadcast(fit_plan(spec.replace(runtime=runtime), sizes, plan, usable_bytes(int(min_bytes))))
    # This pod's memory request is fixed, but the next attempt's must cover any offloading added since preflight.
    return plan.replace(host_memory_bytes=max(plan.host_memory_bytes or 0, host_bytes(spec, plan, sizes)))


def _profile_on_device(sizes: Sizes, model: LogProbModel, device: torch.device) -> Sizes:
    """Profiles the layers again. Preflight has no GPU, and recurrent layers' CPU kernels save far more activations."""
    try:
        return sizes.replace(model=with_profiles(sizes.model, profile_layers(model, device), model.dtype))
    except Exception as error:  # A model's own code may call its layers in any way.
        if classify_infra_error(error):
            raise
        log.warning("Could not profile a layer, so the memory plan uses preflight's sizes: %.200r", error)
        return sizes


def apply_plan(plan: Plan, model: LogProbModel) -> None:
    base, checkpointed = model.base, []
    model.fusion.tile(plan.mlp_tile_tokens)
    if plan.gradient_checkpointing:
        offload = bool(plan.offload_activations) and plan.device == "cuda"
        # Re-entrant checkpointing gives no gradients when the embeddings are frozen.
        base.activation_checkpointing_enable({"use_reentrant": False}, offload=offload)
        base.disable_input_require_grads()
        # Checkpoint the first layers: when they are recomputed, the later layers' activations are already freed.
        checkpointed = trained_layers(base)[: plan.checkpointed_layers]
    if model.images and model.images.tower.is_trained:
        model.images.tower.checkpoint_layers()
    layers: Any = decoder_layers(base) if base.is_activation_checkpointing else []
    for layer in layers:
        if hasattr(layer, "gradient_checkpointing"):
            layer.gradient_checkpointing = layer in checkpointed
