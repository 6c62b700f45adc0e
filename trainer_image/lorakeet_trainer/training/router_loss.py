"""The load-balancing loss of routers that train: experts * sum(share of tokens * mean probability), over experts.

It is taken for each row and layer by itself. Over a micro-batch, it would depend on how rows are dealt to ranks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lorakeet_trainer.planning.live_bytes import tensors_in
from lorakeet_trainer.training.attention.pieces import Layout, to_device
from lorakeet_trainer.training.batches import MicroBatch
from lorakeet_trainer.training.structure import Mixture, mixtures


def trained_routers(model: Any) -> list[Mixture]:
    return [each for each in mixtures(model) if each.router and each.router.weight.requires_grad]


def _ends_of_rows(layout: Layout, _: object) -> tuple[Tensor, Tensor, Tensor]:
    tree = layout.tree
    lasts, lengths = [each[-1] for each in tree.paths], [len(each) for each in tree.paths]
    return to_device(lasts, layout.device), to_device(lengths, layout.device), layout.ends


def _row_means(values: Tensor, layout: Layout) -> Tensor:  # From [T, experts] to [rows, experts].
    """A token counts for the rows that end between it and its `end`, so one running sum gives every row's."""
    lasts, lengths, ends = layout.cached(_ends_of_rows, None)
    values = values.double()
    changes = torch.nn.functional.pad(values, (0, 0, 0, 1)).index_add(0, ends, values, alpha=-1)
    return changes.cumsum(dim=0).index_select(0, lasts) / lengths[:, None]


class RouterLoss:
    def __init__(self, model: Any, coefficient: float) -> None:
        self._mixtures = trained_routers(model)
        self._coefficient = coefficient
        self._logits: list[tuple[Tensor, Mixture]] = []
        self._chosen: dict[int, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a forward pass. The hooks compute nothing, so a checkpointed layer can run again without them."""
        self._logits, self._chosen = [], {}
        with ExitStack() as hooks:
            for each in self._mixtures:
                hooks.enter_context(each.router.register_forward_hook(partial(self._take_logits, each)))
                hooks.enter_context(each.experts.register_forward_pre_hook(self._take_choice))
            yield

    def _take_logits(self, mixture: Mixture, _module: Any, _inputs: Any, output: Any) -> None:
        found = [each for each in tensors_in(output) if each.is_floating_point() and each.shape[-1] == mixture.size]
        self._logits += [(each, mixture) for each in found[-1:]]

    def _take_choice(self, _module: Any, inputs: Any) -> None:
        """Some routers add a bias to their logits to choose."""
        self._chosen |= {len(self._logits) - 1: each for each in tensors_in(inputs) if not each.is_floating_point()}

    def take(self, batch: MicroBatch, *, padded: bool) -> Tensor:
        """The mean over layers, and the sum over rows, each of which counts as often as it has labels."""
        layout, logits, self._logits = batch.layout, self._logits, []
        labels = batch.weights.new_zeros(len(layout.tree.paths)).index_add_(0, batch.owners, batch.weights)

        def of_tokens(values: Tensor) -> Tensor:
            values = values.flatten(0, -2)
            rows = zip(values.unflatten(0, (len(batch.lengths), -1)), batch.lengths, strict=True) if padded else None
            return values if rows is None else torch.cat([row[:length] for row, length in rows])

        total = labels.new_zeros(())
        for number, (scores, mixture) in enumerate(logits):
            scores = of_tokens(scores).float()
            chosen = of_tokens(self._chosen[number]) if number in self._chosen else scores.topk(mixture.top_k).indices
            shares = _row_means(torch.zeros_like(scores).scatter_(1, chosen, 1.0), layout)
            products = (shares * _row_means(scores.softmax(dim=1), layout)).sum(dim=1).float()
            total = total + mixture.size * (products * labels).sum()
        return total * (self._coefficient / max(1, len(logits)))
