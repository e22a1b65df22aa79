"""Keeps the text of a chat's messages from becoming control tokens, such as the one that starts a system turn.

`shield` puts a `BREAK` into each control token that a message spells. Any that is still whole after the chat template
has run is the template's own. `encode` takes the breaks out again, and gives only the whole ones their ids.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

BREAK = str(10**29 + secrets.randbelow(10**29))
"""Digits come through a template's `tojson`, `trim` and `upper` unchanged."""


class ControlTokens:
    def __init__(self, backend: tokenizers.Tokenizer, ids: Mapping[str, int]) -> None:
        self._backend, self.ids = backend, ids
        self._whole = re.compile(_any_of(ids))
        unknown = getattr(backend.model, "unk_token", None)  # Text does give this one, for a character with no token.
        self._guarded = {id_: text for text, id_ in ids.items() if text != unknown}

    def encode(self, text: str) -> list[int]:
        pieces = text.split(BREAK)
        ids = plain_ids(self._backend, "".join(pieces))
        written = (self.ids[token] for piece in pieces for token in self._whole.findall(piece))
        if [id_ for id_ in ids if id_ in self._guarded] == [id_ for id_ in written if id_ in self._guarded]:
            return ids
        backend, originals = self._renamed
        renamed = "".join(self._whole.sub(lambda found: _alias(self.ids[found[0]]), piece) for piece in pieces)
        return [
            id_ for token in plain_ids(backend, renamed) for id_ in originals.get(token) or self._spelled_out(token)
        ]

    @functools.cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """The tokenizer with an alias in place of each control token, and the true ids of its added tokens."""
        backend = tokenizers.Tokenizer(self._backend.model)
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        added = self._backend.get_added_tokens_decoder()
        for id_, token in added.items():
            if token.content in self.ids:
                added[id_] = tokenizers.AddedToken(
                    _alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
        backend.add_tokens(list(added.values()))
        renumbered = backend.get_vocab()
        return backend, {renumbered[token.content]: [id_] for id_, token in added.items()}

    def _spelled_out(self, id_: int) -> list[int]:
        """Some vocabularies can merge plain characters into a control token."""
        if id_ not in self._guarded:
            return [id_]
        return [token.id for character in self._guarded[id_] for token in self._backend.model.tokenize(character)]


class Shield:
    """Breaks the given tokens in every string of a JSON value.

    A string that ends with the start of one is broken too, since the template may join it to a string with the rest.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        self._starts = re.compile(rf"(?={_any_of(tokens, unfinished=True)}).", re.DOTALL)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def plain_ids(backend: tokenizers.Tokenizer, text: str, framed: bool = False) -> list[int]:
    # The batch form releases the GIL, so a long prompt does not stall the engine's thread.
    return backend.encode_batch_fast([text], add_special_tokens=framed)[0].ids


def _alias(id_: int) -> str:
    return f"<{BREAK}:{id_}>"


def _any_of(words: Collection[str], unfinished: bool = False) -> str:
    """A pattern for the longest of `words`, shaped as a tree so that its cost does not grow with their number."""

    def after(rests: list[str], started: bool) -> str:
        branches = [
            re.escape(first) + after([rest[1:] for rest in group], True) if first else ""
            for first, group in itertools.groupby(rests, lambda rest: rest[:1])
        ]
        return f"(?:{'|'.join([*branches, r'\s*\Z'] if unfinished and started else branches)})"

    return after(sorted(words, reverse=True), False) if words else "(?!)"
