"""The routes that run the model, and those that describe it."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import jaxserve
from jaxserve.api.admission import EngineCall, admit
from jaxserve.openai.chunks import Streamer
from jaxserve.openai.errors import raise_if_aborted
from jaxserve.openai.requests import RESPONSES, URLS, Translated, Translator
from jaxserve.openai.spelling import Spelling
from jaxserve.serve import sglang
from jaxserve.serve.wire import EVENT_STREAM, LONG_BODY_BYTES, Json, Pieces, event, json_body
from jaxserve.service.errors import NotFoundError
from jaxserve.service.room import this_call
from jaxserve.service.service import Service

if TYPE_CHECKING:
    from jaxserve.engine.calls import Stream

_WRITES_A_SECOND = 4000
"""Over all streams. Beyond it a chunk holds several tokens, since the engine's thread needs the interpreter too."""
_LEAST_PAUSE = 0.005


class Inference:
    def __init__(self, service: Service) -> None:
        self._service, self._started, self._flowing = service, int(time.time()), 0

    def routes(self) -> list[Route]:
        return [
            *(Route(url, functools.partial(self._openai, url), methods=["POST"]) for url in URLS),
            Route("/generate", self._generate, methods=["POST", "PUT"]),
            Route("/abort_request", self._abort, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{model:path}", self._model),
            *(Route(f"/{get}server_info", self._server_info) for get in ("get_", "")),
            *(Route(f"/{get}model_info", self._model_info) for get in ("get_", "")),
        ]

    @functools.cached_property
    def _spelling(self) -> Spelling | None:
        return None if (tokenizer := self._service.engine.tokenizer) is None else Spelling(tokenizer)

    async def _openai(self, url: str, request: Request) -> Response:
        info, limits = self._service.engine.get_server_info(), self._service.limits
        translator = Translator(info["served_model_name"], info.get("lora_adapters", ()), self._spelling, limits)
        work = await self._translate(request, lambda body: translator.translate(url, body, may_stream=True))
        answer = await self._run(work.call)
        if work.streamer is not None:
            return Pieces(self._events(answer, work.streamer, with_done=url != RESPONSES), EVENT_STREAM)
        raise_if_aborted(results := answer if isinstance(answer, list) else [answer])
        return await _json(lambda: work.respond(results) | work.labels, results)

    async def _generate(self, request: Request) -> Response:
        work = await self._translate(request, sglang.translate)
        until_sent = contextlib.ExitStack()
        this_call().add_done_callback(lambda _: until_sent.close())
        settled = until_sent.enter_context(self._service.ids.holding(*sglang.ids_of(work.call)))
        answer = await self._run(work.call)
        settled.set()
        if work.streamer is not None:
            return Pieces(self._events(answer, work.streamer, with_done=True), EVENT_STREAM)
        return await _json(lambda: work.respond(answer), answer if isinstance(answer, list) else [answer])

    async def _abort(self, request: Request) -> Json:
        rid = sglang.id_to_abort(await json_body(request))
        return Json({"found": self._service.ids.abort(rid, self._service.engine.abort)})

    async def _translate(self, request: Request, translate: Callable[[dict[str, Any]], Translated]) -> Translated:
        """The admitted call, for which the task now holds room."""
        service = self._service
        await service.take_place(0)  # So that a full server reads no body.
        body = await json_body(request)

        def admitted() -> Translated:
            work = translate(body)
            return dataclasses.replace(work, call=admit(work.call, service.limits, trusted=False))

        is_long = len(await request.body()) > LONG_BODY_BYTES
        work = await asyncio.to_thread(admitted) if is_long else admitted()
        await service.take_place(work.call.requests)
        return work

    async def _run(self, call: EngineCall) -> Any:
        return await getattr(self._service.engine, f"async_{call.method}")(**call.arguments)

    async def _events(self, stream: "Stream", streamer: Streamer, *, with_done: bool) -> AsyncGenerator[bytes]:
        events: list[dict[str, Any]] = []
        flowing = False
        try:
            async for delta in stream.deltas():
                self._flowing, flowing = self._flowing + (not flowing), True
                events += streamer.feed(dict(delta))
                if events and stream.caught_up:
                    yield b"".join(map(event, events))
                    events = []
                    if (pause := self._flowing / _WRITES_A_SECOND) > _LEAST_PAUSE and not stream.ended:
                        await asyncio.sleep(pause)
            yield b"".join(map(event, streamer.end())) + b"data: [DONE]\n\n" * with_done
        finally:
            self._flowing -= flowing
            stream.close()

    def _cards(self) -> list[dict[str, Any]]:
        info = self._service.engine.get_server_info()
        served = info["served_model_name"]
        card = {"object": "model", "created": self._started, "owned_by": "jaxserve"}
        card |= {"max_model_len": info["context_length"]}
        adapters = [card | {"id": name, "parent": served} for name in info.get("lora_adapters", ())]
        return [card | {"id": served, "parent": None}, *adapters]

    async def _models(self, _: Request) -> Json:
        return Json({"object": "list", "data": self._cards()})

    async def _model(self, request: Request) -> Json:
        cards, name = {card["id"]: card for card in self._cards()}, request.path_params["model"]
        if name not in cards:
            raise NotFoundError(f"There is no model {name[:200]!r}. The server has {', '.join(cards)}.")
        return Json(cards[name])

    async def _server_info(self, _: Request) -> Json:
        own = {"version": jaxserve.__version__, "limits": dataclasses.asdict(self._service.limits)}
        return Json(self._service.engine.get_server_info() | own)

    async def _model_info(self, _: Request) -> Json:
        info, can = self._service.engine.get_server_info(), self._service.engine.capabilities
        return Json(
            {name: info.get(name) for name in ("model_path", "served_model_name", "weight_version", "parsers")}
            | {"tokenizer_path": info["tokenizer_path"] or info["model_path"]}
            | {"is_generation": can.generates, "has_image_understanding": can.reads_images}
        )


async def _json(body: Callable[[], Any], results: list[Any]) -> Json:
    """Logprobs and vectors can take seconds to lay out, which would hold up every stream."""
    metas = (result["meta_info"] for result in results if isinstance(result, dict))
    if len(results) > 16 or any("output_token_logprobs" in meta or "hidden_states" in meta for meta in metas):
        return await asyncio.to_thread(lambda: Json(body()))
    return Json(body())
