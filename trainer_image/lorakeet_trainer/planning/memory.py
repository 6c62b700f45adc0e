"""Estimates the device memory of one rank under a plan, and the host memory of its pod."""

from lorakeet.api.plan import Memory, Plan
from lorakeet.api.spec import Spec
from lorakeet_trainer.planning.sizes import ModelProfile, Sizes, VisionProfile

_BYTES_PER_WEIGHT = {"nf4": 4.127 / 8, "int8": 1.0}  # nf4 also stores one scale per 64 weights.
# By ZeRO stage, the peak number of fp32 copies of each trainable weight: (replicated on every rank, sharded).
# The copies are the weight, its gradient, Adam's two moments, and DeepSpeed's own weight and gradient.
_FP32_COPIES = {0: (4, 0), 1: (2, 4), 2: (1, 4), 3: (0, 4)}
MAX_BUCKET_ELEMENTS = 50_000_000
MAX_MICRO_BATCH_TOKENS = 16384  # Larger micro-batches are no faster on a GPU.
# A rank's host memory besides its tensors. With a GPU: CUDA libraries, the compiler, NCCL buffers and a loading shard.
_PROCESS_BYTES = {"cuda": 8 << 30, "cpu": 768 << 20}
SHARD_FILE_BYTES, EXPORT_FILE_BYTES = 1 << 30, 5 * 10**9
MAX_FEATURE_CACHE_BYTES = 32 << 30
IMAGE_THREADS, _PROCESSOR_BYTES_PER_PIXEL = 4, 70  # A processor makes several fp32 copies of an image.
CORES_PER_GPU = 2  # One core launches kernels. The other prepares batches and saves checkpoints.


def bucket_elements(plan: Plan) -> int:
    """Sizes DeepSpeed's gradient reduction buffer. The default takes gigabytes, however small the adapter is."""
    return min(MAX_BUCKET_ELEMENTS, 2 * plan.trainable_parameters)


