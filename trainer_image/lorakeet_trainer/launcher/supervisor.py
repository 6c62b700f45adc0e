"""Runs one node's part of an attempt: downloads the inputs, supervises the ranks, and uploads their output."""

import logging
import queue
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from lorakeet.api.reasons import JobError, Kind, Reason
from lorakeet.api.termination import BY_SIGNAL, Termination, shorten
from lorakeet.protocol.failure_analysis import root_cause
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.retry import with_retries
from lorakeet_trainer.export.finalize import chosen_checkpoint, export, finished_record, written_evaluation
from lorakeet_trainer.export.publish import check_gates_and_publish
from lorakeet_trainer.export.report.page import write_report
from lorakeet_trainer.ipc import (
    Activity,
    Computed,
    Evaluated,
    Failed,
    Heartbeat,
    RankEvent,
    Saved,
    Started,
    Stepped,
    Warned,
)
from lorakeet_trainer.launcher.checkpoint_uploader import CheckpointUploader
from lorakeet_trainer.launcher.download_inputs import DownloadedInputs, download_inputs
from lorakeet_trainer.launcher.export_process import run_exporter
from lorakeet_trainer.launcher.log_upload import LogCapture
from lorakeet_trainer.launcher.metrics_log import MetricsLog
from lorakeet_trainer.launcher.processes import Exited, RankProcesses
from lorakeet_trainer.launcher.status_reporter import StatusReporter
from lorakeet_trainer.launcher.trackers.client import TrackerClient, close_trackers
from lorakeet_trainer.launcher.watchdog import Watchdog, classify_exit, oom_kills
from lorakeet_trainer.process.errors import new_termination, termination_of
from lorakeet_trainer.process.signals import stop_requested
from lorakeet_trainer.runs.checkpoints import CheckpointManifest, for_status, list_checkpoints
from lorakeet_trainer.runs.directory import open_run_folder
from lorakeet_trainer.runs.eval_results import EvalResult, EvalResults
from lorakeet_trainer.runs.exit_records import delete_exit_record, write_exit_record
from lorakeet_trainer.runs.gpu_usage import GpuUsage
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.runs.suspension import stored_suspension

log = logging.getLogger(__name__)

_FAILURE_GRACE_SECONDS = 2  # After one rank fails, the others get this long to report an earlier failure.
_KILL_TIMEOUT_SECONDS = 30  # How long to wait for killed ranks to exit.
_STORAGE_TIMEOUT_FACTOR = 5  # When finished work is on our disk, wait this many times longer for storage.
_INCOMPLETE = "The last checkpoint is incomplete in storage. Check the output storage."


