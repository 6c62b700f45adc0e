"""Verifies an export before its job succeeds: stock transformers and PEFT must reproduce the trainer's scores."""

import math
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from lorakeet.api.reasons import JobError, Reason
from lorakeet.storage.layout import TOKENIZER
from lorakeet_trainer.data.image_tokens import IMAGE
from lorakeet_trainer.data.images.archive import ImageArchive
from lorakeet_trainer.export.disk_offload import move_layer_by_layer, weights_in_files
from lorakeet_trainer.ipc import ExportConfig
from lorakeet_trainer.models.auto_classes import auto_class
from lorakeet_trainer.models.load import DTYPES
from lorakeet_trainer.models.quantization import quantization_options, quantize_weights_only
from lorakeet_trainer.process.errors import classify_infra_error
from lorakeet_trainer.runs.eval_results import EvalResult

_MIN_CHANGE = 0.02  # If training changed the scores by less, 16-bit rounding can hide the change.


def _dtype(job: ExportConfig, *, full_model: bool) -> torch.dtype:
    return getattr(torch, job.dtype) if full_model and job.dtype else DTYPES[job.plan.precision]


def _fits(job: ExportConfig, *, full_model: bool) -> bool:
    dtype = _dtype(job, full_model=full_model)
    is_larger = full_model and (job.spec.is_quantised or dtype.itemsize > DTYPES[job.plan.precision].itemsize)
    if job.plan.zero_stage < 3 and not is_larger:  # A single rank held the model during training.
        return True
    free = sum(torch.cuda.mem_get_info(each)[0] for each in range(torch.cuda.device_count()))
    return job.plan.device == "cuda" and job.plan.total_parameters * dtype.itemsize < 0.7 * free


