"""Runs backward passes and optimizer updates through DeepSpeed.

DeepSpeed is configured for fp32. It then casts neither the 16-bit base nor the fp32 trainable weights,
so gradients are accumulated, reduced and applied in fp32 at every ZeRO stage.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
from peft.tuners.lora.layer import ParamWrapper

from lorakeet.api.plan import Plan
from lorakeet.api.spec import Training
from lorakeet_trainer.data.batching.collate import MicroBatch, collate
from lorakeet_trainer.data.batching.partition import IDLE
from lorakeet_trainer.models.introspection import decoder_layers
from lorakeet_trainer.models.logprob_model import LogProbModel
from lorakeet_trainer.models.methods.apply import trainable
from lorakeet_trainer.models.router_loss import RouterLoss
from lorakeet_trainer.planning.deepspeed_config import zero_settings
from lorakeet_trainer.planning.memory import bucket_elements
from lorakeet_trainer.process.distributed import TIMEOUT, RankGroup
from lorakeet_trainer.training.engine.gradient_order import GradientOrder

Loss = Callable[[torch.Tensor, MicroBatch], torch.Tensor]
"""Maps the model's output to sums over the micro-batch: a scalar loss, or [1 + metrics] with the loss first."""

_INITIAL_LOSS_SCALE, _MAX_LOSS_SCALE, _LOSS_SCALE_WINDOW = 2.0**16, 2.0**24, 1000


def connect_deepspeed() -> None:
    # Clear DeepSpeed's private table of ops that it may compile. Pods have no compiler, and gloo needs none of them.
    deepspeed.ops.__compatible_ops__ = defaultdict(bool)
    deepspeed.init_distributed(dist_backend=torch.distributed.get_backend())
    # DeepSpeed would otherwise clone the world group with the default timeout, which on NCCL is 10 minutes.
    groups = deepspeed.utils.groups
    groups._WORLD_GROUP = groups._WORLD_GROUP or torch.distributed.new_group(timeout=TIMEOUT)


def adamw(parameters: list[torch.nn.Parameter], training: Training) -> torch.optim.Optimizer:
    # Use torch's AdamW, since an optimizer named in the DeepSpeed config would have to be compiled.
    betas, epsilon = (training.adam_beta1, training.adam_beta2), training.adam_epsilon
    return torch.optim.AdamW(parameters, betas=betas, eps=epsilon, weight_decay=training.weight_decay, fused=True)


def _detect_external_parameters(enabled: bool, layer: Any, *_: object) -> None:
    for module in layer.modules():
        module._parameters._in_forward = enabled


