"""Creates a LoRA adapter or loads an existing one. Every name is checked, since PEFT skips those that match nothing."""

import copy
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch.nn import Parameter
from transformers.pytorch_utils import Conv1D

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.models import value_head
from lorakeet_trainer.models.introspection import (
    legacy_router_names,
    linear_layers,
    matches_target,
    output_head,
    shortest_targets,
)
from lorakeet_trainer.models.methods.trainable_tokens import (
    PEFT_ROWS,
    ROWS,
    adapter_tokens,
    extend_vocabulary,
    train_rows,
)
from lorakeet_trainer.models.vision.parts import vision_linear_layers
from lorakeet_trainer.models.weights_io import Tensors, read_tensors
from lorakeet_trainer.runs.checkpoints import ADAPTER_WEIGHTS
from lorakeet_trainer.runs.record import ParameterNaming


def _select(field: str, targets: list[str], names: Iterable[str], hint: str = "") -> list[str]:
    names = list(names)
    for target in targets:
        if not any(matches_target(name, target) for name in names):
            choices = ", ".join(sorted({".".join(name.split(".")[-2:]).lstrip("0123456789.") for name in names})[:30])
            message = f"method.lora.{field}: {target!r} matches nothing that it can train. Choose from: {choices}."
            raise JobError(Reason.INVALID_SPEC, message + hint)
    return [name for name in names if any(matches_target(name, target) for target in targets)]


def _peft_adapts(model: Any, name: str) -> bool:
    """PEFT rejects some of Mamba's layers, whose kernels read the weight directly and would bypass the adapter."""
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _acts_as_linear(layer: Any) -> bool:
    """Whether the layer maps [..., in] to [..., out], as LoRA needs. DeepSeek-V4's block-diagonal Linear does not."""
    if not (isinstance(layer, torch.nn.Linear) and type(layer).__module__.startswith("transformers.models.")):
        return True
    stand_in, empty = copy.copy(layer), partial(torch.empty, device="meta")
    stand_in._parameters = {"weight": Parameter(empty(layer.out_features, layer.in_features)), "bias": None}
    try:
        return bool(stand_in.forward(empty(1, 1, layer.in_features)).shape == (1, 1, layer.out_features))
    except RuntimeError:
        return False


def chosen_modules(model: Any, spec: Spec) -> tuple[list[str], list[str]]:
    """Returns the names of the modules that get a LoRA, and of those that are fully trained (modulesToSave)."""
    lora, layers = spec.method.lora, linear_layers(model)
    modules = {name: part for name, part in model.named_modules() if any(True for _ in part.parameters(recurse=False))}
    saved = _select("modulesToSave", lora.modules_to_save or [], modules)
    if spec.model.quantization != "none" and set(saved) & layers.keys():
        raise JobError(Reason.INVALID_SPEC, "method.lora.modulesToSave names a layer that is quantized. Remove it.")
    layers |= vision_linear_layers(model) if spec.method.train_vision_tower else {}
    layers = {name: layer for name, layer in layers.items() if name not in saved and _peft_adapts(model, name)}
    layers = {name: layer for name, layer in layers.items() if _acts_as_linear(layer)}
    hint = " The head and the embeddings go under modulesToSave."
    chosen = _select("targetModules", lora.target_modules, layers, hint) if lora.target_modules else list(layers)
    if lora.target_parameters:
        fused = [name for name, param in model.named_parameters() if len(getattr(param, "ds_shape", param.shape)) == 3]
        _select("targetParameters", lora.target_parameters, fused)
    if not chosen and not lora.target_parameters:
        raise JobError(Reason.INVALID_MODEL, f"{spec.model.uri} has no linear layer to adapt. Choose another model.")
    return chosen, saved


def new_adapter(model: Any, spec: Spec, naming: ParameterNaming) -> Any:
    lora, (chosen, saved) = spec.method.lora, chosen_modules(model, spec)
    # A run record with `semantics` 1 lists no targets. This fallback selects the layers that its checkpoints contain.
    targets = naming.target_modules or shortest_targets(model, sorted({*chosen} - legacy_router_names(model)))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        target_parameters=lora.target_parameters,
        modules_to_save=naming.modules_to_save or shortest_targets(model, saved) or None,
        # In preflight the model is on the meta device, so PiSSA has no values to decompose.
        init_lora_weights="pissa" if lora.init == "pissa" and model.device.type != "meta" else True,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers(model).values()),
    )
    torch.manual_seed(spec.training.seed)
    return get_peft_model(model, config)


