"""Uploads checkpoints and metrics in the background, so that training never waits for storage."""

import logging
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.storage.retry import is_transient
from lorakeet.storage.store import Store
from lorakeet_trainer.export.finalize import write_metrics
from lorakeet_trainer.launcher.metrics_log import MetricsLog
from lorakeet_trainer.launcher.processes import NodeTopology
from lorakeet_trainer.launcher.shard_upload import Files, upload_shards, wait_for_shard_lists, write_shard_list
from lorakeet_trainer.launcher.status_reporter import StatusReporter
from lorakeet_trainer.runs.checkpoints import (
    MAX_PENDING_BYTES,
    CheckpointManifest,
    checkpoint_directory,
    commit,
    for_status,
    list_checkpoints,
    prune,
    steps_to_keep,
    write_manifest,
)
from lorakeet_trainer.runs.directory import METRICS

log = logging.getLogger(__name__)

_METRICS_INTERVAL_SECONDS = 30
_PEER_SECONDS = 30  # The minimum wait for other nodes' shards.


@dataclass(frozen=True)
class _PendingCheckpoint:
    source: Path
    manifest: CheckpointManifest
    writer: str | None
    """The writer id of a sharded checkpoint, or None for an unsharded one."""
    uploaded: Files = field(default_factory=dict)


