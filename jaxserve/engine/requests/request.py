"""What a caller asked for. It never changes, so any thread may read it."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxserve.api.sampling_params import SamplingParams
from jaxserve.engine.adapters import Loaded
from jaxserve.engine.hooks import LoadedHooks
from jaxserve.engine.requests.steering import Steering
from jaxserve.images.prompts import ImageSpan
from jaxserve.models.layers.rope import Rope


class LogprobOptions(NamedTuple):
    start: int
    """The first prompt token to score. The prompt's length means none."""
    top: int
    ids: list[int]


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class Request:
    """One sample of one prompt."""

    rid: str
    """What `abort` takes. The samples of one prompt share it."""
    result_id: str
    prompt: list[int]
    images: Sequence[ImageSpan]
    input_embeds: np.ndarray | None
    """In place of the prompt, whose ids then only hold its places."""
    max_length: int
    """Of the prompt and the output together."""
    priority: int
    caller: Hashable
    params: SamplingParams
    settings: np.ndarray
    """The parameters as the device reads them, from `sampling.pack_settings`."""
    stop_ids: frozenset[int]
    streams: bool
    logprobs: LogprobOptions | None
    returns_embedding: bool
    adapter: Loaded | None
    steering: Steering | None
    hooks: LoadedHooks | None
    salt: bytes
    """Whatever changes its cached values besides its tokens, its images and its rope's regime."""
    rope: Rope
    arrived: float = field(default_factory=time.perf_counter)
