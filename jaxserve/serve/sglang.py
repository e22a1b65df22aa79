"""SGLang's `/generate`, whose body is `Engine.generate`'s keywords and whose response is its result."""

import base64
from typing import Any

import numpy as np

from jaxserve.api import checks
from jaxserve.api.admission import EngineCall
from jaxserve.errors import InvalidArgumentError
from jaxserve.openai.requests import Translated, whole
from jaxserve.serve.wire import given

_KEYS = (
    *("text", "input_ids", "sampling_params", "image_data", "stream", "rid", "priority", "lora_path", "cache_salt"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "pan_and_scan"),
    *("return_routed_experts", "return_hidden_states", "log_metrics", "return_text_in_logprobs"),
)
_GROWTH = 256
"""Each chunk repeats the whole output, so the next waits for one part in so many more. The total is then linear."""


def translate(body: dict[str, Any]) -> Translated:
    arguments = {key: whole(value) for key, value in given(body, optional=_KEYS).items() if key != "log_metrics"}
    if arguments.pop("return_text_in_logprobs", False):
        raise checks.refuse("return_text_in_logprobs", True, "false. /v1/completions gives the tokens' texts")
    if ("text" in arguments) == ("input_ids" in arguments):
        raise InvalidArgumentError("Pass exactly one of text and input_ids.")
    if "text" in arguments:
        arguments["prompt"] = arguments.pop("text")
    if not isinstance(prompt := arguments.get("prompt", ""), str | list) or prompt == []:
        raise checks.refuse("text", prompt, "a string or a list of at least one string")
    if not isinstance(arguments.get("input_ids", []), list):
        raise checks.refuse("input_ids", arguments["input_ids"], "a list of token ids, or a list of such lists")
    if not isinstance(params := arguments.get("sampling_params", {}), dict):
        raise checks.refuse("sampling_params", params, "one object, for all prompts")
    params = {key: whole(value) for key, value in params.items() if value is not None or key == "max_new_tokens"}
    checks.integer("n", params.get("n", 1), 1)
    call = EngineCall("generate", arguments := arguments | {"sampling_params": params})
    if "image_data" in arguments:
        if call.requests > call.samples:
            raise InvalidArgumentError("image_data goes with one prompt. Give each prompt its own request.")
        images = arguments["image_data"]
        arguments["image_data"] = images if isinstance(images, list) else [images]
    return Translated(call, _plain, _Cumulative() if checks.flag("stream", arguments.get("stream", False)) else None)


def ids_of(call: EngineCall) -> list[str]:
    """The engine refuses any `rid` that is not a string."""
    rids = call.arguments.get("rid")
    return [rid for rid in (rids if isinstance(rids, list) else [rids]) if isinstance(rid, str)]


def id_to_abort(body: dict[str, Any]) -> str:
    if (every := given(body, optional=("rid", "abort_all")).get("abort_all", False)) is not False:
        raise checks.refuse("abort_all", every, "false. Abort each request by its rid")
    if not isinstance(rid := body.get("rid"), str):
        raise checks.refuse("rid", rid, "a string")
    return rid


def _plain(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_plain, result))
    meta = dict(result["meta_info"])
    if "routed_experts" in meta:
        meta["routed_experts"] = base64.b64encode(np.asarray(meta["routed_experts"], "<i4").tobytes()).decode()
    return {**result, "meta_info": meta}


class _Cumulative:
    def __init__(self) -> None:
        self._texts: dict[int, list[str]] = {}
        self._lists: dict[int, dict[str, list[Any]]] = {}
        self._sent: dict[int, int] = {}

    def feed(self, delta: dict[str, Any]) -> list[dict[str, Any]]:
        index, meta = delta.get("index", 0), delta["meta_info"]
        self._texts.setdefault(index, []).append(delta["text"])
        lists = self._lists.setdefault(index, {})
        for name, new in [("output_ids", delta["output_ids"]), *meta.items()]:
            if name == "output_ids" or name.endswith("_logprobs"):
                lists.setdefault(name, []).extend(new)
        size, sent = sum(map(len, lists.values())), self._sent.get(index, 0)
        if not meta["finish_reason"] and size < sent + sent // _GROWTH:
            return []
        self._sent[index], copies = size, {name: values[:] for name, values in lists.items()}
        so_far = {"text": "".join(self._texts[index]), "output_ids": copies.pop("output_ids")}
        return [_plain(delta | so_far | {"meta_info": meta | copies})]

    def end(self) -> list[dict[str, Any]]:
        return []
