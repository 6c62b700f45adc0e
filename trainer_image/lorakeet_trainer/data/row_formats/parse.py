"""Parses a row in any known format into a conversation, a document, a pair, a labelled completion or a prompt."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lorakeet.api.base import Json
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Columns
from lorakeet_trainer.data.row_formats.alpaca import as_turns, prompt_messages, with_system
from lorakeet_trainer.data.row_formats.columns import RowFormat, detect_row_format, unused_columns
from lorakeet_trainer.data.row_formats.image_column import read_with_images, reject_image_column
from lorakeet_trainer.data.row_formats.json_values import as_structure, as_text, check_size, parse_json
from lorakeet_trainer.data.row_formats.messages import is_message, read_messages, read_tools
from lorakeet_trainer.data.row_formats.preference import read_label, read_pair, read_prompt
from lorakeet_trainer.data.row_formats.row_images import NO_VISION, ImageLookup
from lorakeet_trainer.data.row_formats.vendors import as_openai, is_plain, is_untyped_parts, with_openai_columns
from lorakeet_trainer.data.types import CORRECTED, Conversation, Document, Example, RowError, Unpaired


def read_example(
    value: Any, columns: Columns, spec: Spec, warn: Callable[[str], None], look_up: ImageLookup | None = None
) -> tuple[Example, Json]:
    """Returns the example and the row's other columns. `warn` takes a phrase that follows "Rows that".

    Without `look_up`, the model takes only text.
    """
    row = as_row(value)
    if look_up:
        read = partial(_read_row, spec=spec, warn=warn)
        return read_with_images(row, columns, spec.objective.info, look_up, warn, read)
    if columns.image:
        raise RowError(NO_VISION)
    example, other_columns = _read_row(row, columns, spec, warn)
    reject_image_column(example, other_columns, warn)
    return example, other_columns


def as_row(value: Any) -> Json:
    if isinstance(value, RowError):
        raise value
    if isinstance(value, str):
        row = parse_json(value)
    else:
        check_size(row := value)
    if isinstance(row, list) and row and is_message(row[0]):
        row = {"messages": row}
    if not isinstance(row, dict):
        raise RowError('is not an object; write {"prompt": "...", "completion": "..."}')
    return row


def _read_row(row: Json, columns: Columns, spec: Spec, warn: Callable[[str], None]) -> tuple[Example, Json]:
    # OpenAI's preference format.
    if isinstance(row.get("input"), dict) and "messages" in row["input"] and "preferred_output" in row:
        inner = {name: value for name, value in row.pop("input").items() if name in ("messages", "tools")}
        row |= inner

    row_type, original = spec.objective.info.row_type, row
    if not (columns.system or columns.tools or "contents" in vars(columns).values()):
        row = with_openai_columns(row)
    row_format = detect_row_format(tuple(row), columns, row_type)
    if len(row) > 1 and not (columns.model_fields_set or spec.objective.reward_graders):  # Graders can read any.
        kept = row_format.answer if spec.objective.info.keeps_answer else None
        if unused := [name for name in unused_columns(tuple(row), row_format) if name != kept]:
            warn(f"have columns that are not used: {', '.join(repr(name[:40]) for name in unused[:8])}")
    used = row_format.used()
    changed = {name for name in used if row[name] is not original.get(name) and row[name] != original.get(name)}
    decoded = set(getattr(original, "decoded", ())) & {*used}
    changed |= decoded - {row_format.messages, row_format.tools, row_format.history}
    if row_format.messages:
        row[row_format.messages] = as_structure(row[row_format.messages], f"{row_format.messages!r}")
    items = (each for name in used if isinstance(row[name], list) for each in row[name])
    turns = [each for each in items if not is_plain(each) and is_message(each)]
    if changed or any(map(_is_rewritten, turns)):
        warn(CORRECTED)
    if row_type == "completion" and as_text(row.get("label")).lower() == "false":
        _reject_negative_label(row_format, columns, warn)
    if _has_structured_completion(row, row_format, turns):
        warn("have a completion that is an object or a list, which is trained as JSON text")
    return _build_example(row, row_format, spec, warn), {name: value for name, value in row.items() if name not in used}


def _is_rewritten(message: Json) -> bool:
    try:
        return as_openai(message) != [message]
    except RowError:
        return True


def _has_structured_completion(row: Json, row_format: RowFormat, turns: list[Json]) -> bool:
    for completion in (row[name] for name in (row_format.completion, row_format.chosen, row_format.rejected) if name):
        if completion and isinstance(completion, dict | list) and not all(map(is_message, _as_list(completion))):
            return True
    for content in (each.get("content") for each in turns if each.get("role") == "assistant"):
        typed = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        if content and isinstance(content, dict | list) and not (typed or is_untyped_parts(content)):
            return True
    return False


def _as_list(value: Json | list[Any]) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _reject_negative_label(row_format: RowFormat, columns: Columns, warn: Callable[[str], None]) -> None:
    """Rejects a KTO row with `label: false`, unless the source's `columns` explicitly say what to train on."""
    if not (columns.model_fields_set or row_format.text):
        warn(CORRECTED)
        raise RowError(
            "has label: false, which marks a bad completion that sft would train on. Set objective.type: kto, or "
            "remove such rows. If the label means something else, set the source's columns"
        )


def _build_example(row: Json, row_format: RowFormat, spec: Spec, warn: Callable[[str], None]) -> Example:
    row_type = spec.objective.info.row_type
    if row_type == "pair":
        return read_pair(row, row_format, spec, warn)
    if row_type == "prompt":
        return read_prompt(row, row_format, spec, warn)
    if row_format.text:
        if not (text := as_text(row[row_format.text])).strip():
            raise RowError(f"has nothing under {row_format.text!r}")
        if row_type != "text":
            warn("are plain text, so all of their tokens are trained")
        return Document(text)

    column = row_format.completion
    completion = as_turns(row[column], column, "assistant") if column else []
    turns = [*prompt_messages(row, row_format), *completion]
    messages, trained = read_messages(with_system(turns, row, row_format, spec.data.system_prompt))
    trained = [index for index in trained if index]  # An opening assistant turn has no prompt, so it is only context.
    if not trained:
        raise RowError("has no assistant turn to train on")
    if messages[-1]["role"] != "assistant":
        warn("end with messages that no assistant turn follows, which are not trained on")
    trained = trained[-1:] if spec.data.train_on == "lastAnswer" or row_format.label else trained
    tools = read_tools(row[row_format.tools]) if row_format.tools else None
    dropped = [each["content"] for each in messages[trained[-1] + 1 :] if each["role"] != "assistant"]
    conversation = Conversation(messages[: trained[-1] + 1], trained, tools, dropped=dropped)
    return Unpaired(conversation, read_label(row, row_format.label)) if row_format.label else conversation
