"""`lorakeet init`: writes a manifest that runs unedited and shows the most commonly changed settings."""

import json
import os
import re
from decimal import ROUND_UP, Context
from pathlib import Path

from lorakeet.api.objectives import OBJECTIVES, default_objective
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.uris import parse_uri
from lorakeet.cli.progress import ProgressDisplay
from lorakeet.local.data_format import detect_format
from lorakeet.manifest import read_manifest
from lorakeet.protocol.check_result import Classes

_ROWS_PER_CLASS, _MIN_ROWS, _MAX_FRACTION = 10, 200, 0.2
_TEXT_MODEL, _VISION_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "hf://HuggingFaceTB/SmolVLM-256M-Instruct"


def _validation_split(classes: Classes) -> tuple[float, str]:
    """Returns a validationFraction at which the scores of each class mean something, and a note for the user."""
    needed = max(_MIN_ROWS, _ROWS_PER_CLASS * classes.count)
    rows = max(needed, min(500, classes.rows // 20))  # Never fewer than the default split holds out.
    fraction = min(_MAX_FRACTION, float(Context(prec=2, rounding=ROUND_UP).divide(rows, classes.rows)))
    held_out = max(1, round(fraction * classes.rows))
    note = (
        f"The completions are {classes.count:,} class labels, so the job scores exactMatch and macroF1, "
        f"and holds out {held_out:,} of the {classes.rows:,} rows for validation."
    )
    if held_out < needed:
        note += f" That is too few for reliable scores, which need about {needed:,}. Add rows, or set data.validation."
    return fraction, note


def _text(value: str) -> str:
    """Formats `value` as a YAML scalar, quoted unless it is sure to parse back as the same string."""
    plain = re.fullmatch(r"[A-Za-z][-\w./]{5,}|[a-z0-9]+://[-\w./]+|text|label|input", value, re.ASCII)
    return value if plain else json.dumps(value, ensure_ascii=not value.isprintable())


def write_manifest(
    data: Path,
    file: Path,
    name: str | None,
    model: str | None,
    output: str | None,
    secret: str | None,
    gpus: int | None,
) -> None:
    if file.exists():
        raise JobError(Reason.INVALID_SPEC, f"{file} exists. Remove it, or name another with --file.")
    detected = detect_format(data)
    size = ""
    if detected.images:  # The default model splits a larger image into tiles, and takes up to 17 times as long.
        size = f"\n    {'# ' * bool(model)}maxImagePixels: 262144  # 512 x 512. Raise it for small print."
    model = model or (_VISION_MODEL if detected.images else _TEXT_MODEL)
    name = name or re.sub(r"[^a-z0-9]+", "-", data.name.partition(".")[0].lower())[:50].strip("-") or "tune"

    def relative_to_manifest(path: str | Path) -> str:
        return os.path.relpath(path, file.absolute().parent)

    model = relative_to_manifest(model) if not parse_uri(model).scheme and Path(model).exists() else model
    mapping = ", ".join(f"{role}: {_text(column)}" for role, column in detected.columns.items())
    hint = "A guess. `lorakeet check --show 3` shows the trained tokens."
    columns = f"\n        columns: {{{mapping}}}  # {hint}" if mapping else ""
    resources = (
        "# resources: {gpusPerNode: 1}  # 0 for the CPU." if gpus is None else f"resources: {{gpusPerNode: {gpus}}}"
    )
    output_line = (
        f"output: {{uri: {_text(output)}}}" if output else "# output: {uri: s3://adapters}  # If the class has none."
    )
    keys = f"credentialsSecret: {_text(secret)}" if secret else "# credentialsSecret: s3  # With AWS_ACCESS_KEY_ID etc."
    held_out, split, note = "  # 5% of the rows are held out for validation.", "", ""
    evaluation = (
        "# evaluation: {gates: [{metric: loss, minImprovement: 0.1}]}  # Fails the job if the loss improves too little."
    )
    if detected.classes:
        fraction, note = _validation_split(detected.classes)
        held_out, split = "", f"\n    validationFraction: {fraction:.10f}".rstrip("0") + "  # The share held out."
        evaluation = (
            "evaluation:\n    metrics: [exactMatch, macroF1]\n"
            "    # gates: [{metric: macroF1, min: 0.8}]  # Fails the job if the score is lower."
        )
    elif OBJECTIVES[detected.objective].row_type == "unpaired":
        note = (
            f"The label column seems to mark good and bad completions, so the objective is {detected.objective}. "
            f"If it means something else, use {default_objective('completion')}."
        )
    text = f"""\
# Train on a cluster with `lorakeet submit`, or locally with `lorakeet run`.
# `kubectl explain ftj.spec` describes every field.
apiVersion: lorakeet.dev/v1
kind: FineTuneJob
metadata:
  name: {_text(name)}
spec:
  model:
    uri: {_text(model)}
    # quantization: nf4  # Loads the base model in 4 bits.
  objective:
    type: {detected.objective}
  data:
    train:{held_out}
      - uri: {_text(relative_to_manifest(data))}{columns}{split}{size}
    # systemPrompt: You are a helpful assistant.
  # method: {{lora: {{rank: 16}}}}
  # training: {{epochs: 3, globalBatchSize: 16}}
  {evaluation}
  {resources}
  {output_line}
  {keys}
"""
    try:
        file.write_text(text, encoding="utf-8")
        read_manifest(file)
    except OSError as error:
        raise JobError(Reason.ACCESS_DENIED, f"{file} cannot be written: {error.strerror}.") from None
    except JobError:
        file.unlink()
        raise
    found = f" Check the guessed columns: {mapping}." if mapping else ""
    steps = f"Next: `lorakeet submit {file}`, or locally `lorakeet run {file}`."
    ProgressDisplay().print("\n".join(filter(None, [f"Wrote {file}, a job named {name}.{found}", note, steps])))
