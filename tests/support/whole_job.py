"""A job from preflight to its last checkpoint, on real DeepSpeed ranks. As a module, it takes several jobs in turn."""

from types import SimpleNamespace

import torch

from lorakeet_trainer.ipc import Evaluated, ExportConfig, Saved, Started
from lorakeet_trainer.launcher.download_inputs import download_inputs
from lorakeet_trainer.runs.directory import open_run_folder
from lorakeet_trainer.runs.eval_results import EvalResults
from lorakeet_trainer.training.loop import TrainingLoop
from tests.support.gradient_rank import serve
from tests.support.ranks import start_ranks


def staged(order, folder):
    """The trainer config must have passed preflight."""
    return download_inputs(order, open_run_folder(order, order.run_id), folder / "staged", print, first_node=True)


def train(assignment, group):
    """Returns what the first rank reported at start-up, and the export request."""
    events, last = [], assignment.plan.total_steps
    loop = TrainingLoop(assignment, group, SimpleNamespace(send=events.append, heartbeat=lambda: None))
    loop.begin()
    loop.evaluate(0)
    for step in range(1, last + 1):
        loop.step(step)
    loop.evaluate_and_save(last)
    if group.rank:
        return None
    started, (before, after), saved = (
        [e for e in events if isinstance(e, kind)] for kind in (Started, Evaluated, Saved)
    )
    return started[0], ExportConfig(
        **{
            name: getattr(assignment, name)
            for name in ("spec", "plan", "model", "naming", "trained_tokens", "images", "tokens")
        },
        eval_results=EvalResults(before=before.result, after=after.result),
        checkpoint=saved[0].folder,
        full_model=assignment.spec.output.merge or assignment.spec.method.type != "lora",
        target=assignment.staging.with_name("whole"),
        failure=assignment.staging.with_name("failure"),
    )


def train_all(assignments, ranks=1):
    """What `train` gives for each, by name, from one start of the ranks."""
    files = {name: each.staging.with_name("assignment.json") for name, each in assignments.items()}
    for name, path in files.items():
        path.write_bytes(assignments[name].dump())
    start_ranks("tests.support.whole_job", files.values(), ranks)
    return {name: torch.load(path.with_suffix(".pt"), weights_only=False) for name, path in files.items()}


if __name__ == "__main__":
    serve(train)
