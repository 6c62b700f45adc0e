"""Starts the process that makes a whole model, and waits for it."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lorakeet.api.ending import BY_SIGNAL, Ending
from lorakeet.api.reasons import JobError, Reason
from lorakeet_trainer.messages import Assignment, Merge


def make_whole_model(assignment: Assignment, checkpoint: Path, target: Path, *, stopped: Callable[[], bool]) -> None:
    failure = target.with_name("failure.json")
    failure.parent.mkdir(parents=True, exist_ok=True)
    request = Merge(
        spec=assignment.spec,
        plan=assignment.plan,
        model=assignment.model,
        naming=assignment.naming,
        checkpoint=checkpoint,
        target=target,
        failure=failure,
    )
    command = [sys.executable, "-P", "-m", "lorakeet_trainer.merging"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": assignment.plan.device}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        assert process.stdin is not None
        process.stdin.write(request.dump())
        process.stdin.close()
        while process.poll() is None:
            if stopped():
                process.kill()
                raise JobError(Reason.STOPPED, BY_SIGNAL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    if failure.exists():
        ending = Ending.model_validate_json(failure.read_bytes())
        raise JobError(ending.reason, f"Making the whole model failed. {ending.message}")
    if process.returncode:
        raise JobError(Reason.CRASHED, f"Making the whole model ended with code {process.returncode}.")