class CheckpointUploader:
    """Uploads on a background thread. Node 0 commits checkpoints; other nodes only upload their ranks' shards."""

    def __init__(
        self,
        folder: Store,
        spec: Spec,
        topology: NodeTopology,
        metrics_log: MetricsLog,
        reporter: StatusReporter,
        check_inputs: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._folder, self._topology, self._metrics_log = folder, topology, metrics_log
        self._keep, self._metric = spec.checkpoints.keep, spec.evaluation.select_by or "loss"
        self._reporter, self._check_inputs, self._on_error = reporter, check_inputs, on_error
        self._changed = threading.Condition()
        self._pending: list[_PendingCheckpoint] = []
        self._files: list[tuple[Path, str]] = []
        self._optional_files: list[tuple[Path, str]] = []
        self._closing = self._urgent = False
        self._timeout_seconds = self._closed_at = 0.0
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._upload_loop, daemon=True)
        self._thread.start()

    def add(self, source: Path, manifest: CheckpointManifest, writer: str | None = None) -> None:
        """Queues a checkpoint. While storage is slow or down, a new unsharded checkpoint evicts older queued ones."""
        size = sum(path.stat().st_size for path in source.iterdir())
        with self._changed:
            self._pending.append(_PendingCheckpoint(source, manifest, writer))
            if writer is None:
                self._evict(min(self._keep, max(1, MAX_PENDING_BYTES // size)))
            self._changed.notify()

    def add_file(self, source: Path, name: str, *, optional: bool = False) -> None:
        with self._changed:
            (self._optional_files if optional else self._files).append((source, name))
            self._changed.notify()

    def _evict(self, count: int) -> None:
        kept = steps_to_keep((each.manifest for each in self._pending), count, self._metric)
        for each in self._pending:
            if each.manifest.step not in kept:
                shutil.rmtree(each.source)
        self._pending = [each for each in self._pending if each.manifest.step in kept]

    def close(self, timeout_seconds: float, is_urgent: Callable[[], bool]) -> None:
        """Waits until everything is uploaded, or until storage has been unavailable for `timeout_seconds`.

        Once `is_urgent` returns True, the newest checkpoint is uploaded first.
        """
        with self._changed:
            self._closing, self._urgent, self._timeout_seconds = True, is_urgent(), timeout_seconds
            self._closed_at = time.monotonic()
            self._changed.notify()
        while self._thread.is_alive():
            self._thread.join(0.2)
            self._urgent |= is_urgent()
        if self._error:
            raise self._error

    def _is_busy(self) -> bool:
        return bool(self._pending or self._files or self._closing)

    def _upload_loop(self) -> None:
        failing_since = None
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_busy() or self._optional_files, _METRICS_INTERVAL_SECONDS)
                closing = self._closing
                pending = self._pending.pop(-1 if self._urgent else 0) if self._pending else None
            try:
                while self._files:  # First, because a checkpoint's scores can name one of them.
                    self._check_inputs()
                    self._folder.upload(*self._files[0])
                    del self._files[0]
                if pending and not self._upload(pending):
                    self._requeue(pending)
                if not self._pending and self._topology.node == 0:
                    write_metrics(self._folder, self._metrics_log.text())
                while self._optional_files and not self._is_busy():
                    self._check_inputs()
                    self._folder.upload(*self._optional_files[0])
                    del self._optional_files[0]
                failing_since = None
            except Exception as error:
                if failing_since is None and is_transient(error):
                    cause = str(error).partition(": ")[2]  # Drop the file name, so that repeats are deduplicated.
                    self._reporter.warn(f"Storage was unavailable. Training continued, with uploads delayed: {cause}")
                failing_since = failing_since or time.monotonic()
                timed_out = self._closing and time.monotonic() - failing_since >= self._timeout_seconds
                if not is_transient(error) or timed_out:
                    self._error = error
                    self._on_error(error)
                    return
                if pending and pending.source.exists():
                    self._requeue(pending)
                time.sleep(1)
                continue
            if closing and not (self._pending or self._files):
                return

    def _requeue(self, pending: _PendingCheckpoint) -> None:
        with self._changed:
            self._pending = sorted([*self._pending, pending], key=lambda each: each.manifest.step)

    def _upload(self, pending: _PendingCheckpoint) -> bool:
        """Uploads one checkpoint. Returns False if the upload was interrupted in favor of a newer checkpoint."""
        step, first_node = pending.manifest.step, self._topology.node == 0
        self._check_inputs()
        if first_node:
            (pending.source / METRICS).write_bytes(self._metrics_log.text(step))
        try:
            if pending.writer is None:
                commit(self._folder, pending.source, pending.manifest, uuid.uuid4().hex[:8])
                log.info("Saved step %d", step)
            elif not self._upload_shards(pending, checkpoint_directory(step, pending.writer)):
                return False
        except JobError as error:
            # Another writer that is at a later step may have pruned our partly written directory.
            complete = error.reason is Reason.NOT_FOUND and list_checkpoints(self._folder).complete
            if not complete or complete[-1].manifest.step <= step:
                raise
        shutil.rmtree(pending.source)
        # Don't prune while interrupted sharded checkpoints are queued: they are partly uploaded.
        if first_node and not (self._urgent and pending.writer and self._pending):
            self._prune()
        return True

    def _upload_shards(self, pending: _PendingCheckpoint, directory: str) -> bool:
        manifest, started = pending.manifest, time.monotonic()

        def is_superseded() -> bool:
            return self._urgent and any(each.manifest.step > manifest.step for each in self._pending)

        if not upload_shards(self._folder, directory, pending.source, pending.uploaded, is_superseded):
            return False
        if self._topology.node:
            write_shard_list(self._folder, directory, self._topology.node, pending.uploaded)
            return True
        uploaded_at = time.monotonic()

        def give_up() -> bool:
            """Whether to stop waiting for other nodes. They need about as long as we did, but may have been killed."""
            seconds = _PEER_SECONDS + 2 * (uploaded_at - started) + (0 if self._urgent else self._timeout_seconds)
            return is_superseded() or (self._closing and time.monotonic() > max(uploaded_at, self._closed_at) + seconds)

        if (others := wait_for_shard_lists(self._folder, directory, self._topology.nodes, give_up)) is None:
            if is_superseded():
                return False
            self._reporter.warn(f"Step {manifest.step} was not saved, because another node's shards did not arrive.")
            return True
        write_manifest(self._folder, directory, manifest.replace(format_version=2, files=pending.uploaded | others))
        log.info("Saved step %d", manifest.step)
        return True

    def _prune(self) -> None:
        listing = list_checkpoints(self._folder)
        # Update the status first, so that it never lists a deleted checkpoint.
        kept = steps_to_keep((each.manifest for each in listing.complete), self._keep, self._metric)
        self._reporter.update(checkpoints=for_status([each for each in listing.complete if each.manifest.step in kept]))
        prune(self._folder, listing, self._keep, self._metric)
