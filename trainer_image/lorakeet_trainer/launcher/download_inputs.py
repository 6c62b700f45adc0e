"""Downloads an attempt's inputs to this node's disk, once for all of its ranks."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import PREPARED
from lorakeet.storage.store import Store
from lorakeet_trainer.export.finalize import chosen_checkpoint
from lorakeet_trainer.ipc import Resume, WorkerConfig
from lorakeet_trainer.launcher.baselines import baseline_key, fetch_baselines
from lorakeet_trainer.runs.checkpoints import CheckpointManifest, best_of, fetch_newest, list_checkpoints, uncommit
from lorakeet_trainer.runs.directory import FEATURES, METRICS, REFERENCE, DamagedError, fetch_verified, read_record
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.runs.run_id import with_resolved_defaults
from lorakeet_trainer.storage.grader_access import grader_access
from lorakeet_trainer.storage.model_download import fetch_extra_models, fetch_model, hub_name
from lorakeet_trainer.storage.overwrite_check import FilesInUse

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DownloadedInputs:
    record: RunRecord
    worker_config: WorkerConfig
    resumed: CheckpointManifest | None
    metrics: bytes
    in_use: list[FilesInUse]

    def check_inputs(self) -> None:
        for files in self.in_use:
            files.check()


def download_inputs(
    config: TrainerConfig, folder: Store, scratch: Path, warn: Callable[[str], None], *, first_node: bool
) -> DownloadedInputs:
    """Downloads the tokens, models and checkpoint. Only node 0 picks the checkpoint, so that ranks cannot disagree."""
    assert config.plan is not None
    record = read_record(folder)
    if record is None:
        raise JobError(Reason.CRASHED, f"{folder.uri} was removed after preflight.")
    try:
        tokens = fetch_verified(folder, PREPARED, record.prepared, scratch, copy=True)
    except DamagedError as error:
        folder.delete_folder(PREPARED)
        raise JobError(Reason.CRASHED, f"{error}. Preflight will recreate it.") from None
    model = fetch_model(config, record.model, scratch / "model", weights=True)
    others = fetch_extra_models(config, record.others, scratch, weights=True)
    pinned = {"model": record.model} | record.others
    in_use = [
        FilesInUse.of(str(config.spec.models[role].uri), path, pinned[role])
        for role, path in ({"model": model} | others).items()
    ]

    hub_repo = hub_name(str(config.spec.model.uri))
    needs_reference = first_node and config.spec.objective.info.caches_reference
    keys = {split: baseline_key(config, record, split, tokens) for split in record.splits(config.spec)}
    worker_config = WorkerConfig(
        spec=with_resolved_defaults(config.spec),
        plan=config.plan,
        sizes=record.sizes(config.spec),
        gpu_bytes=config.gpu_bytes if config.plan.device == "cuda" else None,
        base_name=hub_repo or str(config.spec.model.uri),
        base_revision=record.pins.model if hub_repo else None,
        model=model,
        extra_models=others,
        reference=_fetch_cache(folder, REFERENCE, scratch) if needs_reference else None,
        closing_ids=record.closing_ids,
        stop_ids=record.stop_ids,
        added_tokens=record.added_tokens,
        naming=record.naming,
        trained_tokens=record.trained_tokens,
        images=record.images,
        features=_fetch_cache(folder, FEATURES, scratch) if record.images else None,
        balances_routers=record.balances_routers,
        tokens=tokens,
        staging=scratch / "staging",
        baseline_keys=keys,
        baselines=fetch_baselines(config, keys, scratch) if first_node else {},
        test_digest=record.test.digest if record.test else None,
        grader_access=grader_access(config),
    )
    newest = fetch_newest(folder, scratch, warn) if first_node else None
    if newest is None:
        return DownloadedInputs(record, worker_config, None, b"", in_use)

    stored, checkpoint = newest
    metrics = (checkpoint / METRICS).read_bytes()
    # If training has finished, resume from the checkpoint that was chosen as the result, only to evaluate it.
    while chosen := newest[0].manifest.last and chosen_checkpoint(folder, config.spec):
        try:
            if chosen[0] != stored:
                checkpoint = fetch_verified(folder, chosen[0].directory, chosen[0].manifest.files, scratch)
                stored = chosen[0]
            break
        except DamagedError:
            uncommit(folder, chosen[0].directory)
    log.info("Resuming after step %d", stored.manifest.step)
    metric = config.spec.evaluation.select_by
    best = best_of((each.manifest for each in list_checkpoints(folder).complete), metric) if metric else None
    before = stored.manifest.measurements.before
    resume = Resume(
        step=stored.manifest.step,
        # Use a copy: on a PVC, another writer could prune the files before they are loaded.
        folder=_local_copy(checkpoint, scratch),
        evaluated=bool(stored.manifest.scores),
        needs_baseline=len(worker_config.baselines) < len(keys) or record.is_incomplete(before, config.spec),
        evaluate_only=bool(chosen),
        best=(best.step, best.selection_score(metric)) if best and metric else None,
    )
    return DownloadedInputs(record, worker_config.replace(resume=resume), stored.manifest, metrics, in_use)


def _fetch_cache(folder: Store, directory: str, scratch: Path) -> Path:
    names = [Path(entry.name).name for entry in folder.entries(directory) if entry.name.endswith(".npz")]
    return folder.fetch_folder(directory, names, scratch)


def _local_copy(directory: Path, scratch: Path) -> Path:
    return directory if directory.is_relative_to(scratch) else Path(shutil.copytree(directory, scratch / "resume"))
