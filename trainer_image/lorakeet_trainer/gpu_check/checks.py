"""The list of checks, in order and grouped by process. This module does not import torch."""

from typing import Literal, NamedTuple

from lorakeet.api.base import Record

STARTING = "starting a rank"
"""The name of the result that reports a failure to start the rank. No check runs after it."""


class Check(NamedTuple):
    name: str
    function: str
    """`module.function` within this package."""
    argument: str | None = None


class Result(Record):
    name: str
    outcome: Literal["passed", "failed", "skipped"]
    seconds: float = 0
    summary: str
    details: str = ""


class CheckError(Exception):
    """A check found that the trainer is wrong."""


class UnavailableError(Exception):
    """This machine cannot run the check."""


def require(condition: bool, summary: str) -> str:
    if not condition:
        raise CheckError(summary)
    return summary.strip()


GRADIENT_CASES = (
    "bf16",
    "sdpa",
    "padded",
    "soft-capping",
    "sinks and experts",
    "nf4",
    "int8",
    "ZeRO-1",
    "ZeRO-2",
    "ZeRO-3",
    "long-row plan",
    "fp16",
)

# Each list runs in its own process, so it starts with an empty GPU. The most important checks come first,
# in case time runs out.
PROCESSES = [
    [
        Check("environment", "environment.describe"),
        Check("attention kernels", "gradients.kernels"),
        *(Check(f"gradients: {case}", "gradients.against_peft", case) for case in GRADIENT_CASES),
        Check("no sync in a step", "steady_state.no_sync"),
        Check("no recompilation", "steady_state.no_recompilation"),
        Check("out of memory", "recovery.out_of_memory"),
        Check("memory plan: 0.6B", "memory.plan_against_peak", "0.6B"),
        Check("stop and resume", "recovery.stop_and_resume"),
        *(Check(f"images: {case}", "images.against_peft", case) for case in ("frozen tower", "adapted tower")),
    ],
    [
        Check("speed: transformers and PEFT", "speed.plain_loop"),
        Check("speed: TRL", "speed.trl"),
    ],
    [
        Check("speed: Lorakeet", "speed.lorakeet"),
        Check("memory plan: 8B", "memory.plan_against_peak", "8B"),
        Check("one long row", "memory.long_row"),
    ],
]
