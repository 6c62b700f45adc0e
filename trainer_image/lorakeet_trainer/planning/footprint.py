"""Counts, on a model with no weights, what its memory depends on."""

from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from lorakeet_trainer.runs.record import Footprint
from lorakeet_trainer.training.fused.adapters import is_plain_lora
from lorakeet_trainer.training.quantising import stored_format
from lorakeet_trainer.training.structure import base_of, decoder_layers, gated_mlps, norms, output_head


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _trains(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def footprint_of(model: Any) -> Footprint:
    """`model` has its method applied."""
    base = base_of(model)
    config, layers = base.config.get_text_config(), list(decoder_layers(base))
    width, heads = base.get_input_embeddings().weight.shape[1], getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or width // heads
    keys = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    trained = [_trains(layer) or _trains(base.get_input_embeddings()) for layer in layers]
    layer = max(layers, key=_size)
    shared = _norm_inputs(layer, width, heads * head_size, keys) + 2 * width + 2 * heads * head_size + 2 * keys
    mlp, adapters = _mlp_values(config, layer, width), [each for each in layer.modules() if isinstance(each, LoraLayer)]
    fused: list[Any] = [
        each for each in gated_mlps(base) if each in set(layer.modules()) and is_plain_lora(each.down_proj)
    ]
    linear: list[Any] = [each for one in layers for each in one.modules() if type(each) in (nn.Linear, Conv1D)]
    return Footprint(
        layers=len(layers),
        trained_layers=len(layers) - trained.index(True) if any(trained) else 1,
        width=width,
        keys=keys,
        vocabulary=len(output_head(base).weight),
        linear_weights=sum(each.weight.numel() for each in linear if not each.weight.requires_grad),
        largest_part=max(_size(layer), base.get_input_embeddings().weight.numel()),
        stored_quantised=stored_format(base.config) not in (None, "mxfp4"),
        kept=shared + mlp + sum(_adapter_values(each) for each in adapters),
        spared=sum(2 * each.down_proj.in_features for each in fused),
        copied=sum(each.in_features for each in adapters),
        fused=all(map(is_plain_lora, adapters)),
        score_heads=0 if getattr(base, "_supports_sdpa", True) else heads,
    )


def _norm_inputs(layer: nn.Module, width: int, queries: int, keys: int) -> int:
    """A norm that is narrower than the model works on the heads of queries, or of keys."""
    return sum(
        width if next(each.parameters(), nn.Parameter()).numel() in (0, width) else (queries + keys) // 2
        for each in norms(layer)
    )


def _mlp_values(config: Any, layer: nn.Module, width: int) -> int:
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        clamped = hasattr(config, "swiglu_limit")
        return int(experts * (2 * width + (7 if clamped else 4) * inner))
    shapes = [each.weight.shape for each in layer.modules() if isinstance(each, nn.Linear | Conv1D)]
    inner = getattr(config, "intermediate_size", None) or max((max(shape) for shape in shapes), default=width)
    inner = max(inner) if isinstance(inner, list) else inner
    gated = sum(shape.numel() for shape in shapes if inner in shape or 2 * inner in shape) >= 3 * inner * width
    # GPT-2's activation is written out step by step, and each step keeps its input.
    stepwise = any(type(each).__name__ == "NewGELUActivation" for each in layer.modules())
    return int(inner * ((4 if gated else 2) + (3 if stepwise else 0)))


def _adapter_values(layer: Any) -> int:
    dropout = any(isinstance(each, nn.Dropout) for each in layer.modules())
    values = sum(layer.r.values()) + (2 * layer.in_features if dropout else 0)
    return int(values + (2 * layer.out_features if layer.lora_variant else 0))
