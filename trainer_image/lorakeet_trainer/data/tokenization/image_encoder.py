"""Tokenizes rendered text in which the chat template has printed a placeholder for each image."""

import re
from itertools import chain, repeat

import numpy as np

from lorakeet_trainer.data.image_tokens import IMAGE, distinct_images
from lorakeet_trainer.data.images.locations import describe
from lorakeet_trainer.data.images.sources import Expansion, ProcessedImages, source_key
from lorakeet_trainer.data.types import RowError, TextSpan, Tokens


class ImageEncoder:
    def __init__(self, images: ProcessedImages) -> None:
        self._images, self._placeholder = images, re.compile(re.escape(images.placeholder))

    def look_up(self, data_uri: str, source: str) -> int:
        found = self._images.collected.found.get(
            source_key(data_uri, source), "is named with escapes; write the name plainly"
        )
        problem = found if isinstance(found, str) else self._images.expansions[found]
        if isinstance(problem, str):
            raise RowError(f"{describe(source)} {problem}")
        return int(found)

    def digests(self, row: list[Tokens]) -> list[int]:
        numbers = distinct_images(np.array([token for sequence in row for token in sequence.ids], np.uint32))
        return [self._images.collected.writer.digests[number] for number in numbers]

    def _expansion(self, number: int) -> Expansion:
        expansion = self._images.expansions[number]
        assert isinstance(expansion, Expansion)
        return expansion

    def expand(self, sequences: list[list[TextSpan]], numbers: tuple[int, ...]) -> list[list[TextSpan]]:
        """Replaces each placeholder as the processor does. Each sequence is a start of the conversation."""
        counts = [sum(span.text.count(self._images.placeholder) for span in spans) for spans in sequences]
        if not counts[-1] == max(counts) == len(numbers):
            remedy = "remove model.chatTemplate, or set it to one that prints image parts in every turn that has them"
            raise RowError(f"has {len(numbers)} images, and the chat template prints {counts[-1]}; {remedy}")

        def expand_one(spans: list[TextSpan]) -> list[TextSpan]:
            texts = (self._expansion(number).text for number in numbers)
            return [span._replace(text=self._placeholder.sub(lambda _: next(texts), span.text)) for span in spans]

        return [*map(expand_one, sequences)]

    def number_tokens(self, tokens: Tokens, numbers: tuple[int, ...]) -> Tokens:
        """Gives each image token the number of its image."""
        marked = chain.from_iterable(repeat(IMAGE | number, self._expansion(number).tokens) for number in numbers)
        ids = [next(marked, -1) if token == self._images.token_id else token for token in tokens.ids]
        if -1 in ids:
            raise RowError("has the model's image token in its text; remove it")
        return tokens._replace(ids=ids)
