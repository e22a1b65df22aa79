"""The ids of a server's live requests, by which a client of either protocol may abort them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from jaxserve.errors import InvalidArgumentError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5


class RequestIds:
    def __init__(self) -> None:
        self._settled: dict[str, asyncio.Event] = {}
        self._aborted: set[str] = set()

    def __contains__(self, rid: str) -> bool:
        return rid in self._settled

    @contextlib.contextmanager
    def holding(self, *rids: str) -> Iterator[asyncio.Event]:
        """Set the event once an abort cannot come too early: the engine has the requests, or is done with them."""
        if taken := [rid for rid in rids if rid in self]:
            raise InvalidArgumentError(f"rid {taken[0]!r} belongs to a running request.")
        settled = asyncio.Event()
        self._settled |= (own := dict.fromkeys(rids, settled))
        try:
            yield settled
        finally:
            for rid in own:
                del self._settled[rid]
                self._aborted.discard(rid)

    def abort(self, rid: str, in_engine: Callable[[str], None]) -> bool:
        """False if no live request has that id. One may still be with the tokenizer, so the engine is told again."""

        def tell(pause: float) -> None:
            if self._settled.get(rid) is settled:
                in_engine(rid)
                if not settled.is_set():
                    asyncio.get_running_loop().call_later(pause, tell, min(2 * pause, _LONGEST_PAUSE))

        if rid not in self:
            return False
        if rid not in self._aborted:
            settled = self._settled[rid]
            self._aborted.add(rid)
            tell(_FIRST_PAUSE)
        return True
