"""Finds a model's vision tower and its projector."""

from typing import Any

from torch import nn

from lorakeet_trainer.models.introspection import language_model


def vision_parts(model: Any) -> dict[str, nn.Module]:
    """Returns by name the largest modules that have weights, but none of the language model's or for audio."""
    text, parts = language_model(model), dict[str, nn.Module]()
    for name, module in model.named_modules():
        is_inner = any(name.startswith(f"{outer}.") for outer in parts)
        if (
            not is_inner
            and "audio" not in name
            and any(True for _ in module.parameters())
            and text.isdisjoint(module.modules())
        ):
            parts[name] = module
    return parts


def vision_modules(model: Any) -> set[nn.Module]:
    return {module for part in vision_parts(model).values() for module in part.modules()}


def vision_linear_layers(model: Any) -> dict[str, nn.Module]:
    """Leaves out SigLIP's pooling head, whose output the language model does not get."""
    inside = vision_modules(model)
    layers = {name: module for name, module in model.named_modules() if module in inside and type(module) is nn.Linear}
    return {name: layer for name, layer in layers.items() if ".head." not in name}


def trains_vision(model: Any) -> bool:
    return any(param.requires_grad for part in vision_parts(model).values() for param in part.parameters())
