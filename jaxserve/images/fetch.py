"""Downloading one image, within limits on time, size and redirects."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

import httpx2

from jaxserve.errors import InvalidArgumentError

MAX_SECONDS = 20.0
MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": "jaxserve", "Accept-Encoding": "identity"}


def fetch(url: str, max_bytes: int) -> bytes:
    """A client's timeouts start again with each byte, so only cancelling a task can limit the whole download."""
    result: Future[bytes] = Future()

    async def download() -> None:
        try:
            async with asyncio.timeout(MAX_SECONDS):
                data = await _follow(url, max_bytes)
        except Exception as error:  # A bad URL or proxy setting raises more kinds than the client's own.
            reason = f"it took more than the limit of {MAX_SECONDS:g} s" if type(error) is TimeoutError else str(error)
            problem = f"The image {url[:200]!r} could not be fetched: {reason.rstrip('.') or type(error).__name__}."
            result.set_exception(InvalidArgumentError(f"{problem} Check the URL, or download it and pass its path."))
        else:
            result.set_result(data)

    # On a thread of its own, since the caller's may be running an event loop.
    threading.Thread(target=asyncio.run, args=(download(),), name="jaxserve-fetch", daemon=True).start()
    return result.result()


async def _follow(url: str, max_bytes: int) -> bytes:
    """The client's own `follow_redirects` would read each redirect's body, however large."""
    async with httpx2.AsyncClient(headers=_HEADERS, timeout=None) as client:
        request = client.build_request("GET", url)
        for _ in range(MAX_REDIRECTS + 1):
            if request.url.scheme not in ("http", "https"):
                raise ValueError(f"it redirects to {str(request.url)[:200]!r}, which is not http or https")
            async with contextlib.aclosing(await client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return await _body(response, max_bytes)
                request = response.next_request
    raise ValueError(f"it redirects more than the limit of {MAX_REDIRECTS} times")


async def _body(response: httpx2.Response, max_bytes: int) -> bytes:
    if response.status_code != 200:
        raise ValueError(f"the server answered {response.status_code} {response.reason_phrase}")
    too_large = ValueError(f"it is larger than the limit of {max_bytes:,} bytes")
    data, declared = bytearray(), int(response.headers.get("Content-Length", 0))
    if declared > max_bytes:
        raise too_large
    try:
        async for chunk in response.aiter_raw():
            data += chunk
            if len(data) > max_bytes:
                raise too_large
    except httpx2.RemoteProtocolError:
        if len(data) < declared:
            raise ValueError(f"the connection closed {declared - len(data):,} bytes early") from None
        raise
    return bytes(data)
