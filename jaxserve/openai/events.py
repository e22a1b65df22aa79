"""From the engine's deltas to the events of `/v1/responses`. The last event holds the whole response."""

import itertools
import time
import uuid
from typing import Any

from jaxserve.openai.errors import raise_if_aborted
from jaxserve.openai.responses import Responses, Result, response_id

_ECHOED: dict[str, Any] = {"parallel_tool_calls": True, "temperature": 1.0, "top_p": 1.0, "tool_choice": "auto"}
_ECHOED |= {"tools": [], "metadata": {}, "text": {"format": {"type": "text"}}}
_ECHOED |= dict.fromkeys(("instructions", "max_output_tokens", "reasoning"))
"""The keys of a request that its response repeats, with their defaults."""


class ResponseEvents:
    def __init__(self, responses: Responses, body: dict[str, Any]) -> None:
        self._responses, self._numbers = responses, itertools.count()
        self._response = {key: body.get(key, default) for key, default in _ECHOED.items()}
        self._events: list[dict[str, Any]] = []
        self._output: list[dict[str, Any]] = []
        """The items that are done."""
        self._open: dict[str, Any] | None = None
        self._pieces: list[str] = []

    def whole(self, results: list[Result]) -> dict[str, Any]:
        return self.feed(results[0])[-1]["response"]

    def feed(self, delta: Result) -> list[dict[str, Any]]:
        raise_if_aborted([delta])
        self._events = []
        if "id" not in self._response:
            self._response |= {"id": response_id("resp_", delta), "object": "response", "created_at": int(time.time())}
            self._response |= {"model": self._responses.model, "store": False, "truncation": "disabled", "error": None}
            begun = self._response | {"status": "in_progress", "output": []}
            begun |= dict.fromkeys(("incomplete_details", "usage"))
            self._emit("created", response=begun)
            self._emit("in_progress", response=begun)
        for kind, text in (("reasoning", delta["reasoning_content"]), ("message", delta["content"])):
            if text:
                self._begin(kind)
                self._pieces.append(text)
                self._emit_text("delta", delta=text)
        for call in delta["tool_calls"]:
            self._add_call(call)
        if reason := delta["meta_info"]["finish_reason"]:
            self._finish(delta["meta_info"], cut=reason["type"] == "length")
        return self._events

    def end(self) -> list[dict[str, Any]]:
        return []

    def _begin(self, kind: str) -> None:
        if self._open is not None and self._open["type"] == kind:
            return
        self._close("completed")
        prefix = "msg" if kind == "message" else "rs"
        own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open = {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", "content": []} | own
        self._pieces = []
        self._emit("output_item.added", output_index=len(self._output), item=self._open)
        self._emit("content_part.added", **self._place(), part=self._part())

    def _close(self, status: str) -> None:
        if self._open is not None:
            part = self._part()
            self._emit_text("done", text=part["text"])
            self._emit("content_part.done", **self._place(), part=part)
            self._done(self._open | {"status": status, "content": [part]})
            self._open = None

    def _add_call(self, call: dict[str, Any]) -> None:
        self._close("completed")
        item = {"id": f"fc_{uuid.uuid4().hex}", "type": "function_call", "call_id": call["id"], **call["function"]}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        begun = item | {"status": "in_progress", "arguments": ""}
        self._emit("output_item.added", output_index=len(self._output), item=begun)
        self._emit("function_call_arguments.delta", **place, delta=item["arguments"])
        self._emit("function_call_arguments.done", **place, **call["function"])
        self._done(item | {"status": "completed"})

    def _done(self, item: dict[str, Any]) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _finish(self, meta: dict[str, Any], *, cut: bool) -> None:
        status = "incomplete" if cut else "completed"
        if not self._output and self._open is None:
            self._begin("message")
        self._close(status)
        read, written, spelling = meta["prompt_tokens"], meta["completion_tokens"], self._responses.spelling
        thought = "".join(item["content"][0]["text"] for item in self._output if item["type"] == "reasoning")
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": meta["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(spelling.count(thought), written) if spelling else 0},
            "total_tokens": read + written,
        }
        details = {"reason": "max_output_tokens"} if cut else None
        ended = {"status": status, "output": self._output, "incomplete_details": details, "usage": usage}
        self._emit(status, response=self._response | ended)

    def _part(self) -> dict[str, Any]:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self._pieces)}
        return {"type": "output_text", "text": "".join(self._pieces), "annotations": []}

    def _place(self) -> dict[str, Any]:
        assert self._open is not None
        return {"item_id": self._open["id"], "output_index": len(self._output), "content_index": 0}

    def _emit_text(self, stage: str, **fields: Any) -> None:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            self._emit(f"reasoning_text.{stage}", **self._place(), **fields)
        else:
            self._emit(f"output_text.{stage}", **self._place(), **fields, logprobs=[])

    def _emit(self, kind: str, /, **fields: Any) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})
