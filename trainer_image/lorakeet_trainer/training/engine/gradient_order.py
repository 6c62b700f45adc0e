"""Checks that all ranks' gradients become ready in the same order.

ZeRO-2 packs them into buckets in that order. If it differed, the gradients of different parameters would be added.
"""

from collections.abc import Iterable
from functools import partial

import torch

from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.process.distributed import RankGroup


class GradientOrder:
    def __init__(self, parameters: Iterable[torch.Tensor], group: RankGroup) -> None:
        self._group, self._order = group, list[int]()
        for number, parameter in enumerate(parameters):
            parameter.register_post_accumulate_grad_hook(partial(self._record, number))

    def _record(self, number: int, _: torch.Tensor) -> None:
        self._order.append(number)

    def check(self) -> None:
        """Covers the backward passes since the last call. Every rank raises, or none does."""
        digest, self._order = hash(tuple(self._order)) % 2**24, []
        total, squares = self._group.all_sum(torch.tensor([digest, digest**2], device=self._group.device)).tolist()
        if squares * self._group.size != total**2:  # The digests' variance is not zero.
            problem = "The ranks compute this model's gradients in different orders, which ZeRO-2 cannot reduce"
            raise JobError(Reason.INVALID_MODEL, f"{problem}. Set runtime.zeroStage: 1.")
