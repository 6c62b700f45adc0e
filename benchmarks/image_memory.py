"""Measures the peak memory of preflight and of training, on some images and on ten times as many.

python -m benchmarks.image_memory [--images N]

The model is a tiny random Qwen3-VL, so that the images are most of what there is to hold. Each is 256 x 256 noise:
197 kB as a PNG file, 1.5 MB as the tower's input. Both runs train for one epoch.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.resource_usage import measure
from tests.support.jobs import jsonl, make_order
from tests.support.pods import checked, run_folder
from tests.support.vision import chat, save_tiny_vlm


def run(base: Path, count: int, folder: Path) -> list[float]:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(rng.integers(0, 256, (256, 256, 3), np.uint8)).save(folder / f"{number}.png", compress_level=0)
    (folder / "rows.jsonl").write_text(
        jsonl(chat("<image>Which?", str(n % 7), images=[f"{n}.png"]) for n in range(count))
    )
    spec = {
        "model": {"uri": str(base)},
        "data": {"train": [{"uri": f"{folder}/rows.jsonl"}]},
        "training": {"epochs": 1},
        "output": {"uri": f"{folder}/out"},
        "resources": {"gpusPerNode": 0},
    }
    order, peaks = make_order(spec), []
    for command in ("preflight", "train"):
        (folder / "order.json").write_bytes(order.dump())
        process = [sys.executable, "-m", "lorakeet_trainer", command, folder / "order.json", f"--scratch={folder}"]
        peaks.append(measure(process).peak_bytes / 2**20)
        order = checked(order, folder)[0]
    assert (run_folder(order) / "adapter").exists()
    size = sum(file.stat().st_size for file in folder.glob("*.png")) / 2**20
    print(f"{count:,} images, {size:,.0f} MiB of files: preflight {peaks[0]:,.0f} MiB, training {peaks[1]:,.0f} MiB")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=500)
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory(prefix="image-memory-") as name:
        size = {"shortest_edge": 1024, "longest_edge": 256 * 256}
        base = save_tiny_vlm(Path(name, "base"), "qwen3_vl", tower={"patch_size": 16}, patch_size=16, size=size)
        few, many = (run(base, each, Path(name, str(each))) for each in (count, 10 * count))
    print(f"Ten times the images: preflight {many[0] / few[0]:.2f}x, training {many[1] / few[1]:.2f}x the memory")


if __name__ == "__main__":
    main()
