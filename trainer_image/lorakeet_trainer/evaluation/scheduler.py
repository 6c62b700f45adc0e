"""Decides which rows each forward pass of generation holds, and which slots of the KV cache their tokens use.

A slot holds one token's keys and values. Rows enter in prefix-tree order, so each shares its longest prefix with the
row before it, and takes over that row's slots for it. A row also reserves slots for its whole limit when it enters,
so a running row never waits for memory.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from lorakeet_trainer.data.batching.prefix_tree import Ids, common_prefix_length, tree_order
from lorakeet_trainer.data.dataset import Indices

MAX_RUNNING_ROWS = 256  # Bounds the logits, [rows, vocabulary].


@dataclass(eq=False)
class Row:
    index: int
    prompt: Ids
    limit: int
    completion: list[int] = field(default_factory=list)
    slots: Indices = field(default_factory=lambda: np.zeros(0, np.int64))  # [max_length], by position
    logprobs: list[float] = field(default_factory=list)
    """For a sampled completion: each token's log-probability in the distribution that it was drawn from."""
    position_offset: int = 0
    """A completion token's position minus its index. With several axes, an image spans fewer positions than tokens."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def max_length(self) -> int:
        """The most tokens that the model reads. It never reads the completion's last token."""
        return len(self.prompt) + self.limit - 1


@dataclass(frozen=True)
class Step:
    """The rows of one forward pass, in tree order. Each gets one new token."""

    entering: list[Row]
    cached: int
    """The number of tokens at the start of the first entering prompt that are already in the cache."""
    decoding: list[Row]


def _in_tree_order(rows: list[Row]) -> list[Row]:
    return [rows[index] for index in tree_order([row.prompt for row in rows])]


def _new_slots(ordered: list[Row]) -> Indices:
    """Returns the number of slots that each row adds to those of the rows before it."""
    shared = [0, *(common_prefix_length(first.prompt, second.prompt) for first, second in pairwise(ordered))]
    return np.array([row.max_length - length for row, length in zip(ordered, shared, strict=False)], np.int64)


def rows_of_rank(rows: list[Row], rank: int, ranks: int) -> list[Row]:
    """Gives each rank an equal share of the tokens, in rows that are adjacent in the tree."""
    ordered = _in_tree_order(rows)
    costs = _new_slots(ordered) + 1
    owners = (costs.cumsum() - costs) * ranks // max(int(costs.sum()), 1)
    return [row for row, owner in zip(ordered, owners, strict=True) if owner == rank]


class Scheduler:
    def __init__(
        self, rows: list[Row], stop_ids: Collection[int], token_budget: int, max_rows: int = MAX_RUNNING_ROWS
    ) -> None:
        ordered = _in_tree_order(rows)
        self.capacity = max([min(token_budget, int(_new_slots(ordered).sum())), *(row.max_length for row in rows)])
        """The number of slots. It exceeds the budget only if a single row does."""
        self._stop_ids, self._max_rows = stop_ids, max_rows
        self._waiting = deque(ordered)
        self._running: list[Row] = []
        self._references = np.zeros(self.capacity, np.int64)
        # The slots that the next waiting row will share. They stay referenced even if all running rows finish.
        self._prefix: Indices = np.zeros(0, np.int64)

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    def next_step(self) -> Step:
        """Admits as many waiting rows as fit."""
        if self._waiting:  # A repeated prompt runs its last token again, because logits are not cached.
            self._keep_prefix(self._prefix[: len(self._waiting[0].prompt) - 1])
        decoding, cached = list(self._running), len(self._prefix)
        free = np.flatnonzero(self._references == 0)
        while self._waiting and len(self._running) < self._max_rows:
            needed = self._waiting[0].max_length - len(self._prefix)
            if needed > len(free):
                break
            row = self._waiting.popleft()
            row.slots, free = np.concatenate([self._prefix, free[:needed]]), free[needed:]
            self._references[row.slots] += 1
            self._running.append(row)
            shared = common_prefix_length(row.prompt, self._waiting[0].prompt) if self._waiting else 0
            self._keep_prefix(row.slots[:shared])
        return Step(self._running[len(decoding) :], cached, decoding)

    def append(self, row: Row, token: int) -> None:
        """Adds a token to a running row, and frees the row's slots if that finishes it."""
        row.completion.append(token)
        if token in self._stop_ids or len(row.completion) >= row.limit:
            self._running.remove(row)
            self._references[row.slots] -= 1
            row.slots = np.zeros(0, np.int64)

    def _keep_prefix(self, slots: Indices) -> None:
        self._references[self._prefix] -= 1
        self._references[slots] += 1
        self._prefix = slots
