"""Asks the trainer's readers, in a subprocess, how a data file can be read."""

import json
import os
import subprocess
import sys
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Source
from lorakeet.api.uris import IMAGE_SUFFIXES
from lorakeet.protocol.check_result import DetectedFormat, PathsRequest


def detect_format(data: Path, candidates: list[DetectedFormat] | None = None) -> DetectedFormat:
    """Returns the first of `candidates` that fits the file. With none, guesses its format and counts its classes."""
    command = [sys.executable, "-P", "-m", "lorakeet_trainer.commands.detect_format", str(data.absolute())]
    command += [each.model_dump_json() for each in candidates or []]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if process.returncode:
        raise JobError(Reason.INVALID_DATA if process.returncode == 2 else Reason.CRASHED, process.stderr.strip())
    return DetectedFormat.model_validate_json(process.stdout)


def named_images(spec: Spec, source: Source, files: list[Path]) -> list[Path]:
    """Returns the image files that the rows of `files` name. Reading rows is slow, so text files are searched first."""
    if not (source.columns.image or any(map(_may_name_images, files))):
        return []
    request = PathsRequest(spec=spec, source=source, files=[str(file.absolute()) for file in files])
    command = [sys.executable, "-P", "-m", "lorakeet_trainer.commands.image_paths"]
    process = subprocess.run(command, input=request.dump(), capture_output=True, check=False)
    if process.returncode and b"ModuleNotFoundError" not in process.stderr:
        raise JobError(Reason.CRASHED, process.stderr.decode(errors="replace").strip())
    paths = [Path(os.path.normpath(each)) for each in json.loads(process.stdout or "[]")]
    # A row must not make us upload just any file. Preflight names the row of one that is left out.
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path)]  # noqa: PTH113


def _may_name_images(file: Path) -> bool:
    if file.suffix.lower() in (".parquet", ".xlsx", ".gz"):
        return True
    with file.open("rb") as content:
        return any(b"image" in chunk.lower() for chunk in iter(lambda: content.read(1 << 24), b""))
