"""Inspects and validates a model from its config and tokenizer files, without loading weights."""

import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from lorakeet.api.plan import Experts
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.data.chat_template.content_parts import PartsTemplate
from lorakeet_trainer.data.chat_template.select import plain_template, with_defaults
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import RowError
from lorakeet_trainer.models.auto_classes import serving_class, training_class
from lorakeet_trainer.models.causality import check_causal
from lorakeet_trainer.models.introspection import (
    base_of,
    legacy_router_names,
    moe_blocks,
    output_head,
    shortest_targets,
)
from lorakeet_trainer.models.methods.apply import apply_method, count_parameters
from lorakeet_trainer.models.methods.lora import adapted_modules, chosen_modules
from lorakeet_trainer.models.profiling.model_profile import profile_model
from lorakeet_trainer.models.profiling.vision_profile import profile_vision
from lorakeet_trainer.models.quantization import check_quantizable, check_stored_format
from lorakeet_trainer.models.rope_scaling import LongRope, query_scaling_threshold
from lorakeet_trainer.models.router_loss import trained_routers
from lorakeet_trainer.models.vision.parts import vision_parts
from lorakeet_trainer.planning.sizes import ModelProfile
from lorakeet_trainer.preflight.added_tokens import add_tokens
from lorakeet_trainer.preflight.parameter_names import (
    check_names,
    find_aliases,
    find_prefixes,
    modules_to_save,
    reaches_experts,
    target_modules,
)
from lorakeet_trainer.runs.record import ParameterCounts, ParameterNaming, TrainedTokens


@dataclass(frozen=True)
class ModelInfo:
    tokenizer_info: TokenizerInfo
    parameters: ParameterCounts
    profile: ModelProfile
    warnings: list[str]
    embeddings: int
    naming: ParameterNaming
    misnamed: bool
    """Whether semantics 1 exported names that the checkpoint's own class ignores, or adapted the wrong layers."""
    long_rope: int | None
    scaled_from: int | None
    experts: Experts | None
    balances_routers: bool
    tokens: TrainedTokens
    verifiable: bool
    unquantized: list[str]
    """As in `RunImages`."""

    def is_corrected(self, longest: int, step_tokens: int) -> bool:
        """Whether a trainer with semantics 1 (see runs/run_id.py) could give a different result for this model."""
        looped = self.profile.repeated and self.profile.fused
        return (
            self.misnamed
            or looped
            or self.balances_routers
            or longest > (self.long_rope or inf)
            or step_tokens >= (self.scaled_from or inf)
        )


