"""Maps each trained tensor to its name in the checkpoint's own class, and verifies that every tensor has one.

`model` is the checkpoint loaded as the class that we train. `own_model` is the same checkpoint loaded as its own class,
for example a vision-language model or a sequence classifier.
"""

import re
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
    convert_peft_config_for_transformers,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.models.introspection import output_head
from lorakeet_trainer.runs.record import ParameterNaming


def find_prefixes(model: Any, own_model: Any) -> dict[str, str]:
    """Maps the name prefixes of `model`'s output head and decoder to those of `own_model`, where they differ."""

    def prefixes(root: Any) -> list[str]:
        names = {module: name for name, module in root.named_modules()}
        decoder = names[root.get_input_embeddings()].rpartition(".")[0]  # get_decoder() may stop a level above.
        heads = [] if hasattr(own_model, "score") else [f"{names[output_head(root)]}."]  # A classifier has no LM head.
        return [*heads, decoder and f"{decoder}."]

    return {old: new for old, new in zip(prefixes(model), prefixes(own_model), strict=True) if old != new}


def check_names(model: Any, own_model: Any, naming: ParameterNaming) -> None:
    own_shapes = {name: each.shape for name, each in own_model.named_parameters(remove_duplicate=False)}
    for name, parameter in model.named_parameters():
        if own_shapes.get(naming.serving_name(name)) != parameter.shape:
            problem = f"{type(own_model).__name__} lacks {type(model).__name__}'s {name}, so it cannot load the result."
            raise JobError(Reason.INVALID_MODEL, f"{problem} Save the language model by itself, and train that.")


def find_aliases(model: Any, chosen: list[str]) -> dict[str, str]:
    """Finds a name to save under for each chosen layer that PEFT would not load under its real name.

    PEFT renames an adapter's tensors as if they came from the base model's files, and drops those that match no layer.
    """
    key = "base_model.model.{}.lora_A.weight".format

    def loadable(names: dict[str, str]) -> set[str]:
        tags = {key(alias): torch.tensor(index) for index, alias in enumerate(names.values())}
        renamed = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(), tags)
        return {name for index, name in enumerate(names) if renamed.get(key(name)) == index}

    unresolved = set(chosen) - loadable(dict(zip(chosen, chosen, strict=True)))
    renamings = (
        [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)] if unresolved else []
    )
    reversals, aliases = [each.reverse_transform() for each in reversed(renamings)], dict[str, str]()
    for steps in [reversals, *([each] for each in reversals)]:
        names = {name: rename_source_key(f"{name}.", steps, [])[0].removesuffix(".") for name in sorted(unresolved)}
        aliases |= {name: names[name] for name in sorted(loadable(names))}
        unresolved -= aliases.keys()
    if unresolved:
        problem = f"PEFT cannot load an adapter for {type(model).__name__}'s {min(unresolved)}."
        raise JobError(Reason.INVALID_MODEL, f"{problem} Name other layers in method.lora.targetModules.")
    return aliases


def _targets_for(chosen: list[str], model: Any, own_model: Any, naming: ParameterNaming) -> list[str]:
    """Returns the shortest name suffixes that make PEFT match exactly the chosen modules, in either class."""
    names = {*chosen, *map(naming.serving_name, chosen)}
    others = {name for each in (model, own_model) for name, _ in each.named_modules()} - names
    taken = {suffix for name in others for suffix in _suffixes(name)}

    def shortest(min_parts: int) -> list[str]:
        unique = ([each for each in _suffixes(name)[min_parts - 1 :] if each not in taken] + [name] for name in names)
        return sorted({each[0] for each in unique})

    return shortest(2 if any(reaches_experts(each, shortest(1)) for each in (model, own_model)) else 1)


def _extra_matches(chosen: list[str], targets: list[str], own_model: Any, naming: ParameterNaming) -> list[str]:
    """Lists unchosen modules that `targets` match. In Llama 4, a text layer's full name also matches a vision layer."""
    names, suffixes = set(map(naming.serving_name, chosen)), tuple(f".{each}" for each in targets)
    return [name for name, _ in own_model.named_modules() if name.endswith(suffixes) and name not in names]


def target_modules(chosen: list[str], model: Any, own_model: Any, naming: ParameterNaming) -> list[str] | str | None:
    """Returns PEFT's `target_modules`: name suffixes, or a regex if suffixes would match other modules too."""
    targets = _targets_for(chosen, model, own_model, naming)
    if _extra_matches(chosen, targets, own_model, naming) or _extra_matches(chosen, targets, model, ParameterNaming()):
        return "|".join(map(re.escape, sorted({*chosen, *map(naming.serving_name, chosen)})))
    return targets or None


def modules_to_save(chosen: list[str], model: Any, own_model: Any, naming: ParameterNaming) -> list[str] | None:
    """Returns PEFT's `modules_to_save`. PEFT accepts no regex here, so a suffix that matches too much is rejected."""
    targets = _targets_for(chosen, model, own_model, naming)
    if own_model is not model and (others := _extra_matches(chosen, targets, own_model, naming)):
        problem = f"PEFT would also apply method.lora.modulesToSave to {others[0]}, and could not load the result."
        raise JobError(Reason.INVALID_SPEC, f"{problem} Save only the head or the embeddings.")
    return targets or None


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in (1, 2)]


def reaches_experts(model: Any, targets: list[str]) -> bool:
    """Whether PEFT would also apply `targets` to fused expert weights, as it does for a name such as down_proj."""
    config = LoraConfig(target_modules=targets)
    try:
        convert_peft_config_for_transformers(config, model, None)
    except ValueError:  # The targets match only half of a fused weight.
        return True
    return bool(config.target_parameters)
