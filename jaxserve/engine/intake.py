"""From the arguments of `generate` and `chat` to checked requests. Runs on the caller's thread."""

import functools
import random
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine import checks
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.image_prompts import ImagePrompts, images_per_prompt
from jaxserve.engine.images import ImageProcessor
from jaxserve.engine.limits import Limits
from jaxserve.engine.looking import Looking, PerToken, Steering
from jaxserve.engine.messages import for_template
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.pages import ImageSpan
from jaxserve.engine.reasoning import Reasoning
from jaxserve.engine.request import LogprobOptions, Request
from jaxserve.engine.sampling import MAX_TOP_LOGPROBS, pack_settings
from jaxserve.engine.sampling_params import SamplingParams
from jaxserve.engine.text import TextStream
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder

_PER_PROMPT = (
    "sampling_params",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "return_routed_experts",
    "pan_and_scan",
    "return_hidden_states",
    "return_logits",
    "lora_path",
    "steering",
    "steering_positions",
    "priority",
    "rid",
)
_TEXT_ONLY = "this model reads only text. Leave it out, or use a model with a vision tower."
_LISTS = ("token_ids_logprob", "return_hidden_states", "return_logits", "steering_positions")
"""Their one value may itself be a list of integers."""


@dataclass(frozen=True)
class Prompts:
    """A call's prompts, and how to turn one into a text or ids, and the images that it names."""

    items: list[Any]
    single: bool
    render: Callable[[Any], tuple[str | list[int] | np.ndarray, list[Any]]]
    max_new_tokens: int | None = SamplingParams.max_new_tokens
    templated: bool = False
    embeds: bool = False


