"""The keywords of `generate`, `chat`, `score`, `encode`, `rerank` and `classify`. Only this file lists them.

An option's class says which methods take it. They are typed dicts because only those can give `**options` a signature
that editors and mypy read. The sidecar and its client carry every option that has a field of its name in the proto.
"""

import functools
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

type Each[T] = T | Sequence[T | None] | None
"""One value for all prompts, or a list with one for each."""
type Positions = Sequence[int] | slice

MAX_LOGPROBS = 4_000_000
"""The default of `max_logprobs`. They take about 100 bytes each."""


@dataclass(frozen=True)
class Option:
    help: str
    check: Callable[[str, Any], Any] | None = None
    """From the name and a value to its plain form. What depends on the model is checked where the option is used."""
    holds_list: bool = False
    """A list of numbers is one value, and not one for each prompt."""
    holds_names: bool = False
    """So is a list of strings."""
    everywhere: bool = False
    """It is also a key of OpenAI's bodies, and a switch of the `generate` command."""

    def is_one_value(self, values: list[Any]) -> bool:
        names = self.holds_names and all(isinstance(value, str) for value in values)
        return names or (self.holds_list and all(map(_is_number, values)))


class _Named(TypedDict, total=False):
    rid: Annotated[Each[str], Option("The request's id, for `abort`.")]


class DecoderOptions(_Named, total=False):
    """For every method that runs a decoder."""

    priority: Annotated[Each[int], Option("Higher ones start first.", functools.partial(checks.integer, low=-(2**31)))]
    lora_path: Annotated[Each[str], Option("The name of a loaded adapter.")]
    caller: Annotated[Each[str], Option("Calls with one name share one caller's part of the slots.", checks.text)]
    cache_salt: Annotated[Each[str], Option("Requests share prefixes and images only if theirs match.", checks.text)]
    pan_and_scan: Annotated[Each[bool], Option("Also show long images in strips.", checks.flag, everywhere=True)]


class _Steered(DecoderOptions, total=False):
    steering: Annotated[Each[Mapping[int, ArrayLike]], Option("A vector to add to each of some hidden states.")]
    steering_positions: Annotated[Each[Positions], Option("Where to add them.", holds_list=True)]
    hooks: Annotated[Each[str], Option("The name of some loaded hooks.")]


class RequestOptions(_Steered, total=False):
    """For `generate` and `chat`."""

    return_logprob: Annotated[Each[bool], Option("Return logprobs.", checks.flag)]
    logprob_start_len: Annotated[Each[int], Option("The first prompt token to score; -1 scores none.")]
    top_logprobs_num: Annotated[Each[int], Option("Also return this many of the likeliest tokens.")]
    token_ids_logprob: Annotated[Each[Sequence[int]], Option("Also return these ids' logprobs.", holds_list=True)]
    max_logprobs: Annotated[
        Each[int], Option("Most logprobs for all samples of a prompt.", functools.partial(checks.integer, low=1))
    ]
    return_routed_experts: Annotated[Each[bool], Option("Return the experts that each token chose.", checks.flag)]
    return_hidden_states: Annotated[
        Each[bool | Literal["last"] | Sequence[int]], Option("The hidden states to return.", holds_list=True)
    ]
    return_logits: Annotated[Each[bool | Positions], Option("The positions whose logits to return.", holds_list=True)]
    capture: Annotated[Each[Sequence[str]], Option("The sites whose values to return.", holds_names=True)]


class _WithImages(TypedDict, total=False):
    """`generate` takes them by position too."""

    image_data: Annotated[Any, Option("A prompt's image or images; for several prompts, an entry for each.")]


class ChatOptions(RequestOptions, _WithImages, total=False):
    """For `chat`. These have one value for the whole call."""

    tools: Annotated[Sequence[Any] | None, Option("The functions that the model may call, in OpenAI's shape.")]
    tool_choice: Annotated[str | Mapping[str, Any] | None, Option("auto, none, required, or the function to call.")]
    parallel_tool_calls: Annotated[bool | None, Option("False allows one call at most.")]
    reasoning_effort: Annotated[str | None, Option("How much to reason, for a template that reads it.")]
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Option("Variables of the chat template.")]


class ScoreOptions(_Steered, _WithImages, total=False):
    """For `score`."""


class TextOptions(_Named, total=False):
    """For `encode`, `rerank` and `classify`. Each of these has one value for the whole call."""

    token_type_ids: Annotated[ArrayLike | None, Option("The text of a pair that each of `input_ids` belongs to.")]
    prompt_name: Annotated[str | None, Option("One of the checkpoint's prompts, to put before each text.")]
    truncate: Annotated[bool | None, Option("False refuses a text that is too long, in place of cutting it.")]


class ClassifyOptions(DecoderOptions, TextOptions, total=False):
    """For `classify`."""


class RerankOptions(ClassifyOptions, total=False):
    """For `rerank`."""

    instruct: Annotated[str | None, Option("What makes a passage relevant, for a model that has a prompt template.")]


class EncodeOptions(DecoderOptions, TextOptions, _WithImages, total=False):
    """For `encode`."""

    dimensions: Annotated[int | None, Option("Keeps only so many entries of the vector.")]


@functools.cache
def declared_options(options: type) -> Mapping[str, Option]:
    """The options of one of the classes above, by name."""
    hints = typing.get_type_hints(options, include_extras=True)
    return MappingProxyType({name: hint.__metadata__[0] for name, hint in hints.items()})


def offered_everywhere() -> dict[str, Option]:
    return {name: option for name, option in declared_options(RequestOptions).items() if option.everywhere}


def check_names(given: Iterable[str], known: Iterable[str], kind: str = "argument") -> None:
    known = list(known)
    for name in given:
        if name not in known:
            raise checks.unknown(kind, name, known)


def for_each_prompt(name: str, value: object, count: int, option: Option | None = None) -> Sequence[Any]:
    """From one value for all prompts, or a list with one for each."""
    values = checks.as_list(value)
    if not isinstance(values, list) or (option is not None and option.is_one_value(values)):
        return [values] * count
    if len(values) != count:
        raise InvalidArgumentError(
            f"{name} has {len(values)} entries for {count} prompts. Pass one value, or one for each."
        )
    return values


class PerPrompt:
    """A call's `RequestOptions`, prompt by prompt."""

    def __init__(self, options: Mapping[str, Any], count: int) -> None:
        self._declared = declared_options(RequestOptions)
        self._columns = {
            name: for_each_prompt(name, value, count, self._declared[name]) for name, value in options.items()
        }

    def column(self, name: str) -> Sequence[Any]:
        """The values as they were given; empty if the option was not."""
        return self._columns.get(name, ())

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        """One prompt's options, checked and frozen. Those that it leaves out are None."""
        values: dict[str, Any] = dict.fromkeys(self._declared)
        for name, column in self._columns.items():
            value, check = column[index], self._declared[name].check
            values[name] = value if value is None or check is None else check(name, value)
        return MappingProxyType(values)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
