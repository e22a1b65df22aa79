"""From the body of an OpenAI request to a call of the engine. A key is honoured or refused."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxserve.engine import checks
from jaxserve.engine.messages import for_template
from jaxserve.engine.sampling_params import SamplingParams
from jaxserve.errors import InvalidArgumentError
from jaxserve.jobs import rows
from jaxserve.jobs.limits import RowLimits
from jaxserve.jobs.replies import Replies

_GRAMMARS = ("json_schema", "regex", "ebnf", "response_format")
_SAMPLING = {spec.name for spec in dataclasses.fields(SamplingParams)}
_ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_LABELS = ("user", "metadata")
_GENERATION = {*_SAMPLING, *_ALIASES, "logprobs", "return_token_ids", "image_data", "pan_and_scan"}
_KEYS = {
    rows.CHAT: {*_GENERATION, "messages", "top_logprobs", "tools", "chat_template_kwargs", "continue_final_message"},
    rows.COMPLETIONS: {*_GENERATION, "prompt", "echo"},
    rows.EMBEDDINGS: {"input", "encoding_format", "dimensions", "prompt_name", "truncate"},
    rows.RERANK: {"query", "documents", "top_n", "return_documents", "truncate"},
    rows.SCORE: {"query", "items", "label_token_ids", "apply_softmax", "item_first"},
}
_ONLY_VALUE = {"stream": False, "store": False, "best_of": 1, "tool_choice": "auto", "suffix": ""}
"""Keys that clients send by habit, with the value that describes what happens anyway."""


@dataclass(frozen=True)
class Work:
    method: str
    """Of `Engine`."""
    arguments: dict[str, Any]
    requests: int
    reply: Callable[[Any], dict[str, Any]]
    """From the method's results, as a list, to the response's body."""
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Copied to that body."""


