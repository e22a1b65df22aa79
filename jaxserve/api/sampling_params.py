"""How one request samples and when it stops."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

GREEDY_BELOW = 1e-6
MAX_SAMPLES = 65_536


class Grammar(NamedTuple):
    kind: str
    """json_schema, regex, ebnf, or tools for one that the engine makes."""
    text: str


class _LeftOut(int):
    """The default of `max_new_tokens`, which a method may replace with its own."""


def _param(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A value is checked when the object is made. `None` means the default, except for `max_new_tokens`."""

    max_new_tokens: int | None = _param(_LeftOut(128), "Most tokens to generate. 0 only scores the prompt.")
    min_new_tokens: int = _param(0, "Tokens to generate before any stop applies.")
    temperature: float = _param(1.0, "Divides the logits. Below 1e-6 is greedy.")
    top_p: float = _param(1.0, "Keeps the likeliest tokens that together reach this probability. 0 is greedy.")
    top_k: int = _param(-1, "Keeps this many of the likeliest tokens; -1 or 0 keeps all.")
    min_p: float = _param(0.0, "Keeps tokens at least this likely, relative to the likeliest.")
    frequency_penalty: float = _param(0.0, "Subtracted from a logit for each time the token was generated.")
    presence_penalty: float = _param(0.0, "Subtracted from a logit once the token was generated.")
    repetition_penalty: float = _param(1.0, "Scales down the logits of tokens in the prompt or the output.")
    logit_bias: Mapping[Any, float] | None = _param(None, "Token id to the amount added to its logit.")
    stop: str | Sequence[str] | None = _param(None, "Text that ends the output.")
    stop_regex: str | Sequence[str] | None = _param(None, "A regular expression whose match ends the output.")
    stop_token_ids: Sequence[int] | None = _param(None, "A token that ends the output.")
    ignore_eos: bool = _param(False, "Go on past the model's own end tokens.")
    no_stop_trim: bool = _param(False, "Keep the stop string or token in the text.")
    skip_special_tokens: bool = _param(True, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = _param(False, "Put a space between adjacent special tokens that are shown.")
    n: int = _param(1, "Samples for each prompt.")
    sampling_seed: int | None = _param(None, "Makes the samples repeatable.")
    seed: int | None = _param(None, "The same as sampling_seed.")
    json_schema: str | Mapping[str, Any] | None = _param(None, "A JSON schema that the output must follow.")
    regex: str | None = _param(None, "A regular expression that the whole output must match.")
    ebnf: str | None = _param(None, "A grammar for the output, in GBNF or Lark.")
    response_format: str | Mapping[str, Any] | None = _param(None, "OpenAI's object: text, json_object or json_schema.")
    logprobs_mode: str = _param("raw", "raw: the model's own logprobs. sampled: those after temperature and filters.")

    def __post_init__(self) -> None:
        def put(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for spec in dataclasses.fields(self):
            if getattr(self, spec.name) is None and spec.name != "max_new_tokens":
                put(spec.name, spec.default)
            if isinstance(spec.default, bool):
                put(spec.name, checks.flag(spec.name, getattr(self, spec.name)))
        for name, low, high in (
            ("temperature", 0, 1e30),
            ("top_p", 0, 1),
            ("min_p", 0, 1),
            ("frequency_penalty", -2, 2),
            ("presence_penalty", -2, 2),
            ("repetition_penalty", 1e-3, 1e3),
        ):
            put(name, checks.number(name, getattr(self, name), low, high))
        put("top_k", checks.integer("top_k", self.top_k, -1) or -1)
        put("n", checks.integer("n", self.n, 1, MAX_SAMPLES))
        put("min_new_tokens", checks.integer("min_new_tokens", self.min_new_tokens, 0, 2**30))
        if self.max_new_tokens is not None:
            if not isinstance(self.max_new_tokens, _LeftOut):
                put("max_new_tokens", checks.integer("max_new_tokens", self.max_new_tokens, 0, 2**63))
            if self.min_new_tokens > self.max_new_tokens:
                raise checks.refuse(
                    "min_new_tokens", self.min_new_tokens, f"at most max_new_tokens ({self.max_new_tokens})"
                )
        checks.choice("logprobs_mode", self.logprobs_mode, ("raw", "sampled"))
        for name in ("sampling_seed", "seed"):
            if getattr(self, name) is not None:
                put(name, checks.integer(name, getattr(self, name), -(2**63), 2**64 - 1))
        if len({self.seed, self.sampling_seed} - {None}) > 1:
            raise InvalidArgumentError("seed and sampling_seed are one parameter, but differ. Pass only one.")
        for name in ("stop", "stop_regex"):
            put(name, _stop_strings(name, getattr(self, name)))
        put("stop_token_ids", _stop_ids(self.stop_token_ids))
        put("logit_bias", _bias(self.logit_bias))
        for name in ("ignore_eos", "min_new_tokens") if self.grammar else ():
            if getattr(self, name):
                raise InvalidArgumentError(f"{name} has no use with a grammar, which says where the output may end.")

    @classmethod
    def parse(cls, value: object, max_new_tokens: int | None = 128) -> "SamplingParams":
        """From a `SamplingParams`, a dict or None. `max_new_tokens` is for one that leaves it out."""
        if isinstance(value, cls):
            left_out = isinstance(value.max_new_tokens, _LeftOut)
            return dataclasses.replace(value, max_new_tokens=max_new_tokens) if left_out else value
        if not isinstance(value, Mapping | None):
            raise checks.refuse("sampling_params", value, "a dict or a SamplingParams")
        known = [spec.name for spec in dataclasses.fields(cls)]
        for key in value or ():
            if key not in known:
                raise checks.unknown("sampling parameter", key, known)
        return cls(**{"max_new_tokens": max_new_tokens, **(value or {})})

    @functools.cached_property
    def grammar(self) -> Grammar | None:
        given = {name: getattr(self, name) for name in ("json_schema", "regex", "ebnf")}
        given["response_format"] = _schema_of(self.response_format)
        found = [(name, value) for name, value in given.items() if value is not None]
        if len(found) > 1:
            raise InvalidArgumentError(f"{found[0][0]} and {found[1][0]} are both given. Pass one grammar.")
        for name, value in found:
            if name in ("json_schema", "response_format"):
                return Grammar("json_schema", json.dumps(_json_object(name, value)))
            if not isinstance(value, str) or not value:
                raise checks.refuse(name, value, "a string that is not empty")
            return Grammar(name, value)
        return None

    @functools.cached_property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @functools.cached_property
    def filters(self) -> bool:
        """Whether some tokens are cut from the distribution."""
        return not self.greedy and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @functools.cached_property
    def adjusts(self) -> bool:
        """Whether logits change token by token, which takes a table on the device."""
        penalties = self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        return bool(penalties or self.logit_bias or self.min_new_tokens)


def _json_object(name: str, value: object) -> dict[str, Any]:
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not JSON: {error}. Pass an object, as a dict or as text.") from None
    if not isinstance(parsed, dict):
        raise checks.refuse(name, value, "a JSON object")
    return parsed


def _schema_of(response_format: object) -> object:
    match {"type": "text"} if response_format is None else _json_object("response_format", response_format):
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}, **rest} if not rest:
            return schema
    raise checks.refuse("response_format", response_format, "of type text, json_object, or json_schema with a schema")


def _stop_strings(name: str, stop: object) -> tuple[str, ...]:
    """An empty string is what a form or a table holds for none."""
    stops = [] if stop is None else [stop] if isinstance(stop, str) else checks.as_list(stop)
    if not isinstance(stops, list) or not all(isinstance(text, str) for text in stops):
        raise checks.refuse(name, stop, "a string or a list of strings")
    return tuple(filter(None, stops))


def _stop_ids(ids: object) -> tuple[int, ...]:
    return () if ids is None else tuple(checks.token_ids("stop_token_ids", list(ids) if isinstance(ids, set) else ids))


def _bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping | None):
        raise checks.refuse("logit_bias", bias, "a dict from token id to a number")
    checked = {}
    for key, amount in (bias or {}).items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        checked[checks.integer("A key of logit_bias", token, 0)] = checks.number(
            f"logit_bias[{key!r}]", amount, -1e30, 1e30
        )
    return checked
