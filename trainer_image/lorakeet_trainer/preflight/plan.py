"""Builds the training plan that preflight writes to the status."""

from itertools import pairwise
from statistics import median_low

from lorakeet.api.plan import Plan
from lorakeet.api.spec import Spec, Training
from lorakeet.api.uris import parse_uri
from lorakeet_trainer.data.batching.prefix_tree import common_prefix_length, input_tokens, tree_order
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.export.finalize import wants_model
from lorakeet_trainer.planning.autotune import fit_plan, rank_tokens, usable_bytes
from lorakeet_trainer.planning.memory import CORES_PER_GPU, MAX_FEATURE_CACHE_BYTES, feature_cache_bytes, host_bytes
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.training.schedule import step_rows

_DEFAULT_TOKENS = {True: 8192, False: 2048}  # Per micro-batch, keyed by whether the job uses GPUs.
_SPARE_BYTES = 256 << 20
_WAITING_CHECKPOINTS = 3  # Checkpoints queued for upload, in addition to the one that is resumed from.


def make_plan(spec: Spec, record: RunRecord, gpu_bytes: int | None, *, cached: bool = False) -> Plan:
    """Builds the plan. If `gpu_bytes` is unknown the plan is conservative, and the ranks refit it on the GPUs."""
    resources, runtime, sizes = spec.resources, spec.runtime, record.sizes(spec)
    ranks, on_gpus = resources.nodes * resources.ranks_per_node, resources.gpus > 0
    # Leave room beyond a long shared prefix, or each of its rows would need its own micro-batch.
    tokens = min(max(_DEFAULT_TOKENS[on_gpus], 2 * record.shared_prefix), rank_tokens(spec, sizes, ranks))
    # LoRA uses ZeRO stage 1: its state is small, and below stage 2 gradients are reduced only once per step.
    stage = (1 if spec.method.type == "lora" else 2) if ranks > 1 or runtime.offload else 0
    plan = Plan(
        ranks=ranks,
        device="cuda" if on_gpus else "cpu",
        precision=runtime.precision or ("bf16" if on_gpus else "fp32"),
        zero_stage=stage if runtime.zero_stage is None else runtime.zero_stage,
        offload=bool(runtime.offload),
        gradient_checkpointing=on_gpus if runtime.gradient_checkpointing is None else runtime.gradient_checkpointing,
        attention=runtime.attention,
        micro_batch_tokens=runtime.micro_batch_tokens or tokens,
        total_steps=record.total_steps,
        trainable_parameters=record.parameters.trainable,
        experts=record.experts,
        total_parameters=record.parameters.total,
        scratch_bytes=_scratch_bytes(spec, record, cached=cached),
    )
    plan = fit_plan(spec, sizes, plan, usable_bytes(gpu_bytes) if on_gpus and gpu_bytes else None)
    return plan.replace(host_memory_bytes=host_bytes(spec, plan, sizes), cores=CORES_PER_GPU * resources.gpus or None)


def shared_prefix(dataset: TokenDataset, training: Training) -> int:
    """Returns the median length of the prefix that neighboring rows share, sampled from the first step."""
    rows = [input_tokens(each) for each in dataset.sequences(dataset.train[step_rows(training, len(dataset.train), 1)])]
    shared = [common_prefix_length(rows[first], rows[second]) for first, second in pairwise(tree_order(rows))]
    return median_low(shared or [0])


def _scratch_bytes(spec: Spec, record: RunRecord, *, cached: bool) -> int:
    model = 0 if cached or parse_uri(str(spec.model.uri)).scheme == "pvc" else record.model.size
    model += sum(each.size for each in record.others.values())
    tokens = sum(file.size for file in record.prepared.values())
    precision = spec.runtime.precision or ("bf16" if spec.resources.gpus else "fp32")
    tokens += min(feature_cache_bytes(record.footprint.vision, precision), MAX_FEATURE_CACHE_BYTES)
    checkpoint = record.parameters.trainable * 12  # The weights and Adam's two moments, in fp32.
    is_fp32 = spec.runtime.precision == "fp32" or spec.output.dtype == "float32"
    export = (4 if is_fp32 else 2) * record.parameters.total if wants_model(spec) else 0
    if record.experts and (spec.resources.nodes > 1 or spec.runtime.offload):
        export += 2 * record.parameters.total  # Verification may offload to disk, and fuse the experts there.
    waiting = _WAITING_CHECKPOINTS * checkpoint // (1 if spec.method.type == "lora" else spec.resources.nodes)
    return model + export + tokens + checkpoint + waiting + _SPARE_BYTES
