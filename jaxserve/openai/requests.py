"""From the body of an OpenAI request to a call of the engine. A key is honoured or refused."""

import dataclasses
import functools
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from jaxserve.api import checks
from jaxserve.api.admission import EngineCall, RequestLimits
from jaxserve.api.request_options import offered_everywhere
from jaxserve.api.sampling_params import SamplingParams
from jaxserve.errors import InvalidArgumentError
from jaxserve.openai import items
from jaxserve.openai.chunks import ChatChunks, CompletionChunks, Streamer
from jaxserve.openai.events import ResponseEvents
from jaxserve.openai.responses import Responses
from jaxserve.openai.spelling import Spelling
from jaxserve.text.chat import for_template

CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, RERANK, SCORE = URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
)
_SAMPLING = {spec.name for spec in dataclasses.fields(SamplingParams)}
_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_LABELS = ("user", "metadata")
_OPTIONS = ("cache_salt", *offered_everywhere())
_GENERATION = {*_SAMPLING, *_ALIASES, *_OPTIONS, "logprobs", "return_token_ids", "image_data"}
_VARIABLES = ("continue_final_message", "add_generation_prompt")
"""Of the chat template."""
_OF_A_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
KEYS = {
    CHAT: {*_GENERATION, *_VARIABLES, *_OF_A_CHAT, "messages", "top_logprobs", "chat_template_kwargs"},
    COMPLETIONS: {*_GENERATION, "prompt", "echo"},
    RESPONSES: {*_SAMPLING, *_OPTIONS, *_OF_A_CHAT, *items.OWN_KEYS, "chat_template_kwargs"}
    - {"n", "response_format", "logprobs_mode", "reasoning_effort"},
    EMBEDDINGS: {"input", "encoding_format", "dimensions", "prompt_name", "truncate", "cache_salt"},
    RERANK: {"query", "documents", "top_n", "return_documents", "truncate", "instruct", "cache_salt"},
    SCORE: {"query", "items", "label_token_ids", "apply_softmax", "item_first", "cache_salt"},
}
_HARMLESS = {
    *("service_tier", "store", "safety_identifier", "prediction", "stream_options", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
"""OpenAI's keys on billing, records, speed and its own tools. They cannot change an answer."""
_ONLY_VALUE = {"stream": False, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
_ONLY_VALUE |= {"background": False, "truncation": "disabled", "top_logprobs": 0}
"""Keys that clients send by habit, with the value that describes what happens anyway."""
_UNSUPPORTED = {
    "audio": "the output is text",
    "moderation": "there is no moderation model",
    "web_search_options": "the model cannot search",
    "functions": "tools has taken its place",
    "function_call": "tool_choice has taken its place",
    **dict.fromkeys(("previous_response_id", "conversation"), "nothing is stored, so input must hold the history"),
}


@dataclass(frozen=True)
class Translated:
    call: EngineCall
    respond: Callable[[Any], dict[str, Any]]
    """From the call's results, as a list, to the response's body."""
    streamer: Streamer | None = None
    """In place of `respond`, if the body asks for a stream."""
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)
    """To be copied to the response's body."""


class Translator:
    def __init__(self, model: str, adapters: Collection[str], spelling: Spelling | None, limits: RequestLimits) -> None:
        """`model` is the served name, and `adapters` are those that are loaded.

        `limits` only keep what is far too long from being unpacked.
        """
        self._model, self._adapters, self._spelling, self._limits = model, list(adapters), spelling, limits

    def translate(
        self, url: str, given: dict[str, Any], default_seed: int | None = None, *, may_stream: bool = False
    ) -> Translated:
        """The call has yet to be admitted."""
        body = {key: whole(value) for key, value in given.items() if value is not None}
        adapter = self._adapter(body.pop("lora_path", None), body.pop("model", self._model))
        labels = {key: body.pop(key) for key in _LABELS if key in body}
        generates = url in (CHAT, COMPLETIONS, RESPONSES)
        streams = may_stream and generates and checks.flag("stream", body.pop("stream", False))
        for key in sorted(body.keys() - KEYS[url] - _HARMLESS):
            if key in _UNSUPPORTED:
                raise InvalidArgumentError(f"{key} is not supported: {_UNSUPPORTED[key]}. Leave it out.")
            if key not in _ONLY_VALUE:
                raise checks.unknown(f"key for {url}:", key, KEYS[url])
            if body[key] != _ONLY_VALUE[key] and (key != "best_of" or body[key] != body.get("n")):
                raise checks.refuse(key, body[key], f"{json.dumps(_ONLY_VALUE[key])}, or left out")
        responses = Responses(adapter or self._model, self._spelling)
        if url == RESPONSES:
            events, chat = ResponseEvents(responses, body | labels), items.as_chat(body)
            call = self._chat(chat, _sampling(chat, default_seed), responses, streams=False).call
            work = Translated(call, events.whole, events if streams else None)
        elif generates:
            translate = self._chat if url == CHAT else self._completion
            work = translate(body, _sampling(body, default_seed), responses, streams=streams)
        else:
            work = {EMBEDDINGS: self._embedding, RERANK: self._rerank, SCORE: self._score}[url](body, responses)
        more: dict[str, Any] = ({"lora_path": adapter} if adapter else {}) | ({"stream": True} if streams else {})
        return dataclasses.replace(
            work, call=EngineCall(work.call.method, {**work.call.arguments, **more}), labels=labels
        )

    def _adapter(self, name: object, model: object) -> str | None:
        """It is named by `lora_path` or by `model`. Where none is loaded, any `model` means the one that is served."""
        if not isinstance(model, str):
            raise checks.refuse("model", model, "a string")
        names = {self._model: None} | {key: own for own in self._adapters for key in (own, f"{self._model}:{own}")}
        if self._adapters and model not in names:
            raise checks.refuse("model", model, f"one of {', '.join(names)}")
        in_model = names.get(model)
        if name is not None and in_model not in (None, name):
            raise InvalidArgumentError("model and lora_path name different adapters. Pass only one.")
        if (name := in_model if name is None else name) is None:
            return None
        if not isinstance(name, str) or name not in self._adapters:
            raise checks.refuse(
                "The request's adapter", name, f"one that is loaded ({', '.join(self._adapters) or 'none is'})"
            )
        return name

    def _chat(self, body: dict[str, Any], params: dict[str, Any], responses: Responses, *, streams: bool) -> Translated:
        messages, named = for_template(body.get("messages"))
        if any(source is not None for source in named):
            if "image_data" in body or None in named:
                raise InvalidArgumentError("Give each image part its own source, or put all of them in image_data.")
            body["image_data"] = named
        logprobs = checks.flag("logprobs", body.get("logprobs", False))
        arguments: dict[str, Any] = {"messages": messages, "chat_template_kwargs": _variables(body)}
        arguments |= {name: body[name] for name in _OF_A_CHAT if name in body}
        if top := checks.integer("top_logprobs", body.get("top_logprobs", 0), 0):
            if not logprobs:
                raise InvalidArgumentError("top_logprobs has no effect without logprobs: true. Pass that too.")
            arguments["top_logprobs_num"] = top
        call = EngineCall("chat", arguments | _generation(body, params, logprobs))
        respond = functools.partial(responses.chat, with_ids=_returns_ids(body))
        return Translated(call, respond, ChatChunks(responses, **_of_a_stream(body, call)) if streams else None)

    def _completion(
        self, body: dict[str, Any], params: dict[str, Any], responses: Responses, *, streams: bool
    ) -> Translated:
        form, prompts = _prompts("prompt", body)
        arguments: dict[str, Any] = {form: prompts[0] if len(prompts) == 1 else prompts}
        echo = checks.flag("echo", body.get("echo", False))
        if logprobs := body.get("logprobs", False) is not False:
            arguments["top_logprobs_num"] = checks.integer("logprobs", body["logprobs"], 0)
            arguments["logprob_start_len"] = 0 if echo else -1
        if "image_data" in body and len(prompts) > 1:
            raise InvalidArgumentError("image_data goes with one prompt. Give each prompt its own request.")
        call = EngineCall("generate", arguments | _generation(body, params, logprobs))
        echoes = prompts if echo else [""] * len(prompts)
        respond = functools.partial(responses.completion, echoes=echoes, with_ids=_returns_ids(body))
        chunks = CompletionChunks(responses, echoes=echoes, **_of_a_stream(body, call)) if streams else None
        return Translated(call, respond, chunks)

    def _embedding(self, body: dict[str, Any], responses: Responses) -> Translated:
        form, inputs = _prompts("input", body)
        encoding = checks.choice("encoding_format", body.get("encoding_format", "float"), ("float", "base64"))
        options = {key: body[key] for key in KEYS[EMBEDDINGS] - {"input", "encoding_format"} if key in body}
        respond = functools.partial(responses.embedding, encoding=encoding)
        return Translated(EngineCall("encode", {form: inputs, **options}), respond)

    def _rerank(self, body: dict[str, Any], responses: Responses) -> Translated:
        query, documents = body.get("query"), body.get("documents")
        if not isinstance(query, str):
            raise checks.refuse("query", query, "a string")
        if not isinstance(documents, list) or set(map(type, documents)) != {str}:
            raise checks.refuse("documents", documents, "a list of at least one string")
        self._limits.check("inputs", len(documents), "documents")
        top = checks.integer("top_n", body.get("top_n", len(documents)), 1)
        shown = documents if checks.flag("return_documents", body.get("return_documents", True)) else None
        options: dict[str, Any] = {key: body[key] for key in ("truncate", "instruct", "cache_salt") if key in body}
        call = EngineCall("rerank", {"prompt": [[query, document] for document in documents], **options})
        return Translated(call, functools.partial(responses.rerank, top=top, documents=shown))

    def _score(self, body: dict[str, Any], responses: Responses) -> Translated:
        for key in ("query", "items", "label_token_ids"):
            if key not in body:
                raise InvalidArgumentError(f"The body has no {key}. A score needs query, items and label_token_ids.")
        arguments = {key: value for key, value in body.items() if key in KEYS[SCORE]}
        return Translated(EngineCall("score", arguments | {"items": _prompts("items", body)[1]}), responses.score)


def whole(value: Any) -> Any:
    """4 for 4.0, which is how data frames write an integer. Also within lists, such as of token ids."""
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return [whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _generation(body: dict[str, Any], params: dict[str, Any], logprobs: bool) -> dict[str, Any]:
    """The arguments that a chat and a completion have in common."""
    checks.integer("n", params.get("n", 1), 1)
    if "logprobs_mode" in params and not logprobs:
        raise InvalidArgumentError("logprobs_mode has no effect without logprobs. Pass that too.")
    arguments = {"sampling_params": params, "return_logprob": logprobs}
    if (images := body.get("image_data")) is not None:
        arguments["image_data"] = images if isinstance(images, list) else [images]
    return arguments | {name: body[name] for name in _OPTIONS if name in body}


def _returns_ids(body: dict[str, Any]) -> bool:
    return checks.flag("return_token_ids", body.get("return_token_ids", False))


def _sampling(body: dict[str, Any], default_seed: int | None) -> dict[str, Any]:
    params = {key: value for key, value in body.items() if key in _SAMPLING}
    for alias, name in _ALIASES.items():
        if alias in body and params.setdefault(name, checks.integer(alias, body[alias], 0)) != body[alias]:
            raise InvalidArgumentError(f"{alias} contradicts another key for the same limit. Pass only one.")
    return params if "sampling_seed" in params else {"seed": default_seed, **params}


def _prompts(name: str, body: dict[str, Any]) -> tuple[str, list[Any]]:
    """The engine's name for this form of prompt, and a list of the prompts."""
    match value := body.get(name):
        case str() | [str(), *_]:
            return "prompt", [value] if isinstance(value, str) else value
        case [int(), *_]:
            return "input_ids", [checks.token_ids(name, value)]
        case [list(), *_]:
            return "input_ids", [checks.token_ids(f"{name}[{index}]", ids) for index, ids in enumerate(value)]
    raise checks.refuse(name, value, "a string, a list of token ids, or a list of either")


def _variables(body: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(variables := body.get("chat_template_kwargs", {}), dict):
        raise checks.refuse("chat_template_kwargs", variables, "a JSON object")
    own = {name: checks.flag(name, body[name]) for name in _VARIABLES if name in body}
    for name, value in own.items():
        if variables.get(name, value) != value:
            raise InvalidArgumentError(f"{name} contradicts the one in chat_template_kwargs. Pass only one.")
    return variables | own


def _of_a_stream(body: dict[str, Any], call: EngineCall) -> dict[str, Any]:
    if not isinstance(options := body.get("stream_options", {}), dict):
        raise checks.refuse("stream_options", options, "a JSON object")
    for key, value in options.items():
        if value and key not in ("include_usage", "include_obfuscation"):
            raise checks.unknown("key of stream_options", key, ["include_usage"])
    with_usage = checks.flag("stream_options.include_usage", options.get("include_usage") or False)
    return {"samples": call.samples, "with_ids": _returns_ids(body), "with_usage": with_usage}