def head_chunk_rows(device: str, tokens: int, vocabulary: int) -> int:
    """Returns the rows per chunk of logits.

    Each chunk reads the LM head's weight twice. On a GPU, that takes longer than the matmuls below about 300 rows.
    """
    return min(max(tokens // 4, 512), 2048) if device == "cuda" else max(64, (1 << 24) // vocabulary)


def gathered_keys(tokens: int) -> int:
    """Returns the maximum number of keys in one flash attention call, when rows share a prefix."""
    return max(tokens, min(4 * tokens, 2 * MAX_MICRO_BATCH_TOKENS))


def generation_tokens(plan: Plan) -> int:
    """Returns a generation batch's token budget, larger than in training because no activations are saved.

    A prompt that exceeds the budget gets a batch to itself.
    """
    return 2 * min(plan.micro_batch_tokens, MAX_MICRO_BATCH_TOKENS)


def checkpointed_layers(plan: Plan, trained_layers: int) -> int:
    return min(plan.checkpointed_layers or trained_layers, trained_layers) if plan.gradient_checkpointing else 0


def estimate(spec: Spec, plan: Plan, sizes: Sizes) -> Memory:
    model, size = sizes.model, 4 if plan.precision == "fp32" else 2
    tokens, recomputed = max(plan.micro_batch_tokens, sizes.longest), checkpointed_layers(plan, model.trained_layers)
    kept, peak = (elements * size for elements in _layer_elements(plan, sizes, size))
    layer_input = tokens * (model.layer_input or model.width) * size
    inputs = 0 if plan.offload_activations else recomputed * layer_input
    kept = tokens * kept + model.weight_copies * size
    saved = inputs + (model.trained_layers - recomputed) * kept + 2 * layer_input  # Plus embeddings and final norm.

    # Memory peaks in the LM head, in a layer's backward pass, in gradient reduction, or in generation.
    layer = tokens * peak
    if plan.mlp_tile_tokens and model.tiled_peak:
        layer = min(layer, (tokens * model.tiled_peak * size) + plan.mlp_tile_tokens * peak)
    layer += model.weight_peak * size + _flash_workspace(plan, sizes, tokens)
    peaks = [saved + _head_bytes(spec, plan, model, tokens, size)]
    peaks.append(saved - 2 * layer_input - kept + layer if recomputed < model.trained_layers else 0)
    peaks.append(inputs + layer + (layer_input if plan.offload_activations else 0) if recomputed else 0)
    if plan.ranks > 1 and plan.zero_stage == 0:  # Gradients are flattened to be reduced.
        peaks.append(4 * min(plan.trainable_parameters, bucket_elements(plan) + model.largest_part))
    if sizes.generates:  # The KV cache, and a layer's forward pass.
        max_tokens = max(generation_tokens(plan), sizes.longest)
        peaks.append(max_tokens * model.layers * 2 * model.keys * size + layer * max_tokens // (2 * tokens))
    if teacher := model.teacher:  # It runs before the student, and holds one MLP's tensors and dequantized weight.
        peaks.append((tokens * (3 * teacher.widest_layer + 6 * teacher.width) + 2 * teacher.largest_weight) * size)
        saved, peaks = saved + (hidden := tokens * teacher.width * size), [peak + hidden for peak in peaks]
    if vision := model.vision:
        held, tower = _vision_bytes(vision, tokens, size)
        saved, peaks = saved + held, [peak + held for peak in [*peaks, tower]]
    return Memory(
        weight_bytes=_weight_bytes(spec, plan, model, size),
        optimizer_bytes=_optimizer_bytes(plan, model, size),
        activation_bytes=saved,
        working_bytes=max(peaks) - saved + _temporary_bytes(plan, model, size),
    )


def _vision_bytes(vision: VisionProfile, tokens: int, size: int) -> tuple[int, int]:
    """Returns what a micro-batch that is all images holds throughout, and the tower's peak on the largest image."""
    held = 2 * tokens * vision.features * size  # The model concatenates the features.
    layer = vision.largest_patches * vision.layer * size
    if not vision.trained:
        return held, layer
    return held + int(tokens * vision.patches_per_token * vision.layer_inputs) * size, 3 * layer


def feature_cache_bytes(vision: VisionProfile | None, precision: str) -> int:
    """The size of a frozen tower's features for all images, before MAX_FEATURE_CACHE_BYTES applies."""
    return (
        vision.image_tokens * vision.features * (4 if precision == "fp32" else 2)
        if vision and not vision.trained
        else 0
    )


def host_bytes(spec: Spec, plan: Plan, sizes: Sizes) -> int:
    """Estimates one pod's host memory. Rank 0 gathers an adapter to save it; a full model takes one shard per rank."""
    ranks, model = spec.resources.ranks_per_node, sizes.model
    per_rank = _PROCESS_BYTES[plan.device]
    if plan.device == "cpu":
        per_rank += estimate(spec, plan, sizes).total
    if model.vision:
        per_rank += IMAGE_THREADS * _PROCESSOR_BYTES_PER_PIXEL * model.vision.largest_pixels
    if plan.offload:
        per_rank += 16 * plan.trainable_parameters // plan.ranks
    if plan.offload_activations:
        layer_input = max(plan.micro_batch_tokens, sizes.longest) * (model.layer_input or model.width)
        layer_input *= 4 if plan.precision == "fp32" else 2
        per_rank += model.trained_layers << (layer_input - 1).bit_length()  # Pinned memory rounds up to a power of 2.
    saving = 12 * plan.trainable_parameters
    if spec.method.type != "lora":
        shard = max(SHARD_FILE_BYTES, 4 * model.largest_part)  # Resuming broadcasts full tensors to every rank.
        saving = min(saving, 2 * ranks * shard)
    exports_full_model = spec.output.merge or spec.method.type != "lora"
    exporting = min(2 * EXPORT_FILE_BYTES, 4 * plan.total_parameters) * exports_full_model
    return max(ranks << 30, ranks * per_rank + saving, _PROCESS_BYTES[plan.device] + exporting)


def _weight_bytes(spec: Spec, plan: Plan, model: ModelProfile, size: int) -> int:
    frozen = plan.total_parameters - plan.trainable_parameters
    bytes_per_weight = _BYTES_PER_WEIGHT.get("nf4" if model.stored_quantised else spec.model.quantization, size)
    total = (frozen - model.linear_weights + model.second_model) * size + model.linear_weights * bytes_per_weight
    # A reference model copies the trainable weights, and a reward adapter is assumed to be as large as those.
    total += len({*spec.objective.info.frozen_models} - {"teacher"}) * (4 + size) * plan.trainable_parameters
    if teacher := model.teacher:
        total += teacher.linear_weights * (_BYTES_PER_WEIGHT.get(teacher.quantization, size) - size)
        total += teacher.adapter_weights * (4 + size)
    return int(total / (plan.ranks if plan.zero_stage == 3 else 1))


def _optimizer_bytes(plan: Plan, model: ModelProfile, size: int) -> int:
    replicated, sharded = _FP32_COPIES[plan.zero_stage]
    sharded = (1 if plan.zero_stage == 3 else 0) if plan.offload else sharded
    bucket = bucket_elements(plan) if plan.zero_stage in (1, 3) else 0  # It outlives backward at these stages.
    flat = 2 * size * plan.trainable_parameters if model.fused and plan.zero_stage < 3 else 0  # Fused LoRA buffers.
    return int(4 * (plan.trainable_parameters * (replicated + sharded / plan.ranks) + bucket)) + flat


def _layer_elements(plan: Plan, sizes: Sizes, size: int) -> tuple[int, int]:
    """Returns one layer's activation elements per token: those saved for the backward pass, and the peak."""
    model = sizes.model
    default = model.kept - model.spared
    copies = model.copied if size == 2 else 0  # Under autocast, PEFT keeps a copy of each adapter's input.
    if model.peak is None:  # Older run records do not include those copies in their counts.
        unfused = model.kept + copies
        default = default if model.fused else unfused
    else:
        unfused = model.kept
    kept = unfused + copies if plan.zero_stage == 3 else default  # ZeRO-3 keeps those copies in fp32.
    if not model.flat or plan.attention == "padded":
        kept += 2 * model.score_heads * sizes.longest
    return kept, kept + (model.peak or 2 * default) - default


def _flash_workspace(plan: Plan, sizes: Sizes, tokens: int) -> int:
    """Flash attention's backward pass holds grad_query in fp32, and grad_key and grad_value for every query head."""
    model = sizes.model
    if plan.device != "cuda":
        return 0
    queries, keys = model.queries or model.width, gathered_keys(tokens) if sizes.shared_prefix else tokens
    return 4 * (tokens + keys) * queries + (12 * keys * model.keys if sizes.shared_prefix else 0)


def _head_bytes(spec: Spec, plan: Plan, model: ModelProfile, tokens: int, size: int) -> int:
    """Counts one chunk of logits and the labelled tokens' hidden states, each with its gradient."""
    if spec.objective.info.head == "reward":
        return 0
    rows, weights = min(tokens, head_chunk_rows(plan.device, tokens, model.vocabulary)), model.vocabulary * model.width
    total = rows * model.vocabulary * (4 + size) + 2 * tokens * model.width * size
    if model.teacher:  # Its logits, both log-softmaxes, and the gradient in fp32.
        total += 4 * 4 * rows * model.vocabulary
    if plan.device == "cpu" and size == 2:  # A CPU has no fused kernel, and casts the head's weight to fp32.
        total += 4 * (rows * model.vocabulary + weights)
    return total + (weights * (4 + size) if spec.method.type == "full" else 0)


def _temporary_bytes(plan: Plan, model: ModelProfile, size: int) -> int:
    """Counts the weights that ZeRO-3 gathers or autocast downcasts, and the gradients that are being reduced."""
    gathered = 2 * model.largest_part * size if plan.zero_stage == 3 else 0
    downcast = plan.trainable_parameters * size if size == 2 and plan.zero_stage < 3 and not model.fused else 0
    bucket = 4 * bucket_elements(plan) if plan.ranks > 1 and plan.zero_stage == 2 else 0
    return gathered + downcast + bucket