def adapter_tensors(folder: Path) -> Tensors:
    return read_tensors(folder / (ADAPTER_WEIGHTS if (folder / ADAPTER_WEIGHTS).exists() else "adapter_model.bin"))


def adapted_modules(model: Any, folder: Path) -> list[str]:
    """The names of the linear layers that the adapter has a LoRA for."""
    keys = adapter_tensors(folder)
    return [
        name
        for name in linear_layers(model) | vision_linear_layers(model)
        if f"base_model.model.{name}.lora_A.weight" in keys
    ]


def existing_adapter(model: Any, folder: Path, uri: str, *, as_reward_model: bool, dropout: bool = True) -> Any:
    """Builds the adapter's layers and checks its tensors against them. Values are loaded later, like a checkpoint's."""

    def rejection(problem: str) -> JobError:
        return JobError(Reason.INVALID_MODEL, f"The adapter at {uri} {problem}.")

    try:
        config = PeftConfig.from_pretrained(folder)
        if not isinstance(config, LoraConfig) or config.init_lora_weights not in (True, False, "gaussian"):
            raise rejection("is not a plain LoRA for an unmodified base. Convert it with PEFT")
        if config.task_type == "SEQ_CLS" and not as_reward_model:
            raise rejection("belongs to a reward model. Use it as objective.ppo.rewardModel")
        config.modules_to_save = sorted(set(config.modules_to_save or []) - {value_head.NAME, "classifier"}) or None
        config.lora_dropout = config.lora_dropout if dropout else 0.0
        config.inference_mode, config.init_lora_weights, config.task_type = False, True, "CAUSAL_LM"
        indices, config.trainable_token_indices = config.trainable_token_indices, None
        extend_vocabulary(model, adapter_tokens(folder))
        adapted = get_peft_model(model, config)
        if indices:
            token_ids = list(indices.values()) if isinstance(indices, dict) else [indices]
            if any(ids != token_ids[0] for ids in token_ids):
                raise rejection("trains different tokens in the head and in the embeddings. Merge it into its base")
            train_rows(model, token_ids[0], of_head=len(token_ids) > 1)
        model = adapted
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise rejection(f"does not fit the base: {str(error)[:300]}. Check model.uri") from error
    if any(isinstance(module, LoraLayer) for module in (output_head(model), model.get_input_embeddings())):
        raise rejection("adapts the head or the embeddings, which cannot be trained further. Merge it into its base")

    parameters = {name: param for name, param in model.named_parameters() if param.requires_grad}
    names = saved_names(model, list(parameters))
    expected = {names[name]: list(getattr(param, "ds_shape", param.shape)) for name, param in parameters.items()}
    tensors = {key: tensor for key, tensor in adapter_tensors(folder).items() if key not in value_head.KEYS}
    # An export may hold a tensor under several names, one for each class that loads it.
    known = {_content_hash(tensors[key]) for key in expected.keys() & tensors.keys()}
    found = {key: list(t.shape) for key, t in tensors.items() if key in expected or _content_hash(t) not in known}
    if wrong := sorted(key for key in expected | found if expected.get(key) != found.get(key)):
        if not vision_linear_layers(model) and all(".vis" in key for key in wrong):
            raise rejection("also adapts a vision tower, which is loaded only for rows with images. Add such rows")
        raise rejection(f"does not fit the base in {len(wrong)} tensors, such as {wrong[0]}. Check model.uri")
    return model


def _content_hash(tensor: torch.Tensor) -> int:
    return hash(tensor.float().numpy().tobytes())


def saved_names(model: Any, names: list[str]) -> dict[str, str]:
    """Maps each trainable parameter's name to its key in PEFT's files."""
    tags = {name: torch.tensor(index) for index, name in enumerate(names)}
    saved = get_peft_model_state_dict(model, state_dict=tags, save_embedding_layers=False)
    found = {names[int(tag)]: key for key, tag in saved.items()}
    found |= {name: name.removesuffix(ROWS) + PEFT_ROWS for name in names if name.endswith(f".{ROWS}")}
    if missing := set(names) - found.keys():
        raise JobError(Reason.INVALID_MODEL, f"PEFT would not save {min(missing)}. Train other modules.")
    return found
