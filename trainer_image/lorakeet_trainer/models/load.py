"""Loads the base model, checks that no weight is missing, and turns off its dropout and other noise."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.integrations import HfDeepSpeedConfig

from lorakeet.api.plan import Plan
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet_trainer.models.auto_classes import training_class
from lorakeet_trainer.models.introspection import output_head
from lorakeet_trainer.models.quantization import quantization_options, quantize_weights_only, stored_format
from lorakeet_trainer.planning.autotune import cannot_shard
from lorakeet_trainer.planning.deepspeed_config import zero_settings
from lorakeet_trainer.process.errors import classify_infra_error
from lorakeet_trainer.runs.record import RunImages

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DROPOUT_FIELDS = re.compile(r"dropout|pdrop|layerdrop|jitter")


def _precision(spec: Spec, plan: Plan) -> str:
    return "fp32" if spec.method.type == "full" else plan.precision  # With full, all weights are master weights.


@contextmanager
def sharding(spec: Spec, plan: Plan) -> Iterator[object]:
    """Under ZeRO-3, makes transformers shard each layer as it is built, and PEFT gather the layers that it reads."""
    types = {name: {"enabled": name == _precision(spec, plan)} for name in ("bf16", "fp16")}
    # Both libraries find this object through a weak reference, so it takes effect for as long as it is held here.
    settings = HfDeepSpeedConfig(zero_settings(plan) | types) if plan.zero_stage == 3 else None
    yield settings


def load_base(
    folder: Path, spec: Spec, plan: Plan, device: torch.device, *, scores: bool = False, images: RunImages | None = None
) -> Any:
    """`scores` is for a reward model, which may have been saved without an LM head, or in TRL's wrapper."""
    name, trust = spec.model.uri, spec.model.trust_remote_code
    precision = _precision(spec, plan)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    _disable_dropout(config.get_text_config())
    if images:
        _disable_dropout(config.vision_config)
    sharded = plan.zero_stage == 3
    if sharded and stored_format(config):  # Preflight cannot detect this from an older run.json.
        raise cannot_shard(spec)
    try:
        model, loading_info = training_class(config, images=bool(images)).from_pretrained(
            folder,
            config=config,
            dtype=DTYPES[precision],
            **quantization_options(config, spec.model.quantization, DTYPES[precision], images),
            device_map=None if sharded else {"": device},
            trust_remote_code=trust,
            use_kernels=False,  # Otherwise model.train() would replace our fused layers with Hub kernels.
            key_mapping={r"^pretrained_model\.": ""} if scores else None,
            output_loading_info=True,
        )
    except Exception as error:  # Damaged weights surface as any kind of error.
        if classify_infra_error(error):
            raise
        raise JobError(Reason.INVALID_MODEL, f"{name} cannot be loaded: {error}. Copy it again.") from error
    # transformers would initialize missing weights randomly, and only log a warning.
    unused = tuple(f"{name}." for name, module in model.named_modules() if scores and module is output_head(model))
    if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith(unused)):
        message = f"{name} lacks {len(missing)} weights that its config.json requires, such as {missing[0]}."
        raise JobError(Reason.INVALID_MODEL, f"{message} Copy the model again.")
    quantize_weights_only(model)
    return model


def _disable_dropout(config: Any) -> None:
    """Zeroes dropout and jitter, which would make results depend on how rows are partitioned across ranks."""
    for name, value in config.to_dict().items():
        if _DROPOUT_FIELDS.search(name) and isinstance(value, float):
            setattr(config, name, 0.0)


def slow_kernel_warnings(model: Any, device: torch.device) -> list[str]:
    """Warns if gated delta-rule layers run on a GPU without the fla package, whose kernels transformers would use."""
    recurrent = any("DeltaNet" in type(module).__name__ for module in model.modules())
    if device.type != "cuda" or not recurrent or importlib.util.find_spec("fla"):
        return []
    return ["Linear attention uses transformers' slow reference kernel. Install fla-core, as the CUDA image does."]