class Intake:
    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        tokenizer: Tokenizer | None,
        processor: ImageProcessor | None,
        eos_ids: frozenset[int],
        adapters: Adapters,
        options: EngineOptions,
    ) -> None:
        self._config, self._limits, self._tokenizer, self._eos_ids = model.config, limits, tokenizer, eos_ids
        self._experts_per_token = model.experts_per_token
        self._processor, self._image_tokens = processor, None if model.vision is None else model.vision.tokens
        self._seeds = random.Random(options.random_seed)
        self._adapters, self._one_host = adapters, options.nnodes == 1
        self._reasons = options.reasoning_parser is not None
        self.grammars = None if tokenizer is None else Grammars(tokenizer, model.config.vocab_size, eos_ids)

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
            return Prompts(texts, isinstance(prompt, str), lambda text: (_checked_text(text), []))
        ids = checks.as_list(input_ids)
        nested = isinstance(ids, list) and bool(ids) and isinstance(checks.as_list(ids[0]), list)
        return Prompts(ids if nested else [ids], not nested, lambda ids: (self._check_ids(ids), []))  # type: ignore[arg-type]

    def chat(self, messages: Any, tools: Any, variables: Any) -> Prompts:
        tokenizer = self._need_tokenizer("chat")
        if not isinstance(messages, list | tuple) or not messages:
            raise checks.refuse("messages", messages, "a list of messages, or a list of such lists")
        if not isinstance(variables, Mapping | None):
            raise checks.refuse("chat_template_kwargs", variables, "a dict")
        single = not isinstance(messages[0], list | tuple)

        def render(conversation: Any) -> tuple[str, list[Any]]:
            turns, images = for_template(conversation)
            if images and self._image_tokens is None:
                raise InvalidArgumentError(f"A part of messages is an image, but {_TEXT_ONLY}")
            return tokenizer.render_chat(turns, tools, variables or {}), images

        return Prompts([messages] if single else list(messages), single, render, None, templated=True)

    def requests(self, prompts: Prompts, streams: bool, options: Mapping[str, Any]) -> list[Request]:
        """Ordered by prompt, then sample. Raises before any of them exists for the engine."""
        for name in options:
            if name not in (*_PER_PROMPT, "image_data"):
                raise checks.unknown("argument", name, (*_PER_PROMPT, "image_data", "stream"))
        count = len(prompts.items)
        columns = {name: _per_prompt(name, options.get(name), count) for name in _PER_PROMPT}
        if isinstance(rid := options.get("rid"), str) and count > 1:
            raise checks.refuse("rid", rid, f"a list of {count} different strings, one for each prompt")

        image_data = images_per_prompt(options.get("image_data"), count, prompts.single)
        images = None
        if self._image_tokens is not None and self._processor is not None:
            images = ImagePrompts(self._image_tokens, self._processor, self._tokenizer)
        checked: dict[int, SamplingParams] = {}  # By identity: one dict usually serves every prompt.
        requests: list[Request] = []
        rids: set[str] = set()
        for index, item in enumerate(prompts.items):
            with _naming_item(None if prompts.single else index):
                given = {name: column[index] for name, column in columns.items()}
                if (key := id(given["sampling_params"])) not in checked:
                    checked[key] = self._check_params(given["sampling_params"], prompts.max_new_tokens)
                rid = uuid.uuid4().hex if given["rid"] is None else given["rid"]
                names = {rid, *_result_ids(rid, checked[key].n)} if isinstance(rid, str) and rid else None
                if not names or names & rids:
                    raise checks.refuse("rid", rid, "a string that is not empty and that no other prompt or sample has")
                rids |= names
                prompt, named = prompts.render(item)
                if isinstance(prompt, np.ndarray):
                    if image_data[index] or given["logprob_start_len"] not in (None, -1):
                        raise InvalidArgumentError("input_embeds has no ids, so it takes no images or prompt logprobs.")
                    given["input_embeds"], ids, spans = (
                        prompt,
                        [self._config.vocab_size] * len(prompt),
                        list[ImageSpan](),
                    )
                else:
                    encode = functools.partial(self._encode, templated=prompts.templated)
                    ids, spans = _tokenize(prompt, named, image_data[index], given["pan_and_scan"], encode, images)
                self._check_length(ids, checked[key])
                for request in self._samples(ids, checked[key], rid, given, streams, prompts.templated):
                    request.images, request.embeds = spans, prompts.embeds
                    requests.append(request)
        # An explicit False switches them off: SGLang's callers pass it along with these options.
        if requests and all(value is None for value in columns["return_logprob"]):
            for name in ("logprob_start_len", "top_logprobs_num", "token_ids_logprob"):
                if any(value not in (None, -1 if name == "logprob_start_len" else 0) for value in columns[name]):
                    raise InvalidArgumentError(f"{name} has no effect without return_logprob=True. Pass that too.")
        return requests

    def _samples(
        self, ids: list[int], params: SamplingParams, rid: str, given: Mapping[str, Any], streams: bool, chats: bool
    ) -> Iterator[Request]:
        logprobs, routed = self._logprob_options(given, len(ids)), given["return_routed_experts"]
        if routed is not None and checks.flag("return_routed_experts", routed) and not self._experts_per_token:
            raise InvalidArgumentError("return_routed_experts needs a model with experts, and this one is dense.")
        seed = params.seed if params.sampling_seed is None else params.sampling_seed
        seed = self._seeds.getrandbits(64) if seed is None else seed
        context, rope = self._limits.context_length, self._config.rope
        restart_at = rope.recomputes_at if len(ids) <= (rope.recomputes_at or 0) else None
        priority = 0 if given["priority"] is None else checks.integer("priority", given["priority"], -(2**31))
        reasoning = Reasoning.after(ids, self._tokenizer) if self._reasons and self._tokenizer else None
        most = context if params.max_new_tokens is None else min(len(ids) + params.max_new_tokens, context)
        adapter = None if given["lora_path"] is None else self._adapters[given["lora_path"]]
        steering = Steering.parse(given["steering"], given["steering_positions"], len(ids), most, self._config)
        embeds = given.get("input_embeds")
        salt = b"".join(part.digest for part in (adapter, steering) if part)
        salt += b"" if embeds is None else uuid.uuid4().bytes
        if not self._one_host and not any(given["return_logits"] is off for off in (None, False)):
            raise InvalidArgumentError("return_logits needs nnodes=1. Use top_logprobs_num or token_ids_logprob.")
        for sample, result_id in enumerate(_result_ids(rid, params.n)):
            constraint = None
            if params.grammar is not None and self.grammars is not None:
                constraint = self.grammars.start(params.grammar, reasoning is not None and reasoning.open)
            yield Request(
                priority=priority,
                constraint=constraint,
                reasoning=reasoning if chats else None,
                tokens=list(ids),
                salt=salt + b"%d" % rope.regime(len(ids)),
                restart_at=restart_at,
                later_salt=salt + b"%d" % rope.regime((restart_at or 0) + 1),
                max_length=most,
                adapter=adapter,
                steering=steering,
                input_embeds=embeds,
                looking=Looking.parse(given["return_hidden_states"], given["return_logits"], len(ids), self._config),
                rid=rid,
                result_id=result_id,
                params=params,
                settings=pack_settings(params, seed, sample, len(ids)),
                prompt_length=len(ids),
                stop_ids=self._stop_ids(params),
                text=None
                if self._tokenizer is None
                else TextStream(self._tokenizer, ids if embeds is None else [], params),
                streams=streams,
                speculates=self._limits.drafts > 0,
                logprobs=logprobs,
                routed=PerToken((self._config.num_layers, self._experts_per_token), np.int32) if routed else None,
            )

    def _stop_ids(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self._eos_ids)

    def _check_params(self, value: object, max_new_tokens: int | None) -> SamplingParams:
        params = SamplingParams.parse(value, max_new_tokens=max_new_tokens)
        vocab_size = self._config.vocab_size
        checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        for token in params.logit_bias or ():
            checks.integer("A key of logit_bias", token, 0, vocab_size - 1)
        if params.min_new_tokens and len(self._stop_ids(params)) == vocab_size:
            raise InvalidArgumentError(
                "stop_token_ids holds every token, so min_new_tokens cannot be met. Leave some out."
            )
        if params.stop:
            self._need_tokenizer("stop")
        if params.grammar is not None:
            self._need_tokenizer(params.grammar.kind)
        return params

    def _check_length(self, ids: list[int], params: SamplingParams) -> None:
        if not ids:
            raise InvalidArgumentError("prompt is empty. Pass at least one token.")
        limit = self._limits.context_length
        if len(ids) + (params.max_new_tokens != 0) > limit:
            by_cache = limit == self._limits.total_tokens
            raise InvalidArgumentError(
                f"The prompt has {len(ids)} tokens, but {'the cache' if by_cache else 'the context'} holds {limit} for "
                f"prompt and output together. Shorten it{self._length_remedy(by_cache)}."
            )

    def _length_remedy(self, by_cache: bool) -> str:
        if self._limits.context_length == self._config.rope.max_length:
            return ""
        return ", or raise max_total_tokens" if by_cache else ", or raise context_length"

    def _logprob_options(self, given: Mapping[str, Any], length: int) -> LogprobOptions | None:
        start, top, ids = given["logprob_start_len"], given["top_logprobs_num"], given["token_ids_logprob"]
        start = -1 if start is None else checks.integer("logprob_start_len", start, -1, length)
        top = (
            0
            if top is None
            else checks.integer("top_logprobs_num", top, 0, min(MAX_TOP_LOGPROBS, self._config.vocab_size))
        )
        if ids is not None and not (ids := checks.token_ids("token_ids_logprob", ids, self._config.vocab_size)):
            raise checks.refuse("token_ids_logprob", ids, "None or a list of at least one token id")
        if given["return_logprob"] is not None and checks.flag("return_logprob", given["return_logprob"]):
            return LogprobOptions(length if start == -1 else start, top, ids or [])
        return None

    def _encode(self, text: str, templated: bool) -> list[int]:
        ids = self._need_tokenizer("prompt").encode(text, templated=templated)
        return self._prompt_ids("The tokenized prompt", ids)

    def _check_embeds(self, value: object) -> tuple[np.ndarray, list[Any]]:
        return checks.floats("input_embeds", value, None, self._config.hidden_size), []

    def _check_ids(self, value: object) -> list[int]:
        if not (ids := self._prompt_ids("input_ids", value)):
            raise checks.refuse("input_ids", value, "a list of at least one token id")
        return ids

    def _prompt_ids(self, name: str, value: object) -> list[int]:
        """The image placeholder may lie outside the vocabulary."""
        size, tokens = self._config.vocab_size, self._image_tokens
        if tokens is None or tokens.placeholder < size:
            return checks.token_ids(name, value, size)
        ids = checks.token_ids(name, value, tokens.placeholder + 1)
        checks.token_ids(name, [0 if token == tokens.placeholder else token for token in ids], size)
        return ids

    def _need_tokenizer(self, feature: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidArgumentError(f"{feature} needs a tokenizer, but skip_tokenizer_init is set. Use token ids.")
        return self._tokenizer


def _tokenize(
    prompt: str | list[int],
    named: list[Any],
    sources: list[Any],
    crops: bool | None,
    encode: Callable[[str], list[int]],
    images: ImagePrompts | None,
) -> tuple[list[int], list[ImageSpan]]:
    """`named` are the images of chat messages, and `sources` those of `image_data`."""
    if images is None:
        if sources or crops:
            raise InvalidArgumentError(f"{'image_data' if sources else 'pan_and_scan'} is given, but {_TEXT_ONLY}")
        return encode(prompt) if isinstance(prompt, str) else prompt, []
    spare = iter(sources)  # Image parts that name no source take these, in order.
    merged = [next(spare, None) if source is None else source for source in named] + list(spare)
    if len(merged) > len(named) and any(source is not None for source in named):
        raise InvalidArgumentError(
            "image_data has more images than there are image parts without a source, so their order among the "
            "messages' own images is unclear. Give each image a part."
        )
    return images.build(prompt, [source for source in merged if source is not None], crops, encode)


def _result_ids(rid: str, samples: int) -> list[str]:
    return [rid] if samples == 1 else [f"{rid}_{sample}" for sample in range(samples)]


def _checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise checks.refuse("prompt", text, "a string (pass token ids as input_ids)")
    return text


def _depth(value: object) -> int:
    """Of arrays and lists, by their first entries."""
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else getattr(value, "ndim", 0)


def _per_prompt(name: str, value: object, count: int) -> Sequence[Any]:
    """One value for all prompts, or a list with one for each."""
    values = checks.as_list(value)
    if not isinstance(values, list):
        return [values] * count
    if name in _LISTS and all(
        isinstance(item, int | float | np.number) and not isinstance(item, bool) for item in values
    ):
        return [values] * count
    if len(values) != count:
        raise InvalidArgumentError(
            f"{name} has {len(values)} entries for {count} prompts. Pass one value, or one for each."
        )
    return values


@contextmanager
def _naming_item(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        if index is None:
            raise
        raise InvalidArgumentError(f"Item {index}: {error}") from None
