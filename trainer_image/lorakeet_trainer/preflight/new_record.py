"""Inspects the model and tokenizes the data, to build the record of a new run."""

import logging
from dataclasses import replace
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet.storage.layout import PREPARED, TOKENIZER
from lorakeet.storage.store import digest_folder
from lorakeet_trainer.data.prepare import PreparedData
from lorakeet_trainer.data.tokenization.loss_mask import LossMasker
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.export.tokenizer import copy_tokenizer, export_stop, export_tokens
from lorakeet_trainer.preflight.eval_config import (
    check_eval_config,
    check_references,
    check_reward_graders,
    check_tool_calls_are_parsed,
    count_calls,
    reference_completions,
)
from lorakeet_trainer.preflight.inputs import PinnedInputs
from lorakeet_trainer.preflight.plan import shared_prefix
from lorakeet_trainer.preflight.shared_tokens import prepare_or_reuse
from lorakeet_trainer.preflight.token_ids import check_tokens
from lorakeet_trainer.process.versions import installed_versions
from lorakeet_trainer.runs.directory import (
    DECODER,
)
from lorakeet_trainer.runs.eval_results import grader_hash
from lorakeet_trainer.runs.record import PreparedTest, RunImages, RunRecord
from lorakeet_trainer.runs.run_id import (
    SEMANTICS,
    digest_test_data,
    hash_test_sources,
    recorded_spec,
    with_resolved_defaults,
)
from lorakeet_trainer.storage.grader_access import grader_access
from lorakeet_trainer.storage.model_download import fetch_extra_models, fetch_model
from lorakeet_trainer.training.schedule import total_steps, update_count

log = logging.getLogger(__name__)

_LIBRARIES = ("lorakeet", "torch", "transformers", "tokenizers", "peft", "deepspeed", "accelerate")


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
