"""Starts the export process, which writes and verifies the result, and waits for it."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.termination import BY_SIGNAL, Termination
from lorakeet_trainer.ipc import ExportConfig, WorkerConfig
from lorakeet_trainer.runs.eval_results import EvalResults


def run_exporter(
    worker_config: WorkerConfig,
    should_stop: Callable[[], bool],
    checkpoint: Path,
    eval_results: EvalResults,
    target: Path,
    full_model: bool,
) -> None:
    failure = target.with_name("failure.json")
    failure.parent.mkdir(parents=True, exist_ok=True)
    config = ExportConfig(
        spec=worker_config.spec,
        plan=worker_config.plan,
        model=worker_config.model,
        naming=worker_config.naming,
        trained_tokens=worker_config.trained_tokens,
        images=worker_config.images,
        tokens=worker_config.tokens,
        eval_results=eval_results,
        checkpoint=checkpoint,
        full_model=full_model,
        target=target,
        failure=failure,
    )
    command = [sys.executable, "-P", "-m", "lorakeet_trainer.export"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": worker_config.plan.device}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
        assert process.stdin is not None
        process.stdin.write(config.dump())
        process.stdin.close()
        while process.poll() is None:
            if should_stop():
                process.kill()
                raise JobError(Reason.STOPPED, BY_SIGNAL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
    if failure.exists():
        termination = Termination.model_validate_json(failure.read_bytes())
        raise JobError(termination.reason, f"The export failed. {termination.message}")
    if process.returncode:
        raise JobError(Reason.CRASHED, f"The export ended with code {process.returncode}.")
