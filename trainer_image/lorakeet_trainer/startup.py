"""What each of our processes does first. Log lines go to stderr, and stdout is left to whoever started us."""

import gc
import logging
import os
import sys

from lorakeet_trainer.secrecy import ScrubbingFormatter


def start_process(prefix: str = "") -> None:
    # DeepSpeed and compiled libraries print to stdout, which would spoil `-o json`.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    handler = logging.StreamHandler()
    handler.setFormatter(ScrubbingFormatter(f"%(asctime)s {prefix}%(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("lorakeet_trainer").setLevel(logging.INFO)
    keep_libraries_quiet()


def keep_libraries_quiet() -> None:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It warns of optional CPU kernels as it is imported.
    for quiet in (
        "HF_HUB_DISABLE_PROGRESS_BARS",
        "HF_HUB_DISABLE_TELEMETRY",
        "TRANSFORMERS_NO_ADVISORY_WARNINGS",
    ):
        os.environ.setdefault(quiet, "1")
    # With this package at hand, transformers and bitsandbytes fetch code from the Hub and run it.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    # The libraries' imports make a million objects, and the default would sweep them again and again.
    gc.set_threshold(50_000)


def skip_bitsandbytes() -> None:
    """PEFT imports it if it is installed, which takes over a second."""
    sys.modules.setdefault("bitsandbytes", None)  # type: ignore[arg-type]
