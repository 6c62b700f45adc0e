"""Runs in a worker: turns a chunk of rows into packed tokens, and reports invalid rows and warnings."""

from array import array
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice

from lorakeet.api.base import Json
from lorakeet.api.reasons import JobError
from lorakeet.api.spec import Spec
from lorakeet.api.spec_data import Columns
from lorakeet_trainer.data.dataset import LABEL, PackedRows, without_padding
from lorakeet_trainer.data.image_tokens import IMAGE
from lorakeet_trainer.data.images.sources import ProcessedImages
from lorakeet_trainer.data.row_formats.json_values import as_text
from lorakeet_trainer.data.row_formats.parse import read_example
from lorakeet_trainer.data.split import content_hash
from lorakeet_trainer.data.tokenization.image_encoder import ImageEncoder
from lorakeet_trainer.data.tokenization.loss_mask import LossMasker
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import (
    CORRECTED,
    Conversation,
    Document,
    Example,
    Pair,
    Prompt,
    RawRow,
    RowError,
    Tokens,
    TooLongError,
    Unpaired,
)


@dataclass
class TokenizedChunk:
    read: int
    rows: PackedRows = field(default_factory=PackedRows)
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    """A hash of each row's content."""
    image_hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    """In a job with images: a hash of each row's images, or 0 if it has none."""
    invalid_rows: list[tuple[int, RowError]] = field(default_factory=list)
    warnings: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    conversations: int = 0
    corrected: bool = False
    has_tool_calls: bool = False


