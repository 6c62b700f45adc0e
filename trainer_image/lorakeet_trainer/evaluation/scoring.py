"""Scores stored completions, and summarizes per-row results as scores with confidence intervals. It needs no model."""

from collections.abc import Callable

import numpy as np
from tokenizers import Tokenizer

from lorakeet.api.base import Json
from lorakeet.api.spec_evaluation import MATCHES, UNBOUNDED, Evaluation
from lorakeet.api.spec_graders import Grader
from lorakeet.api.termination import shorten
from lorakeet_trainer.data.eval_prompts import EvalPrompt, decode_completion
from lorakeet_trainer.data.image_tokens import decode_prompt
from lorakeet_trainer.evaluation.classes import class_report, macro_f1, macro_f1_interval
from lorakeet_trainer.evaluation.graders.grade import grade
from lorakeet_trainer.evaluation.statistics import Floats, difference_interval, fraction_interval, mean_interval
from lorakeet_trainer.evaluation.text_match import matches
from lorakeet_trainer.runs.eval_results import EvalResult, ScoreDetail, generation_hash, grader_hash
from lorakeet_trainer.runs.eval_rows import Completion, EvalRows
from lorakeet_trainer.storage.grader_access import GraderAccess


def decoded(decoder: Tokenizer, stop_ids: list[int], row: int, item: EvalPrompt, ids: list[int]) -> Completion:
    """Returns the generated tokens `ids`, their prompt and their reference as text."""
    return Completion(
        row=row,
        prompt=decode_prompt(decoder, item.prompt),
        reference=decode_completion(decoder, item.expected.tolist(), stop_ids),
        text=decode_completion(decoder, ids, stop_ids),
        stopped=ids[-1] in stop_ids,
    )


def stripped(completion: Completion) -> Completion:
    return completion.replace(text=completion.text.strip(), reference=completion.reference.strip())


def score_completions(
    rows: EvalRows,
    evaluation: Evaluation,
    access: GraderAccess,
    columns_of: Callable[[int], Json],
    on_progress: Callable[[str, int, int], None],
) -> EvalRows:
    """Returns the rows with the requested scores. A grade that is already there, from the same grader, is kept.

    `on_progress` gets a grader's name, and the numbers of completions that it has done and has to do.
    """
    wanted = {"exactMatch" if name == "macroF1" else name for name in evaluation.wanted}
    completions = [each.replace(scores=_matches(each, wanted), errors={}) for each in rows.completions]
    for grader in evaluation.graders or []:
        unchanged = rows.graders.get(grader.name) == grader_hash(grader)
        grades = {
            index: {name: old.scores[name] for name in grader.metrics if name in old.scores}
            for index, old in enumerate(rows.completions)
            if unchanged and grader.name not in old.errors
        }
        todo = [index for index in range(len(completions)) if index not in grades]
        inputs = [completions[index] for index in todo]
        if grader.reads_columns:
            inputs = [each.replace(columns=columns_of(each.row)) for each in inputs]
        results = grade(grader, inputs, access, _reporter(on_progress, grader, len(todo))) if todo else []
        for index, result in zip(todo, results, strict=True):
            grades[index] = result.scores
            if result.error:
                completions[index].errors[grader.name] = shorten(result.error, 300)
        for index, scores in grades.items():
            completions[index].scores.update(scores)
    return rows.replace(completions=completions, graders={g.name: grader_hash(g) for g in evaluation.graders or []})


def _reporter(on_progress: Callable[[str, int, int], None], grader: Grader, total: int) -> Callable[[int], None]:
    return lambda done: on_progress(grader.name, done, total)


def _matches(completion: Completion, wanted: set[str]) -> dict[str, float]:
    results = {
        str(metric): matches(metric, completion.reference, completion.text, stopped=completion.stopped)
        for metric in MATCHES
        if metric in wanted
    }
    return {metric: float(result) for metric, result in results.items() if result is not None}


def _row_values(rows: EvalRows, metric: str) -> tuple[Floats, Floats]:
    """Returns the metric's sum and count in each row."""
    if values := rows.values.get(metric):
        return np.array(values.sums), np.array(values.counts)
    sums, counts = np.zeros((2, len(rows.values["loss"].sums)))
    for completion in rows.completions:
        if metric in completion.scores:
            sums[completion.row] += completion.scores[metric]
            counts[completion.row] += 1
    return sums, counts


def summarize(rows: EvalRows, baseline: EvalRows | None, evaluation: Evaluation) -> EvalResult:
    """`baseline` has the untrained model's results on the same rows, for the paired comparison."""
    scores, details, completions = {}, {}, rows.completions
    for metric in dict.fromkeys([*rows.values, *(evaluation.wanted if completions else [])]):
        if metric == "macroF1":
            scores[metric] = macro_f1(completions)
            details[metric] = ScoreDetail(
                rows=len({each.row for each in completions}),
                count=len(completions),
                interval=macro_f1_interval(completions),
                change=macro_f1_interval(completions, baseline.completions) if baseline else None,
            )
            continue
        if metric == "kl" and metric not in rows.values:
            continue
        sums, counts = _row_values(rows, metric)
        errors = [error for each in completions if (error := each.errors.get(metric.partition(".")[0]))]
        if metric in ("loss", "reward") and "reward" in rows.values:  # Every row has a reward, unless a grader failed.
            errors = ["a grader failed on the sampled completion"] * int((counts == 0).sum())
        detail = ScoreDetail(
            rows=np.count_nonzero(counts), count=counts.sum(), failed=len(errors), error=errors[0] if errors else None
        )
        if counts.any():
            scores[metric] = float(sums.sum() / counts.sum())
            detail = detail.replace(
                interval=(mean_interval if metric in UNBOUNDED else fraction_interval)(sums, counts),
                change=difference_interval(_row_values(baseline, metric), (sums, counts)) if baseline else None,
            )
        details[metric] = detail
    return EvalResult(
        scores=scores,
        details=details,
        graders=rows.graders,
        samples=rows.samples,
        max_new_tokens=evaluation.max_new_tokens,
        generation=generation_hash(evaluation),
        cut_off=sum(not each.stopped for each in completions),
        not_a_label=class_report(rows).not_a_label if "macroF1" in scores else None,
    )
