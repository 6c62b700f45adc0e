"""`lorakeet predict`: prints each row of a data file with a result's greedy answer, as JSON lines."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from tokenizers import Tokenizer

from lorakeet.api.base import Json
from lorakeet.api.reasons import JobError, Reason
from lorakeet.api.spec import Spec
from lorakeet.local.results import LocalResult, open_result
from lorakeet_trainer.commands.prompt_rows import PromptRow, prompt_spec, read_prompt_rows
from lorakeet_trainer.commands.result_images import has_vision_tower, images_of_file, result_processor
from lorakeet_trainer.commands.result_model import (
    ModelLocation,
    load_adapter,
    load_config,
    load_model,
    load_tokenizer,
    locate,
    require_language_model,
    run_command,
    say,
    stop_ids,
)
from lorakeet_trainer.data.dataset import TokenSequence
from lorakeet_trainer.data.eval_prompts import EvalPrompt, decode_completion
from lorakeet_trainer.data.image_tokens import is_image
from lorakeet_trainer.data.images.archive import ImageArchive, ImageWriter
from lorakeet_trainer.data.images.sources import CollectedImages
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.planning.memory import MAX_MICRO_BATCH_TOKENS

if TYPE_CHECKING:
    from lorakeet_trainer.models.logprob_model import LogProbModel

_CHUNK_ROWS = 512  # Answers are printed a chunk at a time, so an interrupted command keeps most of its work.
_LOG_SECONDS = 5
_EXIT_BROKEN_PIPE = 141


def _tokenizer_info(
    result: LocalResult, location: ModelLocation, spec: Spec, template: str | None = None
) -> TokenizerInfo:
    from lorakeet_trainer.preflight.added_tokens import add_tokens
    from lorakeet_trainer.preflight.model import read_tokenizer_info

    config = load_config(location)
    tokenizer, in_data = load_tokenizer(result, location, config), result.tokens_in_data
    if result.adapter_config:
        named = spec.replace(model=spec.model.replace(uri=location.name))
        in_data = add_tokens(named, None, tokenizer, [], result.folder).in_data
    if not (stops := stop_ids(result, location, config, tokenizer)):
        raise JobError(Reason.INVALID_MODEL, f"{location.name} needs an eos_token in its tokenizer_config.json.")
    info = read_tokenizer_info(spec, result.folder, config.get_text_config(), tokenizer, template)
    return replace(info, stop_ids=stops, stop_tokens=tokenizer.convert_ids_to_tokens(stops), in_data=tuple(in_data))


def _unwrap_saved_modules(model: Any) -> None:
    """Replaces PEFT's wrappers of trained token rows and modules_to_save with plain modules that have those weights."""
    from peft.utils import AuxiliaryTrainingWrapper

    for name, module in list(model.named_modules()):
        if isinstance(module, AuxiliaryTrainingWrapper):
            model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))


def _add_images(policy: "LogProbModel", processor: Any, archive: ImageArchive) -> None:
    from lorakeet_trainer.models.vision.inputs import ImageInputs
    from lorakeet_trainer.models.vision.tower import Tower

    policy.images = ImageInputs(policy.base, Tower(policy.base, processor, archive, policy.dtype))


