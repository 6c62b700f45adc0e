"""Detects each column's role from its name. Ambiguous names raise an error that suggests a `columns` mapping."""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from lorakeet.api.objectives import RowType
from lorakeet.api.spec_data import Columns
from lorakeet_trainer.data.types import RowFormatError

UNKNOWN = "NAME"
_ALIASES = {
    "messages": "messages conversations conversation chat dialog dialogue turns",
    "prompt": "prompt instruction question query input problem request user human inputs prompts questions",
    "completion": "completion output answer response assistant solution target reply "
    "outputs targets completions answers responses",
    "chosen": "chosen preferred preferred_output chosen_response response_chosen accepted",
    "rejected": "rejected non_preferred non_preferred_output rejected_response response_rejected dispreferred",
    "system": "system system_prompt system_message",
    "tools": "tools functions",
    "history": "history",
    "text": "text document content",
}
_NAMES = {role: set(names.split()) for role, names in _ALIASES.items()}
# A completion may depend on these columns, so silently dropping one could train the model on nonsense.
_CONTEXT = {"context", "passage", "choices", "options", "input"}
_LABEL_NAMES = {"label", "kto_tag"}
_METADATA = re.compile(
    r"(.*_)?(id|idx|index|uuid|url|source|meta|metadata|date|timestamp|language|lang|title)|unnamed.*|_.*"
)


def normalize_name(name: str) -> str:
    return re.sub(r"[\s\-]+", "_", name.strip().strip("\ufeff\u200b").casefold())


def is_known_column(name: str) -> bool:
    return any(normalize_name(name) in names for names in _NAMES.values())


def has_prompt_column(names: tuple[str, ...], columns: Columns) -> bool:
    prompts = _NAMES["prompt"] | _NAMES["messages"] | _NAMES["chosen"] | {"contents"}  # The last is Vertex AI's.
    others = (name for name in names if name != columns.completion)
    return bool(columns.prompt or columns.messages or columns.chosen) or any(
        normalize_name(n) in prompts for n in others
    )


def require_completion_column(names: tuple[str, ...], columns: Columns, image: str) -> None:
    """For a row whose prompt is just its image."""
    if not (columns.completion or any(normalize_name(name) in _NAMES["completion"] for name in names)):
        others = unused_columns(tuple(name for name in names if name != image), RowFormat())
        problem = "has an image, but does not say which columns to train on"
        roles = dict(zip(["prompt", "completion"][-max(1, len(others)) :], [*others, UNKNOWN], strict=False))
        raise _format_error(names, problem, image=image, **roles)


@dataclass(frozen=True)
class RowFormat:
    """Maps each role to a column name, as the file spells it."""

    messages: str | None = None
    prompt: str | None = None
    input: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None
    text: str | None = None
    label: str | None = None
    answer: str | None = None
    """A prompt row's own completion. It is not trained on, so it also remains one of the row's other columns."""

    def used(self) -> list[str]:
        return [name for role, name in vars(self).items() if name is not None and role != "answer"]


@lru_cache(maxsize=1024)
def unused_columns(names: tuple[str, ...], row_format: RowFormat) -> tuple[str, ...]:
    """Returns the unused columns that might have been meant for training, ignoring metadata."""
    return tuple(
        name for name in names if name not in row_format.used() and not _METADATA.fullmatch(normalize_name(name))
    )


@lru_cache(maxsize=1024)
def detect_row_format(names: tuple[str, ...], columns: Columns, row_type: RowType) -> RowFormat:
    matcher = _ColumnMatcher(names, columns)
    if row_type == "prompt":
        return _prompt_format(matcher)
    if row_type == "unpaired":
        return _unpaired_format(matcher)
    if columns.label:
        raise RowFormatError("has columns.label, which this objective would ignore. Set objective.type: kto")
    return _pair_format(matcher) if row_type == "pair" else _completion_format(matcher, pretrain=row_type == "text")


class _ColumnMatcher:
    def __init__(self, names: tuple[str, ...], columns: Columns) -> None:
        self.names = names
        self.explicit = {role: _find_column(names, wanted, role) for role, wanted in columns if wanted is not None}
        self.unassigned = [name for name in names if name not in self.explicit.values()]
        self.explicit_prompt = bool(self.explicit.keys() & {"prompt", "completion", "input"})

    def find(self, role: str, aliases: set[str] | None = None) -> list[str]:
        if role in self.explicit:
            return [self.explicit[role]]
        return [name for name in self.unassigned if normalize_name(name) in (aliases or _NAMES[role])]

    def find_one(self, role: str) -> str | None:
        found = self.find(role)
        if len(found) > 1:
            problem = f"could have its {role} in {' or '.join(map(repr, found))}"
            raise _format_error(self.names, problem, **{role: found[0]})
        return found[0] if found else None

    def with_context(self, *, messages: bool, **completions: str | None) -> RowFormat:
        """Returns a format with the given completion columns, plus the columns that precede a completion."""
        row_format = RowFormat(system=self.find_one("system"), tools=self.find_one("tools"), **completions)
        if messages:
            return replace(row_format, messages=self.find_one("messages"))
        # Alpaca: an instruction, and an input that it applies to.
        instruction = [name for name in self.find("prompt") if normalize_name(name) == "instruction"]
        extra = self.find("input", {"input", "context"}) if instruction or "input" in self.explicit else []
        if len(extra) == 1:
            self.unassigned = [name for name in self.unassigned if name not in extra]
        prompt = self.find_one("prompt")
        unused_context = [name for name in self.unassigned if normalize_name(name) in _CONTEXT and name != prompt]
        if prompt and unused_context and "prompt" not in self.explicit:
            problem = f"has {unused_context[0]!r}, which the completion may depend on"
            others = {role: name for role, name in completions.items() if name}
            raise _format_error(self.names, problem, prompt=prompt, input=unused_context[0], **others)
        history = self.find_one("history")
        return replace(row_format, prompt=prompt, input=extra[0] if len(extra) == 1 else None, history=history)


