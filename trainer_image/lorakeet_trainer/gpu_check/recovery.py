"""Checks that a stop or an out-of-memory error loses no step and does not change the result."""

import gc
import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from lorakeet.api.reasons import Reason
from lorakeet.api.termination import Termination
from lorakeet.local.trainer_process import run_trainer
from lorakeet.protocol.failure_analysis import after_out_of_memory, is_host_out_of_memory
from lorakeet.protocol.pod_status import PodStatus
from lorakeet.protocol.trainer_config import TrainerConfig
from lorakeet_trainer.gpu_check.checks import require
from lorakeet_trainer.gpu_check.setups import Machine, random_rows
from lorakeet_trainer.ipc import Stepped
from lorakeet_trainer.models.profiling.live_bytes import ALL, LiveBytes
from lorakeet_trainer.process.errors import classify_infra_error
from lorakeet_trainer.runs.directory import METRICS, open_run_folder
from lorakeet_trainer.training.loop import TrainingLoop

_STEPS, _STOP_AFTER = 60, 3


@contextmanager
def _memory_limit(machine: Machine, limit: int) -> Iterator[None]:
    """Limits new allocations to `limit` bytes: through the CUDA allocator on a GPU, and by simulation on a CPU."""

    class Limited(LiveBytes):
        def __torch_dispatch__(self, *arguments: Any, **options: Any) -> Any:
            if self.now[ALL] > limit:
                raise torch.OutOfMemoryError("out of memory")
            return super().__torch_dispatch__(*arguments, **options)

    if not machine.on_gpu:
        with Limited():
            yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(machine.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + limit) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def out_of_memory(machine: Machine) -> str:
    """With 40% of the memory that a step needs, the smaller plans tried after each error must give the same loss."""
    length = 1024 if machine.on_gpu else 48
    rows = random_rows([length] * (256 if machine.on_gpu else 16))
    worker_config = machine.worker_config(machine.tiny_model(), rows, micro_batch_tokens=len(rows) * length)
    with machine.peak_bytes() as peak:
        expected = machine.trainer(worker_config).step(rows).loss
    plan, errors = worker_config.plan, 0
    while True:
        trainer = machine.trainer(worker_config.replace(plan=plan))
        try:
            with _memory_limit(machine, int(0.4 * peak[0])):
                loss = trainer.step(rows).loss
            break
        except Exception as error:
            termination = classify_infra_error(error)
            if not termination or termination.reason is not Reason.OUT_OF_MEMORY:
                raise
            if is_host_out_of_memory(termination, plan):
                raise
        smaller, advice = after_out_of_memory(plan, length, worker_config.spec.runtime)
        require(smaller is not None, advice)
        plan, errors = smaller or plan, errors + 1
    loss_error = abs(loss / expected - 1)
    summary = f"{errors} errors, then {plan.micro_batch_tokens:,} tokens per micro-batch; loss off by {loss_error:.0e}"
    return require(errors > 0 and loss_error < 2e-3, summary)


def stop_and_resume(machine: Machine) -> str:
    """Stops and resumes a pod's real processes, on two GPUs if possible, and compares with an uninterrupted run."""
    config = _config_after_preflight(machine, gpus=min(2, torch.cuda.device_count()) if machine.on_gpu else 0)
    assert config.run_id
    assert config.plan
    folder, worker_config = open_run_folder(config, config.run_id), machine.downloaded(config)
    events: list[Any] = []
    launcher: Any = SimpleNamespace(send=events.append, heartbeat=lambda: None)
    loop = TrainingLoop(worker_config.replace(plan=config.plan.replace(ranks=1, zero_stage=0)), machine.group, launcher)
    for step in range(1, _STEPS + 1):
        loop.step(step)
    expected = [each.loss for each in events if isinstance(each, Stepped)]

    termination, stopped, log = _attempt(machine, config, stop=True)
    saved = stopped.checkpoints[-1].step if stopped.checkpoints else 0
    reached = stopped.progress.step if stopped.progress else 0
    require(bool(termination and termination.reason is Reason.STOPPED), f"The stop ended in {termination}. {log}")
    require(_STOP_AFTER <= saved == reached < _STEPS, f"The stop came after step {reached}, and saved step {saved}.")
    termination, finished, log = _attempt(machine, config, stop=False)
    require(bool(finished.result), f"The second attempt ended in {termination}. {log}")

    losses = [json.loads(line)["loss"] for line in (folder.read(METRICS) or b"").splitlines()]
    require(len(losses) == _STEPS, f"{METRICS} has {len(losses)} of {_STEPS} steps.")
    error = max(abs(actual / reference - 1) for actual, reference in zip(losses, expected, strict=True))
    summary = f"{config.plan.ranks} rank(s) saved step {saved} of {_STEPS}; losses off the baseline's by {error:.0e}"
    return require(error < (5e-3 if machine.on_gpu else 1e-4), summary)


def _config_after_preflight(machine: Machine, gpus: int) -> TrainerConfig:
    texts = [" ".join(map(str, row.ids)) for row in random_rows([200 if gpus else 40] * 16, shared=5)]
    (data := machine.folder / "rows.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    spec = {
        "model": {"uri": str(machine.tiny_model())},
        "data": {"train": [{"uri": str(data)}], "validationFraction": 0},
        "objective": {"type": "pretrain"},
        "training": {"maxSteps": _STEPS, "globalBatchSize": 8, "learningRate": 1e-3},
        "runtime": {"microBatchTokens": 1},
    }
    return machine.after_preflight(spec, gpus)


def _attempt(machine: Machine, config: TrainerConfig, *, stop: bool) -> tuple[Termination | None, PodStatus, str]:
    statuses, lines = [PodStatus()], list[str]()

    def on_status(pod_status: PodStatus) -> None:
        nonlocal stop
        statuses.append(pod_status)
        if stop and pod_status.progress and pod_status.progress.step >= _STOP_AFTER:
            stop = False
            signal.raise_signal(signal.SIGTERM)  # run_trainer forwards it, as it does a user's Ctrl-C.

    (file := machine.folder / "order.json").write_bytes(config.dump())
    ranks = config.spec.resources.ranks_per_node
    arguments = ["train", str(file), f"--scratch={machine.folder}", f"--nproc-per-node={ranks}"]
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        termination = run_trainer(arguments, on_status, lines.append)
    return termination, statuses[-1], "\n".join(lines[-15:])
