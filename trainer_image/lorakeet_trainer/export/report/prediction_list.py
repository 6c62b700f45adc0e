"""The report's list of predictions: how each is marked, and which of them fit in the file."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from lorakeet.api.spec_evaluation import Split
from lorakeet_trainer.export.gates import SPLITS
from lorakeet_trainer.export.predictions import Prediction

MAX_BYTES = 4_500_000
_TEXT_LIMITS = (6000, 2000, 800, 300, 120)  # In characters.
_SHORT_LINE = 80


class Shared(NamedTuple):
    """The text that all prompts of a split start and end with."""

    prefix: str
    suffix: str


class Row(NamedTuple):
    prediction: Prediction
    prompt: str
    """Without the shared text."""
    marks: list[str]


class PredictionList(NamedTuple):
    html: list[str]
    """The rows that fit."""
    shared: dict[Shared, list[Split]]
    totals: Counter[tuple[str, str]]
    """The number of predictions by (split or "all", mark or "all")."""
    listed: Counter[tuple[str, str]]
    """The same, of the rows that fit."""
    cut_to: int | None
    """The length that texts were cut to, if any was longer."""


def marks_of(prediction: Prediction) -> list[str]:
    """Returns the filters that a prediction is in. The first is its outcome: wrong, ungraded or right."""
    after, before = prediction.scores, prediction.scores_before
    changes = [score - before[name] for name, score in after.items() if name in before]
    wrong, ungraded = any(score < 1 for score in after.values()), bool(prediction.errors or not after)
    right = not (wrong or ungraded)
    marks = {
        "wrong": wrong,
        "ungraded": ungraded,
        "right": right,
        "broken": any(change < 0 for change in changes),
        "fixed": right and any(change > 0 for change in changes),
    }
    return [name for name, applies in marks.items() if applies]


def _common_prefix(texts: list[str]) -> str:
    first, last = min(texts), max(texts)
    return next((first[:index] for index, character in enumerate(first) if character != last[index]), first)


def shared_text(prompts: list[str]) -> Shared:
    if len(set(prompts)) < 2:
        return Shared("", "")
    suffix = re.sub(r"^\w+", "", _common_prefix([each[::-1] for each in prompts])[::-1])
    prefix = _common_prefix([each.removesuffix(suffix) for each in prompts])
    # Questions often open with the same words. Those stay in the row, unless they are on a long line of instructions.
    line_start = prefix.rfind("\n") + 1
    end = line_start if len(prefix) - line_start <= _SHORT_LINE else prefix.rfind(" ", line_start) + 1 or len(prefix)
    return Shared(prefix[:end], suffix)


def clip(text: str, limit: int) -> str:
    """Cuts out the middle, because a prompt's question and a completion's answer are usually at the end."""
    return text if len(text) <= limit else f"{text[: limit // 3]} […] {text[limit // 3 - limit :]}"


def _order(row: Row) -> tuple[int, float, int]:
    """Worst first. Ties go by position, so that a list that is cut short has rows of both splits."""
    rank = next(n for n, mark in enumerate(("broken", "wrong", "ungraded", "fixed", "right")) if mark in row.marks)
    return rank, min(row.prediction.scores.values(), default=0), row.prediction.row


def _count(rows: list[Row]) -> Counter[tuple[str, str]]:
    return Counter(
        (split, mark) for row in rows for split in ("all", row.prediction.split) for mark in ("all", *row.marks)
    )


def _fit(rows: list[Row], render_row: Callable[[Row, int], str], limit: int) -> list[str]:
    fitted, size = [], 0
    for row in rows:
        html = render_row(row, limit)
        size += len(html.encode(errors="backslashreplace"))
        if size > MAX_BYTES:
            break
        fitted.append(html)
    return fitted


def list_predictions(predictions: list[Prediction], render_row: Callable[[Row, int], str]) -> PredictionList:
    """Leaves out right rows first, then shortens the texts, and only then leaves out other rows.

    `render_row` takes a row and the length to cut its texts to.
    """
    rows: list[Row] = []
    shared: dict[Shared, list[Split]] = {}
    for split in SPLITS:
        if members := [each for each in predictions if each.split == split]:
            prompts = [each.prompt for each in members]
            only_images_differ = len(set(prompts)) == 1 and members[0].images
            text = Shared(prompts[0], "") if only_images_differ else shared_text(prompts)
            shared.setdefault(text, []).append(split)
            for each in members:
                rows.append(Row(each, each.prompt.removesuffix(text.suffix).removeprefix(text.prefix), marks_of(each)))
    rows.sort(key=_order)
    needed = sum("right" not in row.marks for row in rows)
    for limit in _TEXT_LIMITS:
        html = _fit(rows, render_row, limit)
        if len(html) >= needed:
            break
    listed = rows[: len(html)]
    is_cut = any(
        len(text) > limit
        for each, prompt, _ in listed
        for text in (prompt, each.reference, each.before or "", each.after)
    )
    return PredictionList(html, shared, _count(rows), _count(listed), limit if is_cut else None)
