"""Converts Bedrock, Vertex AI, ms-swift and Axolotl rows to OpenAI's format. Other rows are unchanged."""

from typing import Any

from lorakeet.api.base import Json
from lorakeet_trainer.data.row_formats.image_parts import delimited, untyped_image
from lorakeet_trainer.data.row_formats.json_values import as_text
from lorakeet_trainer.data.types import RowError

_LOSS_KEYS = ("loss", "loss_scale", "train", "training")
_MEDIA = {"image", "video", "document", "audio", "inlineData", "fileData", "inline_data", "file_data"}
_CALLS = {"toolUse": ("toolUseId", "input"), "functionCall": ("id", "args"), "function_call": ("id", "args")}
TOOL_RESULTS = ("toolResult", "functionResponse", "function_response")
_IGNORED = {"cachePoint", "thoughtSignature"}
_PART_KEYS = {"text", "thought", "reasoningContent", *_MEDIA, *_CALLS, *TOOL_RESULTS, *_IGNORED}


def is_untyped_parts(value: Any) -> bool:
    """Whether these are content parts with no "type". [{"text": "Paris", "label": "LOC"}] is structured output."""
    return bool(value) and isinstance(value, list) and all(_is_part(each) for each in value)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and value.keys() <= _PART_KEYS


def _field(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _tool_message(value: Any) -> Json:
    content = _field(value, "content") or _field(value, "response")
    if isinstance(content, list):  # Bedrock's blocks.
        content = "".join(as_text(_field(each, "text") or _field(each, "json") or each) for each in content)
    names = {"name": _field(value, "name"), "tool_call_id": _field(value, "toolUseId") or _field(value, "id")}
    return {"role": "tool", "content": content} | names


def _from_parts(message: Json, parts: list[Json]) -> list[Json]:
    """Converts content parts to messages. Each tool result in a user message becomes a message of its own."""
    texts, thoughts, calls, results = list[str](), list[str](), list[Json](), list[Json]()
    for stored in parts:
        part = {key: each for key, each in stored.items() if each is not None}  # A table gives each part every key.
        if image := untyped_image(part):
            texts.append(delimited(image))
        elif media := part.keys() & _MEDIA:
            raise RowError(f"has a part of type {min(media)!r}, and only text and images can be trained")
        (thoughts if part.get("thought") else texts).append(as_text(part.get("text")))
        thoughts.append(as_text(_field(part, "reasoningContent", "reasoningText", "text")))
        for key in part.keys() & _CALLS.keys():
            name, call_id, arguments = (_field(part[key], each) for each in ("name", *_CALLS[key]))
            calls.append({"name": name, "id": call_id, "arguments": arguments})
        results += [_tool_message(part[key]) for key in TOOL_RESULTS if key in part]
    converted = {"content": "".join(texts), "reasoning_content": "".join(thoughts), "tool_calls": calls}
    converted = {key: each for key, each in converted.items() if each}
    rest = {key: each for key, each in message.items() if key not in ("parts", "content")}
    return [*results, rest | converted] if converted or not results else results


def _is_trained(fields: Json, keys: tuple[str, ...]) -> bool:
    flags = {key: as_text(fields[key]).lower() for key in keys if fields.get(key) is not None}
    for key, flag in flags.items():
        # Under the other keys, any other value is metadata, such as a measured loss.
        if key in ("weight", "loss_scale") and flag not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise RowError(f"has the {key} {flag[:20]}; use 0 or 1")
    return not {"0", "0.0", "false"} & {*flags.values()}


def _with_weight(message: Json) -> Json:
    content = message.get("content", message.get("value"))
    parts = [each for each in content if _field(each, "type") == "text"] if isinstance(content, list) else []
    trained = {_is_trained(each, ("weight", *_LOSS_KEYS)) for each in parts}
    if len(trained) > 1 or message.get("train_detail"):
        raise RowError("is trained only in part; an assistant turn is trained in full, so mark all of it or none")
    return message if _is_trained(message, _LOSS_KEYS) and False not in trained else message | {"weight": 0}


def is_plain(message: Any) -> bool:
    """Whether the message has only a role and text content, as nearly all do."""
    return isinstance(message, dict) and len(message) == 2 and isinstance(message.get("content"), str)


def as_openai(message: Any) -> list[Any]:
    if not isinstance(message, dict) or is_plain(message):
        return [message]
    parts: Any = message.get("parts", message.get("content"))
    role = as_text(message.get("role", message.get("from")))
    if is_untyped_parts(parts) and role.lower() != "tool":  # A tool's result may be any JSON.
        return [_with_weight(each) for each in _from_parts(message, parts)]
    return [message if role.lower() in ("system", "user", "human", "tool") else _with_weight(message)]


def _tools(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    found = []
    for tool in tools:
        if isinstance(spec := _field(tool, "toolSpec"), dict):
            rest = {key: each for key, each in spec.items() if key != "inputSchema"}
            found.append(rest | {"parameters": _field(spec, "inputSchema", "json")})
        else:
            declared = _field(tool, "functionDeclarations") or _field(tool, "function_declarations")
            found += declared if isinstance(declared, list) else [tool]
    return found


def with_openai_columns(row: Json) -> Json:
    """Converts a Vertex AI or Bedrock row's columns to OpenAI's. Any other row is returned as is."""
    if isinstance(contents := row.get("contents"), list) and contents and _field(contents[0], "parts"):
        system = _field(row.get("systemInstruction") or row.get("system_instruction"), "parts")
        tools, known = row.get("tools"), {"contents", "systemInstruction", "system_instruction", "tools"}
    elif "schemaVersion" in row or "toolConfig" in row or is_untyped_parts(row.get("system")):
        contents, system, known = None, row.get("system"), {"schemaVersion", "toolConfig", "system"}
        tools = _field(row, "toolConfig", "tools")
    else:
        return row
    system = _from_parts({}, system)[0].get("content") if is_untyped_parts(system) else system
    converted = {"messages": contents, "system": system, "tools": _tools(tools)}
    return {key: each for key, each in row.items() if key not in known} | {k: v for k, v in converted.items() if v}
