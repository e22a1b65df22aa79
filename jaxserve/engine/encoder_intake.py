"""Checks what `encode` and `rerank` are given, and lays it end to end. A call may hold millions of tokens."""

import contextlib
import struct
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.bert import BertModel

_OPTIONS = ("rid", "token_type_ids", "prompt_name", "truncate", "image_data")
_TOKENIZED_AT_ONCE = 1024  # The tokenizer's own records take about a hundred bytes a token.


class Sequences(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    dropped: list[int]
    """The tokens that truncation took from each."""


class Items(NamedTuple):
    sequences: Sequences
    rids: list[str]
    single: bool


class EncoderIntake:
    def __init__(self, model: BertModel, declared: Declared, limit: int, tokenizer: Tokenizer | None) -> None:
        self._vocab_size, self._type_count, self._positions = model.vocab_size, model.type_count, model.max_length
        self._declared, self._limit = declared, limit
        self._pairs = declared.activation is not None
        self._backend = None if tokenizer is None else _own_backend(tokenizer, declared.lower_case)
        if self._backend is not None and limit <= (frame := self._backend.num_special_tokens_to_add(self._pairs)):
            raise checks.refuse("context_length", limit, f"above the {frame} tokens that the tokenizer adds")

    def items(self, prompt: Any, input_ids: Any, options: Mapping[str, Any]) -> Items:
        for name in options:
            if name not in _OPTIONS:
                raise checks.unknown("option", name, _OPTIONS[:-1])
        given = {name: value for name, value in options.items() if value is not None}
        if "image_data" in given:
            raise InvalidArgumentError("image_data was given, but this model reads only text. Leave it out.")
        if (prompt is None) == (input_ids is None):
            raise InvalidArgumentError("Pass exactly one of prompt and input_ids.")
        form, others = ("input_ids", ("prompt_name", "truncate")) if prompt is None else ("prompt", ("token_type_ids",))
        for name in others:
            if name in given:
                raise InvalidArgumentError(f"{name} has no use with {form}. Leave it out.")
        if prompt is None:
            sequences, single = self._from_ids(input_ids, given.get("token_type_ids"))
        else:
            truncate = checks.flag("truncate", given.get("truncate", True))
            sequences, single = self._from_text(prompt, self._prefix(given.get("prompt_name")), truncate)
        return Items(sequences, _rids(given.get("rid"), len(sequences.lengths)), single)

    def _from_ids(self, input_ids: Any, token_type_ids: Any) -> tuple[Sequences, bool]:
        rows, single = _rows("input_ids", input_ids)
        ids, lengths = _flatten("input_ids", rows, self._vocab_size, single)
        for index in np.flatnonzero((lengths == 0) | (lengths > self._limit))[:1]:
            if not lengths[index]:
                raise _in_item(index, single, "input_ids is empty. Pass at least one token.")
            raise _in_item(index, single, self._too_long("input_ids", lengths[index]))
        types = np.zeros_like(ids)
        if token_type_ids is not None:
            types, counts = _flatten(
                "token_type_ids", _rows("token_type_ids", token_type_ids)[0], self._type_count, single
            )
            if len(counts) != len(lengths):
                raise InvalidArgumentError(
                    f"token_type_ids has {len(counts)} lists for {len(lengths)} of input_ids. Pass one for each."
                )
            for index in np.flatnonzero(counts != lengths)[:1]:
                problem = f"token_type_ids has {counts[index]} entries for {lengths[index]} tokens. Pass one for each."
                raise _in_item(index, single, problem)
        return Sequences(ids, types, lengths, [0] * len(lengths)), single

    def _from_text(self, prompt: Any, prefix: str, truncate: bool) -> tuple[Sequences, bool]:
        if self._backend is None:
            raise InvalidArgumentError("prompt needs a tokenizer, and skip_tokenizer_init is set. Pass input_ids.")
        entries: Any = checks.as_list(prompt)
        if not isinstance(entries, list) and (self._pairs or not isinstance(entries, str)):
            expected = "a list of [query, passage] pairs" if self._pairs else "a string or a list of strings"
            raise checks.refuse("prompt", prompt, expected)
        single = bool(entries) and isinstance(entries[0], str) if self._pairs else isinstance(entries, str)
        inputs = []
        for index, entry in enumerate([entries] if single else entries):
            try:
                inputs.append(self._checked_text(entry, prefix))
            except InvalidArgumentError as error:
                raise _in_item(index, single, error) from None

        ids, types, dropped = [], [], []
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            encodings = self._backend.encode_batch_fast(inputs[start : start + _TOKENIZED_AT_ONCE])
            for index, encoding in enumerate(encodings, start):
                excess = max(len(encoding) - self._limit, 0)
                if excess and not truncate:
                    raise _in_item(index, single, self._too_long("prompt", len(encoding)))
                if not len(encoding):
                    raise _in_item(index, single, "prompt has no tokens, and the tokenizer adds none. Pass some text.")
                kept = _kept(encoding.sequence_ids, excess, self._declared.cut_left) if excess else slice(None)
                ids.append(np.array(encoding.ids, np.int32)[kept])
                types.append(np.array(encoding.type_ids, np.int32)[kept])
                dropped.append(excess)
        flat, lengths = _flatten("the tokenizer's ids for prompt", ids, self._vocab_size, single)
        flat_types, _ = _flatten("the tokenizer's token types for prompt", types, self._type_count, single)
        return Sequences(flat, flat_types, lengths, dropped), single

    def _checked_text(self, entry: Any, prefix: str) -> str | tuple[str, str]:
        texts = checks.as_list(entry) if self._pairs else [entry]
        if not isinstance(texts, list) or len(texts) != 1 + self._pairs or not all(isinstance(t, str) for t in texts):
            raise checks.refuse("prompt", entry, "a [query, passage] pair of strings" if self._pairs else "a string")
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError:
            raise InvalidArgumentError("prompt is not valid Unicode: it has a lone surrogate. Pass UTF-8.") from None
        return (prefix + texts[0], texts[1]) if self._pairs else prefix + texts[0]

    def _prefix(self, name: Any) -> str:
        prompts, default = self._declared.prompts, self._declared.default_prompt
        if name is None:
            return "" if default is None else prompts[default]
        if not prompts:
            raise InvalidArgumentError("prompt_name was given, but the checkpoint declares no prompts. Leave it out.")
        return prompts[checks.choice("prompt_name", name, prompts)]

    def _too_long(self, name: str, length: int) -> str:
        more = f", or raise context_length, up to {self._positions}" * (self._limit < self._positions)
        return f"{name} has {length} tokens, but the limit is {self._limit}. Shorten it{more}."


def _own_backend(tokenizer: Tokenizer, lower_case: bool) -> Any:
    """A copy, since users may set padding or truncation on the public one."""
    import tokenizers
    from tokenizers.normalizers import Lowercase, Sequence

    backend = tokenizers.Tokenizer.from_str(tokenizer.pretrained.backend_tokenizer.to_str())
    if lower_case:
        backend.normalizer = Lowercase() if backend.normalizer is None else Sequence([Lowercase(), backend.normalizer])
    return backend


def _kept(owners: list[int | None], excess: int, cut_left: bool) -> np.ndarray:
    """The tokens that are left once `excess` are taken, from the longer text first. Special tokens have no owner.

    The tokenizer's own truncation would not say how much it took.
    """
    owner = np.array(owners, float)
    shorter, longer = sorted((np.flatnonzero(owner == text) for text in (0, 1)), key=len)
    room = len(shorter) + len(longer) - excess
    share = min(len(shorter), room // 2)
    kept = np.isnan(owner)
    for places, count in ((shorter, share), (longer, room - share)):
        kept[places[len(places) - count :] if cut_left else places[:count]] = True
    return kept


def _rows(name: str, value: Any) -> tuple[list[Any], bool]:
    """The sequences, and whether one was given by itself."""
    rows = list(value) if isinstance(value, np.ndarray) and value.ndim > 1 else checks.as_list(value)
    if not isinstance(rows, list):
        raise checks.refuse(name, value, "a list of ids, or a list of such lists")
    single = not isinstance(checks.as_list(rows[0]), list) if rows else np.ndim(value) == 1
    return [rows] if single else rows, single


def _flatten(name: str, rows: list[Any], count: int, single: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids end to end, each below `count`, and the rows' lengths."""
    if (quick := _flatten_quickly(rows, count)) is not None:
        return quick
    checked = []
    for index, row in enumerate(rows):
        try:
            checked.append(checks.token_ids(name, row, count))
        except InvalidArgumentError as error:
            raise _in_item(index, single, error) from None
    return np.array([id_ for row in checked for id_ in row], np.int32), np.array(list(map(len, checked)), np.int64)


def _flatten_quickly(rows: list[Any], count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """None for anything unusual, right or wrong. The device is idle meanwhile, so no Python runs for each token."""
    kinds, flat = set(map(type, rows)), None
    if kinds == {np.ndarray} and all(row.ndim == 1 and row.dtype.kind in "iu" for row in rows):
        flat = np.concatenate(rows)
    elif kinds == {list}:
        with contextlib.suppress(struct.error, TypeError):  # Unlike NumPy, this refuses floats and strings.
            flat = np.frombuffer(b"".join([struct.Struct(f"{len(row)}i").pack(*row) for row in rows]), np.int32)
    if flat is None or not flat.size or (least := flat.min()) < 0 or flat.max() >= count:
        return None
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if kinds == {list} and least <= 1:  # True and False were packed as 1 and 0.
        places, ends = np.flatnonzero(flat <= 1), np.cumsum(lengths)
        if any(bool in set(map(type, rows[row])) for row in np.unique(np.searchsorted(ends, places, "right"))):
            return None
    return flat.astype(np.int32, copy=False), lengths


def _rids(given: Any, count: int) -> list[str]:
    if given is None:
        call = uuid.uuid4().hex
        return [f"{call}_{index}" for index in range(count)]
    rids = [given] if isinstance(given, str) else checks.as_list(given)
    if not isinstance(rids, list) or len(rids) != count:
        raise checks.refuse("rid", given, f"a list of {count} different strings, one for each item")
    seen = set()
    for index, rid in enumerate(rids):
        if not isinstance(rid, str) or not rid or rid in seen:
            problem = checks.refuse("rid", rid, "a string that is not empty and that no other item has")
            raise _in_item(index, count == 1, problem)
        seen.add(rid)
    return rids


def _in_item(index: int, single: bool, problem: object) -> InvalidArgumentError:
    return InvalidArgumentError(str(problem) if single else f"Item {index}: {problem}")
