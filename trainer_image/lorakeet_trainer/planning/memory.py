"""What one rank holds on its device under a plan."""

from lorakeet.api.plan import Memory, Plan
from lorakeet.api.spec import Spec
from lorakeet_trainer.runs.record import Footprint

HEAD_CHUNK_LOGITS = 1 << 25  # 128 MB in fp32
_BYTES_OF_WEIGHT = {"nf4": 4.127 / 8, "int8": 1.0}  # nf4 also stores a scale for every 64.
# The most fp32 copies of each trained weight: whole on every rank, and cut up between them.
# Those are the weight, its gradient, Adam's two moments, and DeepSpeed's own weight and gradient.
_WHOLE_AND_SHARED = {0: (4, 0), 1: (2, 4), 2: (1, 4), 3: (0, 4)}
MOST_BUCKET_ELEMENTS = 50_000_000


def bucket_elements(plan: Plan) -> int:
    """DeepSpeed's buffer for reducing gradients. Its default takes gigabytes, however small the adapter."""
    return min(MOST_BUCKET_ELEMENTS, 2 * plan.trainable_parameters)


def head_chunk_rows(device: str, tokens: int, vocabulary: int) -> int:
    return min(max(tokens // 4, 512), 2048) if device == "cuda" else max(64, (1 << 24) // vocabulary)


def estimate(spec: Spec, plan: Plan, model: Footprint, longest: int) -> Memory:
    size = 4 if plan.precision == "fp32" else 2
    return Memory(
        weight_bytes=_weights(spec, plan, model, size),
        optimizer_bytes=_trained_state(plan),
        activation_bytes=saved_activations(spec, plan, model, longest),
        working_bytes=_working(spec, plan, model, longest, size),
    )


def _weights(spec: Spec, plan: Plan, model: Footprint, size: int) -> int:
    frozen = plan.total_parameters - plan.trainable_parameters
    each = _BYTES_OF_WEIGHT.get("nf4" if model.stored_quantised else spec.model.quantization, size)
    total = (frozen - model.linear_weights + model.second_model) * size + model.linear_weights * each
    total += 8 * plan.trainable_parameters if spec.objective.ppo else 0  # The reference's and the reward's adapters.
    return int(total / (plan.ranks if plan.zero_stage == 3 else 1))


def _trained_state(plan: Plan) -> int:
    whole, shared = _WHOLE_AND_SHARED[plan.zero_stage]
    shared = (1 if plan.zero_stage == 3 else 0) if plan.offload else shared
    bucket = bucket_elements(plan) if plan.zero_stage in (1, 3) else 0  # There it outlasts a backward pass.
    return int(4 * (plan.trainable_parameters * (whole + shared / plan.ranks) + bucket))


def _layer_bytes(spec: Spec, plan: Plan, model: Footprint, longest: int) -> int:
    """For one token."""
    size = 4 if plan.precision == "fp32" else 2
    if model.fused and plan.zero_stage < 3 and spec.model.quantization != "int8":
        values = model.kept - model.spared
    else:  # Under autocast, PEFT keeps a copy of each adapter's input, and ZeRO-3 keeps that in fp32.
        values = model.kept + (model.copied * (2 if plan.zero_stage == 3 else 1) if size == 2 else 0)
    return (values + model.score_heads * longest * 2) * size


def saved_activations(spec: Spec, plan: Plan, model: Footprint, longest: int) -> int:
    """What the forward pass leaves for the backward pass."""
    size, tokens = 4 if plan.precision == "fp32" else 2, max(plan.micro_batch_tokens, longest)
    each = model.width * size if plan.gradient_checkpointing else _layer_bytes(spec, plan, model, longest)
    return tokens * (model.trained_layers * each + 2 * model.width * size)


def _working(spec: Spec, plan: Plan, model: Footprint, longest: int, size: int) -> int:
    """What comes and goes: one layer and its gradients, or else a chunk of logits, and weights in another form."""
    tokens = max(plan.micro_batch_tokens, longest)
    layer = tokens * _layer_bytes(spec, plan, model, longest) * (2 if plan.gradient_checkpointing else 1)
    logits = min(tokens * model.vocabulary, HEAD_CHUNK_LOGITS) * (4 + size)
    # Sample answers are generated with twice the tokens, and a cache of their keys and values.
    cache = 2 * tokens * model.layers * 2 * model.keys * size - saved_activations(spec, plan, model, longest)
    gathered = 2 * model.largest_part * size if plan.zero_stage == 3 else 0
    narrowed = plan.trainable_parameters * size if size == 2 and plan.zero_stage < 3 else 0
    bucket = 4 * bucket_elements(plan) if plan.ranks > 1 and plan.zero_stage in (0, 2) else 0
    return max(layer, logits) + max(cache, 0) + gathered + narrowed + bucket
