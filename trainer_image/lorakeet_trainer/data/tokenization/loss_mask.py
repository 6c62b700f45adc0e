"""Builds the loss mask of a conversation by locating its completions, for any chat template.

Each completion is trained after exactly the prompt that the template renders for it at inference.
Usually each prompt extends the text so far, and a conversation is one sequence. If the template
rewrites earlier turns, the completion starts a new sequence.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lorakeet.api.base import Json
from lorakeet_trainer.data.chat_template.completion_text import CompletionText
from lorakeet_trainer.data.chat_template.content_parts import PartsTemplate
from lorakeet_trainer.data.chat_template.render import ChatTemplate, with_time_limit
from lorakeet_trainer.data.chat_template.validate import SENTINEL, check_rendered, dropped_content_error, with_sentinel
from lorakeet_trainer.data.tokenization.encode import Encoder
from lorakeet_trainer.data.tokenization.image_encoder import ImageEncoder
from lorakeet_trainer.data.tokenization.tokenizer_info import TokenizerInfo
from lorakeet_trainer.data.types import Conversation, Document, RowError, TextSpan, Tokens

_BLOCK_COMPLETIONS = 8
_LOOK_ALIKE = "hold text that looks like a special token, which is trained as plain text"


class LossMasker:
    def __init__(
        self,
        tokenizer_info: TokenizerInfo,
        warn: Callable[[str], None],
        limit: int | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        """A conversation far longer than `limit` tokens may be truncated, which sets `was_truncated`."""
        self._limit, self.was_truncated, self._images = limit, False, images
        template_class = PartsTemplate if images else ChatTemplate
        self._warn, stops = warn, tokenizer_info.stop_tokens
        self._encoder = Encoder(tokenizer_info.tokenizer_json, stops, tokenizer_info.in_data)
        self._document_start, self._eos = tokenizer_info.document_start, stops[0]
        # One per template. Rows with tools use the last.
        self._completion_texts = [
            CompletionText(template_class(source, tokenizer_info.variables), self._encoder, stops, warn)
            for source in [tokenizer_info.template, *filter(None, [tokenizer_info.tool_template])]
        ]

    @property
    def corrected(self) -> bool:
        return any(each.corrected for each in self._completion_texts)

    def label_document(self, document: Document, *, truncate: bool = False) -> Tokens:
        text = self._encoder.escape_special_tokens(document.text)
        if text != document.text:
            self._warn(_LOOK_ALIKE)
        spans = [TextSpan(self._document_start + text + self._eos, True)]
        return self._encode(spans) if truncate else self._encoder.encode(spans)

    def closing_ids(self) -> list[int]:
        """The tokens that the template renders after a conversation's last assistant turn."""
        return self._encoder.encode([TextSpan(self._completion_texts[0].closing(), False)]).ids

    def label(self, conversation: Conversation, *, as_rendered: bool = False) -> list[Tokens]:
        """With `as_rendered`, returns the full conversation unlabelled, as a reward model's clients encode it."""
        messages, tools = conversation.messages, conversation.tools
        if not self._encoder.is_plain(conversation.as_json):
            messages, tools = self._encoder.escape_special_tokens(messages), self._encoder.escape_special_tokens(tools)
            if (messages, tools) != (conversation.messages, conversation.tools):
                self._warn(_LOOK_ALIKE)
        to_spans = partial(self._render_spans, tools=tools, as_rendered=as_rendered)
        trained = conversation.trained
        sequences = with_time_limit(
            lambda: (None if as_rendered else _in_blocks(messages, trained, to_spans)) or to_spans(messages, trained)
        )
        if not self._images:
            return [self._encode([span for span in spans if span.text]) for spans in sequences]
        expanded = self._images.expand(sequences, conversation.images)
        encoded = (self._encode([span for span in spans if span.text]) for spans in expanded)
        return [self._images.number_tokens(each, conversation.images) for each in encoded]

    def _encode(self, spans: list[TextSpan]) -> Tokens:
        kept = self._encoder.pretruncate(spans, self._limit) if self._limit else spans
        self.was_truncated |= kept is not spans
        return self._encoder.encode(kept)

    def _render_spans(
        self, messages: list[Json], trained: list[int], tools: list[Json] | None, *, as_rendered: bool
    ) -> list[list[TextSpan]]:
        text = self._completion_texts[-1 if tools else 0]
        template = text.template
        render_prompt = partial(template.render, tools=tools, prompt=True)
        render_full = partial(template.render, tools=tools, prompt=False)
        if tools and SENTINEL not in template.render(messages[: trained[0]], with_sentinel(tools), prompt=True):
            raise dropped_content_error("a list of tools")

        def completion_of(prompt: str, turns: list[Json]) -> str:
            return text.with_stop_token(text.after_prompt(prompt, turns, render_full), turns[-1])

        sequences: list[list[TextSpan]] = []
        so_far, checked = "", 0
        for index in trained:
            context, turns = messages[:index], messages[: index + 1]
            prompt = render_prompt(context)
            render = render_full if as_rendered else partial(completion_of, prompt)
            completion = render(turns)
            if not as_rendered and (split_turn := text.split_inline_reasoning(turns[-1], completion)):
                completion = render(turns := [*context, split_turn])
            for earlier in range(checked, index):
                check_rendered(context, earlier, prompt, render_prompt, trained=False)
            check_rendered(turns, index, completion, render, trained=True, thinking_remedy=text.thinking_remedy)

            if sequences and prompt.startswith(so_far):
                sequences[-1] += [TextSpan(prompt[len(so_far) :], False), TextSpan(completion, True)]
            else:
                sequences.append([TextSpan(prompt, False), TextSpan(completion, True)])
            so_far, checked = prompt + completion, index + 1
        return [[TextSpan(completion, False)]] if as_rendered else sequences


def _in_blocks(
    messages: list[Json], trained: list[int], to_spans: Callable[[list[Json], list[int]], list[list[TextSpan]]]
) -> list[list[TextSpan]] | None:
    """Avoids rendering every prompt of a long conversation, which takes quadratic time.

    Each block of completions is rendered right after the first completion, and the result is compared with the last
    completion's real prompt. Returns None for a short conversation, or if the skipped turns affect the text.
    """
    if len(trained) <= 2 * _BLOCK_COMPLETIONS:
        return None
    first, spans = trained[0], list[TextSpan]()
    with suppress(RowError):  # The slow path reports the error with the right message number.
        for start in range(1, len(trained), _BLOCK_COMPLETIONS):
            block, skipped = trained[start : start + _BLOCK_COMPLETIONS], trained[start - 1] - first
            short = [*messages[: first + 1], *messages[first + 1 + skipped : block[-1] + 1]]
            found, *others = to_spans(short, [first, *(index - skipped for index in block)])
            if others:
                return None
            spans += found[2:] if spans else found
        ((prompt, completion),) = to_spans(messages, trained[-1:])
        if "".join(span.text for span in spans[:-1]) == prompt.text and spans[-1] == completion:
            return [spans]
    return None
