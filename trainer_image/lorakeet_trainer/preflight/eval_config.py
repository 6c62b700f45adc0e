"""Checks that the validation and test rows can produce the metrics that a job requests."""

from collections.abc import Iterator
from itertools import islice

from tokenizers import Tokenizer

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_evaluation import MATCHES, MAX_METRICS
from lorakeet.api.termination import shorten
from lorakeet_trainer.data.dataset import TokenDataset
from lorakeet_trainer.data.eval_prompts import decode_completion, eval_prompts, split_prompt
from lorakeet_trainer.data.image_tokens import decode_prompt
from lorakeet_trainer.data.images.archive import INDEX as IMAGE_INDEX
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.evaluation.classes import MAX_LABELS
from lorakeet_trainer.evaluation.graders.grade import check_grader, grade
from lorakeet_trainer.evaluation.graders.probe import PROBE_ROWS, probe_error
from lorakeet_trainer.evaluation.scoring import decoded, stripped
from lorakeet_trainer.evaluation.text_match import tool_calls
from lorakeet_trainer.runs.eval_rows import Completion
from lorakeet_trainer.runs.record import RunRecord
from lorakeet_trainer.storage.grader_access import GraderAccess


def reference_completions(dataset: TokenDataset, tokenizer_info: TokenizerInfo, spec: Spec) -> Iterator[Completion]:
    """Yields each validation completion as if the model had generated it. Rejected and bad ones do not count."""
    decoder, row_type = Tokenizer.from_str(tokenizer_info.tokenizer_json), spec.objective.info.row_type
    has_graders = bool(spec.effective_evaluation.graders)
    for position, row in enumerate(dataset.validation):
        if row_type == "unpaired" and not dataset.desirable[row]:
            continue
        for prompt, expected in eval_prompts(dataset.sequences([row])[: 1 if row_type == "pair" else None]):
            text = decode_completion(decoder, expected.tolist(), tokenizer_info.stop_ids).strip()
            shown = decode_prompt(decoder, prompt) if has_graders else ""
            yield Completion(row=position, prompt=shown, reference=text, text=text, stopped=True)


def count_calls(completions: list[Completion]) -> int:
    return sum(bool(tool_calls(each.reference)) for each in completions)


def check_references(
    spec: Spec, dataset: TokenDataset, references: list[Completion], access: GraderAccess
) -> list[str]:
    """Grades the data's own completions, which should score 1. Returns warnings, and raises for a missing column."""
    warnings = []
    if spec.evaluates_only and (relative := spec.objective.info.relative_metrics):
        warnings.append(f"Ignore {', '.join(relative)}: with no training, the model is only compared with itself.")
    labels = len({each.reference for each in references})
    if "macroF1" in spec.effective_evaluation.wanted and (labels > MAX_LABELS or 20 <= len(references) < 1.25 * labels):
        warnings.append(f"macroF1 needs a small set of labels, but {len(references):,} completions have {labels:,}.")
    for grader in spec.effective_evaluation.graders or []:
        if grader.type == "judge" and (dataset.folder / IMAGE_INDEX).exists():
            warnings.append(
                f"Grader {grader.name} gets only text, so its judge cannot see the rows' images. "
                "Have it compare the answer with a reference."
            )
        if column := grader.reference:
            for position, row in enumerate(dataset.validation):
                if column not in (columns := dataset.columns(row)):
                    names = ", ".join(map(repr, islice(columns, 20))) or "none"
                    message = (
                        f"Grader {grader.name} reads the column {column!r}, but evaluated row {position + 1} has only "
                        f"these besides its prompt and completion: {names}. Omit reference to use the completion."
                    )
                    raise JobError(Reason.INVALID_DATA, message)
        sample = references[:PROBE_ROWS] if grader.endpoint else references
        if spec.objective.rollouts and not grader.needs_reference:
            continue  # A prompt row's completion may be only the final result, without the form that is asked for.
        if grader.reads_columns:
            sample = [each.replace(columns=dataset.columns(dataset.validation[each.row])) for each in sample]
        graded = zip(sample, grade(grader, sample, access) if sample else [], strict=True)
        if low := [(each, result) for each, result in graded if result.error or result.scores.get(grader.name, 1) < 1]:
            first, result = low[0]
            outcome = f"fails ({result.error})" if result.error else f"scores {result.scores[grader.name]:.2g}"
            warnings.append(
                f"Grader {grader.name} does not give 1 to {len(low):,} of {len(sample):,} completions from the data "
                f"itself. Check its settings. It {outcome} on {shorten(first.text, 80)!r}."
            )
    return [shorten(each) for each in warnings]


