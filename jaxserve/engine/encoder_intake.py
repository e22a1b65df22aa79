"""Checks what `encode` and `rerank` are given, and lays it end to end. A call may hold millions of tokens."""

import contextlib
import functools
import struct
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine import checks
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.bert import BertModel

_OPTIONS = ("rid", "token_type_ids", "prompt_name", "truncate", "image_data")
_BLOCK = 512


class Sequences(NamedTuple):
    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    dropped: np.ndarray
    """The tokens that truncation took from each."""

    def split(self, count: int) -> tuple["Sequences", "Sequences"]:
        cuts = (*[self.lengths[:count].sum()] * 2, count, count)
        first, rest = zip(*((array[:cut], array[cut:]) for array, cut in zip(self, cuts, strict=True)), strict=True)
        return Sequences(*first), Sequences(*rest)


class Items(NamedTuple):
    blocks: Iterator[Sequences]
    """Each is checked when it is asked for, so the device can be busy with those before it."""
    rids: list[str]
    single: bool


class _Block(NamedTuple):
    start: int
    single: bool

    def of(self, rows: list[Any]) -> list[Any]:
        return rows[self.start : self.start + _BLOCK]

    def error(self, index: int, problem: object) -> InvalidArgumentError:
        return InvalidArgumentError(str(problem) if self.single else f"Item {self.start + index}: {problem}")


class EncoderIntake:
    def __init__(self, model: BertModel, declared: Declared, limit: int, tokenizer: Tokenizer | None) -> None:
        self._vocab_size, self._type_count, self._positions = model.vocab_size, model.type_count, model.max_length
        self._declared, self._limit = declared, limit
        self._pairs = declared.activation is not None
        self._backend: Any = None if tokenizer is None else _own_backend(tokenizer, declared.lower_case)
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
            rows, single = _rows("input_ids", input_ids)
            types = _rows("token_type_ids", given["token_type_ids"])[0] if "token_type_ids" in given else None
            if types is not None and len(types) != len(rows):
                raise InvalidArgumentError(
                    f"token_type_ids has {len(types)} lists for {len(rows)} of input_ids. Pass one for each."
                )
            read = functools.partial(self._from_ids, rows, types)
        else:
            truncate = checks.flag("truncate", given.get("truncate", True))
            rows, single = self._texts(prompt, self._prefix(given.get("prompt_name")))
            read = functools.partial(self._from_text, rows, truncate)
        blocks = (read(_Block(start, single)) for start in range(0, len(rows), _BLOCK))
        return Items(blocks, _rids(given.get("rid"), len(rows)), single)

    def _from_ids(self, rows: list[Any], type_rows: list[Any] | None, block: _Block) -> Sequences:
        ids, lengths = _flatten("input_ids", block.of(rows), self._vocab_size, block)
        for index in np.flatnonzero((lengths == 0) | (lengths > self._limit))[:1]:
            if not lengths[index]:
                raise block.error(index, "input_ids is empty. Pass at least one token.")
            raise block.error(index, self._too_long("input_ids", lengths[index]))
        types = np.zeros_like(ids)
        if type_rows is not None:
            types, counts = _flatten("token_type_ids", block.of(type_rows), self._type_count, block)
            for index in np.flatnonzero(counts != lengths)[:1]:
                problem = f"token_type_ids has {counts[index]} entries for {lengths[index]} tokens. Pass one for each."
                raise block.error(index, problem)
        return Sequences(ids, types, lengths, np.zeros_like(lengths))

    def _texts(self, prompt: Any, prefix: str) -> tuple[list[Any], bool]:
        if self._backend is None:
            raise InvalidArgumentError("prompt needs a tokenizer, and skip_tokenizer_init is set. Pass input_ids.")
        entries: Any = checks.as_list(prompt)
        if not isinstance(entries, list) and (self._pairs or not isinstance(entries, str)):
            expected = "a list of [query, passage] pairs" if self._pairs else "a string or a list of strings"
            raise checks.refuse("prompt", prompt, expected)
        single = bool(entries) and isinstance(entries[0], str) if self._pairs else isinstance(entries, str)
        texts = []
        for index, entry in enumerate([entries] if single else entries):
            try:
                texts.append(self._checked_text(entry, prefix))
            except InvalidArgumentError as error:
                raise _Block(0, single).error(index, error) from None
        return texts, single

    def _from_text(self, texts: list[Any], truncate: bool, block: _Block) -> Sequences:
        ids, types, dropped = [], [], []
        for index, encoding in enumerate(self._backend.encode_batch_fast(block.of(texts))):
            excess = max(len(encoding) - self._limit, 0)
            if excess and not truncate:
                raise block.error(index, self._too_long("prompt", len(encoding)))
            if not len(encoding):
                raise block.error(index, "prompt has no tokens, and the tokenizer adds none. Pass some text.")
            kept = _kept(encoding.sequence_ids, excess, self._declared.cut_left) if excess else slice(None)
            ids.append(np.array(encoding.ids, np.int32)[kept])
            types.append(np.array(encoding.type_ids, np.int32)[kept])
            dropped.append(excess)
        flat, lengths = _flatten("the tokenizer's ids for prompt", ids, self._vocab_size, block)
        flat_types, _ = _flatten("the tokenizer's token types for prompt", types, self._type_count, block)
        return Sequences(flat, flat_types, lengths, np.array(dropped))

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


def _flatten(name: str, rows: list[Any], count: int, block: _Block) -> tuple[np.ndarray, np.ndarray]:
    """The ids end to end, each below `count`, and the rows' lengths."""
    if (quick := _flatten_quickly(rows, count)) is not None:
        return quick
    checked = []
    for index, row in enumerate(rows):
        try:
            checked.append(checks.token_ids(name, row, count))
        except InvalidArgumentError as error:
            raise block.error(index, error) from None
    return np.array([id_ for row in checked for id_ in row], np.int32), np.array(list(map(len, checked)), np.int64)


def _flatten_quickly(rows: list[Any], count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """None for anything unusual, right or wrong. No Python runs for each token."""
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
            raise _Block(0, count == 1).error(index, problem)
        seen.add(rid)
    return rids
