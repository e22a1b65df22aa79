"""The text and the bytes of single tokens, and where each token lies in a text."""

import codecs
import difflib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

_BROKEN = "\ufffd"


class Place(NamedTuple):
    offset: int
    """In characters. The tokens of one character share it."""
    shown: bool = True
    """False for a token that the text leaves out, such as a start or stop token."""
    trimmed: bool = False
    """The text lacks the token's leading space, as it does where SentencePiece starts a text."""


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        self._pieces: dict[int, str] = {}

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids, False)

    def piece(self, token: int, *, trimmed: bool = False) -> str:
        if token not in self._pieces:
            # Some decoders drop the space at the start of a text, so the token is read after another.
            lead = self._backend.encode("a", add_special_tokens=False).ids
            self._pieces[token] = self.decode([*lead, token]).removeprefix(self.decode(lead))
        return self._pieces[token].removeprefix(" " if trimmed else "")

    def raw(self, token: int, *, trimmed: bool = False) -> bytes:
        """A token can be a part of a character, and then its piece does not give its bytes."""
        piece = self.piece(token)
        whole = _BROKEN not in piece or _BROKEN in self._backend.id_to_token(token)
        # llguidance marks special tokens with the byte 0xFF, and drops it.
        data = piece.encode() if whole else self._vocabulary.decode_bytes([token]) or b"\xff"
        return data.removeprefix(b" " if trimmed else b"")

    def in_decoded(self, ids: Sequence[int], text: str) -> list[Place]:
        """The places of tokens in the text that was made from them, which a stop may have cut short."""
        places, at, characters = [], 0, codecs.getincrementaldecoder("utf-8")("replace")
        for token in ids:
            piece, special = self.piece(token), token in self.special_ids
            if special or piece.startswith(" "):  # A character that was begun will not be finished.
                at += len(characters.decode(b"", final=True))
            if special and text.startswith(f" {piece}", at):  # From spaces_between_special_tokens.
                at += 1
            if at >= len(text) or (special and not text.startswith(piece, at)):
                places.append(Place(min(at, len(text)), shown=False))
                continue
            spaces = len(piece) - len(piece.lstrip(" "))
            trimmed = bool(text[at : at + spaces].strip(" "))
            places.append(Place(at, trimmed=trimmed))
            at += len(characters.decode(self.raw(token, trimmed=trimmed)))
        return places

    def count(self, text: str) -> int:
        return len(self._backend.encode_batch_fast([text], add_special_tokens=False)[0])

    def in_encoded(self, ids: list[int], text: str) -> list[Place]:
        """The places of tokens in the text that they were made from, which the tokenizer may have normalised."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        own, spans = encoding.ids, encoding.offsets
        added = len(ids) - len(own)
        blocks: Sequence[tuple[int, int, int]] = [(added, 0, len(own))]
        if ids[added:] != own:  # More than a start token was put in: an end token, or an image's.
            blocks = difflib.SequenceMatcher(None, ids, own).get_matching_blocks()
        found = {first + step: spans[source + step] for first, source, size in blocks for step in range(size)}
        places, at = [], 0
        for index, token in enumerate(ids):
            start, end = found.get(index, (at, at))
            start = min(start, at)  # Some tokenizers leave a token's leading space out of its span.
            trimmed = self.piece(token).startswith(" ") and not text[start : start + 1].isspace()
            places.append(Place(start, index in found, trimmed))
            at = end
        return places

    @functools.cached_property
    def special_ids(self) -> set[int]:
        return {id_ for id_, token in self._backend.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def _vocabulary(self) -> Any:
        import llguidance.hf

        return llguidance.hf.from_tokenizer(self._tokenizer, eos_token=0, slices=[])


class StreamPlaces:
    """For one request's deltas, whose text may lag behind their tokens. So a token that a stop will cut has a place."""

    def __init__(self, spelling: Spelling | None, start: int) -> None:
        self._spelling, self._at, self._begun = spelling, start, False
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, ids: Sequence[int], text: str) -> list[Place]:
        if (spelling := self._spelling) is None:
            return [Place(0)] * len(ids)
        places = []
        for token in ids:
            piece = spelling.piece(token)
            shown = token not in spelling.special_ids or piece in text
            trimmed = not self._begun and bool(text) and piece.startswith(" ") and not text.startswith(" ")
            places.append(Place(self._at, shown, trimmed))
            if shown:
                self._at += len(self._characters.decode(spelling.raw(token, trimmed=trimmed)))
                self._begun = True
        return places
