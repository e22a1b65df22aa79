"""From a call's prompts and options to requests that fit the model. Runs on the caller's thread."""

import functools
import hashlib
import random
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.api.request_options import (
    MAX_LOGPROBS,
    PerPrompt,
    RequestOptions,
    check_names,
    declared_options,
    for_each_prompt,
)
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.hooks import Hooks
from jaxserve.engine.limits import Limits
from jaxserve.engine.prompts import PromptReader, Prompts, Tokenized
from jaxserve.engine.requests.answers import Answer, Answers
from jaxserve.engine.requests.captures import CapturedSites, CapturedStates, PerToken
from jaxserve.engine.requests.collector import Collector
from jaxserve.engine.requests.request import LogprobOptions, Request
from jaxserve.engine.requests.steering import Steering
from jaxserve.engine.step.programs.sampling import MAX_TOP_LOGPROBS, pack_settings
from jaxserve.errors import InvalidArgumentError
from jaxserve.images.prompts import images_per_prompt
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.sites import check_sites
from jaxserve.text.grammars import Grammars


class Intake:
    def __init__(
        self,
        model: Decoder,
        limits: Limits,
        reader: PromptReader,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        adapters: Adapters,
        options: EngineOptions,
    ) -> None:
        self._config, self._experts_per_token = model.config, model.experts_per_token
        self._limits, self._reader, self._tokenizer, self._eos_ids = limits, reader, tokenizer, eos_ids
        self._seeds = random.Random(options.random_seed)
        self._sites = model.sites
        self.hooks = Hooks(self._sites)
        self._adapters = adapters
        self._deterministic = options.enable_deterministic_inference
        self.grammars = None if tokenizer is None else Grammars(tokenizer, model.config.vocab_size, eos_ids)

    def requests(
        self, prompts: Prompts, streams: bool, sampling_params: Any, image_data: Any, options: Mapping[str, Any]
    ) -> list[Collector]:
        """Each request in its collector, ordered by prompt, then sample. Raises before the engine has any of them."""
        check_names(options, (*declared_options(RequestOptions), "sampling_params", "image_data", "stream"))
        count = len(prompts.items)
        sampling, per_prompt = for_each_prompt("sampling_params", sampling_params, count), PerPrompt(options, count)
        if isinstance(rid := options.get("rid"), str) and count > 1:
            raise checks.refuse("rid", rid, f"a list of {count} different strings, one for each prompt")

        sources, images = images_per_prompt(image_data, count, prompts.single), self._reader.image_prompts()
        answers, caller = Answers(prompts, self._tokenizer, self._reader.markup, self.grammars), object()
        checked: dict[int, tuple[SamplingParams, frozenset[int]]] = {}  # By identity: one dict usually serves all.
        collectors: list[Collector] = []
        taken: set[str] = set()
        for index, item in enumerate(prompts.items):
            with _naming_item(None if prompts.single else index):
                if (key := id(sampling[index])) not in checked:
                    params = self._check_params(sampling[index], prompts.max_new_tokens)
                    checked[key] = params, self._stop_ids(params)
                given, (params, stop_ids) = per_prompt[index], checked[key]
                rid, rendered = _take_rid(given["rid"], params.n, taken), prompts.render(item)
                prompt = self._reader.tokenize(rendered, sources[index], given["pan_and_scan"], images)
                if prompt.embeds is not None and (sources[index] or given["logprob_start_len"] not in (None, -1)):
                    raise InvalidArgumentError("input_embeds has no ids, so it takes no images or prompt logprobs.")
                if prompt.images and self._deterministic:
                    raise InvalidArgumentError(
                        "enable_deterministic_inference does not work with images. Leave it out."
                    )
                self._check_length(prompt.ids, params)
                request = functools.partial(
                    Request,
                    rid=rid,
                    caller=caller if given["caller"] is None else given["caller"],
                    stop_ids=stop_ids,
                    streams=streams,
                    returns_embedding=prompts.returns_embedding,
                    **self._of_prompt(prompt, params, given),
                )
                seed = params.seed if params.sampling_seed is None else params.sampling_seed
                seed = self._seeds.getrandbits(64) if seed is None else seed
                answer = answers.after(prompt, rendered.begun, params)
                for sample, result_id in enumerate(_result_ids(rid, params.n)):
                    own = request(result_id=result_id, settings=pack_settings(params, seed, sample, len(prompt.ids)))
                    collectors.append(self._collector(own, given, answer()))
        _check_logprobs_are_on(per_prompt)
        return collectors

    def _of_prompt(self, prompt: Tokenized, params: SamplingParams, given: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of `Request` that follow from a prompt and its options."""
        length, context = len(prompt.ids), self._limits.context_length
        max_length = context if params.max_new_tokens is None else min(length + params.max_new_tokens, context)
        if (logprobs := self._logprob_options(given, length)) is not None:
            max_length = _within_logprobs(logprobs, params, length, max_length, given["max_logprobs"] or MAX_LOGPROBS)
        adapter = None if given["lora_path"] is None else self._adapters[given["lora_path"]]
        steering = Steering.parse(given["steering"], given["steering_positions"], length, max_length, self._config)
        hooks = None if given["hooks"] is None else self.hooks[given["hooks"]]
        salt = b"".join(part.digest for part in (adapter, steering, hooks) if part)
        salt += b"" if prompt.embeds is None else uuid.uuid4().bytes
        images = prompt.images
        if images and adapter and adapter.own_in_tower:
            images = [image._replace(digest=image.digest + adapter.digest, adapter=adapter) for image in images]
        if given["cache_salt"]:
            own = b"salt" + hashlib.sha256(given["cache_salt"].encode(errors="surrogatepass")).digest()
            salt += own
            images = [image._replace(digest=image.digest + own) for image in images]  # Their encodings are cached too.
        return {
            "prompt": prompt.ids,
            "images": images,
            "input_embeds": prompt.embeds,
            "max_length": max_length,
            "priority": given["priority"] or 0,
            "params": params,
            "logprobs": logprobs,
            "adapter": adapter,
            "steering": steering,
            "hooks": hooks,
            "salt": salt,
            "rope": self._config.rope,
        }

    def _collector(self, request: Request, given: Mapping[str, Any], answer: Answer) -> Collector:
        config, routed, logits = self._config, given["return_routed_experts"], given["return_logits"]
        if routed and not self._experts_per_token:
            raise InvalidArgumentError("return_routed_experts needs a model with experts, and this one is dense.")
        captured = [] if given["capture"] is None else check_sites("capture", given["capture"], self._sites)
        sites = (
            CapturedSites(captured, request.hooks, self._sites, config.hidden_size)
            if captured or request.hooks
            else None
        )
        return Collector(
            request,
            answer,
            captures=CapturedStates.parse(given["return_hidden_states"], logits, len(request.prompt), config),
            sites=sites,
            routed=PerToken((config.num_layers, self._experts_per_token), np.int32) if routed else None,
            speculates=self._limits.drafts > 0,
            copies_drafts=self._limits.copies_drafts,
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
            self._reader.need_tokenizer("stop")
        if params.stop_regex:
            self._reader.need_tokenizer("stop_regex")
        if params.grammar is not None:
            self._reader.need_tokenizer(params.grammar.kind)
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
        vocab_size = self._config.vocab_size
        start = -1 if start is None else checks.integer("logprob_start_len", start, -1, length)
        top = 0 if top is None else checks.integer("top_logprobs_num", top, 0, min(MAX_TOP_LOGPROBS, vocab_size))
        if ids is not None and not (ids := checks.token_ids("token_ids_logprob", ids, vocab_size)):
            raise checks.refuse("token_ids_logprob", ids, "None or a list of at least one token id")
        return LogprobOptions(length if start == -1 else start, top, ids or []) if given["return_logprob"] else None


def _within_logprobs(asked: LogprobOptions, params: SamplingParams, length: int, max_length: int, most: int) -> int:
    """The length at which to end. An output that has no limit of its own ends once it has `most` logprobs."""
    for_a_token, scored = params.n * (1 + asked.top + len(asked.ids)), length - asked.start
    open_ended = params.max_new_tokens is None
    tokens = scored + (1 if open_ended else max_length - length)
    if tokens * for_a_token > most:
        raise InvalidArgumentError(
            f"The request asks for {tokens * for_a_token:,} logprobs, {for_a_token:,} for each of {tokens:,} tokens, "
            f"but the limit is {most:,}. Ask for fewer tokens, samples or logprobs at a time."
        )
    return min(max_length, length + most // for_a_token - scored)


def _take_rid(given: object, samples: int, taken: set[str]) -> str:
    rid = uuid.uuid4().hex if given is None else given
    if not isinstance(rid, str) or not rid or (names := {rid, *_result_ids(rid, samples)}) & taken:
        raise checks.refuse("rid", rid, "a string that is not empty and that no other prompt or sample has")
    taken |= names
    return rid


def _result_ids(rid: str, samples: int) -> list[str]:
    return [rid] if samples == 1 else [f"{rid}_{sample}" for sample in range(samples)]


def _check_logprobs_are_on(options: PerPrompt) -> None:
    """An explicit False is no mistake: SGLang's callers pass it along with these options."""
    if all(value is None for value in options.column("return_logprob")):
        for name, off in (("logprob_start_len", -1), ("top_logprobs_num", 0), ("token_ids_logprob", 0)):
            if any(value not in (None, off) for value in options.column(name)):
                raise InvalidArgumentError(f"{name} has no effect without return_logprob=True. Pass that too.")


@contextmanager
def _naming_item(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        if index is None:
            raise
        raise InvalidArgumentError(f"Item {index}: {error}") from None
