"""What the stored tensors say about a head that the config ties to the embedding."""

import dataclasses
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from flax import nnx

from jaxserve.checkpoint.io.lazy import Tensor, read_whole
from jaxserve.checkpoint.io.stored import StoredTensor
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Embedding
from jaxserve.models.layers.model import Origin

_VALUES_AT_ONCE = 1 << 20


def with_one_table(model: Decoder, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tied table may be stored under either name, or both. A head that stays in the result differs from it."""
    tensors = dict(stored)
    head, embed = (f"{model.tensor_names[module]}.weight" for module in ("head", "embed"))
    if model.headless:
        tensors.pop(head, None)
    if model.config.tied_head and head in tensors:
        tensors.setdefault(embed, tensors[head])
        if _are_equal(tensors[embed], tensors[head]):
            del tensors[head]
    return tensors


def untie(model: Decoder) -> None:
    """Makes a model that has no weights yet what its config would give with `tie_word_embeddings` false."""
    config = model.config = dataclasses.replace(model.config, tied_head=False)
    table = (config.vocab_size, config.hidden_size, model.dtype)
    model.embed = Embedding(*table, std=1.0, shares=config.shares, scale=config.embed_scale)
    model.head = nnx.data(Embedding(*table, std=config.hidden_size**-0.5, shares=config.shares))
    model.origin = Origin(json.dumps(json.loads(model.config_json) | {"tie_word_embeddings": False}))


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a == b:  # One place in a file, as `torch.save` leaves tied tensors.
        return True
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    if not (isinstance(a, StoredTensor) and isinstance(b, StoredTensor)):
        return np.array_equal(read_whole(a), read_whole(b))
    (rows, columns), dtype = a.shape, a.dtype if a.dtype == b.dtype else np.float64
    step = max(_VALUES_AT_ONCE // max(columns, 1), 1)

    def equal_from(row: int) -> bool:
        pair = np.empty((2, min(step, rows - row), columns), dtype)
        for tensor, block in zip((a, b), pair, strict=True):
            for read in tensor.reads(block, tensor.shape, (row, 0)):
                read()
        return np.array_equal(*pair.view(np.uint8))

    with ThreadPoolExecutor(8, "jaxserve-read") as threads:
        return all(threads.map(equal_from, range(0, rows, step)))
