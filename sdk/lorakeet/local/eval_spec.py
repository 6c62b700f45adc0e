"""Builds the job behind `lorakeet eval`: a result's own settings, new rows, and `training.maxSteps: 0`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from lorakeet.api.base import Json
from lorakeet.api.objectives import OBJECTIVES, ObjectiveType, default_objective
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_evaluation import Evaluation
from lorakeet.api.spec_graders import BUILT_IN_METRICS, Grader
from lorakeet.api.uris import is_repository
from lorakeet.local.data_format import detect_format
from lorakeet.local.results import LocalResult
from lorakeet.protocol.check_result import DetectedFormat

Say = Callable[[str], None]


@dataclass(frozen=True)
class EvalOptions:
    """The command's options, which override what the run recorded."""

    base: str | None = None
    system: str | None = None
    objective: ObjectiveType | None = None
    max_tokens: int | None = None
    metrics: tuple[str, ...] = ()
    columns: dict[str, str] = field(default_factory=dict)
    grader_urls: dict[str, str] = field(default_factory=dict)
    trust_remote_code: bool = False


def eval_spec(result: LocalResult, data: Path, options: EvalOptions, say: Say) -> Spec:
    objective = options.objective or result.objective
    if objective not in OBJECTIVES:
        raise JobError(Reason.INVALID_SPEC, f"--objective {objective} is unknown. Choose from {', '.join(OBJECTIVES)}.")
    model = _model(result, options)
    # A preference-tuned model can also be scored on rows with one completion.
    info = OBJECTIVES[objective]
    is_preference = info.row_type in ("pair", "unpaired") and info.head == "lm"
    objectives = [objective, *[default_objective("completion")] * is_preference]
    mappings = [options.columns] if options.columns else [*result.columns, {}]
    found = detect_format(data, [DetectedFormat(objective=o, columns=c) for o in objectives for c in mappings])
    if found.objective != objective:
        say(f"The rows of {data} do not fit {objective}, so they are scored as for {found.objective}.")

    rows: Json = {"validation": [{"uri": str(data.absolute()), "columns": found.columns}]}
    if OBJECTIVES[found.objective].row_type != "text":
        if system := result.system_prompt if options.system is None else options.system:
            rows["systemPrompt"] = system
        if train_on := result.spec.get("data", {}).get("trainOn"):
            rows["trainOn"] = train_on
        if result.adapter_config and result.template:
            model["chatTemplate"] = {"inline": result.template}
    if pixels := result.spec.get("data", {}).get("maxImagePixels"):
        rows["maxImagePixels"] = pixels
    try:
        evaluation = _evaluation(result, found.objective, options, say)
        spec = {"model": model, "data": rows, "objective": _objective(result, found.objective, evaluation)}
        return Spec.model_validate(spec | {"evaluation": evaluation, "training": {"maxSteps": 0}})
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise JobError(Reason.INVALID_SPEC, f"{result.folder} cannot be evaluated. {'; '.join(problems)}") from None


def _model(result: LocalResult, options: EvalOptions) -> Json:
    uri, revision = result.model(options.base)
    # run.json is data from elsewhere, so it cannot allow the model's code to run.
    model: Json = {"uri": uri, "revision": revision, "trustRemoteCode": options.trust_remote_code}
    if result.adapter_config:
        return model | {"adapter": {"uri": str(result.folder)}, "quantization": result.quantization}
    return model | {"addTokens": result.tokens_in_data or None}


def _objective(result: LocalResult, name: ObjectiveType, evaluation: Json) -> Json:
    """Moves the objective's own graders out of `evaluation`."""
    settings = result.spec.get("objective", {}).get(name)
    if not settings:
        return {"type": name}
    for role, field_name in (("reward", "rewardModel"), ("teacher", "teacher")):
        if model := settings.get(field_name):
            on_hub = model["uri"].startswith("hf://") or is_repository(model["uri"])
            pinned = {"revision": result.record["pins"].get(role) if on_hub else None}
            settings = settings | {field_name: model | pinned}
    if weights := {each["name"]: each["weight"] for each in settings.get("graders", [])}:
        graders = evaluation["graders"] or []
        rewards = [each | {"weight": weights[each["name"]]} for each in graders if each["name"] in weights]
        if not rewards:
            remedy = f"Pass --grader-url, or --metric {min(weights)}, or --objective {default_objective('completion')}."
            raise JobError(Reason.INVALID_SPEC, f"{name} is scored by its graders, and none is left. {remedy}")
        settings = settings | {"graders": rewards}
        evaluation["graders"] = [each for each in graders if each["name"] not in weights] or None
    return {"type": name, name: settings}


def _evaluation(result: LocalResult, objective: ObjectiveType, options: EvalOptions, say: Say) -> Json:
    """Keeps what the run measured, including the metrics that only its gates or selectBy named."""
    recorded, info = Evaluation.model_validate(result.record.get("evaluation", {})), OBJECTIVES[objective]
    graders = {each.name: each for each in recorded.graders or []}
    known = [*BUILT_IN_METRICS, *(metric for each in graders.values() for metric in each.metrics)]
    if unknown := [each for each in options.metrics if each not in known]:
        raise JobError(Reason.INVALID_SPEC, f"--metric {unknown[0]} is unknown. Choose from {', '.join(known)}.")
    remote = [name for name, each in graders.items() if each.endpoint]
    if unknown := [each for each in options.grader_urls if each not in remote]:
        message = f"--grader-url names {unknown[0]}, but the run's remote graders are: {', '.join(remote) or 'none'}."
        raise JobError(Reason.INVALID_SPEC, message)

    wanted = list(dict.fromkeys(options.metrics or recorded.wanted))
    # kl compares the model after training with the model before, and here they are the same.
    allowed = BUILT_IN_METRICS if options.metrics else [str(each) for each in info.optional_metrics if each != "kl"]
    metrics = [each for each in wanted if each in allowed]
    named = {each.partition(".")[0] for each in wanted}
    kept = [usable for name in graders if name in named and (usable := _usable(graders[name], options, say))]
    generates = Evaluation(metrics=metrics, graders=kept or None).scores_completions
    if not (options.metrics or generates) and info.row_type != "text" and "exactMatch" in info.optional_metrics:
        metrics.append("exactMatch")
    return {
        "metrics": metrics or None,
        "graders": [each.as_written() for each in kept] or None,
        "maxNewTokens": options.max_tokens or recorded.max_new_tokens,
    }


def _usable(grader: Grader, options: EvalOptions, say: Say) -> Grader | None:
    """Returns None for a remote grader with no --grader-url: run.json must not decide where rows and keys are sent."""
    if grader.endpoint is None:
        return grader
    if url := options.grader_urls.get(grader.name):
        return grader.replace(endpoint=url)
    problem = f"it calls a server ({grader.endpoint} in the run). To run it here, pass --grader-url {grader.name}=URL."
    if options.metrics:
        raise JobError(Reason.INVALID_SPEC, f"The grader {grader.name} cannot run: {problem}")
    say(f"The grader {grader.name} is skipped: {problem}")
    return None
