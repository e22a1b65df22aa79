"""From a call's texts, ids, embeddings or messages, with their images, to token ids. Runs on the caller's thread."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.errors import InvalidArgumentError
from jaxserve.images.prompts import ImageProcessor, ImagePrompts, ImageSpan
from jaxserve.models.layers.decoder import Decoder
from jaxserve.text.chat import for_template
from jaxserve.text.parsers.markup import Markup
from jaxserve.text.tools import Tools

_TEXT_ONLY = "this model reads only text. Leave it out, or use a model with a vision tower."


@dataclass(frozen=True)
class Rendered:
    """One prompt as text, ids or embeddings."""

    prompt: str | list[int] | np.ndarray
    images: Sequence[Any] = ()
    """Those that chat messages name."""
    encode: Callable[[str], list[int]] | None = None
    """For a chat's text, in place of the tokenizer's own."""
    begun: str = ""
    """The text of a message that the output continues."""


@dataclass(frozen=True)
class Prompts:
    """A call's prompts, and how to render one."""

    items: list[Any]
    single: bool
    render: Callable[[Any], Rendered]
    max_new_tokens: int | None = SamplingParams.max_new_tokens
    """For sampling parameters that leave it out."""
    tools: Tools | None = None
    """None unless they are chats."""
    continues: bool = True
    """Whether the output goes on from the prompt's text, and so keeps a leading space."""
    returns_embedding: bool = False


class Tokenized(NamedTuple):
    ids: list[int]
    images: Sequence[ImageSpan] = ()
    embeds: np.ndarray | None = None
    """Given in place of ids, which then all equal the vocabulary's size."""


