"""A job from preflight to its checked export, in this process, on one real DeepSpeed rank."""

from types import SimpleNamespace

from lorakeet_trainer.exporting import make_and_prove
from lorakeet_trainer.messages import Measured, Merge, Saved, Started
from lorakeet_trainer.pod.staging import stage
from lorakeet_trainer.runs.folder import open_run_folder
from lorakeet_trainer.runs.measurements import Measurements
from lorakeet_trainer.training.loop import Loop


def train_and_prove(order, folder, group):
    """`order` has been through preflight. Returns what the rank said as it started, and the export's request."""
    assignment = stage(
        order, open_run_folder(order, order.run_id), folder / "staged", print, first_node=True
    ).assignment
    events = []
    loop = Loop(assignment, group, SimpleNamespace(tell=events.append, beat=lambda: None))
    loop.begin()
    loop.measure(0)
    for step in range(1, order.plan.total_steps + 1):
        loop.step(step)
    loop.judge(order.plan.total_steps)
    started, (before, after), saved = (
        [e for e in events if isinstance(e, kind)] for kind in (Started, Measured, Saved)
    )
    job = Merge(
        **{name: getattr(assignment, name) for name in ("spec", "plan", "model", "naming", "trained_tokens")},
        measurements=Measurements(before=before.measurement, after=after.measurement),
        checkpoint=saved[0].folder,
        target=folder / "whole",
        failure=folder / "failure",
    )
    make_and_prove(job)
    return started[0], job
