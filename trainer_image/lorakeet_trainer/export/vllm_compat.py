"""Checks whether vLLM can load an adapter."""

from lorakeet.api.spec import Spec
from lorakeet_trainer.runs.record import TrainedTokens

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that vLLM's --max-lora-rank accepts.
TOWER_WARNING = (
    "vLLM applies a vision tower's LoRA only with --enable-tower-connector-lora, and only for some models. "
    "To serve the result with vLLM, set output.merge."
)


def vllm_rank(rank: int) -> int:
    return next(each for each in _RANKS if each >= rank)


def vllm_incompatibilities(rank: int, dora: bool, modules_to_save: bool, tokens: bool) -> str:
    unsupported = {f"a rank above {_RANKS[-1]}": rank > _RANKS[-1], "dora": dora, "modulesToSave": modules_to_save}
    unsupported["trained tokens"] = tokens
    return " and ".join(name for name, present in unsupported.items() if present)


def serving_warnings(spec: Spec, tokens: TrainedTokens) -> list[str]:
    lora = spec.method.lora
    rank, has_tokens = lora.rank * (2 if lora.init == "pissa" else 1), bool(tokens.rows and spec.method.type == "lora")
    unsupported = vllm_incompatibilities(rank, lora.dora, bool(lora.modules_to_save), has_tokens)
    if spec.output.merge:
        return []
    if not unsupported:
        return [TOWER_WARNING] if spec.method.train_vision_tower and spec.method.type == "lora" else []
    return [f"vLLM cannot load an adapter with {unsupported}. To serve the result with vLLM, set output.merge."]