def _generate(
    model: Any,
    rows: list[PromptRow],
    info: TokenizerInfo,
    max_tokens: int,
    images: tuple[Any, ImageArchive] | None = None,
) -> Iterator[list[int]]:
    """Yields each row's completion in order, from the generation code that evaluation uses."""
    import torch

    from lorakeet_trainer.evaluation.generation import generate
    from lorakeet_trainer.models.attention_probe import choose_attention
    from lorakeet_trainer.models.logprob_model import LogProbModel
    from lorakeet_trainer.process.distributed import RankGroup

    _unwrap_saved_modules(model)
    policy, group = LogProbModel(model, model.dtype).eval(), RankGroup(0, 1, model.device)
    if images:
        _add_images(policy, *images)
    limits = [min(max_tokens, (info.context_length or sys.maxsize) - len(row.ids)) for row in rows]
    longest = max(len(row.ids) + limit for row, limit in zip(rows, limits, strict=True))
    # The probe needs plain embeddings and one device. Otherwise generation keeps the model's own attention.
    devices = {parameter.device for parameter in model.parameters()}
    if isinstance(model.get_input_embeddings(), torch.nn.Embedding) and len(devices) == 1:
        choose_attention(policy, None, TokenSequence(rows[0].ids, np.ones(len(rows[0].ids), np.uint8)), longest, group)
    if images:
        from lorakeet_trainer.models.vision.probe import check_images
        from lorakeet_trainer.models.vision.sample import sample_of

        check_images(policy, sample_of(next(row.ids for row in rows if is_image(row.ids).any())), None, group)
    logged_at = 0.0

    def report(start: int, in_chunk: int) -> None:
        nonlocal logged_at
        done = start + in_chunk
        if done == len(rows) or time.monotonic() - logged_at >= _LOG_SECONDS:
            logged_at = time.monotonic()
            say(f"Generating answers: {done}/{len(rows)}")

    report(0, 0)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        prompts = [EvalPrompt(row.ids, row.ids[:0]) for row in rows[chunk]]
        with torch.no_grad():
            completions = generate(
                policy,
                prompts,
                limits[chunk],
                info.stop_ids,
                MAX_MICRO_BATCH_TOKENS,
                group,
                on_progress=partial(report, start),
            )
        yield from completions


def _with_answer(columns: Json, answer: str) -> Json:
    """A column that is already named `answer` is kept as `original_answer`."""
    name = "answer"
    while name in columns:
        name = f"original_{name}"
    return {name if key == "answer" else key: value for key, value in columns.items()} | {"answer": answer}


def predict(arguments: argparse.Namespace, output: BinaryIO) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _predict(arguments, output, Path(scratch))


def _predict(arguments: argparse.Namespace, output: BinaryIO, scratch: Path) -> None:
    result = open_result(arguments.folder)
    require_language_model(result, "predict")
    uri, revision = result.model(arguments.base)
    spec = prompt_spec(result, arguments.data, arguments.columns, arguments.system)
    location = locate(result, uri, revision, trust=arguments.trust_remote_code)
    say("Reading the rows")
    config, processed, images = load_config(location), None, None
    collected = images_of_file(arguments.data, spec, scratch) if has_vision_tower(config) else None
    if collected or "images" in result.record:  # Rows of text are then rendered as they were in training too.
        from lorakeet_trainer.preflight.images import process_images

        processor = result_processor(result, location)
        processed = process_images(collected or CollectedImages(ImageWriter(scratch)), processor, config.image_token_id)
    info = _tokenizer_info(result, location, spec, processed.template if processed else None)
    rows = read_prompt_rows(arguments.data, spec, info, say, processed)
    if processed and processed.usable:
        images = processor, processed.store(scratch / "archive")
    elif "images" in result.record:
        say("Warning: The result was trained on images, and these rows have none. Name them with --column image=NAME.")
    if any("answer" in row.columns for row in rows):
        say("The rows' own `answer` is printed as `original_answer`.")
    say("Loading the model")
    sees = bool(images)
    model = load_adapter(result, location, images=sees) if result.adapter_config else load_model(location, images=sees)

    decoder, cut_off = Tokenizer.from_str(info.tokenizer_json), 0
    for row, ids in zip(rows, _generate(model, rows, info, arguments.max_tokens, images), strict=True):
        cut_off += ids[-1] not in info.stop_ids
        text = decode_completion(decoder, ids, info.stop_ids)
        answer = text if spec.objective.info.row_type == "text" else text.strip()
        line = json.dumps(_with_answer(row.columns, answer), ensure_ascii=False)
        output.write(f"{line}\n".encode(errors="backslashreplace"))
        output.flush()
    if cut_off:
        say(f"Warning: {cut_off:,} of {len(rows):,} answers were cut off. Raise --max-tokens.")


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--base")
    parser.add_argument("--system")
    parser.add_argument("--columns", type=json.loads, default={})
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser.parse_args(words)


def main() -> None:
    # Libraries print to stdout, so the answers get its only descriptor.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        predict(parse_arguments(), output)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. A normal exit would flush again.
        os._exit(_EXIT_BROKEN_PIPE)


if __name__ == "__main__":
    run_command(main)
