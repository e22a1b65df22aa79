"""Checks what `encode`, `rerank` and `classify` are given, and lays it end to end. It may be millions of tokens."""

import contextlib
import functools
import struct
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxserve.api import checks
from jaxserve.api.request_options import TextOptions, check_names, declared_options
from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.encoder.templated import SAMPLE_TEXTS, Templated, owners_before_closing
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.encoders.base import EncoderModel
from jaxserve.models.layers.decoder import Decoder
from jaxserve.text.chat import for_template

type Method = Literal["encode", "rerank", "classify"]

_BLOCK = 512
_FOR_TEXTS = ("prompt_name", "truncate", "instruct")
_ONLY_FOR = {"dimensions": "encode", "instruct": "rerank"}
_ITEMS = {
    "encode": "a string",
    "rerank": "a [query, passage] pair of strings",
    "classify": "a string, a pair of strings or a list of messages",
}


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
    dimensions: int | None


class _Block(NamedTuple):
    start: int
    single: bool

    def of(self, rows: list[Any]) -> list[Any]:
        return rows[self.start : self.start + _BLOCK]

    def error(self, index: int, problem: object) -> InvalidArgumentError:
        return InvalidArgumentError(str(problem) if self.single else f"Item {self.start + index}: {problem}")


class TextSizes(NamedTuple):
    """What an intake needs of a model. Holding the model would keep its weights from being freed."""

    vocab_size: int
    positions: int
    type_count: int = 1
    has_types: bool = False

    @classmethod
    def of(cls, model: EncoderModel | Decoder) -> "TextSizes":
        if isinstance(model, EncoderModel):
            return cls(model.vocab_size, model.max_length, model.type_count, model.has_types)
        return cls(model.config.vocab_size, model.config.rope.max_length)


