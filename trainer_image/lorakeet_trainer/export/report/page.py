"""Renders report.html from run.json, metrics.jsonl and the evaluation rows."""

import json

from jinja2 import Environment, PackageLoader, StrictUndefined

from lorakeet.api.base import Json
from lorakeet.api.formatting import duration, format_value
from lorakeet.api.objectives import ObjectiveInfo
from lorakeet.api.plan import Plan
from lorakeet.api.spec_evaluation import Evaluation
from lorakeet.api.spec_hardware import as_gibibytes
from lorakeet.api.termination import Termination, printable
from lorakeet.storage.layout import PREDICTIONS, REPORT
from lorakeet.storage.store import Store
from lorakeet_trainer.evaluation.classes import MAX_LABELS
from lorakeet_trainer.export.gates import score_warnings
from lorakeet_trainer.export.predictions import load_predictions
from lorakeet_trainer.export.report import charts
from lorakeet_trainer.export.report.prediction_list import clip, list_predictions
from lorakeet_trainer.export.report.scores import split_scores
from lorakeet_trainer.export.report.sweep import read_sweep
from lorakeet_trainer.export.report.verdict import verdict_of
from lorakeet_trainer.export.thumbnails import read_thumbnails
from lorakeet_trainer.runs.eval_results import EvalResults
from lorakeet_trainer.runs.record import RunRecord

_MAX_CHECKPOINT_MARKS = 200
_MAX_CONFUSIONS = 30
_MAX_ROLLOUT_SAMPLES = 8


def _charts(lines: list[Json], before: dict[str, float], objective: ObjectiveInfo) -> list[charts.Chart]:
    found = []
    logged = ["loss", *objective.metrics, *objective.training_metrics]
    for name in dict.fromkeys(["loss", *before, *logged]):
        key = name if name in logged else f"reward.{name}"  # A grader can have the name of another key, such as "plan".
        training = [(line["step"], line[key]) for line in lines if key in line]
        evaluated = [(line["step"], line["validation"][name]) for line in lines if name in line.get("validation", {})]
        validation: list[charts.Point] = [(0, before[name])] if name in before else []
        # With rewards, validation loss and training loss are different quantities.
        validation = [] if name == "loss" and "reward" in objective.metrics else validation + evaluated
        if training or len(validation) > 2:
            found.append(charts.Chart.of(name, training, validation, len(lines)))
    return found


def _rollout_samples(lines: list[Json]) -> list[Json]:
    """Returns evenly spaced steps that have a sample, including the first and the last."""
    sampled = [line for line in lines if "sample" in line]
    count = min(len(sampled), _MAX_ROLLOUT_SAMPLES)
    return [sampled[number * (len(sampled) - 1) // max(1, count - 1)] for number in range(count)]


def _attempts(lines: list[Json]) -> list[Json]:
    attempts: list[Json] = []
    for line in lines:
        if "plan" in line:
            attempts.append(
                {"first": line["step"], "plan": Plan.model_validate(line["plan"]), "seconds": 0, "tokens": 0}
            )
        for attempt in attempts[-1:]:
            attempt.update(
                last=line["step"],
                seconds=attempt["seconds"] + line["seconds"],
                tokens=attempt["tokens"] + line["tokens"],
            )
    return attempts


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("lorakeet_trainer.export", "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": "{:,.0f}".format,
        "figure": "{:.4g}".format,
        "signed": "{:+.3g}".format,
        "duration": lambda seconds: duration(round(seconds)),
        "gibibytes": as_gibibytes,
        "clip": clip,
        "value": format_value,
        "text": printable,
    }
    return environment


def _render(folder: Store, record: RunRecord, metrics: bytes, failure: Termination | None) -> str:
    lines, measurements = [json.loads(line) for line in metrics.splitlines()], record.measurements or EvalResults()
    attempts, saved = _attempts(lines), [line["step"] for line in lines if line.get("saved")]
    computed, tokens = (sum(line[key] for line in lines) for key in ("computedTokens", "tokens"))
    evaluation, environment = Evaluation.model_validate(record.evaluation or {}), _environment()
    row_template = environment.get_template("prediction_row.html.jinja")
    predictions = list_predictions(
        list(load_predictions(folder, measurements)), lambda row, limit: row_template.render(row=row, limit=limit)
    )
    thumbnails = read_thumbnails(folder) if record.images else {}
    # The verdict says which gates are within the noise, so they need no warning.
    warnings = [*score_warnings([], measurements), *(record.result_warnings or [])]
    return environment.get_template("page.html.jinja").render(
        title="/".join(folder.uri.split("/")[-3:-1]),  # The job's namespace and name.
        record=record,
        failure=failure,
        trained=record.total_steps > 0,
        verdict=verdict_of(evaluation.gates or [], measurements, failure),
        warnings=list(dict.fromkeys(warnings)),
        splits=split_scores(folder, measurements),
        select_by=evaluation.select_by,
        predictions=predictions,
        steps=len(lines),
        samples=measurements.side_by_side(),
        thumbnails_of=lambda sample: [thumbnails[each] for each in sample.get("images", []) if each in thumbnails],
        charts=_charts(lines, measurements.before.scores, record.objective),
        sweep=read_sweep(folder, lines),
        frame=charts,
        rollouts=_rollout_samples(lines),
        attempts=attempts,
        saved=saved[:: -(-len(saved) // _MAX_CHECKPOINT_MARKS) or 1],
        seconds=sum(line["seconds"] for line in lines),
        gpu_seconds=sum(each["seconds"] * each["plan"].ranks for each in attempts if each["plan"].device == "cuda"),
        shared_fraction=1 - computed / tokens if lines else 0,
        MAX_CLASSES=MAX_LABELS,
        MAX_CONFUSIONS=_MAX_CONFUSIONS,
        PREDICTIONS=PREDICTIONS,
    )


def write_report(folder: Store, record: RunRecord, metrics: bytes, failure: Termination | None = None) -> None:
    folder.write(REPORT, _render(folder, record, metrics, failure).encode(errors="backslashreplace"))
