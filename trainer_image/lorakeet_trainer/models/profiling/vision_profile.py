"""Builds the VisionProfile from the shapes of a tower's layers."""

from typing import Any

from torch import nn

from lorakeet_trainer.data.images.sources import Expansion
from lorakeet_trainer.models.vision.parts import trains_vision, vision_modules
from lorakeet_trainer.planning.sizes import VisionProfile


def profile_vision(base: Any, expansions: list[Expansion]) -> VisionProfile:
    config, stacks = (
        base.config.vision_config,
        [each for each in vision_modules(base) if isinstance(each, nn.ModuleList)],
    )
    layers = max(stacks, key=lambda stack: sum(param.numel() for param in stack.parameters()), default=nn.ModuleList())
    linear = [each for layer in layers[:1] for name, each in layer.named_modules() if "lora_" not in name]
    shapes = [each.weight.shape for each in linear if type(each) is nn.Linear]
    width, patch = min((min(shape) for shape in shapes), default=0), getattr(config, "patch_size", None)
    patch_pixels = patch**2 if isinstance(patch, int) else 256
    levels = 1 + len(getattr(config, "deepstack_visual_indexes", None) or [])
    return VisionProfile(
        features=levels * base.get_input_embeddings().weight.shape[1],
        image_tokens=sum(each.tokens for each in expansions),
        trained=trains_vision(base),
        patches_per_token=max((each.pixels / patch_pixels / each.tokens for each in expansions), default=0),
        largest_patches=max((each.pixels // patch_pixels for each in expansions), default=0),
        largest_pixels=max((each.pixels for each in expansions), default=0),
        # The pixels are in fp32, and the projector saves a few more tensors of the tower's width.
        layer_inputs=2 * 3 * patch_pixels + (len(layers) + 4) * width,
        layer=sum(map(sum, shapes)),
    )
