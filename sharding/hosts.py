"""Several hosts as one: joining them, rank 0's messages to the rest, and noticing that one has died.

All of it goes through the key-value store of `jax.distributed`. A broadcast on the devices would queue behind the step
in flight, and would keep an idle engine's GPUs spinning.
"""

import atexit
import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax.serialization import msgpack_restore, msgpack_serialize

from jaxserve.errors import EngineError, InvalidArgumentError
from jaxserve.jax_internals import backends_are_initialized, distributed_state

logger = logging.getLogger(__name__)

SILENCE_SECONDS = 15
"""A rank that gives no sign of life for this long is taken for dead."""
_BEAT_SECONDS = 0.5
_PIECE_BYTES = 64 << 20
_FOR_EVER_MS = 10**12
_LEFT, _FAILED = "left", "failed: "
_NEVER = b"never"
_engine_numbers = itertools.count()  # Processes join once, and may then run one engine after another.


class Hosts:
    """One host, with nobody to tell or to wait for. `Cluster` is several."""

    count, rank = 1, 0

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in order. It waits for all of them."""
        return [value]

    def send(self, message: Any) -> None:
        """From rank 0 to all others. A message is made of dicts, lists, numbers, strings and NumPy arrays."""

    def receive(self) -> Any:
        raise EngineError("There is no other host to receive from.")

    def send_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        """In pieces, and now and then it waits for the others: rank 0 holds a copy for each until that is read."""
        self.send([[name, list(array.shape), -(-array.nbytes // _PIECE_BYTES) or 1] for name, array in arrays.items()])
        waiting = 0
        for array in arrays.values():
            for piece in np.array_split(array.ravel(), -(-array.nbytes // _PIECE_BYTES) or 1):
                waiting = (waiting + piece.nbytes) * (waiting < _PIECE_BYTES)
                self.send([piece, not waiting])
                if not waiting:
                    self.exchange(None)

    def receive_arrays(self) -> dict[str, np.ndarray]:
        def piece() -> np.ndarray:
            values, is_awaited = self.receive()
            if is_awaited:
                self.exchange(None)
            return values

        return {
            name: np.hstack([piece() for _ in range(count)]).reshape(shape) for name, shape, count in self.receive()
        }

    def on_failure(self, callback: Callable[[EngineError], object]) -> None:
        """`callback` runs, on any thread, once another rank has failed."""

    def leave(self, error: BaseException | None = None) -> None:
        """Tells the others that this rank is done, or why it failed."""


class Cluster(Hosts):
    def __init__(self, count: int, rank: int, address: str, timeout: int) -> None:
        self.count, self.rank = count, rank
        _join(count, rank, address, timeout)
        # Collectives pair up by their program's fingerprint, which would include each rank's own call stack.
        jax.config.update("jax_traceback_in_locations_limit", 0)
        self._store: Any = distributed_state().client
        self._prefix = f"jaxserve/{next(_engine_numbers)}"
        self._timeout = timeout
        self._exchanges, self._messages = itertools.count(), itertools.count()
        self._lock = threading.Lock()
        self._error: EngineError | None = None
        self._arrivals: queue.SimpleQueue[bytes | EngineError] = queue.SimpleQueue()
        self._callbacks: list[Callable[[EngineError], object]] = [self._arrivals.put]
        self._last_word = ""
        self._fetching: tuple[str, threading.Thread] | None = None
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="jaxserve-heartbeat", daemon=True)
        self._heart.start()

    def exchange(self, value: Any) -> list[Any]:
        folder = f"exchange/{next(self._exchanges)}"
        self._put(f"{folder}/{self.rank}", msgpack_serialize([value]))
        return [self._wait_for(f"{folder}/{rank}") for rank in range(self.count)]

    def send(self, message: Any) -> None:
        number, data = next(self._messages), msgpack_serialize([message])
        for rank in range(1, self.count):  # A copy each, which its reader can delete.
            self._put(f"message/{rank}/{number}", data)

    def receive(self) -> Any:
        message = self._wait_for(key := f"message/{self.rank}/{next(self._messages)}")
        self._store.key_value_delete(f"{self._prefix}/{key}")
        return message

    def on_failure(self, callback: Callable[[EngineError], object]) -> None:
        with self._lock:
            self._callbacks.append(callback)
            error = self._error
        if error is not None:
            callback(error)

    def leave(self, error: BaseException | None = None) -> None:
        if not self._leaving.is_set():
            self._last_word = _LEFT if error is None else f"{_FAILED}{str(error) or type(error).__name__}"
            self._leaving.set()
        if threading.current_thread() is not self._heart:
            self._heart.join(SILENCE_SECONDS)

    def _put(self, key: str, data: bytes) -> None:
        self._store.key_value_set_bytes(f"{self._prefix}/{key}", data, allow_overwrite=True)

    def _wait_for(self, key: str) -> Any:
        """One request, on a thread. Polling would not do: the store answers every request that timed out, too."""

        def fetch() -> None:
            try:
                data = self._store.blocking_key_value_get_bytes(f"{self._prefix}/{key}", _FOR_EVER_MS)
                if data != _NEVER:
                    self._arrivals.put(data)
            except jax.errors.JaxRuntimeError:
                self._fail("The connection to rank 0 was lost.")

        if self._error is not None:
            raise self._error
        (thread := threading.Thread(target=fetch, name="jaxserve-receive", daemon=True)).start()
        self._fetching = key, thread
        if isinstance(arrival := self._arrivals.get(), EngineError):
            raise arrival
        return msgpack_restore(arrival)[0]

    def _beat(self) -> None:
        """Counts up under this rank's key, and watches the others' counts."""
        folder = f"{self._prefix}/alive/"
        # A rank that has not reached this engine yet gets as long as it had to join.
        heard = dict.fromkeys(range(self.count), ("", time.monotonic() + self._timeout))
        for beat in itertools.count():
            leaving = self._leaving.wait(_BEAT_SECONDS if beat else 0)
            try:
                self._store.key_value_set(f"{folder}{self.rank}", self._last_word or str(beat), allow_overwrite=True)
                words = {int(key.rsplit("/", 1)[1]): word for key, word in self._store.key_value_dir_get(folder)}
            except jax.errors.JaxRuntimeError:
                return self._fail("The connection to rank 0 was lost.")
            now = time.monotonic()
            heard |= {rank: (word, now) for rank, word in words.items() if word != heard[rank][0]}
            others = {rank: news for rank, news in heard.items() if rank != self.rank and news[0] != _LEFT}
            for rank, (word, since) in list(others.items()):
                if word.startswith(_FAILED) or now - since > SILENCE_SECONDS:
                    silent = f"has been silent for {SILENCE_SECONDS} s."
                    self._fail(f"Rank {rank} {word if word.startswith(_FAILED) else silent}")
                    del others[rank]
            # Rank 0 holds the store, so it stays until the others have read its last word.
            if leaving and (self.rank or not others):
                return self._stop_fetching()

    def _stop_fetching(self) -> None:
        """A request that the store ends while Python is exiting would crash the process."""
        if self._fetching is not None and self._fetching[1].is_alive():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._put(self._fetching[0], _NEVER)
            self._fetching[1].join(SILENCE_SECONDS)

    def _fail(self, reason: str) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._error = error = EngineError(f"{reason} Restart every rank.")
            callbacks = list(self._callbacks)
        for callback in callbacks:
            callback(error)


def _join(count: int, rank: int, address: str, timeout: int) -> None:
    if jax.distributed.is_initialized():
        state = distributed_state()
        if (joined := (state.num_processes, state.process_id)) != (count, rank):
            raise InvalidArgumentError(
                f"nnodes={count} and node_rank={rank}, but this process has joined jax.distributed as rank "
                f"{joined[1]} of {joined[0]}. Pass those, or start a new process."
            )
        return
    if backends_are_initialized():
        raise InvalidArgumentError(
            "nnodes above 1 must be set before JAX first uses a device. Create the engine first, or call "
            "jax.distributed.initialize at the start of the program."
        )
    # Otherwise JAX would end this process when another dies, and would keep SIGTERM from ending it.
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_enable_preemption_service", False)
    logger.warning("Rank %d of %d is waiting for the others at %s.", rank, count, address)
    jax.distributed.initialize(
        address,
        count,
        rank,
        cluster_detection_method="deactivate",
        initialization_timeout=timeout,
        heartbeat_timeout_seconds=SILENCE_SECONDS,
        shutdown_timeout_seconds=SILENCE_SECONDS,
        coordinator_bind_address=address,
    )
    if rank == 0:
        _outlive_the_others(count)


def _outlive_the_others(count: int) -> None:
    """JAX aborts a process that finds rank 0 gone, even one that is exiting too."""
    exiting, client = threading.Event(), distributed_state().client

    def wait() -> None:
        exiting.wait()
        if client is not None and jax.distributed.is_initialized():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                client.get_live_nodes(list(range(count)))  # No other rank calls it, so it returns when none is left.

    def at_exit() -> None:
        exiting.set()
        thread.join(SILENCE_SECONDS)

    thread = threading.Thread(target=wait, name="jaxserve-exit", daemon=True)  # None can be started at exit.
    thread.start()
    atexit.register(at_exit)