class Translator:
    def __init__(self, info: dict[str, Any], tokenizer: Any, limits: RowLimits, local: bool) -> None:
        self._model, self._seed, self._limits, self._local = info["model_path"], info["random_seed"], limits, local
        self._replies, self._adapters = Replies(self._model, tokenizer), list(info.get("lora_adapters", ()))

    def work(self, row: rows.Row) -> Work:
        body = {key: rows.whole(value) for key, value in row.body.items() if value is not None}
        model = body.pop("model", self._model)
        if not isinstance(model, str):
            raise checks.refuse("model", model, "a string")
        adapter = self._adapter(
            body.pop("lora_path", None),
            model,
        )
        labels = {key: body.pop(key) for key in _LABELS if key in body}
        for key in sorted(body.keys() - _KEYS[row.url]):
            if key not in _ONLY_VALUE:
                raise checks.unknown(f"key for {row.url}:", key, _KEYS[row.url])
            if body[key] != _ONLY_VALUE[key]:
                raise checks.refuse(key, body[key], f"{json.dumps(_ONLY_VALUE[key])}, or left out")
        if row.url in (rows.CHAT, rows.COMPLETIONS):
            work = (self._chat if row.url == rows.CHAT else self._completion)(body, self._sampling(body, row))
        else:
            work = {rows.EMBEDDINGS: self._embedding, rows.RERANK: self._rerank, rows.SCORE: self._score}[row.url](body)
        work.labels.update(labels)
        work.arguments.update({} if adapter is None else {"lora_path": adapter})
        return work

    def _adapter(self, name: object, model: str) -> str | None:
        """It is named by `lora_path`, or in `model`: alone, or after a colon."""
        in_model = (
            model.rpartition(":")[2] if model in self._adapters or (":" in model and model != self._model) else None
        )
        if name is not None and in_model not in (None, name):
            raise InvalidArgumentError("model and lora_path name different adapters. Pass only one.")
        if (name := in_model if name is None else name) is None:
            return None
        if not isinstance(name, str) or name not in self._adapters:
            raise checks.refuse(
                "The row's adapter", name, f"one that is loaded ({', '.join(self._adapters) or 'none is'})"
            )
        return name

    def _chat(self, body: dict[str, Any], params: dict[str, Any]) -> Work:
        messages, named = for_template(body.get("messages"))
        self._check_text([messages, body.get("tools"), body.get("chat_template_kwargs")])
        if not isinstance(variables := body.get("chat_template_kwargs", {}), dict):
            raise checks.refuse("chat_template_kwargs", variables, "a JSON object")
        if not isinstance(body.get("tools", []), list):
            raise checks.refuse("tools", body["tools"], "a list")
        if "chat_template" in variables and not self._local:
            raise InvalidArgumentError("Only a local caller may pass a chat_template. Leave it out.")
        if checks.flag("continue_final_message", body.get("continue_final_message", False)):
            variables = {**variables, "continue_final_message": True}
        if any(source is not None for source in named):
            if "image_data" in body or None in named:
                raise InvalidArgumentError("Give each image part its own source, or put all of them in image_data.")
            body["image_data"] = named
        logprobs = checks.flag("logprobs", body.get("logprobs", False))
        arguments = {"messages": messages, "tools": body.get("tools") or None, "chat_template_kwargs": variables}
        if top := checks.integer("top_logprobs", body.get("top_logprobs", 0), 0):
            if not logprobs:
                raise InvalidArgumentError("top_logprobs has no effect without logprobs: true. Pass that too.")
            arguments["top_logprobs_num"] = top
        return self._generation("chat", arguments, body, params, logprobs, 1, self._replies.chat)

    def _completion(self, body: dict[str, Any], params: dict[str, Any]) -> Work:
        form, prompts = self._prompts("prompt", body)
        arguments: dict[str, Any] = {form: prompts[0] if len(prompts) == 1 else prompts}
        echo = checks.flag("echo", body.get("echo", False))
        if logprobs := "logprobs" in body:
            arguments["top_logprobs_num"] = checks.integer("logprobs", body["logprobs"], 0)
            arguments["logprob_start_len"] = 0 if echo else -1
        if "image_data" in body and len(prompts) > 1:
            raise InvalidArgumentError("image_data goes with one prompt. Give each prompt its own row.")
        reply = functools.partial(self._replies.completion, prompts=prompts, echo=echo)
        return self._generation("generate", arguments, body, params, logprobs, len(prompts), reply)

    def _generation(
        self,
        method: str,
        arguments: dict[str, Any],
        body: dict[str, Any],
        params: dict[str, Any],
        logprobs: bool,
        prompts: int,
        reply: Callable[..., dict[str, Any]],
    ) -> Work:
        samples = prompts * checks.integer("n", params.get("n", 1), 1)
        self._limits.check("n", samples, "samples (n for each prompt)")
        if "logprobs_mode" in params and not logprobs:
            raise InvalidArgumentError("logprobs_mode has no effect without logprobs. Pass that too.")
        if "image_data" in body:
            images = body["image_data"] if isinstance(body["image_data"], list) else [body["image_data"]]
            self._limits.check("images", len(images), "images")
            arguments["image_data"] = images
        arguments |= {"sampling_params": params, "return_logprob": logprobs, "pan_and_scan": body.get("pan_and_scan")}
        with_ids = checks.flag("return_token_ids", body.get("return_token_ids", False))
        return Work(method, arguments, samples, functools.partial(reply, with_ids=with_ids))

    def _sampling(self, body: dict[str, Any], row: rows.Row) -> dict[str, Any]:
        params = {key: value for key, value in body.items() if key in _SAMPLING}
        for alias, name in _ALIASES.items():
            if alias in body and params.setdefault(name, checks.integer(alias, body[alias], 0)) != body[alias]:
                raise InvalidArgumentError(f"{alias} contradicts another key for the same limit. Pass only one.")
        if "seed" not in params and "sampling_seed" not in params:
            key = json.dumps([self._seed, str(row.custom_id)]).encode()
            params["seed"] = int.from_bytes(hashlib.sha256(key).digest()[:8])
        if isinstance(stops := params.get("stop"), list):
            self._limits.check("stops", len(stops), "stop strings")
        self._check_text(stops)
        for name in _GRAMMARS:
            if name in params:
                text = params[name] if isinstance(params[name], str) else json.dumps(params[name])
                self._limits.check("schema_bytes", len(text.encode(errors="replace")), f"bytes of {name}")
        return params

    def _embedding(self, body: dict[str, Any]) -> Work:
        form, inputs = self._prompts("input", body)
        self._limits.check("inputs", len(inputs), "inputs")
        encoding = checks.choice("encoding_format", body.get("encoding_format", "float"), ("float", "base64"))
        width = checks.integer("dimensions", body["dimensions"], 1) if "dimensions" in body else None
        options: dict[str, Any] = {key: body[key] for key in ("prompt_name", "truncate") if key in body}
        reply = functools.partial(self._replies.embedding, encoding=encoding, width=width)
        return Work("encode", {form: inputs, **options}, len(inputs), reply)

    def _rerank(self, body: dict[str, Any]) -> Work:
        query, documents = body.get("query"), body.get("documents")
        if not isinstance(query, str):
            raise checks.refuse("query", query, "a string")
        if not isinstance(documents, list) or set(map(type, documents)) != {str}:
            raise checks.refuse("documents", documents, "a list of at least one string")
        self._limits.check("inputs", len(documents), "documents")
        self._check_text(pairs := [[query, document] for document in documents])
        top = checks.integer("top_n", body.get("top_n", len(documents)), 1)
        shown = documents if checks.flag("return_documents", body.get("return_documents", True)) else None
        options = {key: body[key] for key in ("truncate",) if key in body}
        reply = functools.partial(self._replies.rerank, top=top, documents=shown)
        return Work("rerank", {"prompt": pairs, **options}, len(pairs), reply)

    def _score(self, body: dict[str, Any]) -> Work:
        for key in ("query", "items", "label_token_ids"):
            if key not in body:
                raise InvalidArgumentError(f"The body has no {key}. A score needs query, items and label_token_ids.")
        _, items = self._prompts("items", body)
        self._limits.check("inputs", len(items), "items")
        query, labels = (body[key] if isinstance(body[key], str | list) else "" for key in ("query", "label_token_ids"))
        self._limits.check("text_chars", len(query) * len(items), "characters or ids of query, over all its items")
        self._limits.check("inputs", len(labels), "labels")
        arguments = {key: value for key, value in body.items() if key in _KEYS[rows.SCORE]} | {"items": items}
        return Work("score", arguments, len(items), self._replies.score)

    def _prompts(self, name: str, body: dict[str, Any]) -> tuple[str, list[Any]]:
        """The engine's name for this form of prompt, and a list of the prompts."""
        match value := body.get(name):
            case str() | [str(), *_]:
                self._check_text(value)
                return "prompt", [value] if isinstance(value, str) else value
            case [int(), *_]:
                return "input_ids", [checks.token_ids(name, value)]
            case [list(), *_]:
                return "input_ids", [checks.token_ids(f"{name}[{index}]", ids) for index, ids in enumerate(value)]
        raise checks.refuse(name, value, "a string, a list of token ids, or a list of either")

    def _check_text(self, value: object) -> None:
        self._limits.check("text_chars", _characters(value), "characters of text")


def _characters(value: object) -> int:
    if isinstance(value, list | dict):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
