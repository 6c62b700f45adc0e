"""Finds the answers in a rendered conversation, for any chat template.

Each answer is trained after exactly the prompt that the template builds when that answer is
generated. Usually each prompt extends the text so far, and a conversation is one sequence. Where
the template rewrites earlier turns, the answer starts a sequence of its own.
"""

from collections.abc import Callable
from functools import partial

from lorakeet.api.fields import Json
from lorakeet_trainer.data.answer_text import AnswerText
from lorakeet_trainer.data.encoder import Encoder
from lorakeet_trainer.data.fidelity import MARK, check_printed, dropped, marked_tools
from lorakeet_trainer.data.rows import Conversation, Document, Piece, Tokens
from lorakeet_trainer.data.template import ChatTemplate
from lorakeet_trainer.data.vocabulary import Vocabulary

_LOOK_ALIKE = "hold text that looks like a special token, which is trained as plain text"


class Labeller:
    def __init__(self, vocabulary: Vocabulary, note: Callable[[str], None]) -> None:
        self._encoder, self._note = Encoder(vocabulary.tokenizer_json, vocabulary.stops, vocabulary.in_data), note
        self._opener, self._eos = vocabulary.opener, vocabulary.stops[0]
        # The last is for rows with tools.
        self._texts = [
            AnswerText(ChatTemplate(source, vocabulary.variables), self._encoder, vocabulary.stops, note)
            for source in [vocabulary.template, *filter(None, [vocabulary.tool_template])]
        ]

    @property
    def corrected(self) -> bool:
        return any(each.corrected for each in self._texts)

    def label_document(self, document: Document) -> Tokens:
        text = self._encoder.hide(document.text)
        if text != document.text:
            self._note(_LOOK_ALIKE)
        return self._encoder.encode([Piece(self._opener + text + self._eos, True)])

    def closing(self) -> list[int]:
        """The tokens that the template puts after a conversation's last answer."""
        return self._encoder.encode([Piece(self._texts[0].closing(), False)]).ids

    def label(self, conversation: Conversation, *, as_printed: bool = False) -> list[Tokens]:
        """`as_printed`: the whole conversation, unlabelled, as whoever asks a reward model encodes it."""
        messages, tools = conversation.messages, conversation.tools
        if not self._encoder.is_plain(conversation.as_json):
            messages, tools = self._encoder.hide(messages), self._encoder.hide(tools)
            if (messages, tools) != (conversation.messages, conversation.tools):
                self._note(_LOOK_ALIKE)
        text = self._texts[-1 if tools else 0]
        template = text.template
        prompt_of = partial(template.render, tools=tools, prompt=True)
        whole_of = partial(template.render, tools=tools, prompt=False)
        if tools and MARK not in template.render(messages[: conversation.trained[0]], marked_tools(tools), prompt=True):
            raise dropped("a list of tools")

        def answer_of(prompt: str, turns: list[Json]) -> str:
            return text.ended(text.after(prompt, turns, whole_of), turns[-1])

        sequences: list[list[Piece]] = []
        so_far, checked = "", 0
        for index in conversation.trained:
            context, turns = messages[:index], messages[: index + 1]
            prompt = prompt_of(context)
            render = whole_of if as_printed else partial(answer_of, prompt)
            answer = render(turns)
            if not as_printed and (parted := text.with_reasoning_apart(turns[-1], answer)):
                answer = render(turns := [*context, parted])
            for earlier in range(checked, index):
                check_printed(context, earlier, prompt, prompt_of, trained=False)
            check_printed(turns, index, answer, render, trained=True, thinking_remedy=text.thinking_remedy)

            if sequences and prompt.startswith(so_far):
                sequences[-1] += [Piece(prompt[len(so_far) :], False), Piece(answer, True)]
            else:
                sequences.append([Piece(prompt, False), Piece(answer, True)])
            so_far, checked = prompt + answer, index + 1
        if as_printed:
            return [self._encoder.encode([Piece(answer, False)])]
        return [self._encoder.encode([piece for piece in pieces if piece.text]) for pieces in sequences]
