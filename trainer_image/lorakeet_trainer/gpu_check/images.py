"""Trains and generates on rows with images, and compares with transformers and PEFT, which get the pixels."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from lorakeet.api.base import Json
from lorakeet_trainer.data.dataset import TokenDataset, TokenSequence
from lorakeet_trainer.data.eval_prompts import split_prompt
from lorakeet_trainer.data.image_tokens import Ids, distinct_images, is_image
from lorakeet_trainer.data.images.decode import open_image
from lorakeet_trainer.evaluation.generation import generate
from lorakeet_trainer.gpu_check.checks import require
from lorakeet_trainer.gpu_check.gradients import compare_step, plain_model, random_weights, sgd
from lorakeet_trainer.gpu_check.setups import RANK, VOCABULARY, Machine, Trainer, random_rows, tiny_config, tokenizer
from lorakeet_trainer.models.vision.inputs import ImageInputs
from lorakeet_trainer.models.vision.processor import TOKEN_TYPES, pixel_inputs
from lorakeet_trainer.training.image_features import cache_features

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
# Qwen3-VL has multi-axis positions and adds features to later layers. Gemma 3 attends both ways within an image.
_FAMILIES: dict[str, Any] = {
    "qwen3_vl": {
        "text": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}},
        "tower": _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": [0]},
        "tokens": {f"{name}_token": f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end")},
        "placeholder": "<vision_start_token><image_token><vision_end_token>",
        "processor": {"processor_class": "Qwen3VLProcessor"},
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64},
    },
    "gemma3": {
        "text": {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]},
        "tower": _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64},
        "tokens": {f"{name}_token": f"{name}_token_index" for name in ("image", "boi", "eoi")},
        "placeholder": "<boi_token>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 64},
        "config": {"mm_tokens_per_image": 64},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
    },
}
_TEMPLATE = (
    "{% for m in messages %}{{ '2 ' if m.role == 'user' else '3 ' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}3 {% endif %}"
)
_NEW_TOKENS = 4


def against_peft(machine: Machine, case: str) -> str:
    trained = case == "adapted tower"
    spec = {
        "model": {"uri": str(_tiny_model(machine.folder, "gemma3" if trained else "qwen3_vl"))},
        "data": {"train": [{"uri": str(_write_rows(machine.folder))}], "validationFraction": 0},
        "method": {"lora": {"rank": RANK}, "trainVisionTower": trained},
        "training": {"maxGradNorm": 0},
        "runtime": {"precision": machine.precision, "microBatchTokens": 250},
    }
    worker_config = machine.downloaded(machine.after_preflight(spec, gpus=int(machine.on_gpu)))
    trainer, tokens = machine.trainer(worker_config, sgd), TokenDataset.open(worker_config.tokens)
    images, rows = trainer.state.model.images, tokens.sequences(tokens.train)
    assert images
    launcher: Any = SimpleNamespace(send=lambda _: None, heartbeat=lambda: None)
    cache_features(images, worker_config, tokens, machine.group, launcher)
    plain = plain_model(worker_config, random_weights(trainer), machine.device)
    logits_of = partial(_plain_logits, plain, images)
    shortfall = _greedy_shortfall(trainer, rows, logits_of)
    summary = compare_step(trainer, rows, plain, logits_of)
    require(trainer.state.plan.attention != "padded", " ".join(trainer.state.warnings))
    return require(shortfall < 0.1, f"{summary}; greedy logits off by {shortfall:.0e}")


def _tiny_model(parent: Path, family: str) -> Path:
    settings, folder = _FAMILIES[family], parent / family
    words = tokenizer(extra_special_tokens={name: f"<{name}>" for name in settings["tokens"]})
    words.chat_template = _TEMPLATE.replace("IMAGE", settings["placeholder"])
    words.save_pretrained(folder)
    ids = {field: words.convert_tokens_to_ids(f"<{name}>") for name, field in settings["tokens"].items()}
    text = tiny_config(f"{family}_text", vocab_size=VOCABULARY + 8, **settings["text"]).to_dict()
    others = ids | settings.get("config", {})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(family, text_config=text, vision_config=settings["tower"], **others)
    )
    for name, parameter in model.named_parameters():
        if "projection_weight" in name or ("merger.linear" in name and parameter.dim() == 2):
            torch.nn.init.normal_(parameter, std=0.1)  # The default is small or zero, which would hide the image.
    model.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings["images"]))
    return folder


def _write_rows(folder: Path) -> Path:
    """Two rows share an image, one differs from the first only in its image, one has two, and one has none."""
    rng, rows = np.random.default_rng(0), list[Json]()
    for name, size in {"a.png": (64, 64), "b.png": (64, 64), "c.png": (96, 32)}.items():
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize(size).save(folder / name)
    texts = [" ".join(map(str, row.ids)) for row in random_rows([20] * 4)]
    for text, names in zip([*texts, texts[0]], ["a", "a", "cb", "", "b"], strict=True):
        turns = [{"role": "user", "content": "<image>" * len(names) + text}, {"role": "assistant", "content": text}]
        rows.append({"messages": turns, "images": [f"{name}.png" for name in names]})
    (file := folder / "images.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _plain_logits(model: Any, images: ImageInputs, ids: Ids) -> torch.Tensor:
    tower, marks = images.tower, torch.from_numpy(is_image(ids))[None]
    inputs = {"input_ids": torch.where(marks, images.token_id, torch.tensor(ids.tolist()))}
    if pixels := [pixel_inputs(tower.processor, open_image(tower.archive.read(n))) for n in distinct_images(ids)]:
        inputs |= {name: torch.cat([each[name] for each in pixels]) for name in pixels[0]}
        inputs[TOKEN_TYPES[model.config.model_type == "gemma3"]] = marks.long()
    logits: torch.Tensor = model(**{name: value.to(tower.device) for name, value in inputs.items()}).logits
    return logits[0]


@torch.no_grad()
def _greedy_shortfall(trainer: Trainer, rows: list[TokenSequence], logits_of: Any) -> float:
    """Returns how far a generated token's logit falls below the best. Rounding can change which token is the best."""
    prompts = [*map(split_prompt, rows)]
    completions = generate(trainer.state.model.eval(), prompts, [_NEW_TOKENS] * len(rows), [0], 999, trainer.group)
    trainer.state.model.train()
    shortfalls = []
    for each, completion in zip(prompts, completions, strict=True):
        logits = logits_of(TokenSequence.from_completion(each.prompt, completion).ids[:-1])[-len(completion) :]
        shortfalls.append(logits.amax(dim=1) - logits[range(len(completion)), completion])
    return float(torch.cat(shortfalls).max())