class RowTokenizer:
    def __init__(self, spec: Spec, tokenizer_info: TokenizerInfo, images: ProcessedImages | None = None) -> None:
        self._spec, self._rollouts = spec, spec.objective.rollouts
        self._is_reward_model = spec.objective.info.head == "reward"
        self._limit = spec.data.max_length or tokenizer_info.context_length
        self._pad_id = tokenizer_info.pad_id
        self._keeps_columns = spec.objective.info.keeps_columns or spec.effective_evaluation.reads_columns
        self._warnings: set[str] = set()
        self._images = ImageEncoder(images) if images else None
        self._masker = LossMasker(tokenizer_info, self._warnings.add, self._limit, self._images)
        self._closing_length = len(self._masker.closing_ids()) if self._rollouts else 0

    def tokenize(self, chunk: list[RawRow], columns: Columns, data_uri: str = "") -> TokenizedChunk:
        result = TokenizedChunk(len(chunk))
        look_up = partial(self._images.look_up, data_uri) if self._images else None
        for line, value in chunk:
            self._warnings.clear()
            self._masker.was_truncated = False
            try:
                self._add(*read_example(value, columns, self._spec, self._warnings.add, look_up), result)
                result.warnings.update(self._warnings)
            except RowError as error:
                result.invalid_rows.append((line, error))
                result.warnings.update(self._warnings & {CORRECTED})
            except JobError as error:
                raise JobError(error.reason, f"{error.message} This happened on the row at line {line}.") from None
        result.corrected = bool(result.warnings.pop(CORRECTED, 0)) or self._masker.corrected
        return result

    def _add(self, example: Example, other_columns: Json, result: TokenizedChunk) -> None:
        kept_columns = other_columns if self._keeps_columns else None
        if isinstance(example, Unpaired):
            kept_columns = other_columns | {LABEL: example.desirable}
            example = example.conversation
        if isinstance(example, Document):
            for window in self._windows(self._masker.label_document(example)):
                result.rows.add([window], kept_columns)
                self._add_hashes(str(window.ids), [window], result)
            return
        if isinstance(example, Prompt):
            row, content = [self._tokenize_prompt(example)], example.conversation.as_json
            self._check_references(row[0], other_columns)
            result.has_tool_calls |= bool(example.answered and example.answered.messages[-1].get("tool_calls"))
        elif isinstance(example, Pair):
            row = [self._tokenize_side(side) for side in example.sides]
            content = str([[min(token, IMAGE) for token in each.ids] if self._images else each.ids for each in row])
        else:
            row, content = self._masker.label(example), example.as_json
            result.has_tool_calls |= any(example.messages[index].get("tool_calls") for index in example.trained)
        longest = max(len(sequence.ids) for sequence in row)
        if self._limit and longest > self._limit and not isinstance(example, Prompt):
            row = self._truncate(row, longest, self._limit, pair=isinstance(example, Pair))
            result.truncated += 1
        if self._is_reward_model:
            row = [Tokens(ids, bytes(len(ids) - 1) + b"\1") for ids, _ in row]  # The token that is scored.
        result.rows.add(row, kept_columns)
        self._add_hashes(content, row, result)
        result.conversations += not (isinstance(example, Pair) and isinstance(example.sides[0], Document))

    def _add_hashes(self, content: str, row: list[Tokens], result: TokenizedChunk) -> None:
        if self._images:  # An image's number depends on the order of the rows, and its digest does not.
            digests = self._images.digests(row)
            content += str(digests or "")
            result.image_hashes.append(content_hash(str(digests)) if digests else 0)
        result.hashes.append(content_hash(content))

    def _describe_count(self, tokens: int) -> str:
        return f"at least {tokens}" if self._masker.was_truncated else str(tokens)

    def _tokenize_prompt(self, prompt: Prompt) -> Tokens:
        """Returns the prompt, followed by the row's own completion as its labels. The model never runs on those."""
        assert self._rollouts
        ((ids, loss_mask),) = self._masker.label(prompt.conversation)
        length, reserved = prompt_length(loss_mask), self._rollouts.max_new_tokens + self._closing_length
        if self._limit and length + reserved > self._limit:
            count = self._describe_count(length)
            raise TooLongError(f"has {count} tokens, and with maxNewTokens that is over {self._limit}")
        answer = list(compress(*self._masker.label(prompt.answered)[0])) if prompt.answered else []
        answer = [] if self._masker.was_truncated else answer  # Part of a reference would give wrong scores.
        return Tokens(ids[:length] + answer, bytes(length) + b"\1" * len(answer))

    def _check_references(self, prompt: Tokens, columns: Json) -> None:
        for grader in self._spec.objective.reward_graders:
            if grader.reference and not as_text(columns.get(grader.reference)).strip():
                problem = f"has nothing under {grader.reference!r}, which grader {grader.name} reads"
            elif grader.needs_reference and not (grader.reference or prompt.loss_mask[-1]):
                found = "a completion that is too long" if self._masker.was_truncated else "no completion"
                problem = f"has {found} for grader {grader.name} to compare with; set its reference to a column"
            else:
                continue
            others = ", ".join(repr(name[:40]) for name in islice(columns, 20)) or "none"
            raise RowError(f"{problem}. Its columns besides the prompt: {others}")

    def _tokenize_side(self, side: Conversation | Document) -> Tokens:
        if isinstance(side, Document):
            ids, loss_mask = self._masker.label_document(side, truncate=True)
        elif len(sequences := self._masker.label(side, as_rendered=self._is_reward_model)) == 1:
            ids, loss_mask = sequences[0]
        else:
            raise RowError("has multi-turn sides, which this template rewrites; set data.trainOn: lastAnswer")
        if not self._is_reward_model:
            return Tokens(ids, loss_mask)
        ids = without_padding(ids, self._pad_id)
        return Tokens(ids, b"\0" + b"\1" * (len(ids) - 1))

    def _windows(self, tokens: Tokens) -> list[Tokens]:
        """Splits a document into windows that overlap by one token, so every token is predicted exactly once."""
        size = self._limit or len(tokens.ids)
        starts = range(0, len(tokens.ids) - 1, size - 1)
        return [
            Tokens(ids, b"\0" + b"\1" * (len(ids) - 1))
            for start in starts
            for ids in [tokens.ids[start : start + size]]
        ]

    def _truncate(self, row: list[Tokens], longest: int, limit: int, *, pair: bool) -> list[Tokens]:
        if self._spec.data.on_too_long != "truncate":
            bound = "data.maxLength" if self._spec.data.max_length else "the model's context"
            raise TooLongError(f"has {self._describe_count(longest)} tokens, and {bound} is {limit}")
        # Drop the tokens after the last label, and any sequence with no label: they add nothing to the loss.
        ends = [(sequence, sequence.loss_mask.rfind(1, 0, limit) + 1) for sequence in row]
        kept = [Tokens(sequence.ids[:end], sequence.loss_mask[:end]) for sequence, end in ends if end]
        if not kept:
            before = self._describe_count(prompt_length(row[0].loss_mask))
            raise TooLongError(f"has {before} tokens before its completion, so truncating at {limit} removes it")
        if pair and (len(kept) < 2 or kept[0].ids == kept[1].ids):
            raise TooLongError(f"has sides that are identical once truncated at {limit}")
        return kept


def prompt_length(loss_mask: bytes) -> int:
    return len(loss_mask.partition(b"\1")[0])
