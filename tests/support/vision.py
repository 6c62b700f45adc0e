"""Tiny random vision-language models with their real processors, rows for them, and a reference that uses only
transformers and PEFT."""

import base64
import io
import json
from unittest.mock import patch

import numpy as np
import torch
import transformers
from peft import PeftModel
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast

from tests.support.jobs import jsonl, local_spec, merged
from tests.support.models import VOCABULARY, tiny_config, tiny_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"initializer_range": 0.3}
_MROPE = {"rope_type": "default", "rope_theta": 10.0, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16, "initializer_range": 0.3}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "ids": {f"{name}_id": name for name in _QWEN_TOKENS},
    "printed": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    | {"size": {"shortest_edge": 64, "longest_edge": 4096}},
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_TILES = {f"tile_{r}{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3)}
FAMILIES = {
    "idefics3": {
        "text": ("llama", {"tie_word_embeddings": False}),
        "tower": _TOWER | {"image_size": 16, "patch_size": 4},
        "config": {"scale_factor": 2},
        "tokens": {"image_token": "<image>", "fake_token": "<fake_token_around_image>", "all_token": "<global-img>"}
        | {"end_token": "<end_of_utterance>"}
        | _TILES,
        "ids": {"image_token_id": "image_token"},
        "printed": "<image>",
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "images": {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    },
    "qwen3_5": _QWEN | {"text": ("qwen3_5_text", {"rope_parameters": _MROPE}), "tower": _QWEN_TOWER},
    "qwen3_vl": _QWEN
    | {"text": ("qwen3", {"rope_parameters": _MROPE}), "tower": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "gemma3": {
        "text": ("gemma3_text", {}),
        "tower": _TOWER | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 9},
        "tokens": _GEMMA_TOKENS,
        "ids": {"image_token_index": "image_token", "boi_token_index": "boi_token", "eoi_token_index": "eoi_token"},
        "printed": "<start_of_image>",
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
    },
    "gemma4": {
        "text": (
            "gemma4_text",
            {"global_head_dim": 16, "use_bidirectional_attention": "vision", "pad_token_id": 1, "sliding_window": 40}
            | {"vocab_size_per_layer_input": VOCABULARY + 32, "hidden_size_per_layer_input": 8},
        ),
        "tower": _TOWER | {"patch_size": 2, "head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 256},
        "tokens": _GEMMA_TOKENS | {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")},
        "ids": {"image_token_id": "image_token", "boi_token_id": "boi_token", "eoi_token_id": "eoi_token"},
        "printed": "<image_soft_token>",
        "processor": {"processor_class": "Gemma4Processor"},
        "images": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
    },
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_vlm(folder, family, template=TEMPLATE, tower=None, adds_bos=False, **image_settings):
    settings = FAMILIES[family]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer(adds_bos=adds_bos).backend_tokenizer,
        bos_token="<s>",
        eos_token="<|im_end|>",
        pad_token="</s>",
        extra_special_tokens=settings["tokens"],
        chat_template=template.replace("IMAGE", settings["printed"]),
    )
    ids = {key: tokenizer.convert_tokens_to_ids(settings["tokens"][name]) for key, name in settings["ids"].items()}
    text = tiny_config(settings["text"][0], vocab_size=VOCABULARY + 32, **settings["text"][1]).to_dict()
    text.pop("model_type") if family == "qwen3_vl" else None
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=settings["tower"] | (tower or {}), **ids, **settings.get("config", {})
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if any(part in name for part in ("projection_weight", "connector", "merger", "embed_vision")):
            torch.nn.init.normal_(parameter, std=0.3)  # Gemma's starts at zero, which would hide the image.
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings["processor"]))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings["images"] | image_settings))
    return folder


def picture(seed, size=(24, 24)):
    """Coloured blocks, which differ from seed to seed at any resolution."""
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(as_bytes(image)).decode()


SIZES = {"a.png": (24, 24), "b.png": (24, 24), "wide.png": (40, 16), "tall.png": (16, 32)}


def write_pictures(folder):
    for seed, (name, size) in enumerate(SIZES.items()):
        picture(seed, size).save(folder / name)


def chat(*turns, images=()):
    """Turns alternate between the user and the assistant. <image> marks an image's place."""
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return {"messages": messages, "images": list(images)}


ROWS = [
    chat("<image>What is on?", "The fan", images=["a.png"]),
    chat("<image>What is off?", "The light in the hall", images=["a.png"]),
    chat("<image>What is on?", "The heater", images=["b.png"]),  # The first row's tokens, with another image.
    chat("Turn on the fan in the kitchen, please", "Done"),
    chat(
        "Is <image> like\n<image>?",
        "No",
        "And <image>?",
        "It is the first",
        images=["wide.png", "tall.png", "wide.png"],
    ),
    chat("<image><image>Which?", "Both", images=["b.png", "b.png"]),
    chat("Open the door", "It is open"),
]


def image_spec(folder, base, rows=ROWS, **changes):
    folder.mkdir(exist_ok=True)
    write_pictures(folder)
    (folder / "rows.jsonl").write_text(jsonl(rows))
    data = {"train": [{"uri": f"{folder}/rows.jsonl"}], "validation": None, "validationFraction": 0}
    return merged(local_spec(folder, base, data=data), changes)


def stock_processor(folder):
    with patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):  # There is no torchvision.
        return AutoProcessor.from_pretrained(folder, video_processor=False, feature_extractor=False)


def stock_model(base, adapter=None, **options):
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    return (PeftModel.from_pretrained(model, adapter, **options) if adapter else model).eval()


def stock_inputs(processor, folder, row, *, prompt=False):
    images, messages = iter(row["images"]), []
    for message in row["messages"]:
        first, *others = message["content"].split("<image>")
        parts = [{"type": "text", "text": first}]
        for text in others:
            parts += [{"type": "image", "image": Image.open(folder / next(images))}, {"type": "text", "text": text}]
        messages.append(message | {"content": parts})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
    return processor.apply_chat_template(messages, **options)


def stock_logprobs(model, processor, folder, row):
    """The log-probabilities of the assistant's tokens, with the row alone in its batch."""
    inputs = stock_inputs(processor, folder, row)
    ids, labelled = inputs["input_ids"][0], []
    for turn in range(1, len(row["messages"]), 2):
        before = stock_inputs(processor, folder, row | {"messages": row["messages"][:turn]}, prompt=True)
        start = before["input_ids"].shape[1]
        labelled += range(start, ids.tolist().index(processor.tokenizer.eos_token_id, start) + 1)
    logprobs = model(**inputs).logits[0].log_softmax(dim=-1)
    return logprobs[torch.tensor(labelled) - 1, ids[labelled]]


@torch.no_grad()
def stock_completion(model, processor, folder, row, tokens):
    inputs = stock_inputs(processor, folder, row | {"messages": row["messages"][:1]}, prompt=True)
    output = model.generate(
        **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=processor.tokenizer.eos_token_id
    )
    return output[0, inputs["input_ids"].shape[1] :].tolist()
