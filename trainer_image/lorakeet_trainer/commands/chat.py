"""`lorakeet chat`: shows a result's greedy completions next to its base model's, using stock transformers and PEFT."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lorakeet.api.base import Json
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.termination import printable
from lorakeet.local.results import LocalResult, open_result
from lorakeet_trainer.commands.result_images import has_vision_tower, open_image_file, result_processor
from lorakeet_trainer.commands.result_model import (
    ModelLocation,
    load_adapter,
    load_config,
    load_model,
    load_tokenizer,
    locate,
    require_language_model,
    run_command,
    stop_ids,
)
from lorakeet_trainer.data.chat_template.content_parts import PartsTemplate, as_parts, default_template
from lorakeet_trainer.data.row_formats.json_values import parse_json
from lorakeet_trainer.data.row_formats.messages import read_tools
from lorakeet_trainer.data.types import RowError


@dataclass
class _ChatModel:
    name: str
    model: Any
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    chat: list[Json] = field(default_factory=list)
    """The chat history, which holds only this model's own assistant turns."""


def _read_tools(file: Path) -> list[Json]:
    """The file holds a list of tools, or a row or request that has one under `tools`."""
    try:
        value = parse_json(file.read_text("utf-8-sig"))
        if tools := read_tools(value.get("tools", value) if isinstance(value, dict) else value):
            return tools
        raise RowError("has no tools")
    except (RowError, UnicodeDecodeError) as error:
        problem = error if isinstance(error, RowError) else "is not UTF-8 text"
        raise JobError(Reason.INVALID_DATA, f"{file} {problem}. Give a JSON list of tools, as in a row.") from None


def _check_renders_tools(tokenizer: Any, tools: list[Json]) -> None:
    def render(tools: list[Json] | None) -> object:
        return tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tools=tools, tokenize=False)

    if not tokenizer.chat_template or render(tools) == render(None):
        raise JobError(Reason.INVALID_TEMPLATE, "This model's chat template does not render tools. Remove --tools.")


def _load_models(result: LocalResult, base: ModelLocation, tuned: ModelLocation, *, images: bool) -> list[_ChatModel]:
    if not result.adapter_config:
        return [_ChatModel(name, load_model(each, images=images)) for name, each in (("base", base), ("tuned", tuned))]
    model = load_adapter(result, base, images=images)
    return [_ChatModel("base", model, model.disable_adapter), _ChatModel("tuned", model)]


def _for_processor(chat: list[Json], processor: Any) -> list[Json]:
    """Returns a copy, with text as a string or as parts, as in training."""
    template = PartsTemplate(default_template(processor) or "", processor.tokenizer.special_tokens_map)
    return [
        each | {"content": as_parts(each["content"])}
        if isinstance(each["content"], str) and not template.takes_strings
        else deepcopy(each)
        for each in chat
    ]


def _generate(
    chat_model: _ChatModel, tokenizer: Any, processor: Any, tools: list[Json] | None, max_tokens: int, stops: list[int]
) -> str:
    from transformers import TextStreamer

    class Printer(TextStreamer):  # type: ignore[misc]
        def put(self, value: Any) -> None:
            if value.dim() > 1 or int(value[0]) not in stops:  # The prompt is [1, tokens], and a new token is [1].
                super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            print(printable(text).replace("\n", "\n       "), end="\n" * stream_end, flush=True)

    if processor:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(_for_processor(chat_model.chat, processor), tools=tools, **options)
    elif tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            chat_model.chat, tools=tools, add_generation_prompt=True, return_tensors="pt"
        )
    else:  # Without a chat template, as after pre-training, the model continues the text.
        inputs = tokenizer(chat_model.chat[-1]["content"], return_tensors="pt")
    print(f"{chat_model.name + ':':7}", end="", flush=True)
    decoding = {"skip_special_tokens": not tools}  # Some templates mark a tool call with special tokens.
    with chat_model.context():
        output = chat_model.model.generate(
            **inputs.to(chat_model.model.device),
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            streamer=Printer(tokenizer, skip_prompt=True, **decoding),
            **({"eos_token_id": stops} if stops else {}),
        )
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    return str(tokenizer.decode([each for each in ids if each not in stops], **decoding))


def _input_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Each line starts a new chat. Begin it with + to continue the last chat. Ctrl-D quits.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("\nyou:   " if sys.stdin.isatty() else "")


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--message", action="append")
    parser.add_argument("--image", type=Path, action="append", default=[])
    parser.add_argument("--base")
    parser.add_argument("--system")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--tools", type=Path)
    parser.add_argument("--trust-remote-code", action="store_true", default=None)
    arguments = parser.parse_args(words)
    result, tools = open_result(arguments.folder), _read_tools(arguments.tools) if arguments.tools else None
    require_language_model(result, "chat")
    images = [open_image_file(path) for path in arguments.image]
    base = locate(result, *result.base(arguments.base), trust=arguments.trust_remote_code)
    tuned = base if result.adapter_config else ModelLocation(str(result.folder), None, base.trust_remote_code)
    config = load_config(tuned)
    tokenizer = load_tokenizer(result, base, config)
    if tools:
        _check_renders_tools(tokenizer, tools)
    if images and not has_vision_tower(config):
        raise JobError(Reason.INVALID_MODEL, f"{tuned.name} takes only text. Remove --image.")
    processor = result_processor(result, base) if images or "images" in result.record else None
    models, stops = (
        _load_models(result, base, tuned, images=bool(processor)),
        stop_ids(result, tuned, config, tokenizer),
    )
    system = result.system_prompt if arguments.system is None else arguments.system
    for line in filter(str.strip, arguments.message or _input_lines()):
        continues = line.startswith("+") and bool(models[0].chat)
        if arguments.message or not sys.stdin.isatty():
            print(f"you:   {printable(line)}")
        for chat_model in models:
            chat_model.chat = chat_model.chat if continues else [{"role": "system", "content": system}] * bool(system)
            text, parts = line[continues:].strip(), [{"type": "image", "image": each} for each in images]
            content = [*parts, {"type": "text", "text": text}] if parts and not continues else text
            chat_model.chat.append({"role": "user", "content": content})
            completion = _generate(chat_model, tokenizer, processor, tools, arguments.max_tokens, stops)
            chat_model.chat.append({"role": "assistant", "content": completion})


if __name__ == "__main__":
    run_command(main)
