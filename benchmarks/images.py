"""Times two epochs with four questions an image, in Lorakeet and in TRL, on SmolVLM with image splitting off.

python -m benchmarks.images DATA [--images N] [--peers bf16-4 fp32-8 ...]

DATA is as in benchmarks/fashion_mnist.py. Lorakeet's time is the whole of `lorakeet run`, with its preflight and its
export. TRL's is only `trainer.train()`. A peer is a precision and a batch size, with gradient checkpointing off. Each
takes two steps, and the one with the fastest step then runs in full.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.fashion_mnist import CLASSES, MODEL, ONE_TILE, QUESTION, write_images
from benchmarks.resource_usage import measure
from lorakeet_trainer.launcher.processes import CPU_ALLOCATOR
from lorakeet_trainer.process.cpu_quota import usable_cores
from tests.support.jobs import jsonl, manifest

EPOCHS, BATCH_SIZE = 2, 16


def questions(file: str, label: int) -> list[dict]:
    facts = {
        "Is this a kind of footwear?": label in (5, 7, 9),
        "Does it have sleeves?": label in (0, 2, 4, 6),
        "Could you carry your keys in it?": label in (1, 4, 8),
    }
    answers = {QUESTION: CLASSES[label]} | {question: "Yes" if fact else "No" for question, fact in facts.items()}
    return [{"question": question, "answer": answer, "image": file} for question, answer in answers.items()]


def run_lorakeet(folder: Path, precision: str) -> dict:
    spec = {
        "model": {"uri": MODEL},
        "data": {"train": [{"uri": "rows.jsonl"}], "validationFraction": 0, "maxImagePixels": ONE_TILE},
        "training": {"epochs": EPOCHS, "globalBatchSize": BATCH_SIZE, "schedule": "constant", "warmupRatio": 0},
        "runtime": {"precision": precision},
    }
    (folder / "job.yaml").write_text(json.dumps(manifest(spec)))
    run = measure([sys.executable, "-m", "lorakeet", "run", folder / "job.yaml", "--output", folder, "-o", "json"])
    result = Path(json.loads(run.stdout)["status"]["runUri"])
    steps = [json.loads(line) for line in (result / "metrics.jsonl").read_text().splitlines()]
    found = {"seconds": run.seconds, "steps": [each["seconds"] for each in steps], "bytes": run.peak_bytes}
    return found | {"losses": [each["loss"] for each in steps], "adapter": str(result / "adapter")}


def run_trl(folder: Path, adapter: str, peer: str, max_steps: int) -> dict:
    precision, size = peer.split("-")
    config = {"per_device_train_batch_size": int(size), "gradient_accumulation_steps": BATCH_SIZE // int(size)}
    config |= {"num_train_epochs": EPOCHS, "max_steps": max_steps, "bf16": precision == "bf16"}
    settings = {"model": MODEL, "folder": str(folder), "adapter": adapter, "config": config}
    command = [sys.executable, "-m", "benchmarks.vs_trl.run_trl_images", json.dumps(settings)]
    run = measure(command, OMP_NUM_THREADS=str(usable_cores()), **CPU_ALLOCATOR)
    return json.loads(run.stdout.splitlines()[-1]) | {"bytes": run.peak_bytes}


def describe(name: str, run: dict) -> None:
    half = len(run["losses"]) // 2
    losses = " then ".join(f"{sum(part) / len(part):.2f}" for part in (run["losses"][:half], run["losses"][half:]))
    times = f"{run['seconds']:.0f} s, {sum(run['steps']):.0f} s of it in {len(run['steps'])} steps"
    print(f"{name}: {times}; mean loss {losses}; {run['bytes'] / 2**30:.1f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--peers", nargs="+", default=["bf16-1", "bf16-4", "bf16-16", "fp32-4"])
    parser.add_argument("--precision", default="bf16", help="Lorakeet's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="images-") as name:
        images = write_images(arguments.data, "train", arguments.images, folder := Path(name))
        (folder / "rows.jsonl").write_text(jsonl(row for each in images for row in questions(*each)))
        describe("Lorakeet", ours := run_lorakeet(folder, arguments.precision))
        trials = {peer: min(run_trl(folder, ours["adapter"], peer, 2)["steps"]) for peer in arguments.peers}
        print(
            "TRL's seconds a step:", ", ".join(f"{peer} {seconds:.1f}" for peer, seconds in trials.items()), flush=True
        )
        best = min(trials, key=trials.__getitem__)
        describe(f"TRL {best}", theirs := run_trl(folder, ours["adapter"], best, -1))
    print(f"Lorakeet is {theirs['seconds'] / ours['seconds']:.1f}x as fast.")


if __name__ == "__main__":
    main()
