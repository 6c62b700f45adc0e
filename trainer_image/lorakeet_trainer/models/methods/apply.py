"""Applies a tuning method to a model, which decides the parameters that train."""

from pathlib import Path
from typing import Any

import torch

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.models.introspection import base_of, decoder_layers, language_model, norms, output_head
from lorakeet_trainer.models.methods.lora import existing_adapter, new_adapter
from lorakeet_trainer.models.methods.trainable_tokens import extend_vocabulary, train_rows
from lorakeet_trainer.models.value_head import ValueHead, add_head
from lorakeet_trainer.models.vision.parts import vision_modules
from lorakeet_trainer.runs.record import ParameterCounts, ParameterNaming, TrainedTokens


def apply_method(
    model: Any,
    spec: Spec,
    adapter: Path | None = None,
    head: ValueHead | None = None,
    naming: ParameterNaming | None = None,
    tokens: TrainedTokens | None = None,
) -> Any:
    """Returns the model to train. Trainable parameters (the master weights) and norms are fp32 over any base dtype."""
    from_adapter, head_type = bool(spec.model.adapter and adapter), spec.objective.info.head
    if tokens and not from_adapter:
        extend_vocabulary(model, tokens)
    if spec.method.type != "lora":
        model.requires_grad_(False)
        modules = language_model(model) if spec.method.type == "full" else _last_layers(model, spec)
        for module in [*modules, *(vision_modules(model) if spec.method.train_vision_tower else [])]:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(True)
    elif spec.model.adapter and adapter:
        # With dropout, the probability ratio of a sampled token would not start at 1.
        uri, dropout = str(spec.model.adapter.uri), not spec.objective.rollouts
        model = existing_adapter(model, adapter, uri, as_reward_model=head_type == "reward", dropout=dropout)
    else:
        model = new_adapter(model, spec, naming or ParameterNaming())
    if tokens and tokens.rows and not from_adapter:
        _train_tokens(base_of(model), tokens.rows)
    if head_type == "reward":
        _freeze_lm_head(base_of(model))
    if head_type != "lm":
        # A bias cancels out in a pairwise loss, and transformers' sequence classifier has none.
        add_head(base_of(model), head, bias=head_type == "lm_and_value")
    keep_masters_in_fp32(model)
    return model


def _train_tokens(base: Any, rows: list[int]) -> None:
    fully_trained = [module.weight.requires_grad for module in (base.get_input_embeddings(), output_head(base))]
    if not any(fully_trained):
        train_rows(base, rows)
    elif not all(fully_trained):
        message = "With added tokens, method.lora.modulesToSave needs both the embeddings and the head, or neither."
        raise JobError(Reason.INVALID_SPEC, message)


def _freeze_lm_head(base: Any) -> None:
    head = output_head(base)
    if hasattr(head, "modules_to_save"):
        message = "A reward model has no use for logits. Remove the LM head from modulesToSave."
        raise JobError(Reason.INVALID_SPEC, message)
    for parameter in set(head.parameters()) - set(base.get_input_embeddings().parameters()):
        parameter.requires_grad_(False)


def keep_masters_in_fp32(model: Any) -> None:
    for parameter in {*trainable(model).values(), *(param for norm in norms(model) for param in norm.parameters())}:
        parameter.data = parameter.data.float()
        if hasattr(parameter, "ds_tensor"):  # Under ZeRO-3 the values are in this rank's shard.
            parameter.ds_tensor.data = parameter.ds_tensor.data.float()


def _last_layers(model: Any, spec: Spec) -> list[torch.nn.Module]:
    layers, count = list(decoder_layers(model)), spec.method.freeze.last_layers
    if count > len(layers):
        raise JobError(Reason.INVALID_SPEC, f"method.freeze.lastLayers is {count}, but the model has {len(layers)}.")
    return [module for layer in layers[-count:] for module in layer.modules()]


def trainable(model: Any) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def count_parameters(model: Any) -> ParameterCounts:
    trained = sum(param.numel() for param in trainable(model).values())
    return ParameterCounts(trainable=trained, total=sum(param.numel() for param in model.parameters()))
