"""Quantizes a base model as it loads, and checks that a base that is stored quantized can be trained."""

import importlib.util
from types import MethodType
from typing import Any

import torch
import transformers
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.models.fused.frozen_linear import frozen_linear
from lorakeet_trainer.models.introspection import linear_layers
from lorakeet_trainer.planning.sizes import UNPACKED
from lorakeet_trainer.runs.record import RunImages


def stored_format(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def check_stored_format(config: Any, spec: Spec) -> list[str]:
    """Raises if this job cannot train a base in its stored quantization format. Returns warnings."""
    stored, name = stored_format(config), spec.model.uri
    if stored is None:
        return []

    def rejection(problem: str) -> JobError:
        return JobError(Reason.INVALID_MODEL, f"{name} is stored as {stored}, {problem}.")

    if spec.model.quantization != "none":
        raise rejection("so it cannot be quantized again. Remove model.quantization")
    if stored in UNPACKED:
        reason = f"{name} is stored as {stored.upper()}, which has no gradients"
        return [f"{reason}, so it is unpacked to 16 bits for training."]
    if stored not in ("bitsandbytes", "gptq", "awq"):
        raise rejection("which cannot be trained. Use the model that it was made from, with model.quantization: nf4")
    if stored != "bitsandbytes" and importlib.util.find_spec("gptqmodel") is None:
        raise rejection("which needs gptqmodel in the image. Or use the model that it was made from, with nf4")
    lora = spec.method.lora
    if spec.method.type != "lora" or lora.init == "pissa" or lora.target_parameters or spec.runtime.zero_stage == 3:
        raise rejection("so it supports only LoRA, with no pissa, targetParameters or ZeRO-3")
    if spec.output.merge and stored != "bitsandbytes":
        raise rejection("into which nothing can be merged. Remove output.merge")
    return []


def check_quantizable(model: Any, spec: Spec) -> list[str]:
    """Raises for linear layers of a custom class, which transformers would silently not quantize. Returns warnings."""
    if not spec.is_quantised:
        return []
    classes = {type(layer) for layer in linear_layers(model).values()}
    if unsupported := {cls.__name__ for cls in classes - {torch.nn.Linear, Conv1D}}:
        message = f"transformers cannot quantize this model's {min(unsupported)} layers. Remove model.quantization."
        raise JobError(Reason.INVALID_SPEC, message)
    fused = sum(param.numel() for param in model.parameters() if param.dim() == 3) / model.num_parameters()
    warning = f"bitsandbytes does not quantize fused experts, and they are {fused:.0%} of this model."
    return [warning] if fused > 0.01 else []


def quantization_options(
    config: Any, quantization: str, dtype: torch.dtype, images: RunImages | None = None
) -> dict[str, Any]:
    """Returns keyword arguments for `from_pretrained`. With `images`, the vision tower is not quantized."""
    skipped = images.unquantized if images else None
    if unpacked := UNPACKED.get(stored_format(config) or ""):
        return {"quantization_config": getattr(transformers, unpacked)(dequantize=True)}
    if quantization == "nf4":
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped, **settings)}
    if quantization == "int8":
        # Inputs are not quantized (see `quantise_weights_only`), so outliers need no separate path.
        settings = {"llm_int8_threshold": 0.0, "llm_int8_skip_modules": skipped}
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True, **settings)}
    return {}


def quantize_weights_only(model: Any) -> None:
    """Makes a quantized layer compute the same function on every device, in training and in evaluation.

    bitsandbytes also quantizes an 8-bit layer's input, on a GPU and in evaluation. The adapter would learn to correct
    noise that the merged model lacks. On a CPU it repacks a 4-bit layer into a format with no backward pass.
    """
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            module.forward = MethodType(frozen_linear, module)  # A bound method is rebound when the module is copied.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
