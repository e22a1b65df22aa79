"""From the engine's results to the bodies of OpenAI's responses."""

import base64
import itertools
import time
from typing import Any

import numpy as np

from jaxserve.engine import checks

type Result = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # What OpenAI writes for an impossible token. JSON has no infinity.


class Replies:
    def __init__(self, model: str, tokenizer: Any) -> None:
        self._model = model
        self._backend = None if tokenizer is None else tokenizer.backend_tokenizer
        self._pieces: dict[int, str] = {}

    def chat(self, results: list[Result], *, with_ids: bool) -> dict[str, Any]:
        choices = []
        for index, result in enumerate(results):
            message = {"role": "assistant", "content": result.get("content", result["text"])}
            if "reasoning_content" in result:
                message["reasoning_content"] = result["reasoning_content"]
            logprobs = self._chat_logprobs(result["meta_info"])
            choices.append(self._choice(index, result, with_ids, message=message, logprobs=logprobs))
        return self._generated("chatcmpl", "chat.completion", choices, results, len(results))

    def completion(self, results: list[Result], *, with_ids: bool, prompts: list[Any], echo: bool) -> dict[str, Any]:
        choices, samples = [], len(results) // len(prompts)
        for index, result in enumerate(results):
            prompt = prompts[index // samples] if echo else ""
            text = (prompt if isinstance(prompt, str) else self._decode(prompt)) + result["text"]
            logprobs = self._completion_logprobs(result["meta_info"])
            choices.append(self._choice(index, result, with_ids, text=text, logprobs=logprobs))
        return self._generated("cmpl", "text_completion", choices, results, samples)

    def embedding(self, results: list[Result], *, encoding: str, width: int | None) -> dict[str, Any]:
        data = []
        for index, result in enumerate(results):
            vector = result["embedding"]
            if width not in (None, len(vector)):
                raise checks.refuse("dimensions", width, f"the model's own {len(vector)}, or left out")
            if encoding == "base64":
                vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
            data.append({"object": "embedding", "index": index, "embedding": vector})
        return {"object": "list", "model": self._model, "data": data, "usage": _read_usage(results)}

    def rerank(self, results: list[Result], *, top: int, documents: list[str] | None) -> dict[str, Any]:
        ranked = [
            {"index": index, "relevance_score": results[index]["score"]}
            | ({} if documents is None else {"document": {"text": documents[index]}})
            for index in sorted(range(len(results)), key=lambda index: results[index]["score"], reverse=True)[:top]
        ]
        return {"object": "rerank", "model": self._model, "results": ranked, "usage": _read_usage(results)}

    def score(self, scores: list[list[float]]) -> dict[str, Any]:
        return {"object": "scoring", "model": self._model, "scores": scores}

    def _choice(self, index: int, result: Result, with_ids: bool, **own: Any) -> dict[str, Any]:
        reason = result["meta_info"]["finish_reason"]
        choice = {"index": index, **own, "finish_reason": reason["type"], "matched_stop": reason.get("matched")}
        if with_ids or self._backend is None:
            choice["token_ids"] = result["output_ids"]
        return choice

    def _generated(
        self, prefix: str, kind: str, choices: list[dict[str, Any]], results: list[Result], samples: int
    ) -> dict[str, Any]:
        metas = [result["meta_info"] for result in results]
        read = sum(meta["prompt_tokens"] for meta in metas[::samples])
        written = sum(meta["completion_tokens"] for meta in metas)
        return {
            "id": f"{prefix}-{metas[0]['id'].partition('_')[0]}",
            "object": kind,
            "created": int(time.time()),
            "model": self._model,
            "choices": choices,
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def _chat_logprobs(self, meta: dict[str, Any]) -> dict[str, Any] | None:
        if (chosen := meta.get("output_token_logprobs")) is None:
            return None

        def entry(logprob: float, token: int, _: object) -> dict[str, Any]:
            piece = self._piece(token)
            data = None if "\ufffd" in piece else list(piece.encode())  # A token can be a part of a character.
            return {"token": piece, "logprob": _finite(logprob), "bytes": data}

        tops = meta.get("output_top_logprobs") or [[]] * len(chosen)
        content = [
            entry(*own) | {"top_logprobs": [entry(*other) for other in top]}
            for own, top in zip(chosen, tops, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, meta: dict[str, Any]) -> dict[str, Any] | None:
        if "output_token_logprobs" not in meta:
            return None
        chosen = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        pieces, tops = [self._piece(token) for _, token, _ in chosen], None
        if "output_top_logprobs" in meta:
            tops = [self._by_piece(top) for top in meta["input_top_logprobs"] + meta["output_top_logprobs"]]
        return {
            "tokens": pieces,
            "token_logprobs": [_finite(logprob) for logprob, _, _ in chosen],
            "top_logprobs": tops,
            "text_offset": [0, *itertools.accumulate(map(len, pieces))][:-1],
        }

    def _by_piece(self, top: list[Any] | None) -> dict[str, float | None] | None:
        if top is None:
            return None
        table: dict[str, float | None] = {}
        for logprob, token, _ in top:
            table[f"token_id:{token}" if self._piece(token) in table else self._piece(token)] = _finite(logprob)
        return table

    def _piece(self, token: int) -> str:
        if self._backend is None:
            return f"token_id:{token}"
        if token not in self._pieces:
            # Some decoders drop the space at the start of a text, so the token is read after another.
            lead = self._backend.encode("a", add_special_tokens=False).ids
            self._pieces[token] = self._decode([*lead, token]).removeprefix(self._decode(lead))
        return self._pieces[token]

    def _decode(self, ids: list[int]) -> str:
        if self._backend is None:
            raise checks.refuse("echo", True, "false with skip_tokenizer_init, since there is no text")
        return self._backend.decode(ids, False)


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)


def _read_usage(results: list[Result]) -> dict[str, int]:
    read, cut = (sum(result["meta_info"][key] for result in results) for key in ("prompt_tokens", "truncated_tokens"))
    return {"prompt_tokens": read, "total_tokens": read, "truncated_tokens": cut}
