"""Tunes SmolVLM on a few hundred Fashion-MNIST images, and scores it on test images, as they are and shuffled.

python -m benchmarks.fashion_mnist DATA [--train N] [--test N] [--keep FOLDER]

DATA is the folder of Fashion-MNIST's four .gz files (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence).
Debian's dataset-fashion-mnist has them in /usr/share/datasets/fashion-mnist.
"""

import argparse
import csv
import gzip
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.local_run import run_and_report
from lorakeet_trainer.evaluation.statistics import fraction_interval
from tests.support.jobs import manifest

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = 512 * 512  # At this size, SmolVLM does not split an image.
CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
QUESTION = f"Which is this: {', '.join(CLASSES)}?"


def write_images(data: Path, split: str, count: int, folder: Path) -> list[tuple[str, int]]:
    """Saves the first images of `split`, train or t10k. Returns each one's path in `folder`, and its class."""
    pixels, labels = (
        gzip.decompress((data / f"{split}-{name}-ubyte.gz").read_bytes()) for name in ("images-idx3", "labels-idx1")
    )
    (folder / split).mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)[:count]):
        Image.fromarray(image).save(folder / split / f"{number}.png")
    return [(f"{split}/{number}.png", label) for number, label in enumerate(labels[8 : 8 + count])]


def write_table(file: Path, rows: list[tuple[str, int]]) -> dict:
    with file.open("w", newline="") as table:
        csv.writer(table).writerows(
            [("file", "question", "answer"), *((name, QUESTION, CLASSES[n]) for name, n in rows)]
        )
    return {"uri": file.name, "columns": {"image": "file"}}


def run(arguments: argparse.Namespace, folder: Path) -> None:
    train, test = (
        write_images(arguments.data, "train", arguments.train, folder),
        write_images(arguments.data, "t10k", arguments.test, folder),
    )
    order = np.random.default_rng(0).permutation(len(test))
    shuffled = [(test[other][0], label) for other, (_, label) in zip(order, test, strict=True)]
    data = {
        "train": [write_table(folder / "train.csv", train)],
        "test": [write_table(folder / "test.csv", test), write_table(folder / "shuffled.csv", shuffled)],
        "validationFraction": 0,
        "maxImagePixels": ONE_TILE,
    }
    spec = {
        "model": {"uri": MODEL},
        "data": data,
        "training": {"epochs": 4, "globalBatchSize": 16, "learningRate": 5e-4},
        "evaluation": {"metrics": ["exactMatch"]},
        "runtime": {"precision": arguments.precision},
    }
    run_and_report(manifest(spec, "fashion"), folder)
    latest = max(folder.glob("*/fashion/*/predictions.jsonl"), key=lambda file: file.stat().st_mtime)
    predictions = [json.loads(line) for line in latest.read_text().splitlines()]
    for name, part in (("test images", predictions[: len(test)]), ("shuffled", predictions[len(test) :])):
        before, after = (np.array([each[key]["exactMatch"] for each in part]) for key in ("scoresBefore", "scores"))
        low, high = fraction_interval(after, np.ones(len(after)))
        print(f"{name}: exact match {before.mean():.3f} before, {after.mean():.3f} after ({low:.3f} to {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--train", type=int, default=500)
    parser.add_argument("--test", type=int, default=400)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--keep", type=Path, help="a folder to leave the data and the run in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="fashion-") as folder:
        run(arguments, arguments.keep or Path(folder))


if __name__ == "__main__":
    main()
