"""Verifies on a CPU that a job can run, stores its tokens in the run folder, and returns the run's status."""

import logging
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.status import MAX_WARNINGS, Progress
from lorakeet.protocol.pod_status import PodStatus
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import ADAPTER, PREPARED, RUN_RECORD, THUMBNAILS
from lorakeet.storage.store import Store
from lorakeet_trainer.export.finalize import export, finished_record
from lorakeet_trainer.export.publish import check_gates_and_publish, open_publisher
from lorakeet_trainer.export.report.page import write_report
from lorakeet_trainer.export.report.sweep import store_trial_curves
from lorakeet_trainer.export.vllm_compat import serving_warnings
from lorakeet_trainer.planning.autotune import check_fit
from lorakeet_trainer.preflight.eval_config import (
    check_eval_config,
    check_graders,
)
from lorakeet_trainer.preflight.inputs import PinnedInputs, pin_inputs
from lorakeet_trainer.preflight.new_record import make_record
from lorakeet_trainer.preflight.plan import make_plan
from lorakeet_trainer.preflight.regrade import has_gate_to_regrade, regrade
from lorakeet_trainer.process.activity import report_activity
from lorakeet_trainer.runs.checkpoints import CheckpointListing, for_status, list_checkpoints
from lorakeet_trainer.runs.directory import (
    METRICS,
    are_intact,
    check_writable,
    dump_record,
    has_files,
    open_run_folder,
    read_record,
    upload_files,
)
from lorakeet_trainer.runs.exit_records import read_exit_records
from lorakeet_trainer.runs.last_use import mark_in_use
from lorakeet_trainer.runs.new_run_reason import new_run_reason
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.runs.run_id import (
    SEMANTICS,
    digest_test_data,
)
from lorakeet_trainer.runs.suspension import stored_suspension
from lorakeet_trainer.storage.model_download import cache_model

log = logging.getLogger(__name__)


def preflight(config: TrainerConfig, scratch: Path) -> PodStatus:
    """Runs preflight. For a run that has already started this takes seconds, and reads neither model nor data."""
    check_graders(config.spec)
    mark_in_use(config, config.run_id)
    inputs = None if config.run_id else pin_inputs(config, scratch)
    run_id, new_record = _find_run(config, inputs, scratch) if inputs else (str(config.run_id), None)
    folder = open_run_folder(config, run_id)
    if not config.run_id:
        mark_in_use(config, run_id)
    record, suspends = read_record(folder), bool(config.spec.suspend_at_fraction)
    if record and (suspension := stored_suspension(folder, record, config.spec)):
        pod_status = pod_status_of(config, record).replace(suspension=suspension)
        return _with_progress(config, folder, record, list_checkpoints(folder), pod_status)
    if record and record.result and suspends:
        message = f"{folder.uri_of(METRICS)} is damaged or missing. Change runKey to train again."
        raise JobError(Reason.INPUT_CHANGED, message)
    finished = finished_record(folder, config.spec)
    if store_trial_curves(config, folder) and finished:
        write_report(folder, finished, folder.read(METRICS) or b"")
    if finished and _has_same_test(finished, config.spec, inputs) and not has_gate_to_regrade(finished, config.spec):
        check_eval_config(config.spec, finished)
        return check_gates_and_publish(config, folder, finished, pod_status_of(config, finished), scratch)
    check_writable(folder)
    # When a finished sweep is applied again, its losing trials must not fail because the winner is published.
    if not (record and suspends) and (publisher := open_publisher(config, run_id)):
        publisher.check()

    new_run, damaged = None, _is_damaged(folder, record)
    warnings = [f"The result in {folder.uri} is missing or damaged, so it is exported again."] if damaged else []
    is_current = record and record.is_prepared_for(config.spec) and _has_same_test(record, config.spec, inputs)
    if record is None or not is_current or not has_files(folder, PREPARED, record.prepared):
        new_record = new_record or _recreate_record(config, inputs or pin_inputs(config, scratch), run_id, scratch)
        new_run = None if record else new_run_reason(config, new_record)
        record = _store_prepared(new_record, folder, record, scratch)
    check_eval_config(config.spec, record)
    # An attempt may have ended after its last checkpoint, but before the export.
    regraded = regrade(config, folder, record, scratch / "regrade")
    if not suspends and (finished := export(folder, record, config.spec, scratch / "export", reevaluated=regraded)):
        pod_status = pod_status_of(config, finished)
        pod_status = pod_status.replace(warnings=[*warnings, *pod_status.warnings])
        return check_gates_and_publish(config, folder, finished, pod_status, scratch)

    listing = list_checkpoints(folder)
    if record.result and record.total_steps and not any(each.manifest.last for each in listing.complete):
        message = f"The spec needs the checkpoints of {folder.uri}, which are gone. Change runKey to train again."
        raise JobError(Reason.INPUT_CHANGED, message)
    pod_status = (pod_status_of if config.exit_lookup else pod_status_with_plan)(config, record)
    for role, pinned in ({"model": record.model} | record.others).items():
        if config.model_cache:
            report_activity("Copying the model to the cache")
        cache_model(config, pinned, role)
    warnings = [*pod_status.warnings, *listing.warnings(), *warnings][-MAX_WARNINGS:]
    return _with_progress(config, folder, record, listing, pod_status.replace(new_run=new_run, warnings=warnings))


