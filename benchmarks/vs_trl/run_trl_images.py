"""Runs TRL's SFTTrainer on the rows of benchmarks/images.py, with the LoRA and the processor of Lorakeet's export."""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset, Image
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import SFTConfig, SFTTrainer


def main() -> None:
    settings = json.loads(sys.argv[1])
    folder, times, losses = Path(settings["folder"]), [], []
    rows = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
            "image": str(folder / row["image"]),
        }
        for row in map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    ]
    on_gpu, dtype = torch.cuda.is_available(), torch.bfloat16 if settings["config"]["bf16"] else torch.float32
    ours = LoraConfig.from_pretrained(settings["adapter"])

    class Timer(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                times.append(time.perf_counter())
                losses.append(logs["loss"])

    config = SFTConfig(
        tempfile.gettempdir(),
        use_cpu=not on_gpu,
        max_length=None,
        gradient_checkpointing=False,
        dataloader_num_workers=4 * on_gpu,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings["config"],
    )
    trainer = SFTTrainer(
        AutoModelForImageTextToText.from_pretrained(settings["model"], dtype=dtype),
        args=config,
        train_dataset=Dataset.from_list(rows).cast_column("image", Image()),
        processing_class=AutoProcessor.from_pretrained(settings["adapter"]),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM", r=ours.r, lora_alpha=ours.lora_alpha, target_modules=ours.target_modules
        ),
        callbacks=[Timer()],
    )
    times.append(time.perf_counter())
    trainer.train()
    print(json.dumps({"seconds": times[-1] - times[0], "steps": [b - a for a, b in pairwise(times)], "losses": losses}))


if __name__ == "__main__":
    main()