class Supervisor:
    def __init__(
        self,
        config: TrainerConfig,
        ranks: RankProcesses,
        reporter: StatusReporter,
        scratch: Path,
        log_capture: LogCapture | None = None,
    ) -> None:
        assert config.run_id is not None
        assert config.plan is not None
        self._config, self._plan, self._topology = config, config.plan, ranks.topology
        self._ranks, self._log_capture = ranks, log_capture
        self._reporter, self._scratch = reporter, scratch
        self._folder = open_run_folder(config, config.run_id)
        self._events: queue.SimpleQueue[RankEvent | Exited | DownloadedInputs | Termination] = ranks.events
        self._metrics_log = MetricsLog(config.plan.total_steps)
        self._watchdog = Watchdog(config.timeouts.stall_seconds)
        self._results_by_step: dict[int, EvalResult] = {}
        self._unselectable_steps: set[int] = set()
        self._saved: dict[Path, list[Saved]] = defaultdict(list)
        self._terminations: list[Termination] = []
        self._inputs: DownloadedInputs | None = None
        self._uploader: CheckpointUploader | None = None
        self._trackers: list[TrackerClient] = []
        self._gpu_usage = GpuUsage(self._folder, self._topology.ranks_per_node if config.plan.device == "cuda" else 0)

    def run(self) -> None:
        try:
            self._run()
        finally:
            self._gpu_usage.close()
            close_trackers(self._trackers, self._reporter.status.termination)

    def _run(self) -> None:
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, lambda *_: self._events.put(new_termination(Reason.STOPPED, BY_SIGNAL)))
        ranks = self._ranks
        if stop_requested():
            self._events.put(new_termination(Reason.STOPPED, BY_SIGNAL))
        self._reporter.update(activity="Downloading the model, the tokens and any checkpoint")
        threading.Thread(target=self._download, daemon=True).start()
        try:
            self._event_loop(ranks)
        finally:
            ranks.kill()
        try:
            if self._finish():
                return
        except Exception as error:
            self._terminations.append(termination_of(error))
        cause = self._root_cause()
        self._reporter.update(termination=cause)
        with suppress(JobError):
            write_exit_record(self._folder, self._config.job_name, self._topology.node, cause)
            if self._log_capture:
                last_line = f"{cause.reason}: {cause.message}"
                self._log_capture.store(self._folder, self._config.job_name, self._topology.node, last_line)
            # A failed run also gets a report.html. A stopped run does not, because another attempt follows.
            has_failed = cause.reason.kind is Kind.TERMINAL and self._topology.node == 0
            if has_failed and self._inputs and not self._inputs.record.result:
                evaluation = written_evaluation(self._config.spec)
                record = self._inputs.record.replace(measurements=self._eval_results(), evaluation=evaluation)
                write_report(self._folder, record, self._metrics_log.text(), cause)

    def _root_cause(self) -> Termination:
        """Returns the root cause. Overwritten model files come first, because they make ranks crash or diverge."""
        cause = root_cause(self._terminations)
        if changed := next((each for each in self._terminations if each.reason is Reason.INPUT_CHANGED), None):
            return changed
        symptoms = (Reason.CRASHED, Reason.DIVERGED, Reason.EXPORT_MISMATCH, Reason.INVALID_MODEL)
        try:
            if self._inputs and cause.reason in symptoms:
                self._inputs.check_inputs()
        except JobError as error:
            return termination_of(error)
        return cause

    def _download(self) -> None:
        try:
            first_node = self._topology.node == 0
            delete_exit_record(self._folder, self._config.job_name, self._topology.node)
            self._events.put(
                download_inputs(self._config, self._folder, self._scratch, self._reporter.warn, first_node=first_node)
            )
        except Exception as error:
            self._events.put(termination_of(error))

    def _event_loop(self, ranks: RankProcesses) -> None:
        """Handles events until all ranks exit, or until a timeout: a rank stuck in a driver survives SIGKILL."""
        running, reported, initial_oom_kills = set(ranks.ranks), set(), oom_kills()
        kill_at = float("inf")
        while running and time.monotonic() < kill_at + _KILL_TIMEOUT_SECONDS:
            event = None
            with suppress(queue.Empty):
                event = self._events.get(timeout=0.25)
            match event:
                case DownloadedInputs():
                    self._start_training(event, ranks)
                case Termination(reason=Reason.STOPPED):
                    self._terminations.append(event)
                    ranks.request_stop()
                case Termination():
                    self._terminations.append(event)
                    kill_at = min(kill_at, time.monotonic())
                case Failed():
                    reported.add(event.rank)
                    self._terminations.append(event.termination)
                    kill_at = min(kill_at, time.monotonic() + _FAILURE_GRACE_SECONDS)
                case Exited():
                    running.remove(event.rank)
                    self._watchdog.forget(event.rank)
                    if event.code and event.rank not in reported and not ranks.killed:
                        peers = self._plan.device == "cuda" and self._plan.ranks > 1
                        oom = oom_kills() > initial_oom_kills
                        termination = classify_exit(event.rank, event.code, oom_killed=oom, has_gpu_peers=peers)
                        self._terminations.append(termination)
                        kill_at = min(kill_at, time.monotonic())
                case None:
                    pass
                case _:
                    self._handle_event(event)
            if not ranks.killed and self._events.empty() and (hung := self._watchdog.check()):
                self._terminations.append(hung)
                kill_at = min(kill_at, time.monotonic())
            if time.monotonic() >= kill_at:
                ranks.kill()

    def _start_training(self, inputs: DownloadedInputs, ranks: RankProcesses) -> None:
        self._inputs = inputs
        if manifest := inputs.resumed:
            self._results_by_step = {0: manifest.measurements.before, manifest.step: manifest.measurements.after}
            self._metrics_log.restore(inputs.metrics)
            self._report_scores()
        self._reporter.update(activity="Loading the model")
        spec, warn = self._config.spec, self._reporter.warn
        self._uploader = CheckpointUploader(
            self._folder,
            spec,
            self._topology,
            self._metrics_log,
            self._reporter,
            inputs.check_inputs,
            lambda error: self._events.put(termination_of(error)),
        )
        if self._topology.node == 0:
            for tracker in spec.tracking or []:
                client = TrackerClient(
                    self._config, tracker, inputs.record, self._metrics_log, self._baseline, warn, self._scratch
                )
                self._trackers.append(client)
        ranks.send_config(inputs.worker_config)
        self._watchdog.watch(ranks.ranks)

    def _baseline(self) -> dict[str, float]:
        return self._eval_results().before.scores

    def _report_scores(self) -> None:
        results = self._eval_results()
        self._reporter.update(evaluation=results.status_scores(), test=results.split("test").status_scores() or None)

    def _eval_results(self, step: int | None = None) -> EvalResults:
        if self._config.spec.evaluates_only:
            return EvalResults(after=self._results_by_step.get(0, EvalResult()))
        before, after = (self._results_by_step.get(each, EvalResult()) for each in (0, step or -1))
        return EvalResults(before=before, after=after)

    def _handle_event(self, event: RankEvent) -> None:
        match event:
            case Heartbeat():
                self._watchdog.record_heartbeat(event.rank, training=event.training)
            case Started():
                self._metrics_log.begin_attempt(event.plan)
                self._reporter.update(plan=event.plan, progress=self._metrics_log.progress(), activity="")
                for warning in event.warnings:
                    self._reporter.warn(warning)
            case Warned():
                self._reporter.warn(event.message)
            case Activity():
                self._reporter.update(activity=shorten(event.text, 128))
            case Evaluated():
                self._results_by_step[event.step] = event.result
                self._unselectable_steps |= set() if event.selectable else {event.step}
                self._metrics_log.add_evaluation(event)
                self._report_scores()
                self._reporter.update(activity="")
            case Stepped():
                self._metrics_log.add(event)
                self._reporter.update(progress=self._metrics_log.progress(), activity="")
            case Computed():
                assert self._uploader
                self._uploader.add_file(event.file, event.name, optional=event.optional)
            case Saved():
                self._saved[event.folder].append(event)
                if event.writer is None or len(self._saved[event.folder]) == self._topology.ranks_per_node:
                    self._queue_checkpoint(event, last=any(each.last for each in self._saved.pop(event.folder)))

    def _queue_checkpoint(self, event: Saved, *, last: bool) -> None:
        assert self._uploader
        self._metrics_log.annotate(event.step, saved=True)
        loss = 0.0 if self._topology.node else self._metrics_log.loss_at(event.step)  # Only node 0 gets step metrics.
        manifest = CheckpointManifest(
            step=event.step, loss=loss, last=last, measurements=self._eval_results(event.step)
        )
        manifest = manifest.replace(selectable=event.step not in self._unselectable_steps)
        self._uploader.add(event.folder, manifest, event.writer)

    def _finish(self) -> bool:
        """Finishes the uploads and, on node 0, exports and publishes. Returns True if this node's status is final."""
        config, timeout_seconds = self._config, _STORAGE_TIMEOUT_FACTOR * self._config.timeouts.storage_seconds
        if self._uploader:
            self._reporter.update(activity="Finishing the uploads")
            self._uploader.close(timeout_seconds, lambda: bool(self._terminations) or not self._events.empty())
        self._gpu_usage.write()
        if self._topology.node:
            return not self._terminations
        if config.spec.suspend_at_fraction:
            return with_retries(self._report_suspension, 0 if self._terminations else timeout_seconds)
        activity = "Writing the report" if config.spec.evaluates_only else "Exporting and verifying the result"
        self._reporter.update(activity="" if self._terminations else activity)
        # Try even after a stop or a failure: we or another writer may have stored the last checkpoint.
        record = with_retries(self._export, 0 if self._terminations else timeout_seconds)
        # But don't publish after a stop or a failure: we may have been stopped because the gates changed.
        if record and not (self._terminations and config.spec.output.publish_uri):
            self._reporter.publish(
                check_gates_and_publish(config, self._folder, record, self._reporter.status, self._scratch)
            )
            return True
        self._reporter.update(checkpoints=for_status(list_checkpoints(self._folder).complete))
        if self._terminations:
            return False
        if chosen_checkpoint(self._folder, config.spec):
            raise JobError(Reason.EDITED, "The best checkpoint lacks scores that were requested after it was saved.")
        raise JobError(Reason.CRASHED, _INCOMPLETE)

    def _report_suspension(self) -> bool:
        suspension = self._inputs and stored_suspension(self._folder, self._inputs.record, self._config.spec)
        checkpoints = for_status(list_checkpoints(self._folder).complete)
        self._reporter.update(checkpoints=checkpoints, suspension=suspension, activity="")
        if not (suspension or self._terminations):
            raise JobError(Reason.CRASHED, _INCOMPLETE)
        return bool(suspension)

    def _export(self) -> RunRecord | None:
        spec, inputs = self._config.spec, self._inputs
        if (record := finished_record(self._folder, spec)) or inputs is None:
            return record
        resume = inputs.worker_config.resume
        reevaluated = self._eval_results(resume.step) if resume and resume.evaluate_only else None
        reevaluated = self._eval_results() if spec.evaluates_only else reevaluated
        # The ranks have exited, so any further event is a stop signal.
        run = partial(run_exporter, inputs.worker_config, lambda: not self._events.empty())

        def exporter(checkpoint: Path, eval_results: EvalResults, target: Path, full_model: bool) -> None:
            run(checkpoint, eval_results, target, full_model)
            inputs.check_inputs()
            self._gpu_usage.write()

        return export(
            self._folder,
            inputs.record,
            spec,
            self._scratch / "export",
            None if self._terminations else exporter,
            reevaluated,
            inputs.worker_config.tokens,
        )
