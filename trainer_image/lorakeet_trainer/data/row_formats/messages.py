"""Normalizes OpenAI, Hugging Face and ShareGPT messages, tools and tool calls for chat templates."""

from typing import Any

from lorakeet.api.base import Json
from lorakeet_trainer.data.row_formats.image_parts import URL_TYPES, delimited
from lorakeet_trainer.data.row_formats.json_values import as_structure, as_text
from lorakeet_trainer.data.row_formats.vendors import as_openai
from lorakeet_trainer.data.types import RowError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
# Templates read reasoning from different keys, so a normalized message stores it under the first two.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.lower() in ("role", "from") for key in value)


def is_tool_message(message: Json) -> bool:
    speakers = (as_text(value) for key, value in message.items() if key.lower() in ("role", "from"))
    return any(_ROLES.get(each.strip().lower()) == "tool" for each in speakers)


def read_messages(values: Any) -> tuple[list[Json], list[int]]:
    """Returns the normalized messages, and the indices of the assistant turns to train on."""
    if not isinstance(values, list):
        raise RowError("has no list of messages")
    messages, trained = list[Json](), list[int]()
    call_names: dict[str, str] = {}
    for index, value in enumerate(values):
        try:
            for each in as_openai(value):
                message, weight = _read_message(each, call_names)
                trained += [len(messages)] * weight
                messages.append(message)
        except RowError as error:
            raise RowError(f"message {index + 1} {error}") from None
    return messages, trained


def _read_message(value: Any, call_names: dict[str, str]) -> tuple[Json, bool]:
    if isinstance(value, dict) and len(value) == 2 and value.get("role") in ("user", "assistant"):
        content = value.get("content")
        if isinstance(content, str) and content.strip():  # Fast path for nearly all messages.
            return value, value["role"] == "assistant"
    if not is_message(value):
        raise RowError('has no role; write {"role": "user", "content": "..."}')
    fields = {key.lower(): item for key, item in value.items() if item is not None}
    speaker = as_text(fields.get("role", fields.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"has the role {speaker[:40]!r}; use system, user, assistant or tool")
    role, body = _ROLES[speaker], fields.get("content", fields.get("value", fields.get("text")))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if speaker == "function_call":
        calls, body = body, None
    if "audio" in fields:
        raise RowError("has audio, and only text and images can be trained")
    if "images" in fields:
        raise RowError("has an images key; move them to the row's images column, or to image_url parts")
    content, reasoning = _read_content(body, keep_structure=role == "tool")
    message: Json = {"role": role, "content": content}

    if role == "tool":
        if "tool_call_id" in fields:
            message["tool_call_id"] = as_text(fields["tool_call_id"])
        if name := as_text(fields.get("name")) or call_names.get(message.get("tool_call_id", "")):
            message["name"] = name
        return message, False
    if name := as_text(fields.get("name")):
        message["name"] = name
    if role != "assistant":
        if calls:
            raise RowError("has tool calls, which only the assistant can make")
        if role == "user" and not content.strip():
            raise RowError("is empty")
        return message, False

    if reasoning := next((as_text(fields[key]) for key in REASONING_KEYS if fields.get(key)), reasoning):
        message |= dict.fromkeys(REASONING_KEYS[:2], reasoning)
    if calls := as_structure(calls, "a tool call"):
        message["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        call_names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"] if "id" in call}
    weight = fields.get("weight", 1)
    if weight not in (0, 1, "0", "1"):
        raise RowError(f"has the weight {as_text(weight)[:20]}; use 0 or 1")
    if int(weight) and not (content.strip() or calls):
        raise RowError("is an empty assistant turn")
    return message, bool(int(weight))


def _read_content(body: Any, *, keep_structure: bool) -> tuple[str, str]:
    """Returns the content's text and its reasoning."""
    if not (isinstance(body, list) and body and all(isinstance(part, dict) and "type" in part for part in body)):
        return as_text(body), ""
    texts, thoughts = [], []
    for part in body:
        if part["type"] in ("text", "input_text", "output_text"):
            texts.append(as_text(part.get("text")))
        elif part["type"] in ("thinking", "reasoning"):
            thoughts.append(as_text(part.get(part["type"], part.get("text"))))
        elif keep_structure:  # A tool's result may be any JSON.
            return as_text(body), ""
        elif part["type"] in ("image", *URL_TYPES):
            texts.append(delimited(part))
        else:
            raise RowError(
                f"has a part of type {as_text(part['type'])[:40]!r}, and only text and images can be trained"
            )
    return "".join(texts), "".join(thoughts)


def _function_of(value: Any, what: str) -> Json:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise RowError(f"has {what} with no name")
    return function


def _read_call(value: Any) -> Json:
    function = _function_of(value, "a tool call")
    # OpenAI stores arguments as JSON text. Templates serialize arguments, so text would be encoded twice.
    arguments = as_structure(function.get("arguments", function.get("parameters")), "a call's arguments") or {}
    if not isinstance(arguments, dict):
        raise RowError("has a call whose arguments are not a JSON object")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": as_text(value["id"])} if value.get("id") else {})


def read_tools(value: Any) -> list[Json] | None:
    tools = as_structure(value, "a list of tools")
    if not tools:
        return None
    tools = tools if isinstance(tools, list) else [tools]
    functions = [_function_of(as_structure(tool, "a tool"), "a tool") for tool in tools]
    return [{"type": "function", "function": {k: v for k, v in each.items() if k != "type"}} for each in functions]