class Engine:
    def __init__(
        self, model: LogProbModel, optimizer: torch.optim.Optimizer, plan: Plan, max_grad_norm: float, group: RankGroup
    ) -> None:
        self.parameters = trainable(model.model)
        self.shapes = {name: getattr(each, "ds_shape", each.shape) for name, each in self.parameters.items()}
        self.optimizer = optimizer
        self.stage = plan.zero_stage
        self.router_loss: RouterLoss | None = None
        self.before_update: Callable[[], None] = lambda: None
        self._group, self._fusion = group, model.fusion
        self._max_grad_norm = max_grad_norm
        self._loss_scale = _INITIAL_LOSS_SCALE if plan.precision == "fp16" else 1.0
        self._steps_since_overflow = 0
        if plan.precision == "fp16":
            # Only the backward pass is scaled. This hook unscales each fp32 gradient before DeepSpeed sees it.
            for parameter in self.parameters.values():
                parameter.register_hook(lambda gradient: gradient / self._loss_scale)
        self._scales_loss = plan.precision == "fp16"
        config = zero_settings(plan) | {"gradient_clipping": max_grad_norm if self.stage else 0.0}
        self._engine: Any = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self._order = GradientOrder(self.parameters.values(), group) if self.stage == 2 and group.size > 1 else None
        if self.stage == 0:  # DeepSpeed would flatten up to 2 GB of gradients at once, even with no other rank.
            self._engine.enable_backward_allreduce = group.size > 1
            self._engine.allreduce_gradients = partial(self._engine.allreduce_gradients, bucket_elements(plan))
        if self.stage == 3:
            # ZeRO-3 does not gather a weight that is used outside its own module. LogProbModel uses the LM head's,
            # DoRA uses its base layer's, and ParamWrapper uses the LoRA factors of experts.
            doras = [(each, each) for each in model.modules() if getattr(each, "lora_magnitude_vector", None)]
            wrappers = [each for each in model.modules() if isinstance(each, ParamWrapper)]
            factors = [(each, part) for each in wrappers for part in (each.lora_A, each.lora_B)]
            for user, owner in [(model, model.head), *doras, *factors]:
                for parameter in owner.parameters():
                    deepspeed.zero.register_external_parameter(user, parameter)
            # DeepSpeed detects a model's own such uses only in engine calls, and the attention probe is not one.
            for layer in decoder_layers(model.base):
                layer.register_forward_pre_hook(partial(_detect_external_parameters, True))
                layer.register_forward_hook(partial(_detect_external_parameters, False), always_call=True)

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        outputs: torch.Tensor = self._engine(batch)
        return outputs

    def accumulate(self, batches: list[MicroBatch], loss_fn: Loss, divisor: float, labels: int = 1) -> torch.Tensor:
        """Accumulates the gradient of (the sum of all ranks' losses) / divisor.

        Returns this rank's loss and metrics, [1 + metrics], each divided by `divisor`. The MoE router loss is
        divided by `labels` instead, and contributes only to the gradient.
        """
        sums, router_loss = [], self.router_loss
        for number, batch in enumerate(batches, 1):
            # Below ZeRO-2, gradients are reduced only at the boundary: once a step.
            last = number == len(batches)
            self._engine.set_gradient_accumulation_boundary(last)
            with (
                self._fusion.micro_batch(cast_weights=number == 1, deliver_grads=last or self.stage >= 2),
                router_loss.recording() if router_loss else nullcontext(),
            ):
                metrics = loss_fn(self._engine(batch), batch).reshape(-1) / divisor
            loss = metrics[0].float()
            if router_loss:
                loss = loss + router_loss.compute(batch, padded=self._engine.module.attention == "padded") / max(
                    1, labels
                )
            # DeepSpeed averages over ranks, and we want the sum.
            self._engine.backward(loss * (self._group.size * self._loss_scale))
            sums.append(metrics.detach())
        return torch.stack(sums).sum(dim=0)

    def update(self, learning_rate: float) -> float:
        """Applies the gradient, and returns its norm before clipping."""
        if self._order:
            self._order.check()
        self.before_update()
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = learning_rate
        if self.stage:
            self._engine.step()
            grad_norm = self._engine.get_global_grad_norm()
        else:
            grad_norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm or torch.inf)
            if not grad_norm.isfinite():
                self.optimizer.zero_grad()
            self._engine.step()
        if self._group.device.type == "cuda":
            torch.cuda.synchronize()  # The save-on-stop thread may read the weights on another stream.
        self._steps_since_overflow += 1
        if self._scales_loss and self._steps_since_overflow % _LOSS_SCALE_WINDOW == 0:
            self._loss_scale = min(2 * self._loss_scale, _MAX_LOSS_SCALE)
        # DeepSpeed skips an update whose gradient is not finite, and may then report a norm of -1.
        return float(grad_norm) if self._engine.was_step_applied() and grad_norm >= 0 else math.nan

    def lower_loss_scale(self) -> bool:
        """Halves the loss scale after a skipped update. Returns False if fp16 overflow cannot be the cause."""
        self._loss_scale, self._steps_since_overflow = self._loss_scale / 2, 0
        return self._scales_loss and self._loss_scale >= 1

    def idle_step(self) -> None:
        """Runs a forward pass, a backward pass and an update without changing any weight."""
        batch = collate([IDLE], self._group.device, self._engine.module.attention)
        self.accumulate([batch], lambda outputs, _: outputs.sum(), 1)
        self.update(0.0)
