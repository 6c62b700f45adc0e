"""A real DeepSpeed rank that, for each case with images, takes SGD steps and then generates."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.image_tokens import is_image
from lorakeet_trainer.evaluation.cache_probe import max_cached_length
from lorakeet_trainer.evaluation.generation import generate
from lorakeet_trainer.training.engine.prefetch import micro_batches
from lorakeet_trainer.training.engine.setup import build_train_state
from lorakeet_trainer.training.image_features import cache_features
from lorakeet_trainer.training.objectives.base import ObjectiveContext
from lorakeet_trainer.training.objectives.factory import create_objective
from tests.support.gradient_rank import serve
from tests.support.method_rank import weights_of

RATE, NEW_TOKENS = 0.1, 6
# Every row; one image row and one text row, so that one of two ranks has no image; and no image at all.
STEPS = [[0, 1, 2, 3, 4, 5, 6], [2, 3], [3, 6], [0, 1, 4]]


def _from_all_ranks(value, group):
    values = [None] * group.size
    dist.all_gather_object(values, value, group.cpu_group)
    return values


def take_steps(config, group):
    tokens, spec = TokenDataset.open(config.tokens), config.spec
    state = build_train_state(config, tokens, group, lambda parameters, _: torch.optim.SGD(parameters, lr=RATE))
    tower = state.model.images.tower
    found = {
        "losses": [],
        "rollouts": [],
        "has_images": [],
        "weights": [weights_of(state, group)],
    }
    with patch.object(tower, "_encode", wraps=tower._encode) as encode:
        launcher = SimpleNamespace(send=lambda _: None, heartbeat=lambda: None)
        cache_features(state.model.images, config, tokens, group, launcher)
        objective = create_objective(config, ObjectiveContext(spec.training, tokens, state, group), caches=False)
        objective.begin(lambda _: None)
        objective.rows_of = lambda step: np.array(STEPS[(step - 1) % len(STEPS)])
        for step, rows in enumerate(STEPS, 1):
            if spec.objective.rollouts:
                rollouts = objective.training_rollouts(step, spec.objective.rollouts.samples)
                found["rollouts"].append([(each.completion, each.logprobs) for each in rollouts])
            batches = micro_batches([[each] for each in tokens.sequences(rows)], state.plan, group)
            found["has_images"].append(_from_all_ranks(any(is_image(b.layout.tree.ids).any() for b in batches), group))
            result = objective.step(step, RATE, False)
            found["losses"].append(result.loss)
            found["weights"].append(weights_of(state, group))
        found["computed"] = result.computed_tokens
        prompts = [objective.eval_prompts(np.array([row]))[0] for row in STEPS[0]]
        state.model.eval()
        with torch.no_grad():  # The budget is small, so that rows enter while others decode.
            options = config.stop_ids, 60, group
            limits = [NEW_TOKENS - row % 3 for row in range(len(prompts))]
            found["completions"] = generate(state.model, prompts, limits, *options, synced=state.plan.zero_stage == 3)
        found["encoded"] = sum(_from_all_ranks(encode.call_count, group))
    continuous = max_cached_length(state.model, prompts[3].prompt, group) > 0
    return found | {"attention": state.plan.attention, "warnings": state.warnings, "continuous": continuous}


if __name__ == "__main__":
    serve(take_steps)