class EncoderIntake:
    def __init__(self, sizes: TextSizes, declared: Declared, limit: int, tokenizer: Tokenizer | None) -> None:
        self._vocab_size, self._positions, self._type_count, self._has_types = sizes
        self._declared, self._limit, self._tokenizer = declared, limit, tokenizer
        self._pairs = declared.activation is not None
        self._backend: Any = None if tokenizer is None else _own_backend(tokenizer, declared.lower_case)
        if self._backend is not None and limit <= (frame := self._backend.num_special_tokens_to_add(self._pairs)):
            raise checks.refuse("context_length", limit, f"above the {frame} tokens that the tokenizer adds")

    def items(self, prompt: Any, input_ids: Any, options: Mapping[str, Any], method: Method | None = None) -> Items:
        """The `method` is by default `rerank` for a model that scores, and else `encode`."""
        method = method or ("rerank" if self._pairs else "encode")
        check_names(options.keys() - {"image_data"}, (*declared_options(TextOptions), *_ONLY_FOR), "option")
        given = {name: value for name, value in options.items() if value is not None}
        if "image_data" in given:
            raise InvalidArgumentError("image_data was given, but this model reads only text. Leave it out.")
        for name, own in _ONLY_FOR.items():
            if name in given and method != own:
                raise InvalidArgumentError(f"{name} has no use with {method}. Leave it out.")
        dimensions = checked_dimensions(given.get("dimensions"), self._declared.pooling.size)
        if (prompt is None) == (input_ids is None):
            raise InvalidArgumentError("Pass exactly one of prompt and input_ids.")
        form, others = ("input_ids", _FOR_TEXTS) if prompt is None else ("prompt", ("token_type_ids",))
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
            prefix = self._instruction(given) if "instruct" in given else self._prefix(given.get("prompt_name"))
            system = None if self._declared.message_format is None or self._pairs else prefix
            rows, single = self._texts(method, prompt, prefix if system is None else "")
            read = functools.partial(self._from_text, rows, truncate, system)
        blocks = (read(_Block(start, single)) for start in range(0, len(rows), _BLOCK))
        return Items(blocks, _rids(given.get("rid"), len(rows)), single, dimensions)

    def _from_ids(self, rows: list[Any], type_rows: list[Any] | None, block: _Block) -> Sequences:
        ids, lengths = _flatten("input_ids", block.of(rows), self._vocab_size, block)
        for index in np.flatnonzero((lengths == 0) | (lengths > self._limit))[:1].tolist():
            if not lengths[index]:
                raise block.error(index, "input_ids is empty. Pass at least one token.")
            raise block.error(index, self._too_long("input_ids", lengths[index]))
        types = np.zeros_like(ids)
        if type_rows is not None:
            types, counts = _flatten("token_type_ids", block.of(type_rows), self._type_count, block)
            for index in np.flatnonzero(counts != lengths)[:1].tolist():
                problem = f"token_type_ids has {counts[index]} entries for {lengths[index]} tokens. Pass one for each."
                raise block.error(index, problem)
        return Sequences(ids, types, lengths, np.zeros_like(lengths))

    def _texts(self, method: Method, prompt: Any, prefix: str) -> tuple[list[Any], bool]:
        if self._backend is None:
            raise InvalidArgumentError("prompt needs a tokenizer, and skip_tokenizer_init is set. Pass input_ids.")
        entries: Any = checks.as_list(prompt)
        if not isinstance(entries, list) and (method == "rerank" or not isinstance(entries, str)):
            expected = "a list of [query, passage] pairs" if method == "rerank" else "a string or a list of strings"
            raise checks.refuse("prompt", prompt, expected)
        part = {"encode": (), "rerank": (str,), "classify": (Mapping,)}[method]  # Of an item that is itself a list.
        single = isinstance(entries, str) or (bool(entries) and isinstance(entries[0], part))
        texts = []
        for index, entry in enumerate([entries] if single else entries):
            try:
                texts.append(self._checked_item(method, entry, prefix))
            except InvalidArgumentError as error:
                raise _Block(0, single).error(index, error) from None
        return texts, single

    def _from_text(self, texts: list[Any], truncate: bool, system: str | None, block: _Block) -> Sequences:
        """With a `system` prompt, even an empty one, each text goes through the chat template."""
        ids, types, dropped = [], [], []
        for index, encoding in enumerate(self._encodings(block.of(texts), system, block)):
            excess = max(len(encoding) - self._limit, 0)
            if excess and not truncate:
                raise block.error(index, self._too_long("prompt", len(encoding)))
            if not len(encoding):
                raise block.error(index, "prompt has no tokens, and the tokenizer adds none. Pass some text.")
            kept = _kept(self._owners(encoding, system), excess, self._declared.cut_left) if excess else slice(None)
            ids.append(np.array(encoding.ids, np.int32)[kept])
            types.append(np.array(encoding.type_ids, np.int32)[kept] * self._has_types)
            dropped.append(excess)
        flat, lengths = _flatten("the tokenizer's ids for prompt", ids, self._vocab_size, block)
        flat_types, _ = _flatten("the tokenizer's token types for prompt", types, self._type_count, block)
        return Sequences(flat, flat_types, lengths, np.array(dropped))

    def _encodings(self, items: list[Any], system: str | None, block: _Block) -> Iterator[Any]:
        assert self._tokenizer is not None
        plain = iter(self._tokenized([item for item in items if not isinstance(item, list)], system))
        for index, item in enumerate(items):
            if not isinstance(item, list):
                yield next(plain)
                continue
            try:
                yield Templated(self._tokenizer, self._declared.template, item, self._limit)
            except InvalidArgumentError as error:
                raise block.error(index, error) from None

    def _tokenized(self, texts: list[Any], system: str | None) -> list[Any]:
        if system is not None:
            texts = [self._as_chat(system, text) for text in texts]
        return self._backend.encode_batch_fast(texts, add_special_tokens=system is None)

    def _as_chat(self, system: str, text: str) -> str:
        assert self._tokenizer is not None
        flat = self._declared.message_format == "flat"
        turns = [("system", system), ("user", text)] if system else [("user", text)]
        messages: list[Any] = [
            {"role": role, "content": own if flat else [{"type": "text", "text": own}]} for role, own in turns
        ]
        try:
            return str(self._tokenizer.pretrained.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # A template can fail in any way that Python can.
            raise InvalidArgumentError(
                f"This model embeds a text through its chat template, which failed: {error}"
            ) from None

    def _owners(self, encoding: Any, system: str | None) -> list[int | None]:
        """The text that each token belongs to. What a chat template puts after any text belongs to none."""
        if system is None:
            return encoding.sequence_ids
        one, other = self._tokenized(list(SAMPLE_TEXTS), system)
        return owners_before_closing(len(encoding), one.ids, other.ids, self._limit)

    def _checked_item(self, method: Method, entry: Any, prefix: str) -> str | tuple[str, str] | list[dict[str, Any]]:
        """A text or a pair for the tokenizer, or messages for a template."""
        texts = [entry] if isinstance(entry, str) else checks.as_list(entry)
        system = [{"role": "system", "content": prefix}] * bool(prefix)
        if method == "classify" and isinstance(texts, list) and texts and isinstance(texts[0], Mapping):
            messages, images = for_template(texts)
            if images:
                raise InvalidArgumentError("A part of the messages is an image, but classify reads only text.")
            return system + messages
        count = 1 if isinstance(entry, str) else 2
        is_taken = method == "classify" or count == 1 + (method == "rerank")
        if not (
            is_taken and isinstance(texts, list) and len(texts) == count and all(isinstance(t, str) for t in texts)
        ):
            raise checks.refuse("prompt", entry, _ITEMS[method])
        try:
            for text in (prefix, *texts):
                text.encode()
        except UnicodeEncodeError:
            raise InvalidArgumentError("prompt is not valid Unicode: it has a lone surrogate. Pass UTF-8.") from None
        if count == 1:
            return prefix + texts[0]
        if self._declared.message_format is None:
            return prefix + texts[0], texts[1]
        return [*system, {"role": "query", "content": texts[0]}, {"role": "document", "content": texts[1]}]

    def _instruction(self, given: Mapping[str, Any]) -> str:
        if self._declared.message_format is None:
            raise InvalidArgumentError("instruct needs a reranker with a template, and this has none. Leave it out.")
        if "prompt_name" in given:
            raise InvalidArgumentError("instruct takes the place of the prompt that prompt_name names. Pass one.")
        return checks.text("instruct", given["instruct"])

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


def checked_dimensions(value: object, size: int) -> int | None:
    return None if value is None else checks.integer("dimensions", value, 1, size)


def _own_backend(tokenizer: Tokenizer, lower_case: bool) -> Any:
    """A copy, since users may set padding or truncation on the public one."""
    import tokenizers
    from tokenizers.normalizers import Lowercase, Sequence

    backend = tokenizers.Tokenizer.from_str(tokenizer.pretrained.backend_tokenizer.to_str())
    backend.no_padding()
    backend.no_truncation()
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
