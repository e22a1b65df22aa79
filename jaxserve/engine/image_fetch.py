"""Downloading one image, within limits on time, size and redirects."""

import contextlib
import http.client
import socket
import threading
import urllib.parse
import urllib.request
from concurrent.futures import Future, wait
from typing import Any

from jaxserve.errors import InvalidArgumentError

MAX_SECONDS = 20.0
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def fetch(url: str, max_bytes: int) -> bytes:
    """A socket's timeout starts again with each byte and does not cover DNS, so the deadline is kept from outside."""
    transport = _Transport()
    result: Future[bytes] = Future()

    def download() -> None:
        try:
            result.set_result(_follow(url, transport, max_bytes))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, name="jaxserve-fetch", daemon=True).start()
    try:
        if not wait([result], MAX_SECONDS).done:
            raise TimeoutError(f"it took more than the limit of {MAX_SECONDS:g} s")
        return result.result()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InvalidArgumentError(
            f"The image {url[:200]!r} could not be fetched: {error}. Check the URL, or download it and pass its path."
        ) from None
    finally:
        transport.hang_up()


def _follow(url: str, transport: "_Transport", max_bytes: int) -> bytes:
    opener = urllib.request.OpenerDirector()  # Unlike the default one, it knows no other scheme and follows nothing.
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(transport)
    for _ in range(MAX_REDIRECTS + 1):
        if urllib.parse.urlsplit(url).scheme not in ("http", "https"):
            raise ValueError(f"it redirects to {url[:200]!r}, which is not http or https")
        request = urllib.request.Request(
            urllib.parse.quote(url, "%/:?#[]@!$&'()*+,;="), None, {"User-Agent": "jaxserve"}
        )
        with opener.open(request, timeout=2 * MAX_SECONDS) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = urllib.parse.urljoin(url, response.headers["Location"])
                continue
            if response.status != 200:
                raise ValueError(f"the server answered {response.status} {response.reason}")
            if (response.length or 0) > max_bytes or len(data := response.read(max_bytes + 1)) > max_bytes:
                raise ValueError(f"it is larger than the limit of {max_bytes:,} bytes")
            if response.length:
                raise ValueError(f"the connection closed {response.length:,} bytes early")
            return data
    raise ValueError(f"it redirects more than the limit of {MAX_REDIRECTS} times")


class _Transport(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Keeps its sockets, so that a download which is given up also ends."""

    def __init__(self) -> None:
        super().__init__()
        self._sockets: list[socket.socket] = []
        self._given_up = False

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        transport = self

        class Connection(http_class):
            def connect(self) -> None:
                super().connect()
                transport._sockets.append(self.sock)
                if transport._given_up:
                    raise TimeoutError

        return super().do_open(Connection, req, **options)

    def hang_up(self) -> None:
        self._given_up = True
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
