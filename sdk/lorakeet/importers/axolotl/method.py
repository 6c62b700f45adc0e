"""Axolotl's `adapter`, its LoRA settings and quantization."""

import re

from lorakeet.importers.draft import Outcome
from lorakeet.importers.key_tables import PRECISION, apply_reasons
from lorakeet.importers.locations import as_uri
from lorakeet.importers.section import Section
from lorakeet.importers.training_arguments import carry_noise

_LORA_KEYS = "lora_r lora_alpha lora_dropout lora_target_* lora_modules_to_save peft_use_* peft_init_lora_weights"
# The usual way to keep an adapter off a vision tower: ...layers.[\d]+.(mlp|self_attn).(up|down|q|v)_proj
_EVERY_LAYER = re.compile(
    r"((model|language_model|text_model)\.)+layers\.(\[d\]|d)\+\.(\(\w+\.\)\?)?"
    r"\((?=[\w|]*mlp)(?=[\w|]*self_attn)[\w|]+\)\.\((?P<names>\w+(\|\w+)*)\)_proj"
)
_LANGUAGE_MODEL = re.compile(r"\^?(model\.)?(language_model|lm_head|embed_tokens)(\.\*)?")


def carry_method(config: Section) -> None:
    adapter = config.get("adapter", str)
    if not adapter:
        config.draft.set("method.type", "full")
        apply_reasons(config, Outcome.NEEDLESS, {"there is no adapter": f"{_LORA_KEYS} lora_model_dir"})
    elif adapter in ("lora", "qlora"):
        config.set("adapter", "method.type", "lora")
    else:
        config.unsupported("adapter", f"the adapter {adapter}")
    _carry_quantization(config, bool(adapter))
    if adapter and (folder := config.get("lora_model_dir", str)):
        config.set("lora_model_dir", "model.adapter.uri", as_uri(config.draft, folder))
        apply_reasons(config, Outcome.NEEDLESS, {"the existing adapter has its own settings": _LORA_KEYS})
    elif adapter:
        _carry_lora(config)
    patterns = config.names("unfrozen_parameters")
    if not adapter and all(map(_LANGUAGE_MODEL.fullmatch, patterns)) and "language_model" in str(patterns):
        config.approximated("unfrozen_parameters", "the whole language model is trained, and not a vision tower")
    else:
        config.unsupported("unfrozen_parameters", "training parameters chosen by pattern; see method.freeze")


def _carry_quantization(config: Section, has_adapter: bool) -> None:
    for key, quantization in (("load_in_8bit", "int8"), ("load_in_4bit", "nf4")):
        if not config.get(key, bool):
            config.carried(key)
        elif has_adapter:
            config.set(key, "model.quantization", quantization)
        else:
            raise config.error(key, "needs an adapter; add `adapter: qlora`, or remove it")
    settings = config.child("bnb_config_kwargs")
    settings.only("bnb_4bit_quant_type", ["nf4"], "4-bit quantization other than nf4")
    apply_reasons(settings, Outcome.NEEDLESS, {PRECISION: "*_dtype *_storage *_double_quant llm_int8_has_fp16_weight"})


def _carry_lora(config: Section) -> None:
    config.carry("lora_r", "method.lora.rank", int, 8)  # PEFT's defaults.
    config.carry("lora_alpha", "method.lora.alpha", int, 8)
    config.carry("peft_use_rslora", "method.lora.rslora", bool)
    is_dora = config.carry("peft_use_dora", "method.lora.dora", bool)
    init = config.values.get("peft_init_lora_weights")
    if isinstance(init, str) and init.startswith("pissa") and not (is_dora or config.draft.get("model.quantization")):
        config.set("peft_init_lora_weights", "method.lora.init", "pissa")
    else:
        config.only("peft_init_lora_weights", [True], "this initialization; PiSSA works, without DoRA or quantization")
    _carry_targets(config)
    if modules := config.names("lora_modules_to_save"):
        config.set("lora_modules_to_save", "method.lora.modulesToSave", modules)

    parameters = config.names("lora_target_parameters")
    if parameters and (is_dora or config.draft.get("model.quantization") or config.draft.get("method.lora.init")):
        config.unsupported("lora_target_parameters", "LoRA on experts together with quantization, DoRA or PiSSA")
    elif parameters:
        config.set("lora_target_parameters", "method.lora.targetParameters", parameters)
        if not ("lora_target_modules" in config or config.get("lora_target_linear", bool)):
            config.unsupported("lora_target_parameters", "LoRA on experts alone; add lora_target_modules")
    if config.draft.get("method.lora.targetParameters") and config.get("lora_dropout", float):
        config.approximated("lora_dropout", "is turned off, because LoRA on experts allows no dropout")
    else:
        carry_noise(config, "lora_dropout", "method.lora.dropout")


def _carry_targets(config: Section) -> None:
    key = "lora_target_modules"
    names = config.names(key)
    config.carried("lora_target_linear")
    if any(re.search("embed|lm_head", name) for name in names):
        config.unsupported(key, "LoRA on the embeddings or the output head; use lora_modules_to_save for those")
    elif config.get("lora_target_linear", bool) or names == ["all-linear"]:
        config.needless(key, "every linear layer is adapted")
    elif isinstance(config.values.get(key), str) and names:
        if match := _EVERY_LAYER.fullmatch(names[0].replace("\\", "")):
            config.set(key, "method.lora.targetModules", [f"{name}_proj" for name in match["names"].split("|")])
        else:
            config.unsupported(key, "this regular expression for LoRA's layers; list their names instead")
    elif names:
        config.set(key, "method.lora.targetModules", names)
    else:
        config.draft.assumptions.append("The config names no layers for LoRA, so every linear layer is adapted.")
