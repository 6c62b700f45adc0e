"""Compares outputs and gradients with autograd, and with a plain transformers and PEFT loop in fp32."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.attention import current_flash_attention_impl
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.image_tokens import Ids
from lorakeet_trainer.gpu_check.checks import require
from lorakeet_trainer.gpu_check.setups import RANK, Machine, Trainer, random_rows
from lorakeet_trainer.ipc import WorkerConfig
from lorakeet_trainer.models.attention.flash_kernels import FlashAttnKernel, TorchFlashKernel
from lorakeet_trainer.models.attention.kernel import Kernel
from lorakeet_trainer.models.attention.kernel_selection import (
    LayerShape,
    activate_newer_flash,
    kernel_mismatch,
    why_no_flash,
)
from lorakeet_trainer.models.attention.masked_kernels import CpuKernel, MatmulKernel, SdpaKernel
from lorakeet_trainer.models.load import DTYPES
from lorakeet_trainer.models.quantization import quantization_options
from lorakeet_trainer.training.checkpointing.zero_state import WEIGHTS, ShardedState

_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes to both experts. With more experts, rounding could change the routing.
_EXPERTS = {
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
_MODELS: dict[str, Any] = {
    "soft-capping": _WINDOWS | {"family": "gemma2", "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    "sinks and experts": _WINDOWS | _EXPERTS | {"family": "gpt_oss"},
}
_PLANS: dict[str, Any] = {
    "sdpa": {"attention": "sdpa"},
    "padded": {"attention": "padded"},
    "nf4": {"quantization": "nf4"},
    "int8": {"quantization": "int8"},
    "fp16": {"precision": "fp16"},
    "ZeRO-1": {"zero_stage": 1},
    "ZeRO-2": {"zero_stage": 2, "offload": True, "gradient_checkpointing": True, "checkpointed_layers": 1},
    "ZeRO-3": {"zero_stage": 3, "gradient_checkpointing": True},
    "long-row plan": {"gradient_checkpointing": True, "mlp_tile_tokens": 64, "offload_activations": True},
}


def kernels(machine: Machine) -> str:
    plain = LayerShape(DTYPES[machine.precision], 8, 2, 128, 128)
    shapes = {
        "grouped": plain,
        "window": plain._replace(window=True),
        "latent": plain._replace(kv_heads=8, query_size=192),
        "heads of 256": plain._replace(query_size=256, value_size=256),
        "sinks": plain._replace(query_size=64, value_size=64, window=True, sinks=True),
        "soft-capping": plain._replace(softcap=True),
    }
    unsupported: dict[type[Kernel[Any]], set[str]] = {MatmulKernel: set(), SdpaKernel: {"sinks", "soft-capping"}}
    if not machine.on_gpu:
        unsupported[CpuKernel] = {"soft-capping"}
    elif not why_no_flash(machine.device, plain.dtype):
        activate_newer_flash(machine.device)
        unsupported[TorchFlashKernel] = {"soft-capping"}
        unsupported |= {FlashAttnKernel: set()} if importlib.util.find_spec("flash_attn") else {}
    mismatches = [
        f"{kind.name}, {name}: {mismatch}"
        for kind, names in unsupported.items()
        for name, shape in shapes.items()
        if name not in names and (mismatch := kernel_mismatch(kind, shape, machine.device))
    ]
    names = [*(kind.name for kind in unsupported), *filter(None, [current_flash_attention_impl()])]
    return require(not mismatches, "\n".join(mismatches) or ", ".join(names))


def against_peft(machine: Machine, case: str) -> str:
    rows = random_rows([150, 140, 90, 31, 21], shared=20) + random_rows([170, 3], seed=1)
    changes = _PLANS.get(case, {}) | {"micro_batch_tokens": 300}
    worker_config = machine.worker_config(machine.tiny_model(**_MODELS.get(case, {})), rows, **changes)
    trainer = machine.trainer(worker_config, sgd)
    plain, plan = plain_model(worker_config, random_weights(trainer), machine.device), trainer.state.plan
    summary = compare_step(
        trainer, rows, plain, lambda ids: plain(torch.tensor([ids.tolist()], device=machine.device)).logits[0]
    )
    flash = not why_no_flash(machine.device, DTYPES[plan.precision]) and case != "soft-capping"
    require(
        plan.attention == changes.get("attention", "flash" if flash else plan.attention),
        " ".join(trainer.state.warnings),
    )
    return require((plan.attention == "padded") == (case == "padded"), " ".join([summary, *trainer.state.warnings]))


def sgd(parameters: list[torch.nn.Parameter], _: object) -> torch.optim.Optimizer:
    """Adam would hide a wrongly scaled gradient."""
    return torch.optim.SGD(parameters, lr=1.0)


def random_weights(trainer: Trainer) -> dict[str, torch.Tensor]:
    """Gives the trainer's adapter random weights, because a new one has no gradient for its A matrices."""
    engine, generator = trainer.state.engine, torch.Generator().manual_seed(0)
    weights = {name: 0.03 * torch.randn(shape, generator=generator) for name, shape in engine.shapes.items()}
    ShardedState(engine, trainer.group).restore({WEIGHTS: weights}, 0)
    return weights


def plain_model(worker_config: WorkerConfig, weights: dict[str, torch.Tensor], device: torch.device) -> Any:
    quantization, dtype = worker_config.spec.model.quantization, DTYPES[worker_config.plan.precision]
    options = quantization_options(None, quantization, dtype) | {"attn_implementation": "eager", "use_kernels": False}
    auto_class = AutoModelForImageTextToText if worker_config.images else AutoModelForCausalLM
    base = auto_class.from_pretrained(worker_config.model, dtype=dtype, device_map={"": device}, **options)
    base = (base if quantization == "none" else base.dequantize(dtype)).float()
    targets = sorted({name.removeprefix("base_model.model.").partition(".lora_")[0] for name in weights})
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets))
    model.load_state_dict(weights, strict=False)
    return model


def compare_step(
    trainer: Trainer, rows: list[TokenSequence], plain: Any, logits_of: Callable[[Ids], torch.Tensor]
) -> str:
    """Takes one SGD step of several micro-batches. `plain` has the same weights, and `logits_of` runs it on a row."""
    loss, group, state = trainer.step(rows, 1.0).loss, trainer.group, trainer.state
    after = ShardedState(state.engine, group).gather(group.cpu_group, moments=False)[WEIGHTS]
    expected, count = torch.zeros((), device=group.device), sum(int(row.loss_mask.sum()) for row in rows)
    for row in rows:
        labels, loss_mask = (torch.tensor(each[1:].tolist(), device=group.device) for each in row)
        labels = labels.masked_fill(loss_mask == 0, -100)
        expected = expected + F.cross_entropy(logits_of(row.ids[:-1]), labels, reduction="sum") / count
    before = {name: plain.get_parameter(name) for name in after}
    errors = {
        name: float(((weight.detach() - each).cpu() - after[name]).norm() / each.norm().cpu())
        for (name, weight), each in zip(before.items(), torch.autograd.grad(expected, [*before.values()]), strict=True)
    }
    worst = max(errors, key=lambda name: (errors[name] != errors[name], errors[name]))
    used = "padded" if state.plan.attention == "padded" else " and ".join({each.name for each in state.model.kernels})
    loss_error = abs(loss / expected.item() - 1)
    summary = f"loss off by {loss_error:.1e}, the worst gradient by {errors[worst]:.1%}; {used}"
    require(loss_error < 5e-3 and errors[worst] < 0.08, f"{summary}; in {worst}")
    return summary