def _load(job: ExportConfig, device_map: str, *, full_model: bool) -> Any:
    trust, dtype = job.spec.model.trust_remote_code, _dtype(job, full_model=full_model)
    folder, quantization = (job.target, "none") if full_model else (job.model, job.spec.model.quantization)
    config, model_class = AutoConfig.from_pretrained(folder, trust_remote_code=trust), auto_class(job.naming.auto_class)
    if job.spec.objective.info.head == "reward":
        config.num_labels, model_class = 1, AutoModelForSequenceClassification
    # transformers' SDPA ignores attention soft-capping, which inference servers apply.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model, loading_info = model_class.from_pretrained(
        folder,
        config=config,
        dtype=dtype,
        **quantization_options(config, quantization, dtype, job.images),
        device_map=device_map,
        attn_implementation="eager" if capped else None,
        trust_remote_code=trust,
        use_kernels=False,
        output_loading_info=True,
    )
    if full_model and (missing := loading_info["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} weights, such as {min(missing)}")
    quantize_weights_only(model)
    return model


def _export(job: ExportConfig, offload: Path, *, full_model: bool) -> Any:
    fits, device = _fits(job, full_model=full_model), job.plan.device
    device_map = "balanced" if fits and device == "cuda" else "cpu"
    with nullcontext() if fits else weights_in_files(offload):
        model = base = _load(job, device_map, full_model=full_model)
    if not full_model:
        if job.trained_tokens.size:
            base.resize_token_embeddings(job.trained_tokens.size, mean_resizing=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            model = PeftModel.from_pretrained(base, job.checkpoint, torch_device="cpu")
    if not fits:
        move_layer_by_layer(base, device)
    return model.eval()


@torch.no_grad()
def _token_scores(model: Any, job: ExportConfig, row: list[int]) -> Tensor:
    """Returns [tokens - 1]: each next token's log-prob, or a reward model's value at each token."""
    ids = torch.tensor([row], device="cuda" if job.plan.device == "cuda" else "cpu")
    if job.spec.objective.info.head == "reward":  # The classifier returns only the last token's value.
        values: list[Tensor] = []
        with model.score.register_forward_hook(lambda _module, _inputs, output: values.append(output)):
            model(input_ids=ids, use_cache=False)
        return values[0][0, :-1, 0].float().cpu()
    if _has_image(row):
        logits, ids = _logits_after_image(model, job, row, ids.device)
    else:
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0].float()
    temperature = job.spec.objective.rollouts.temperature if job.spec.objective.rollouts else 1
    return (logits / temperature).log_softmax(dim=1).cpu().gather(1, ids.cpu()[0, 1:, None]).squeeze(1)


def _has_image(row: list[int]) -> bool:
    return max(row) >= IMAGE


def _logits_after_image(model: Any, job: ExportConfig, row: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns [tokens, vocabulary] and the ids, [1, 1 + tokens]. The pixels come from the exported processor."""
    from lorakeet_trainer.models.vision.processor import load_processor
    from lorakeet_trainer.models.vision.sample import process_sample

    assert job.tokens
    processor = load_processor(job.tokens / TOKENIZER, trust_remote_code=job.spec.model.trust_remote_code)
    sample = process_sample(row, processor, ImageArchive.open(job.tokens), model.config.image_token_id)
    inputs, count = {name: value.to(device) for name, value in sample.inputs.items()}, sample.tokens_after + 1
    logits = model(**inputs, logits_to_keep=count, use_cache=False).logits
    return logits[0, -count:-1].float(), inputs["input_ids"][:, -count:]


def _only_images(job: ExportConfig) -> ExportConfig:
    """Keeps only the reference rows with an image, whose error would be averaged away among the others."""
    before, after = (
        each.replace(reference=[row for row in each.reference if _has_image(row.ids)])
        for each in (job.eval_results.before, job.eval_results.after)
    )
    return job.replace(eval_results=job.eval_results.replace(before=before, after=after))


def _distance(scores: Tensor, result: EvalResult) -> float:
    """The mean absolute difference per token. NaN if the run's early checkpoints stored no reference scores."""
    expected = torch.tensor([each for row in result.reference for each in row.scores])
    return float((scores - expected).abs().mean()) if expected.shape == scores.shape else math.nan


def _mismatch(scores: Tensor, job: ExportConfig, *, in_fp32: bool) -> str | None:
    before, after = job.eval_results.before, job.eval_results.after
    change = _distance(torch.tensor([each for row in after.reference for each in row.scores]), before)
    error, change = _distance(scores, after), 0.0 if math.isnan(change) else change
    limit = 2e-3 if in_fp32 else 0.15 + 0.25 * change
    if not error <= limit:
        return f"scores a token {error:.3g} away from the trainer on average, above the limit of {limit:.3g}"
    if change > _MIN_CHANGE and 2 * _distance(scores, before) < error:
        return "scores tokens more like the model before training than after it"
    return None


def verify_export(job: ExportConfig, *, full_model: bool) -> float:
    """Verifies the full model at `job.target`, or else the adapter. Returns the mean error per token."""
    subject, rows = "The full model" if full_model else "The adapter", job.eval_results.after.reference
    kept = "The checkpoints are kept."
    try:
        with tempfile.TemporaryDirectory(dir=job.failure.parent) as offload:
            model = _export(job, Path(offload), full_model=full_model)
            by_row = [_token_scores(model, job, row.ids) for row in rows]
    except Exception as error:  # A user who loaded the export would get the same error.
        if classify_infra_error(error):
            raise
        message = f"{subject} does not load and run with {job.naming.auto_class}: {str(error)[:400]}. {kept}"
        raise JobError(Reason.EXPORT_MISMATCH, message) from error
    rounded = full_model and job.dtype != "float32"
    in_fp32 = job.plan.precision == job.eval_results.after.precision == "fp32" and not rounded
    scores = torch.cat(by_row)
    mismatch = _mismatch(scores, job, in_fp32=in_fp32)
    if not mismatch and _has_image(rows[-1].ids):
        mismatch = _mismatch(by_row[-1], _only_images(job), in_fp32=in_fp32)
    if mismatch:
        remedy = "Set output.dtype: float32." if rounded else "Try runtime.attention: padded, with a new runKey."
        raise JobError(Reason.EXPORT_MISMATCH, f"{subject} {mismatch}. {kept} {remedy}")
    return _distance(scores, job.eval_results.after)