def check_reward_graders(
    spec: Spec, dataset: TokenDataset, tokenizer_info: TokenizerInfo, access: GraderAccess
) -> None:
    """Fails if a grader of the reward cannot score any of the first rows, since training could then learn nothing."""
    decoder, stop_ids = Tokenizer.from_str(tokenizer_info.tokenizer_json), tokenizer_info.stop_ids
    completions = [
        stripped(decoded(decoder, stop_ids, row, split_prompt(dataset.sequences([row])[0]), stop_ids[:1])).replace(
            columns=dataset.columns(row)
        )
        for row in dataset.train[:PROBE_ROWS].tolist()
    ]
    for grader in spec.objective.reward_graders:
        if error := probe_error(grader, completions, access, lambda: None):
            problem = f"Grader {grader.name} cannot score the first training rows: {error}."
            if grader.endpoint:
                raise JobError(Reason.GRADER_UNAVAILABLE, f"{problem} Check its server, which must score any text.")
            raise JobError(Reason.INVALID_DATA, f"{problem} Check its type and its reference.")


def check_tool_calls_are_parsed(spec: Spec, record: RunRecord) -> None:
    """For data with tool calls. A toolCall grader would take calls in a syntax that it does not know for plain text."""
    grader = next((each for each in spec.effective_evaluation.graders or [] if each.type == "toolCall"), None)
    if grader and not (grader.reference or record.validation_calls or (record.test and record.test.calls)):
        message = (
            f"The data has tool calls, but grader {grader.name} finds none in the evaluated rows. Add some, or if the "
            "chat template writes calls in a syntax other than JSON, use type: exact or chatTemplate.name: chatml."
        )
        raise JobError(Reason.INVALID_SPEC, message)


def check_graders(spec: Spec) -> None:
    for grader in spec.effective_evaluation.graders or []:
        check_grader(grader)


def check_eval_config(spec: Spec, record: RunRecord) -> None:
    if problem := _problem(spec, record):
        raise JobError(Reason.INVALID_SPEC, f"{problem}.")


def _problem(spec: Spec, record: RunRecord) -> str | None:
    evaluation, info = spec.effective_evaluation, spec.objective.info
    graders = evaluation.graders or []
    graded = [] if info.head == "reward" else [name for grader in graders for name in grader.metrics]
    supported = ["loss", *info.metrics, *info.optional_metrics, *graded]
    if unsupported := [each for each in evaluation.wanted if each not in supported]:
        return f"objective.type: {spec.objective.type} has no {unsupported[0]}. Choose from {', '.join(supported)}"
    if len({*evaluation.wanted, *info.metrics}) > MAX_METRICS:
        return f"evaluation has over {MAX_METRICS} metrics, counting four for a toolCall grader. Remove some"
    named = [*(evaluation.metrics or []), *(gate.metric for gate in evaluation.gates or [])]
    if spec.evaluates_only and (relative := [each for each in named if each in ("kl", *info.relative_metrics)]):
        return f"{relative[0]} compares the model before and after training, and training.maxSteps is 0. Remove it"
    if spec.suspend_at_fraction and not record.data.validation_rows:
        return "A sweep, or suspendAtFraction, needs validation rows. Set data.validation or data.validationFraction"
    on_validation = evaluation.select_by or evaluation.every_steps or evaluation.times_per_epoch or not spec.data.test
    on_validation = on_validation or any(gate.split == "validation" for gate in evaluation.gates or [])
    if on_validation and (spec.evaluation.as_written() or spec.evaluates_only) and not record.data.validation_rows:
        return "evaluation needs validation rows. Set data.validation or data.validationFraction"
    splits = {"validation": (record.validation_answers, record.validation_calls)} if record.data.validation_rows else {}
    splits |= {"test": (record.test.completions, record.test.calls)} if spec.data.test and record.test else {}
    for split, (completions, calls) in splits.items():
        needs = [each for each in evaluation.wanted if each not in ("loss", *info.metrics)]
        if info.row_type == "prompt":
            if completions < (record.data.validation_rows if split == "validation" else record.data.test_rows or 0):
                if grader := next((each for each in graders if each.needs_reference and not each.reference), None):
                    return f"Grader {grader.name} needs a reference, and prompts have no completion. Set its reference"
                if compares := [each for each in needs if each in (*MATCHES, "macroF1")]:
                    return f"{compares[0]} needs a completion in every {split} row. Add them, or remove it"
        elif not completions and needs:
            found = "all have label false" if info.row_type == "unpaired" else "are plain text"
            return f"{needs[0]} needs {split} rows with a prompt and a completion, but these {found}. Remove it"
        if "toolCallMatch" in evaluation.wanted and not calls:
            return f"toolCallMatch finds no tool call in the {split} rows. Add some, or use a template that emits JSON"
    return None
