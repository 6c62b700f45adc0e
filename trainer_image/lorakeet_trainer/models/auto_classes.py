"""Chooses the transformers auto class for a checkpoint. A model with a vision tower often has a text-only class too."""

from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def _class_in(auto: Any, config: Any) -> Any:
    return auto._model_mapping.get(type(config), None)


def training_class(config: Any, *, images: bool = False) -> Any:
    """Without `images`, prefers the text-only class, which loads no vision tower."""
    if images:
        return serving_class(config)
    remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if remote or _class_in(AutoModelForCausalLM, config) or getattr(config, "is_encoder_decoder", False):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if _class_in(AutoModelForImageTextToText, config) else AutoModelForCausalLM


def serving_class(config: Any) -> Any:
    """Returns the auto class for the architecture that config.json names, which is what inference servers build."""
    training, multimodal = training_class(config), _class_in(AutoModelForImageTextToText, config)
    named = multimodal and multimodal.__name__ in (config.architectures or [])
    return AutoModelForImageTextToText if named and multimodal is not _class_in(training, config) else training


def auto_class(name: str) -> Any:
    return getattr(transformers, name)