def _completion_format(matcher: _ColumnMatcher, *, pretrain: bool) -> RowFormat:
    names, explicit = matcher.names, matcher.explicit
    pretrains_on_text = pretrain and not matcher.explicit_prompt and "messages" not in explicit
    if "text" in explicit or (pretrains_on_text and matcher.find("text")):
        return RowFormat(text=matcher.find_one("text"))
    if pretrain:
        problem = "has no column of plain text, which objective.type: pretrain needs"
        raise _format_error(names, problem, text=names[0] if names else "text")
    if matcher.find("messages") and not matcher.explicit_prompt:
        return matcher.with_context(messages=True)
    if matcher.find("prompt") and matcher.find("completion"):
        return matcher.with_context(messages=False, completion=matcher.find_one("completion"))
    if len(text := matcher.find("text")) == 1 and not explicit and not unused_columns(names, RowFormat(text=text[0])):
        return RowFormat(text=text[0])
    if matcher.find("chosen") and matcher.find("rejected"):
        problem = "holds pairs. Set objective.type to dpo or reward, or train on the chosen completions alone"
        raise _format_error(names, problem, **_suggest_columns(names, matcher.find("prompt"), matcher.find("chosen")))
    suggestion = _suggest_columns(names, matcher.find("prompt"), matcher.find("completion"))
    raise _format_error(names, "does not say which columns to train on", **suggestion)


def _pair_format(matcher: _ColumnMatcher) -> RowFormat:
    # In a row with both a prompt and messages, the messages usually repeat the chosen conversation.
    messages = "messages" in matcher.explicit or (bool(matcher.find("messages")) and not matcher.find("prompt"))
    if matcher.find("chosen") and matcher.find("rejected"):
        row_format = matcher.with_context(
            messages=messages, chosen=matcher.find_one("chosen"), rejected=matcher.find_one("rejected")
        )
        others = [name for name in matcher.unassigned if normalize_name(name) in _NAMES["text"] | _CONTEXT]
        if others and not (row_format.prompt or row_format.messages):
            problem = f"has {others[0]!r}, which the completions may depend on"
            raise _format_error(matcher.names, problem, prompt=others[0])
        return row_format
    if {"instruction", "output"} <= set(map(normalize_name, matcher.names)):  # `output` lists both completions.
        return matcher.with_context(messages=False, completion=matcher.find_one("completion"))
    problem = "has no chosen and rejected columns"
    raise _format_error(matcher.names, problem, prompt=UNKNOWN, chosen=UNKNOWN, rejected=UNKNOWN)


def _unpaired_format(matcher: _ColumnMatcher) -> RowFormat:
    labels = matcher.find("label", _LABEL_NAMES)
    if len(labels) != 1:
        if matcher.find("chosen") and matcher.find("rejected"):
            raise RowFormatError("holds pairs, not completions with a label. Set objective.type: dpo")
        problem = "needs one column that labels each completion true (good) or false (bad)"
        raise _format_error(matcher.names, problem, label=labels[0] if labels else UNKNOWN)
    matcher.unassigned = [name for name in matcher.unassigned if name not in labels]
    if (row_format := _completion_format(matcher, pretrain=False)).text:
        raise _format_error(matcher.names, "has no prompt and completion", prompt=UNKNOWN, completion=UNKNOWN)
    return replace(row_format, label=labels[0])


def _prompt_format(matcher: _ColumnMatcher) -> RowFormat:
    messages = bool(matcher.find("messages")) and not matcher.explicit.keys() & {"prompt", "input"}
    if messages or matcher.find("prompt"):
        # Several are no error here: a grader can name the one that it reads.
        answers = matcher.find("completion") or matcher.find("chosen")
        return replace(matcher.with_context(messages=messages), answer=answers[0] if len(answers) == 1 else None)
    if matcher.find("chosen") and matcher.find("rejected"):
        return _pair_format(matcher)
    raise _format_error(matcher.names, "has no prompt", prompt=_suggest_columns(matcher.names, [], [])["prompt"])


def _find_column(names: tuple[str, ...], wanted: str, role: str) -> str:
    found = [wanted] if wanted in names else [name for name in names if normalize_name(name) == normalize_name(wanted)]
    if len(found) != 1:
        raise RowFormatError(
            f"has no column {wanted!r}, which columns.{role} names. Its columns are {_list_columns(names)}"
        )
    return found[0]


def _suggest_columns(names: tuple[str, ...], prompts: list[str], completions: list[str]) -> dict[str, str]:
    others = [name for name in unused_columns(names, RowFormat()) if name not in prompts + completions]
    rest = iter([*others, UNKNOWN, UNKNOWN])
    return {
        "prompt": prompts[0] if prompts else next(rest),
        "completion": completions[0] if completions else next(rest),
    }


def _list_columns(names: tuple[str, ...]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20]) + (", ..." if len(names) > 20 else "") or "none"


def _format_error(names: tuple[str, ...], problem: str, **roles: str) -> RowFormatError:
    def yaml_scalar(name: str) -> str:
        plain = re.fullmatch(r"[A-Za-z_]{2}\w+", name) and name.lower() not in ("yes", "off", "true", "false", "null")
        return name if plain else json.dumps(name[:40], ensure_ascii=False)

    lines = ", ".join(f"{role}: {yaml_scalar(name)}" for role, name in roles.items())
    return RowFormatError(
        f"{problem}. Its columns are {_list_columns(names)}. Add `columns` to this data source, such as\n"
        f"  columns: {{{lines}}}",
        roles,
    )
