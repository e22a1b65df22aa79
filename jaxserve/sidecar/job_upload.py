"""Receiving a job's file. Each piece says where it lies, so sending one twice, or from two calls, does no harm."""

import hashlib
import os
import re
import threading
import weakref

from grpc import StatusCode

from jaxserve.api import checks
from jaxserve.api.admission import RequestLimits
from jaxserve.errors import InvalidArgumentError
from jaxserve.service.job_queue import JobQueue
from jaxserve.sidecar.status import StatusError
from jaxserve.v1 import sidecar_pb2 as pb

_locks: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
_making_a_lock = threading.Lock()


class Upload:
    """One call of SubmitJob. The constructor and `write` wait for the disk."""

    def __init__(self, queue: JobQueue, max_bytes: int, first: pb.SubmitJobRequest) -> None:
        self._queue, self._max_bytes = queue, max_bytes
        self._key, self._sha256 = first.idempotency_key, first.sha256.lower()
        if not self._key:
            raise InvalidArgumentError("The first message has no idempotency_key. Set one that names this job.")
        RequestLimits().check("name_chars", len(self._key), "characters of idempotency_key")
        if not re.fullmatch("([0-9a-f]{64})?", self._sha256):
            raise checks.refuse("sha256", first.sha256, "64 hex digits")
        record = queue.find_or_create(self._key, self._sha256)
        if record.sha256 and self._sha256 not in ("", record.sha256):
            raise self._another_file()
        self.job_id, self._offset, self._ended = record.job_id, 0, False
        self._path = queue.store.input(self.job_id)
        with _making_a_lock:
            self._lock = _locks.setdefault(self.job_id, threading.Lock())

    def write(self, piece: pb.SubmitJobRequest) -> None:
        if self._ended:
            raise InvalidArgumentError("A message came after the one with last, and is not part of the job.")
        if piece.idempotency_key not in ("", self._key) or piece.sha256.lower() not in ("", self._sha256):
            raise InvalidArgumentError(
                "idempotency_key or sha256 differs from the first message's. Use a call for each job."
            )
        start, data = piece.offset if piece.HasField("offset") else self._offset, piece.data
        self._offset, self._ended = start + len(data), piece.last
        if self._offset > self._max_bytes:
            message = f"The file is larger than --max-job-bytes, which is {self._max_bytes:,}. Split it."
            raise StatusError(StatusCode.RESOURCE_EXHAUSTED, message)
        with self._lock:
            self._store(start, data)
            if piece.last:
                self._finish()

    def _store(self, start: int, data: bytes) -> None:
        record, size = self._queue.get(self.job_id), self._queue.store.input_bytes(self.job_id)
        if not 0 <= start <= size:
            message = f"offset is {start}, but the server has {size} bytes of this file. Send it from there."
            raise StatusError(StatusCode.OUT_OF_RANGE, message)
        with self._path.open("a+b") as file:
            file.seek(start)
            known = file.read(len(data))
            if not data.startswith(known) or (record.uploaded and len(known) < len(data)):
                raise self._another_file()
            file.write(data[len(known) :])

    def _finish(self) -> None:
        if self._offset != self._queue.store.input_bytes(self.job_id):
            raise self._another_file()
        if (record := self._queue.get(self.job_id)).uploaded:
            return
        with self._path.open("r+b") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            if {record.sha256, self._sha256} - {"", digest}:
                file.truncate(0)
                raise StatusError(StatusCode.DATA_LOSS, "The file does not match its sha256. Send all of it again.")
            os.fsync(file.fileno())
        self._queue.enqueue(self.job_id, digest)

    def _another_file(self) -> StatusError:
        message = f"idempotency_key {self._key!r} belongs to another file. Use a new key, or delete that job."
        return StatusError(StatusCode.ALREADY_EXISTS, message)
