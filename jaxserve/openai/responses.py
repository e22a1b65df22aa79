"""From the engine's results to the bodies of OpenAI's responses."""

import base64
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.api import checks
from jaxserve.openai.spelling import Place, Spelling

type Result = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # What OpenAI writes for an impossible token. JSON has no infinity.


@dataclass(frozen=True)
class Responses:
    model: str
    """The name of the model or adapter that runs."""
    spelling: Spelling | None

    def chat(self, results: list[Result], *, with_ids: bool) -> dict[str, Any]:
        choices = []
        for index, result in enumerate(results):
            message = {"role": "assistant", "content": result["content"]}
            if result["reasoning_content"] is not None:
                message["reasoning_content"] = result["reasoning_content"]
            own: dict[str, Any] = {"message": message, "logprobs": None}
            if "output_token_logprobs" in result["meta_info"]:
                own["logprobs"] = self.chat_logprobs(result, self._places(result, 0))
            if result["tool_calls"]:
                message["tool_calls"] = result["tool_calls"]
                if result["meta_info"]["finish_reason"]["type"] == "stop":
                    own["finish_reason"] = "tool_calls"
            choices.append(self.choice(index, result, with_ids, **own))
        return self._generated("chatcmpl-", "chat.completion", choices, results, len(results))

    def completion(self, results: list[Result], *, with_ids: bool, echoes: list[Any]) -> dict[str, Any]:
        """`echoes` has the prompt to put before each request's text, or an empty string."""
        choices, samples = [], len(results) // len(echoes)
        for index, result in enumerate(results):
            echoed, logprobs = self.echo(prompt := echoes[index // samples]), None
            if "output_token_logprobs" in result["meta_info"]:
                logprobs = self.completion_logprobs(result, prompt, self._places(result, len(echoed)))
            choices.append(self.choice(index, result, with_ids, text=echoed + result["text"], logprobs=logprobs))
        return self._generated("cmpl-", "text_completion", choices, results, samples)

    def embedding(self, results: list[Result], *, encoding: str) -> dict[str, Any]:
        data = []
        for index, result in enumerate(results):
            vector = result["embedding"]
            if encoding == "base64":
                vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        return {"object": "list", "model": self.model, "data": data, "usage": _read_usage(results)}

    def rerank(self, results: list[Result], *, top: int, documents: list[str] | None) -> dict[str, Any]:
        ranked = [
            {"index": index, "relevance_score": results[index]["score"]}
            | ({} if documents is None else {"document": {"text": documents[index]}})
            for index in sorted(range(len(results)), key=lambda index: results[index]["score"], reverse=True)[:top]
        ]
        return {"object": "rerank", "model": self.model, "results": ranked, "usage": _read_usage(results)}

    def score(self, scores: list[list[float]]) -> dict[str, Any]:
        return {"object": "scoring", "model": self.model, "scores": scores}

    def choice(self, index: int, result: Result, with_ids: bool, **own: Any) -> dict[str, Any]:
        reason = result["meta_info"]["finish_reason"] or {}
        choice = {"index": index, "finish_reason": reason.get("type"), "matched_stop": reason.get("matched"), **own}
        if with_ids or self.spelling is None:
            choice["token_ids"] = result["output_ids"]
        return choice

    def echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        if self.spelling is None:
            raise checks.refuse("echo", True, "false with skip_tokenizer_init, since there is no text")
        return self.spelling.decode(prompt)

    def _generated(
        self, prefix: str, kind: str, choices: list[dict[str, Any]], results: list[Result], samples: int
    ) -> dict[str, Any]:
        return {
            "id": response_id(prefix, results[0]),
            "object": kind,
            "created": int(time.time()),
            "model": self.model,
            "choices": choices,
            "usage": usage(results, samples),
        }

    def _places(self, result: Result, start: int) -> list[Place]:
        if self.spelling is None:
            return [Place(0)] * len(result["output_ids"])
        places = self.spelling.in_decoded(result["output_ids"], result["text"])
        return [place._replace(offset=start + place.offset) for place in places]

    def chat_logprobs(self, result: Result, places: list[Place]) -> dict[str, Any]:
        meta, spelling, chosen = result["meta_info"], self.spelling, result["meta_info"]["output_token_logprobs"]
        assert spelling is not None

        def entry(logprob: float, token: int, trimmed: bool) -> dict[str, Any]:
            data = list(spelling.raw(token, trimmed=trimmed))
            return {"token": spelling.piece(token, trimmed=trimmed), "logprob": _finite(logprob), "bytes": data}

        tops, content = meta.get("output_top_logprobs") or [[]] * len(chosen), []
        for (logprob, token, _), top, place in zip(chosen, tops, places, strict=True):
            own = entry(logprob, token, place.trimmed)
            if not place.shown:
                own["bytes"] = []
            content.append(own | {"top_logprobs": [entry(other[0], other[1], place.trimmed) for other in top]})
        return {"content": content, "refusal": None}

    def completion_logprobs(self, result: Result, prompt: str | list[int], outputs: list[Place]) -> dict[str, Any]:
        meta = result["meta_info"]
        chosen = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        scored = [token for _, token, _ in meta["input_token_logprobs"]]
        places = [Place(0)] * len(scored) + outputs
        if self.spelling is not None and scored:
            locate = self.spelling.in_encoded if isinstance(prompt, str) else self.spelling.in_decoded
            places = locate(scored, self.echo(prompt)) + outputs
        tops = None
        if "output_top_logprobs" in meta:
            tops = list(map(self._by_piece, meta["input_top_logprobs"] + meta["output_top_logprobs"], places))
        return {
            "tokens": [self._piece(token, place) for (_, token, _), place in zip(chosen, places, strict=True)],
            "token_logprobs": [_finite(logprob) for logprob, _, _ in chosen],
            "top_logprobs": tops,
            "text_offset": [place.offset for place in places],
        }

    def _by_piece(self, top: list[Any] | None, place: Place) -> dict[str, float | None] | None:
        if top is None:
            return None
        table: dict[str, float | None] = {}
        for logprob, token, _ in top:
            piece = self._piece(token, place)
            table[f"token_id:{token}" if piece in table else piece] = _finite(logprob)
        return table

    def _piece(self, token: int, place: Place) -> str:
        return f"token_id:{token}" if self.spelling is None else self.spelling.piece(token, trimmed=place.trimmed)


def response_id(prefix: str, result: Result) -> str:
    return f"{prefix}{result['meta_info']['id'].partition('_')[0]}"


def usage(results: list[Result], samples: int) -> dict[str, Any]:
    """A prompt counts once, however many samples it has."""
    metas = [result["meta_info"] for result in results]
    read, cached = (sum(meta[key] for meta in metas[::samples]) for key in ("prompt_tokens", "cached_tokens"))
    written = sum(meta["completion_tokens"] for meta in metas)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def _read_usage(results: list[Result]) -> dict[str, int]:
    read, cut = (sum(result["meta_info"][key] for result in results) for key in ("prompt_tokens", "truncated_tokens"))
    return {"prompt_tokens": read, "total_tokens": read, "truncated_tokens": cut}
