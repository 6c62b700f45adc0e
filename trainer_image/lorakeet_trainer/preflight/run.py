"""Verifies on a CPU that a job can run, stores its tokens in the run folder, and returns the run's status."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.status import MAX_WARNINGS, Pins, Progress
from lorakeet.protocol.pod_status import PodStatus
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import ADAPTER, PREPARED, RUN_RECORD, THUMBNAILS, TOKENIZER
from lorakeet.storage.store import Store, digest_folder
from lorakeet_trainer.data.images.collect import collect_images
from lorakeet_trainer.data.prepare import PreparedData
from lorakeet_trainer.data.sources.fetch import FetchedData, fetch_data
from lorakeet_trainer.data.tokenization.loss_mask import LossMasker
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.export.finalize import export, finished_record
from lorakeet_trainer.export.publish import check_gates_and_publish, open_publisher
from lorakeet_trainer.export.report.page import write_report
from lorakeet_trainer.export.report.sweep import store_trial_curves
from lorakeet_trainer.export.tokenizer import copy_tokenizer, export_stop, export_tokens
from lorakeet_trainer.export.vllm_compat import serving_warnings
from lorakeet_trainer.planning.autotune import check_fit
from lorakeet_trainer.preflight.eval_config import (
    check_eval_config,
    check_graders,
    check_references,
    check_reward_graders,
    check_tool_calls_are_parsed,
    count_calls,
    reference_completions,
)
from lorakeet_trainer.preflight.plan import make_plan, shared_prefix
from lorakeet_trainer.preflight.regrade import has_gate_to_regrade, regrade
from lorakeet_trainer.preflight.shared_tokens import prepare_or_reuse
from lorakeet_trainer.preflight.token_ids import check_tokens
from lorakeet_trainer.process.activity import report_activity
from lorakeet_trainer.process.versions import installed_versions
from lorakeet_trainer.runs.checkpoints import CheckpointListing, for_status, list_checkpoints
from lorakeet_trainer.runs.directory import (
    DECODER,
    METRICS,
    are_intact,
    check_writable,
    dump_record,
    has_files,
    open_run_folder,
    read_record,
    upload_files,
)
from lorakeet_trainer.runs.eval_results import grader_hash
from lorakeet_trainer.runs.exit_records import read_exit_records
from lorakeet_trainer.runs.last_use import mark_in_use
from lorakeet_trainer.runs.new_run_reason import new_run_reason
from lorakeet_trainer.runs.record import PreparedTest, RunImages, RunRecord
from lorakeet_trainer.runs.run_id import (
    SEMANTICS,
    compute_run_id,
    data_digest,
    digest_test_data,
    hash_test_sources,
    recorded_spec,
    with_resolved_defaults,
)
from lorakeet_trainer.runs.suspension import stored_suspension
from lorakeet_trainer.storage.grader_access import grader_access
from lorakeet_trainer.storage.model_download import PinnedModel, cache_model, fetch_extra_models, fetch_model, pin_model
from lorakeet_trainer.training.schedule import total_steps, update_count

log = logging.getLogger(__name__)

_LIBRARIES = ("lorakeet", "torch", "transformers", "tokenizers", "peft", "deepspeed", "accelerate")


@dataclass(frozen=True)
class PinnedInputs:
    run_ids: dict[int, str]
    """The candidate run id for each semantics version. Which applies is known only after reading the model and data."""
    pins: Pins
    model: PinnedModel
    others: dict[str, PinnedModel]
    data: FetchedData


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


def pin_inputs(config: TrainerConfig, scratch: Path) -> PinnedInputs:
    report_activity("Downloading the data")
    data = fetch_data(config, scratch / "data")
    report_activity("Checking the model's files")
    model = pin_model(config)
    if _has_vision_tower(config, model, scratch):
        data = collect_images(config, data, scratch / "images")
    if data.images and not config.spec.objective.info.takes_images:
        problem = f"The rows have images, which objective.type: {config.spec.objective.type} cannot train on"
        raise JobError(Reason.INVALID_DATA, f"{problem}. Remove them, or use sft, dpo or grpo.")
    output = config.pins.output if config.pins else config.output
    others = {role: pin_model(config, role) for role, ref in config.spec.models.items() if role != "model" and ref.uri}
    revisions = {role: each.revision for role, each in others.items()}
    pins = Pins(model=model.revision, data=data_digest(data), output=output).replace(**revisions)
    run_id = partial(compute_run_id, config.spec, pins.model, pins.data, *revisions.values())
    run_ids = {each: run_id(semantics=each) for each in range(SEMANTICS, 0, -1)}
    return PinnedInputs(run_ids, pins, model, others, data)


def _has_vision_tower(config: TrainerConfig, model: PinnedModel, scratch: Path) -> bool:
    if not any(name.endswith("processor_config.json") for name in model.files):
        return False
    return (
        b'"vision_config"'
        in (fetch_model(config, model, scratch / "model", weights=False) / "config.json").read_bytes()
    )


def _check_needs_no_images(spec: Spec) -> None:
    fields = {
        "data.maxImagePixels": spec.data.max_image_pixels,
        "method.trainVisionTower": spec.method.train_vision_tower,
    }
    if field := next((name for name, value in fields.items() if value), None):
        problem = f"{field} needs a vision-language model, and rows with images"
        raise JobError(Reason.INVALID_SPEC, f"{problem}. Name their column in columns.image, or remove it.")


def make_record(
    config: TrainerConfig, inputs: PinnedInputs, scratch: Path
) -> tuple[RunRecord, PreparedData, TokenizerInfo]:
    """Inspects the model, tokenizes the data into `scratch / PREPARED`, and builds the run record."""
    from lorakeet_trainer.preflight.model import inspect_model  # Slow to import, and existing runs don't need it.

    spec, rollouts = with_resolved_defaults(config.spec), config.spec.objective.rollouts
    model_dir = fetch_model(config, inputs.model, scratch / "model", weights=False)
    others = fetch_extra_models(config, inputs.others, scratch, weights=False)
    images = None
    if inputs.data.images:
        from lorakeet_trainer.preflight import images as image_checks

        bounded = image_checks.bounded_processor(spec, model_dir, scratch / "processor")
        images = image_checks.process_images(inputs.data.images, bounded.processor, bounded.token_id)
    elif not spec.evaluates_only:  # `lorakeet eval` passes on a run's limit, whatever the rows are.
        _check_needs_no_images(spec)
    adapter = others.get("adapter")
    model_info = inspect_model(spec, model_dir, inputs.model.weights, inputs.data.template, adapter, images)
    tokenizer_info = model_info.tokenizer_info
    profile, auxiliary_warnings = model_info.profile, list[str]()
    # A check skips a model that an upstream job has yet to make.
    for role in (role for role in spec.objective.auxiliary_models if role in others):
        from lorakeet_trainer.preflight.auxiliary_models import inspect_auxiliary  # It imports DeepSpeed.

        auxiliary = inspect_auxiliary(spec, role, {"model": model_dir} | others, inputs.pins, tokenizer_info)
        profile = profile.replace(second_model=profile.second_model + auxiliary.parameters, teacher=auxiliary.teacher)
        auxiliary_warnings += auxiliary.warnings
        context = min(filter(None, [auxiliary.context_length, tokenizer_info.context_length]), default=None)
        tokenizer_info = replace(tokenizer_info, context_length=context)
    prepared = prepare_or_reuse(config.replace(spec=spec), inputs.data, tokenizer_info, scratch / PREPARED, images)
    template_changed = prepared.uses_template and not tokenizer_info.own_template
    copy_tokenizer(model_dir, scratch / PREPARED / TOKENIZER, tokenizer_info.template if template_changed else None)
    export_tokens(scratch / PREPARED / TOKENIZER, tokenizer_info.tokenizer_json, model_info.tokens)
    (scratch / PREPARED / DECODER).write_text(tokenizer_info.tokenizer_json, encoding="utf-8")
    run_images, image_warnings = None, list[str]()
    if images and profile.vision:
        sample = image_checks.store_images(images, bounded, prepared.tokens, has_test=bool(spec.data.test))
        run_images = RunImages(sample=sample, unquantized=model_info.unquantized)
        image_warnings = image_checks.image_warnings(spec, images, profile.vision)
    added = check_tokens(prepared.tokens, tokenizer_info, model_info.embeddings, spec.model.uri)
    new_stop = spec.objective.info.head != "reward" and tokenizer_info.stop_tokens[0] in added
    new_stop = new_stop and export_stop(model_dir, scratch / PREPARED / TOKENIZER, tokenizer_info.stop_ids[0])
    longest_row = int(prepared.tokens.row_tokens().max())
    if rollouts:  # A prompt's completions share it in the prefix tree.
        longest_row = prepared.counts.longest + (rollouts.samples - 1) * rollouts.max_new_tokens
    # `corrected`: whether semantics 2 changes this run's result. If not, the run keeps its id from semantics 1.
    corrected = prepared.corrected or new_stop
    longest = prepared.counts.longest if rollouts else prepared.tokens.longest()  # One sequence, not a pair's sum.
    corrected |= model_info.is_corrected(longest, longest_row * spec.training.global_batch_size)
    steps = total_steps(spec.training, prepared.counts.rows)
    if rollouts and steps:
        corrected |= update_count(spec, prepared.counts.rows, steps) < steps * rollouts.epochs * rollouts.mini_batches
    references = list(reference_completions(prepared.tokens, tokenizer_info, spec))
    evaluated, test = [(prepared.tokens, references)], None
    if spec.data.test:
        test_tokens = prepared.tokens.open_test()
        check_tokens(test_tokens, tokenizer_info, model_info.embeddings, spec.model.uri)
        evaluated.append(
            (test_tokens, test_references := list(reference_completions(test_tokens, tokenizer_info, spec)))
        )
        test = PreparedTest(
            sources=str(hash_test_sources(spec)),
            digest=digest_test_data(spec, inputs.data),
            files={file.uri: file.sha256 for source in inputs.data.test for file in source.files},
            completions=len(test_references),
            calls=count_calls(test_references),
        )
    sources = (*inputs.data.train, *inputs.data.validation)
    record = RunRecord(
        format_version=1,
        run_id=inputs.run_ids[2 if corrected else 1],
        semantics=SEMANTICS,
        spec=recorded_spec(spec),
        pins=inputs.pins,
        model=inputs.model,
        others=inputs.others,
        stop_ids=tokenizer_info.stop_ids,
        added_tokens={} if spec.objective.info.head == "reward" else added,
        naming=model_info.naming,
        trained_tokens=model_info.tokens,
        images=run_images,
        provable=model_info.verifiable,
        experts=model_info.experts,
        balances_routers=model_info.balances_routers,
        closing_ids=LossMasker(tokenizer_info, log.debug).closing_ids() if rollouts else [],
        validation_answers=len(references),
        validation_calls=count_calls(references),
        keeps_columns=spec.objective.info.keeps_columns or spec.effective_evaluation.reads_columns,
        checked_graders=[*map(grader_hash, spec.effective_evaluation.graders or [])],
        test=test,
        data_files={
            name: sha256 for source in sources for file in source.files for name, sha256 in file.digests.items()
        },
        libraries=installed_versions(_LIBRARIES),
        data=prepared.counts,
        lengths=prepared.tokens.histogram(),
        warnings=[*model_info.warnings, *auxiliary_warnings, *image_warnings, *prepared.warnings],
        parameters=model_info.parameters,
        footprint=profile,
        longest_row=longest_row,
        shared_prefix=shared_prefix(prepared.tokens, spec.training),
        total_steps=steps,
        prepared=digest_folder(scratch / PREPARED),
    )
    check_eval_config(spec, record)
    if prepared.has_tool_calls:
        check_tool_calls_are_parsed(spec, record)
    access = grader_access(config)
    if spec.objective.reward_graders:
        check_reward_graders(spec, prepared.tokens, tokenizer_info, access)
    warnings = [warning for each in evaluated for warning in check_references(spec, *each, access)]
    return record.replace(eval_warnings=[*warnings, *prepared.test_warnings]), prepared, tokenizer_info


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