def _with_progress(
    config: TrainerConfig, folder: Store, record: RunRecord, listing: CheckpointListing, pod_status: PodStatus
) -> PodStatus:
    """Adds how far the run has come, and how its last attempt ended."""
    pod_status = pod_status.replace(checkpoints=for_status(listing.complete))
    newest = listing.complete[-1].manifest if listing.complete else None
    progress = Progress(step=newest.step if newest else 0, total_steps=record.total_steps)
    pod_status = pod_status.replace(progress=progress.replace(loss=round(newest.loss, 4)) if newest else progress)
    return read_exit_records(folder, config.exit_lookup, pod_status) if config.exit_lookup else pod_status


def _has_same_test(record: RunRecord, spec: Spec, inputs: PinnedInputs | None) -> bool:
    """The test files are not part of the run id, so new content is noticed whenever the inputs are read."""
    return not (inputs and spec.data.test and record.test) or record.test.digest == digest_test_data(spec, inputs.data)


def _is_damaged(folder: Store, record: RunRecord | None) -> bool:
    directories = {ADAPTER: record.adapter_files, record.model_directory: record.model_files} if record else {}
    return any(files and not are_intact(folder, directory, files) for directory, files in directories.items())


def _find_run(config: TrainerConfig, inputs: PinnedInputs, scratch: Path) -> tuple[str, RunRecord | None]:
    """Returns the run id, and the new run record if one had to be built to determine the id."""
    records = [record for each in inputs.run_ids.values() if (record := read_record(open_run_folder(config, each)))]
    if current := [each for each in records if each.semantics >= SEMANTICS]:
        return current[0].run_id, None
    if not records:  # Fail early, because reading the data can take a long time.
        check_writable(open_run_folder(config, ""))
    new_record = make_record(config, inputs, scratch)[0]
    return new_record.run_id, new_record


def _recreate_record(config: TrainerConfig, inputs: PinnedInputs, run_id: str, scratch: Path) -> RunRecord:
    if run_id not in inputs.run_ids.values():
        message = (
            f"The model or the data has changed since run {run_id} began, and its tokenized data is gone. "
            "Restore the original model and data, or change runKey to start a new run."
        )
        raise JobError(Reason.INPUT_CHANGED, message)
    if (record := make_record(config, inputs, scratch)[0]).run_id != run_id:
        message = f"Run {run_id} began under a trainer that got its result wrong. Change runKey to train it again."
        raise JobError(Reason.INPUT_CHANGED, message)
    return record


def _store_prepared(record: RunRecord, folder: Store, existing: RunRecord | None, scratch: Path) -> RunRecord:
    log.info("%d training rows, %d validation rows", record.data.rows, record.data.validation_rows)
    report_activity("Uploading the tokenized data")
    upload_files(folder, PREPARED, scratch / PREPARED, record.prepared)
    if record.images:  # The report needs them after the prepared files are gone.
        folder.upload(scratch / THUMBNAILS, THUMBNAILS)
    if existing is None:
        folder.create(RUN_RECORD, dump_record(record))  # Create only, so that a faster writer's result is kept.
        return record
    updated = existing.replace(
        prepared=record.prepared,
        keeps_columns=record.keeps_columns,
        checked_graders=record.checked_graders,
        test=record.test,
        eval_warnings=record.eval_warnings,
        data=existing.data.replace(test_rows=record.data.test_rows),
    )
    if updated != existing:
        folder.write(RUN_RECORD, dump_record(updated))
    return updated


def pod_status_of(config: TrainerConfig, record: RunRecord) -> PodStatus:
    return PodStatus(
        run_id=record.run_id,
        # The folder may have been copied here from another output.
        pins=record.pins.replace(output=config.pins.output if config.pins else config.output),
        data=record.data,
        plan=make_plan(config.spec, record, config.gpu_bytes, cached=config.model_cache is not None),
        warnings=[
            *serving_warnings(config.spec, record.trained_tokens),
            *_old_int8_warnings(config.spec, record),
            *record.eval_warnings,
            *record.warnings,
        ][:MAX_WARNINGS],
    )


def _old_int8_warnings(spec: Spec, record: RunRecord) -> list[str]:
    """Warns if a run began before int8 was weight-only on GPUs. Only those runs' records lack `footprint.peak`."""
    if spec.model.quantization != "int8" or not spec.resources.gpus or record.footprint.peak is not None:
        return []
    return ["This run began under a trainer whose int8 was less accurate on GPUs. Change runKey to train it again."]


def pod_status_with_plan(config: TrainerConfig, record: RunRecord) -> PodStatus:
    """Returns the pod status with memory warnings added. Raises if the plan does not fit the GPUs."""
    pod_status = pod_status_of(config, record)
    assert pod_status.plan
    warnings = check_fit(config.spec, record.sizes(config.spec), pod_status.plan, config.gpu_bytes)
    return pod_status.replace(warnings=[*warnings, *pod_status.warnings][:MAX_WARNINGS])
