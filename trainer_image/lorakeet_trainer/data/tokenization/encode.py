"""Tokenizes rendered text, so that only the template can produce special tokens and users' text cannot.

A row may contain the characters `<|im_end|>`, which must not end a turn. So the encoder uses a copy
of the tokenizer in which each special token is renamed to a private placeholder. Look-alikes in a
row are escaped while the template renders. Before encoding, the template's special tokens become
placeholders and the look-alikes are unescaped, so they are tokenized as ordinary text.
"""

import json
import os
import re
from typing import Any

from tokenizers import Tokenizer

from lorakeet_trainer.data.row_formats.image_parts import DELIMITED
from lorakeet_trainer.data.row_formats.row_images import NO_VISION
from lorakeet_trainer.data.types import RowError, TextSpan, Tokens

# Unicode noncharacters: reserved for a program's internal use, so no text should contain them.
_ESCAPED, _SPECIAL, _END, _BOUNDARY = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3"
_UNUSABLE = re.compile(f"[{_ESCAPED}-{_BOUNDARY}\ud800-\udfff]")
_SLICE = 1 << 18
_ESCAPED_TOKEN = re.compile(f"{_ESCAPED}([0-9]+){_END}")


class Encoder:
    def __init__(self, tokenizer_json: str, stops: list[str], in_data: tuple[str, ...] = ()) -> None:
        """`in_data` lists the special tokens that a row may contain without being escaped."""
        original = json.loads(tokenizer_json)
        added = [
            token | {"special": token["special"] or token["content"] in stops} for token in original["added_tokens"]
        ]
        self._ids = {token["content"]: token["id"] for token in added if token["special"]}
        self._spellings = {token_id: text for text, token_id in self._ids.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._in_data = set(in_data)

        renamed = [
            token | {"content": f"{_SPECIAL}{token['id']}{_END}"} if token["special"] else token for token in added
        ]
        boundary = {"id": 0, "content": _BOUNDARY, "special": True}
        boundary |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        # The template writes BOS itself, and a tokenizer's saved truncation must not shorten a row.
        plain = {"added_tokens": [*renamed, boundary], "post_processor": None, "truncation": None, "padding": None}
        self._tokenizer = Tokenizer.from_str(json.dumps(original | plain))
        self._original_ids = {self._tokenizer.token_to_id(token["content"]): token["id"] for token in renamed}
        (self._boundary_id,) = self._encode(_BOUNDARY)
        # Some tokenizers put a space before whatever follows a special token, and so after a span boundary.
        self._boundary_is_neutral = self._encode(f"{_BOUNDARY}a")[1:] == self._encode(f"{_BOUNDARY}\na")[-1:]
        self._can_cache_prefix = not any(each["lstrip"] or each["single_word"] for each in added if each["special"])
        self._same_in_json = all(json.dumps(text, ensure_ascii=False)[1:-1] == text for text in self._ids)
        self._previous = self._prefix = ""
        self._prefix_ids: list[int] = []

    def is_plain(self, json_text: str) -> bool:
        """True only if `escape_special_tokens` would leave the value unchanged."""
        unusable = not json_text.isascii() and _UNUSABLE.search(json_text)
        return self._same_in_json and not unusable and not self._special.search(json_text)

    def escape_special_tokens(self, value: Any) -> Any:
        """Escapes text that looks like a special token, in any string within `value`."""
        if isinstance(value, str):
            if not value.isascii() and (found := _UNUSABLE.search(value)):
                code = ord(found[0])
                if 0xDC80 <= code <= 0xDCFF:
                    raise RowError(f"holds the byte 0x{code & 0xFF:02X}, which is not valid text; save it as UTF-8")
                if DELIMITED.search(value):
                    raise RowError(NO_VISION)
                raise RowError(f"holds U+{code:04X}, which is not a valid character; remove it")
            return self._special.sub(self._escape_match, value)
        if isinstance(value, dict):
            return {self.escape_special_tokens(key): self.escape_special_tokens(item) for key, item in value.items()}
        return [self.escape_special_tokens(item) for item in value] if isinstance(value, list) else value

    def _escape_match(self, match: re.Match[str]) -> str:
        return match[0] if match[0] in self._in_data else f"{_ESCAPED}{self._ids[match[0]]}{_END}"

    def without_last_special(self, text: str) -> str:
        last = next(reversed(list(self._special.finditer(text))), None)
        return text[: last.start()] if last and not text[last.end() :].strip() else text

    def encode(self, spans: list[TextSpan]) -> Tokens:
        texts = [self._to_placeholders(span.text) for span in spans]
        starts = None
        if not self._boundary_is_neutral:
            encoding = self._tokenizer.encode("".join(texts), add_special_tokens=False)
            ids, starts = encoding.ids, self._token_starts(encoding, texts)
        if starts is None:
            # When serving, a prompt is encoded alone, so no token may span a prompt and its completion.
            ids, starts = self._encode_with_prefix_cache(_BOUNDARY.join(texts)), [0]
            for _ in texts[1:]:
                starts.append(ids.index(self._boundary_id, starts[-1]))
                del ids[starts[-1]]
        ends = [*starts[1:], len(ids)]
        loss_mask = b"".join(
            bytes([span.trained]) * (end - start) for span, start, end in zip(spans, starts, ends, strict=True)
        )
        # Nothing comes before the first token, so nothing predicts it.
        return Tokens(list(map(self._original_ids.get, ids, ids)), b"\0" + loss_mask[1:] if loss_mask else b"")

    def pretruncate(self, spans: list[TextSpan], max_tokens: int) -> list[TextSpan]:
        """Drops text that is certainly past `max_tokens`, since encoding needs 250 bytes of memory per character."""
        if sum(len(span.text) for span in spans) <= _SLICE:
            return spans
        count = 0
        for index, (text, trained) in enumerate(spans):
            for start in range(0, len(text), _SLICE):
                if count > 2 * max_tokens + _SLICE // 100:  # Slicing adds tokens, so leave a margin.
                    return [*spans[:index], *([TextSpan(text[:start], trained)] if start else [])]
                count += len(self._encode(self._to_placeholders(text[start : start + _SLICE])))
        return spans

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _encode_with_prefix_cache(self, text: str) -> list[int]:
        """Encodes a prefix shared by consecutive rows once. It ends at a special token, where tokenizers split."""
        if self._can_cache_prefix and not (self._prefix and text.startswith(self._prefix + _SPECIAL)):
            shared = os.path.commonprefix([self._previous, text])  # noqa: RUF071 - compares text, not paths
            self._previous, self._prefix = text, shared[: max(0, shared.rfind(_SPECIAL))]
            self._prefix_ids = self._encode(self._prefix)
        return self._prefix_ids + self._encode(text[len(self._prefix) :])

    def _to_placeholders(self, text: str) -> str:
        text = self._special.sub(lambda match: f"{_SPECIAL}{self._ids[match[0]]}{_END}", text)
        return _ESCAPED_TOKEN.sub(lambda match: self._spellings[int(match[1])], text) if _ESCAPED in text else text

    @staticmethod
    def _token_starts(encoding: Any, texts: list[str]) -> list[int] | None:
        """Returns the index of each text's first token, or None if a token spans two texts."""
        starts, position = [0], 0
        for text in texts[:-1]:
            position += len(text)
            token = encoding.char_to_token(position)
            if token is None or encoding.token_to_chars(token)[0] != position:
                return None
            starts.append(token)
        return starts