class PromptReader:
    def __init__(
        self, model: Decoder, tokenizer: Tokenizer | None, processor: ImageProcessor | None, options: EngineOptions
    ) -> None:
        self._config, self._tokenizer, self._processor = model.config, tokenizer, processor
        parsers = options.reasoning_parser, options.tool_call_parser
        self.markup = None if tokenizer is None else Markup(tokenizer, *parsers)

    def plain(self, prompt: Any, input_ids: Any, input_embeds: Any = None) -> Prompts:
        if sum(form is not None for form in (prompt, input_ids, input_embeds)) != 1:
            raise InvalidArgumentError("Pass exactly one of prompt and input_ids, or else input_embeds.")
        if input_embeds is not None:
            several = _depth(input_embeds) > 2
            return Prompts(list(input_embeds) if several else [input_embeds], not several, self._check_embeds)
        if prompt is not None:
            texts = [prompt] if isinstance(prompt, str) else checks.as_list(prompt)
            if not isinstance(texts, list):
                raise checks.refuse("prompt", prompt, "a string or a list of strings")
            return Prompts(texts, isinstance(prompt, str), _check_text)
        ids: Any = checks.as_list(input_ids)
        nested = isinstance(ids, list) and bool(ids) and isinstance(checks.as_list(ids[0]), list)
        return Prompts(ids if nested else [ids], not nested, self._check_ids)

    def chat(self, messages: Any, options: dict[str, Any]) -> Prompts:
        """Takes out of `options` those that only a chat has."""
        tokenizer, variables = self.need_tokenizer("chat"), options.pop("chat_template_kwargs", None)
        tools = Tools.parse(*(options.pop(name, None) for name in ("tools", "tool_choice", "parallel_tool_calls")))
        if not isinstance(messages, list | tuple) or not messages:
            raise checks.refuse("messages", messages, "a list of messages, or a list of such lists")
        if not isinstance(variables, Mapping | None):
            raise checks.refuse("chat_template_kwargs", variables, "a dict")
        single, variables = not isinstance(messages[0], list | tuple), dict(variables or {})
        if (effort := options.pop("reasoning_effort", None)) is not None and self.markup is not None:
            for name, value in self.markup.effort_variables(checks.text("reasoning_effort", effort)).items():
                if variables.get(name, value) not in (effort, value):
                    raise InvalidArgumentError(
                        f"reasoning_effort contradicts {name} in chat_template_kwargs. Pass one."
                    )
                variables[name] = value
        continues = bool(variables.get("continue_final_message")) or not variables.get("add_generation_prompt", True)

        def render(conversation: Any) -> Rendered:
            turns, images = for_template(conversation)
            if images and self._processor is None:
                raise InvalidArgumentError(f"A part of messages is an image, but {_TEXT_ONLY}")
            text, encode = tokenizer.render_chat(turns, tools.shown, variables)
            begun = turns[-1].get("content", "") if variables.get("continue_final_message") else ""
            begun = begun if isinstance(begun, str) else "".join(part.get("text", "") for part in begun)
            return Rendered(text, images, encode, begun)

        items = [messages] if single else list(messages)
        return Prompts(items, single, render, max_new_tokens=None, tools=tools, continues=continues)

    def image_prompts(self) -> ImagePrompts | None:
        """For one call, whose prompts then share the images that they repeat."""
        if self._processor is None:
            return None
        return self._processor.prompts(None if self._tokenizer is None else self._tokenizer.decode)

    def tokenize(
        self, rendered: Rendered, sources: list[Any], pan_and_scan: bool | None, images: ImagePrompts | None
    ) -> Tokenized:
        """`sources` are the prompt's entry of `image_data`."""
        prompt, named = rendered.prompt, rendered.images
        if isinstance(prompt, np.ndarray):
            return Tokenized([self._config.vocab_size] * len(prompt), embeds=prompt)
        encode = functools.partial(self._encode, rendered.encode)
        if images is None:
            if sources or pan_and_scan:
                raise InvalidArgumentError(f"{'image_data' if sources else 'pan_and_scan'} is given, but {_TEXT_ONLY}")
            return Tokenized(encode(prompt) if isinstance(prompt, str) else prompt)
        spare = iter(sources)  # Image parts that name no source take these, in order.
        merged = [next(spare, None) if source is None else source for source in named] + list(spare)
        if len(merged) > len(named) and any(source is not None for source in named):
            raise InvalidArgumentError(
                "image_data has more images than there are image parts without a source, so their order among the "
                "messages' own images is unclear. Give each image a part."
            )
        present = [source for source in merged if source is not None]
        return Tokenized(*images.build(prompt, present, pan_and_scan, encode))

    def need_tokenizer(self, feature: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidArgumentError(f"{feature} needs a tokenizer, but skip_tokenizer_init is set. Use token ids.")
        return self._tokenizer

    def _encode(self, encode: Callable[[str], list[int]] | None, text: str) -> list[int]:
        ids = (encode or self.need_tokenizer("prompt").encode)(text)
        return self._prompt_ids("The tokenized prompt", ids)

    def _check_embeds(self, value: object) -> Rendered:
        self._config.check_takes_embeds()
        return Rendered(checks.floats("input_embeds", value, None, self._config.hidden_size))

    def _check_ids(self, value: object) -> Rendered:
        if not (ids := self._prompt_ids("input_ids", value)):
            raise checks.refuse("input_ids", value, "a list of at least one token id")
        return Rendered(ids)

    def _prompt_ids(self, name: str, value: object) -> list[int]:
        """The image placeholder may lie outside the vocabulary."""
        size, processor = self._config.vocab_size, self._processor
        if processor is None or processor.placeholder < size:
            return checks.token_ids(name, value, size)
        ids = checks.token_ids(name, value, processor.placeholder + 1)
        checks.token_ids(name, [0 if token == processor.placeholder else token for token in ids], size)
        return ids


def _check_text(text: object) -> Rendered:
    if not isinstance(text, str):
        raise checks.refuse("prompt", text, "a string (pass token ids as input_ids)")
    return Rendered(text)


def _depth(value: object) -> int:
    """Of arrays and lists, by their first entries."""
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else getattr(value, "ndim", 0)
