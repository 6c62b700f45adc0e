"""Caches the reference logprobs in the run folder, one part at a time, as they are computed.

Every attempt has the run's initial weights until it loads a checkpoint. So a missing or corrupt part
can always be recomputed, and no separate reference model is needed.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lorakeet_trainer.data.dataset import Indices
from lorakeet_trainer.ipc import Activity, Computed, RankEvent
from lorakeet_trainer.process.distributed import RankGroup
from lorakeet_trainer.runs.directory import REFERENCE
from lorakeet_trainer.training.objectives.base import Objective, in_chunks
from lorakeet_trainer.training.schedule import used_rows

log = logging.getLogger(__name__)

LogprobSums = NDArray[np.float64]  # [rows, 2], the summed logprobs of a row's two sequences, as chosen and rejected
_MAX_PARTS = 100


def _load_part(file: Path, rows: Indices) -> LogprobSums | None:
    with suppress(Exception), np.load(file) as part:  # The archive's checksums detect corruption.
        if np.array_equal(part["rows"], rows):
            return np.asarray(part["sums"])
    return None


@dataclass(frozen=True)
class ReferenceCache:
    stored: Path | None
    """The folder of parts that earlier attempts computed. Only the first node has it."""
    staging: Path | None
    """The folder where new parts are written for the launcher to upload. None keeps nothing."""

    def for_run(
        self, objective: Objective, compute: Callable[[Indices], LogprobSums], send: Callable[[RankEvent], None]
    ) -> LogprobSums:
        """Loads or computes the reference logprobs of every row that the run will use."""
        tokens, state = objective.tokens, objective.state
        used = used_rows(objective.training, tokens.train, state.plan.total_steps)
        # Batch validation rows exactly as evaluation does, so that the initial margins are exactly zero.
        parts = [*in_chunks(tokens.validation), *in_chunks(used, max(256, len(used) // _MAX_PARTS))]
        state.model.eval()
        reference = self.load_or_compute(parts, len(tokens.row_labels), compute, objective.group, send)
        state.model.train()
        return reference

    def load_or_compute(
        self,
        parts: list[Indices],
        total_rows: int,
        compute: Callable[[Indices], LogprobSums],
        group: RankGroup,
        send: Callable[[RankEvent], None],
    ) -> LogprobSums:
        reference = np.full((total_rows, 2), np.nan)
        for number, rows in enumerate(parts):
            name = f"part-{number:04d}.npz"
            sums = group.broadcast(_load_part(self.stored / name, rows) if self.stored and group.rank == 0 else None)
            if sums is None:
                send(Activity(text=f"Computing reference log-probabilities: part {number + 1}/{len(parts)}"))
                sums = compute(rows)
                if self.staging and group.rank == 0 and np.isfinite(sums).all():
                    self.staging.mkdir(parents=True, exist_ok=True)
                    np.savez(self.staging / name, rows=rows, sums=sums)
                    send(Computed(file=self.staging / name, name=f"{REFERENCE}/{name}"))
                    log.info("Computed part %d of %d of the reference log-probabilities.", number + 1, len(parts))
            reference[rows] = sums
        return reference