def empty_model(
    folder: Path, uri: str | None, tokenizer_folder: Path, *, trust: bool, images: bool = False
) -> tuple[Any, Any]:
    """Returns the model, with its parameters on the meta device, and its tokenizer."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, trust_remote_code=trust)
        with init_empty_weights():
            model = training_class(config, images=images).from_config(config, trust_remote_code=trust)
        model.tie_weights()
    except Exception as error:  # A damaged config can raise any type of error.
        if not trust and "trust_remote_code" in str(error):
            message = f"{uri} contains custom Python code. If you trust it, set model.trustRemoteCode."
            raise JobError(Reason.INVALID_MODEL, message) from error
        message = f"{uri} cannot be loaded as a causal language model: {str(error)[:400]}"
        raise JobError(Reason.INVALID_MODEL, message) from error
    return model, tokenizer


def inspect_model(
    spec: Spec,
    folder: Path,
    stored_weights: int | None,
    template: str | None,
    adapter: Path | None = None,
    images: ProcessedImages | None = None,
) -> ModelInfo:
    trust = spec.model.trust_remote_code
    model, tokenizer = empty_model(folder, spec.model.uri, folder, trust=trust, images=bool(images))
    unquantized = _check_vision(model, spec.model.uri) if images else []
    if images:
        tokenizer.chat_template = images.template or tokenizer.chat_template
    config = model.config
    check_causal(model, spec.model.uri)
    warnings = check_stored_format(config, spec) + check_quantizable(model, spec)
    expected, verifiable, classifier = model.num_parameters(), True, None
    if spec.objective.info.head == "reward":
        if not (classifier := _stock_classifier(spec, folder, model)):
            warnings, verifiable = warnings + _without_classifier(spec), False
        expected -= output_head(model).weight.numel()
    if stored_weights and stored_weights < expected and not hasattr(config, "quantization_config"):
        message = f"{spec.model.uri} has {stored_weights:,} weights, but its config.json calls for {expected:,}."
        raise JobError(Reason.INVALID_MODEL, f"{message} Copy the model again.")
    if template is None and adapter and (adapter / "chat_template.jinja").exists():
        template = (adapter / "chat_template.jinja").read_text("utf-8", "replace")
    _check_tokenizer(tokenizer, spec.model.uri)
    tokens = add_tokens(spec, model, tokenizer, _stop_tokens(folder, config.get_text_config(), tokenizer), adapter)
    tokenizer_info = read_tokenizer_info(spec, folder, config.get_text_config(), tokenizer, template)
    tokenizer_info = replace(tokenizer_info, in_data=tuple(tokens.in_data))
    tokenizer_info = _as_processor_renders(tokenizer_info, tokenizer) if images else tokenizer_info
    naming, misnamed = _naming(spec, folder, model, classifier, adapter, images=bool(images))
    embeddings = tokens.size or model.get_input_embeddings().num_embeddings
    thresholds = LongRope(model).threshold, query_scaling_threshold(model)
    with init_empty_weights():
        model = apply_method(model, spec, adapter, naming=naming, tokens=tokens)
    experts = _experts(base_of(model))
    balances_routers = bool(trained_routers(base_of(model)) and spec.training.router_aux_loss_coefficient)
    vision = profile_vision(base_of(model), images.usable) if images else None
    if spec.method.train_vision_tower and not (vision and vision.trained):
        raise JobError(Reason.INVALID_SPEC, f"method.trainVisionTower has no effect: {_untrained_tower(spec)}.")
    parameters, profile = count_parameters(model), profile_model(model, spec).replace(vision=vision)
    return ModelInfo(
        tokenizer_info,
        parameters,
        profile,
        warnings,
        embeddings,
        naming,
        misnamed,
        *thresholds,
        experts,
        balances_routers,
        tokens,
        verifiable,
        unquantized,
    )


def _as_processor_renders(info: TokenizerInfo, tokenizer: Any) -> TokenizerInfo:
    """A processor adds BOS if the template lacks it. The template is exported, since a tokenizer may not have it."""
    template = info.template
    with suppress(RowError):
        text = PartsTemplate(template, info.variables).render([{"role": "user", "content": "a"}], None, prompt=True)
        if _adds_bos(tokenizer) and not text.startswith(tokenizer.bos_token):
            template = "{{ bos_token }}" + template
    return replace(info, template=template, own_template=False)


def _check_vision(model: Any, uri: str | None) -> list[str]:
    """Returns the modules not to quantize. Generation in transformers takes image features through the same names."""
    takes_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters
    if not (takes_features and hasattr(model.base_model, "get_image_features") and (parts := vision_parts(model))):
        problem = f"{uri} cannot be trained on images: {type(model).__name__} takes no image features"
        raise JobError(Reason.INVALID_MODEL, f"{problem}. Choose a model like Qwen3.5, Gemma or SmolVLM.")
    return [*parts, *(name for name, module in model.named_modules() if module is output_head(model))]


def _untrained_tower(spec: Spec) -> str:
    if spec.model.adapter:
        return "model.adapter has no weights for the tower. Remove it"
    return "method.lora.targetModules names none of the tower's layers. Add some, or remove it"


def _experts(model: Any) -> Experts | None:
    trainable = [each.requires_grad for block in moe_blocks(model) for each in block.experts.parameters()]
    return None if not trainable else "trained" if any(trainable) else "frozen"


def _naming(
    spec: Spec, folder: Path, model: Any, classifier: Any, adapter: Path | None, *, images: bool
) -> tuple[ParameterNaming, bool]:
    """Returns the parameter names for the export, and whether semantics 1 got them wrong (`ModelInfo.misnamed`)."""
    trust = spec.model.trust_remote_code
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    auto_class = training_class(config) if spec.objective.info.head == "reward" else serving_class(config)
    own_model, naming = model, ParameterNaming(auto_class=auto_class.__name__)
    if classifier and (prefixes := find_prefixes(model, classifier)):
        own_model, naming = classifier, naming.replace(prefixes=prefixes)
    elif images:
        if spec.method.type == "lora" and auto_class is not training_class(config):  # It should load there too.
            with init_empty_weights():
                own_model = training_class(config).from_config(config, trust_remote_code=trust)
            naming = naming.replace(prefixes=find_prefixes(model, own_model))
    elif auto_class is not training_class(config):
        with init_empty_weights():
            own_model = auto_class.from_config(config, trust_remote_code=trust)
        naming = naming.replace(prefixes=find_prefixes(model, own_model))
        check_names(model, own_model, naming)
    if spec.method.type != "lora":
        return naming, own_model is not model
    chosen, saved = (adapted_modules(model, adapter), []) if adapter else chosen_modules(model, spec)
    aliases = find_aliases(model, chosen) | find_aliases(own_model, list(map(naming.serving_name, chosen)))
    naming = naming.replace(aliases=aliases)
    if adapter and own_model is model:
        return naming, bool(aliases)
    targets = target_modules(chosen, model, own_model, naming)
    saved_modules = modules_to_save(saved, model, own_model, naming)
    hits_experts = bool(chosen) and not adapter and reaches_experts(model, shortest_targets(model, chosen))
    differs = own_model is not model or hits_experts or aliases or legacy_router_names(model) & set(chosen)
    return naming.replace(target_modules=targets, modules_to_save=saved_modules), bool(differs)


def _stock_classifier(spec: Spec, folder: Path, model: Any) -> Any:
    """Returns transformers' sequence classifier for this checkpoint, or None if it has none that fits.

    A reward model is trained as a causal LM, and exported for this classifier.
    """
    trust = spec.model.trust_remote_code
    with suppress(ValueError), init_empty_weights():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)  # model.config may be the text part only.
        classifier = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust)
        naming = ParameterNaming(prefixes=find_prefixes(model, classifier))
        names = dict(classifier.named_parameters()).keys()
        extra = names - {naming.serving_name(name) for name, _ in model.named_parameters()} - {"score.weight"}
        prefixes = tuple(naming.prefixes.values()) or ("",)
        if "score.weight" in names and not any(each.startswith(prefixes) for each in extra):
            return classifier
    return None


def _without_classifier(spec: Spec) -> list[str]:
    problem = f"transformers has no sequence classifier that fits {spec.model.uri}"
    if spec.output.merge or spec.method.type != "lora":
        raise JobError(Reason.INVALID_MODEL, f"{problem}. Train a LoRA without output.merge, or use another model.")
    return [f"{problem}, so only a ppo job can load the result."]


def _check_tokenizer(tokenizer: Any, uri: str | None) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
    if backend is None or tokenizer.eos_token is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        message = f"{uri} needs a tokenizer.json, and an eos_token in its tokenizer_config.json. Add them."
        raise JobError(Reason.INVALID_MODEL, message)


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id)


def read_tokenizer_info(spec: Spec, folder: Path, config: Any, tokenizer: Any, template: str | None) -> TokenizerInfo:
    own = tokenizer.chat_template
    templates = own if isinstance(own, dict) else {"default": own}
    adds_bos = _adds_bos(tokenizer)
    kwargs = spec.model.chat_template.kwargs or {}
    chosen = with_defaults(template or templates.get("default") or plain_template(bos=adds_bos), kwargs)
    unchanged = chosen == templates.get("default")
    stop_tokens = _stop_tokens(folder, config, tokenizer)
    return TokenizerInfo(
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
        template=chosen,
        tool_template=templates.get("tool_use") if unchanged else None,
        own_template=unchanged,
        document_start=tokenizer.bos_token if adds_bos else tokenizer.eos_token,
        variables={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        stop_tokens=stop_tokens,
        stop_ids=tokenizer.convert_tokens_to_ids(stop_tokens),
        pad_id=getattr(config, "pad_token_id", None),
        context_length=getattr(config, "max_position_embeddings", None),
    )


def _stop_tokens(folder: Path, config: Any, tokenizer: Any) -> list[str]:
    source = GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").exists() else config
    ids = getattr(source, "eos_token_id", None)
    ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
    added = tokenizer.added_tokens_decoder
    return list(dict.fromkeys([tokenizer.eos_token, *(added[each].content for each in ids if each in added)]))
