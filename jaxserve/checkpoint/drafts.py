"""From a draft's checkpoint, or the NextN layer of the target's own, to a `Draft` on the devices."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_whole
from jaxserve.checkpoint.io.streaming import blocks_of
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.mapping.cache_scales import SCALE_ENDING, with_cache_scales
from jaxserve.checkpoint.mapping.stacked import published_names
from jaxserve.checkpoint.mapping.weights import load_weights, randomize_weights
from jaxserve.checkpoint.open import open_tensors
from jaxserve.checkpoint.quant.loading import decode_quantized, plan_quantized
from jaxserve.errors import CheckpointError, InvalidArgumentError
from jaxserve.models.config import Arrangement, Settings
from jaxserve.models.drafts.base import Draft
from jaxserve.models.drafts.eagle import Eagle, Eagle3
from jaxserve.models.drafts.kinds import DRAFTS
from jaxserve.models.drafts.nextn import NextN
from jaxserve.models.layers.decoder import Decoder, DecoderWithNextN
from jaxserve.models.layers.linear import Embedding
from jaxserve.models.registry import decoder_family
from jaxserve.models.splitting import Splitter
from jaxserve.sharding.mesh import Layout, Sizes

logger = logging.getLogger(__name__)

_ALGORITHMS = ("NEXTN", "EAGLE", "EAGLE3", "DFLASH")
_CACHE_SCALE = re.compile(rf"^(?:model\.|mtp\.)?layers\.(\d+)({SCALE_ENDING})$")
_ROUNDING = 0.01  # Of a row's length. Rounding to bfloat16 moves it by at most 0.004.


class DraftCheckpoint:
    """A draft whose config has been read. Its weights are not touched until `load`."""

    def __init__(
        self,
        algorithm: str,
        target: Checkpoint,
        path: str | None,
        revision: str | None = None,
        load_format: str = "auto",
    ) -> None:
        if path is None and revision is not None:
            raise InvalidArgumentError("A draft's revision needs speculative_draft_model_path. Leave it out.")
        self.algorithm, self._load_format = _resolve(algorithm, target), load_format
        own = (
            target if path is None or (path == target.source.name and revision is None) else Checkpoint(path, revision)
        )
        self._separate = own.source.folder.resolve() != target.source.folder.resolve()
        has_layer = any(issubclass(family, DecoderWithNextN) for family in _families(target))
        if not (self._separate or (self.algorithm == "NEXTN" and has_layer)):
            raise InvalidArgumentError(
                f"{algorithm} needs speculative_draft_model_path to name a draft that was trained for the target."
            )
        own = own if self._separate else target
        self.target, self.source, self.config = target, own.source, own.config
        self.scheme = own.scheme or (target.scheme if target.scheme and target.scheme.on_load else None)

    def build(self, target: Decoder, sizes: Sizes, fuse_shared: bool = True, fp8_cache: bool = False) -> Draft:
        """The draft with shapes in place of weights."""
        scheme = self.scheme
        if scheme is not None and scheme.skips_shared_experts:
            fuse_shared = False
        arrangement = Arrangement(fuse_shared=fuse_shared, fp8_cache=fp8_cache)
        finish = None if scheme is None else functools.partial(plan_quantized, scheme)
        with self._named():
            make = functools.partial(self._kind(target), target=target.config)
            splitter = Splitter(self.config, target.dtype, arrangement, finish, make)
            draft = cast(
                Draft, splitter.build(sizes if splitter.whole.experts_per_token else sizes._replace(ep_size=1))
            )
            draft.fit_to(target)
            return draft

    def load(self, draft: Draft, target: Decoder, layout: Layout) -> None:
        """The target must be loaded: the checkpoint's embedding and head are compared with its own."""
        if self._load_format == "dummy":
            randomize_weights(draft, layout)
            return
        with self._named():
            tensors: dict[str, Tensor] = dict(published_names(draft, open_tensors(self.source)))
            if isinstance(draft, NextN):
                tensors = _nextn_layer(draft, tensors)
            elif isinstance(draft, Eagle | Eagle3):
                self._expect("EAGLE3" if "layers.0.hidden_norm.weight" in tensors else "EAGLE", "tensors")
                tensors |= _eagle_extras(draft, tensors)
            elif (name := str(draft.tensor_names.get("ordering"))) in tensors:
                tensors[name] = _checked_ids(name, tensors[name], draft.config.vocab_size)
            _share_tables(draft, target, tensors, layout)
            stack = cast(Decoder, draft)  # These two use only what any `LayerStack` has.
            tensors = with_cache_scales(stack, _scales_from_zero(draft, tensors), None)
            if self.scheme is not None:
                tensors = decode_quantized(self.scheme, stack, layout, tensors)
            load_weights(draft, tensors, layout)

    def _kind(self, target: Decoder) -> Callable[..., Draft]:
        names = _architectures(self.config)
        has_layer = self.algorithm == "NEXTN" and isinstance(target, DecoderWithNextN)
        if has_layer and any(decoder_family(name.removesuffix("NextN")) is type(target) for name in names):
            family, config = cast(type[DecoderWithNextN], type(target)), Settings(self.config)
            text = config.section(family.text_section) if family.text_section else config
            return functools.partial(
                NextN, family=family, alone=self._separate and text.integer("num_hidden_layers") == 1
            )
        if has_layer or not (known := [DRAFTS[name] for name in names if name in DRAFTS]):
            fitting = [name for name, (algorithm, _) in DRAFTS.items() if algorithm == self.algorithm]
            wanted = "one of the target's own family" if has_layer else " or ".join(fitting)
            raise CheckpointError(
                f"It does not fit the target: its architecture is {', '.join(names) or 'not given'}, and "
                f"{self.algorithm} for a {type(target).__name__} needs {wanted}."
            )
        algorithm, kind = ("EAGLE3", Eagle3) if known[0][1] is Eagle and "draft_vocab_size" in self.config else known[0]
        self._expect(algorithm, "config")
        return kind

    def _expect(self, found: str, evidence: str) -> None:
        if found != self.algorithm:
            raise CheckpointError(
                f"By its {evidence} it is a draft for {found}, not {self.algorithm}. "
                f"Pass speculative_algorithm='{found}', or another draft."
            )

    @contextmanager
    def _named(self) -> Iterator[None]:
        """The blocks and the loader word their errors for a target, whose overrides do not reach a separate draft."""
        try:
            yield
        except (CheckpointError, InvalidArgumentError) as error:
            reason = str(error)
            if self._separate:
                reason = reason.replace(", or override the key with json_model_override_args", "")
            raise type(error)(f"{self.source.name} cannot be the {self.algorithm} draft. {reason}") from None


def _architectures(config: Mapping[str, Any]) -> list[str]:
    names = config.get("architectures")
    return list(map(str, names)) if isinstance(names, list) else []


def _families(target: Checkpoint) -> list[type[Decoder]]:
    return [family for family in map(decoder_family, _architectures(target.config)) if family]


def _resolve(algorithm: str, target: Checkpoint) -> str:
    if algorithm not in _ALGORITHMS:
        raise InvalidArgumentError(f"A draft's algorithm is {algorithm!r}, but must be {' or '.join(_ALGORITHMS)}.")
    drafts = next((family.drafts for family in _families(target)), ())
    if algorithm in drafts:
        return algorithm
    if algorithm == "EAGLE" and "NEXTN" in drafts:  # SGLang takes either name for a NextN layer.
        return "NEXTN"
    problem = "has no NextN layer" if algorithm == "NEXTN" else f"does not fit an {algorithm} draft"
    raise InvalidArgumentError(
        f"{target.source.name} is a {', '.join(_architectures(target.config))}, which {problem}. "
        f"It takes {' or '.join((*drafts, 'NGRAM'))}."
    )


def _nextn_layer(draft: NextN, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not any(name.startswith(f"{draft.tensor_names['join']}.") for name in tensors):
        raise CheckpointError(
            f"Its weights have no NextN layer: there is no {draft.tensor_names['join']}.weight. Fine-tuning and "
            "quantizing often drop the layer. Pass one as speculative_draft_model_path, or use NGRAM."
        )
    return {name: tensor for name, tensor in tensors.items() if name.startswith(f"{draft.prefix}.")}


def _scales_from_zero(draft: Draft, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names the cache's scales as those of a decoder with the draft's layers."""
    first = draft.number if isinstance(draft, NextN) and "*" in draft.family.nextn_names["layer"] else 0
    return {
        _CACHE_SCALE.sub(lambda match: f"model.layers.{int(match[1]) - first}{match[2]}", name): tensor
        for name, tensor in tensors.items()
    }


def _eagle_extras(draft: Draft, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Zeros for what may be left out, and `d2t` once it is checked."""

    def given(values: np.ndarray) -> LazyTensor:
        return LazyTensor(tensors["d2t"].path if "d2t" in tensors else Path(), values.dtype, values.shape, values.copy)

    if isinstance(draft, Eagle) and draft.fc.bias is not None and "fc.bias" not in tensors:
        return {"fc.bias": given(np.zeros(draft.fc.bias.shape))}
    if not isinstance(draft, Eagle3):
        return {}
    vocab = draft.config.vocab_size
    if "d2t" not in tensors:
        return {"d2t": given(np.zeros(vocab))} if draft.d2t.shape == (vocab,) else {}
    if (offsets := read_whole(tensors["d2t"])).dtype.kind not in "iu" or offsets.shape != draft.d2t.shape:
        raise CheckpointError(
            f"d2t is {offsets.dtype}{list(offsets.shape)}, but must be {draft.d2t.shape[0]} integers, one for each of "
            "draft_vocab_size. Check that config.json and the weights belong together."
        )
    offsets = offsets.astype(np.float64)  # Which the loader takes, and which is exact for any valid id.
    ids = np.arange(len(offsets)) + offsets
    if (bad := np.flatnonzero((ids < 0) | (ids >= vocab))).size:
        raise CheckpointError(
            f"It does not fit the target: d2t maps its token {bad[0]} to {ids[bad[0]]:.0f}, outside the target's "
            f"vocabulary of {vocab}. d2t must hold offsets, not ids."
        )
    return {"d2t": given(offsets)}


def _checked_ids(name: str, tensor: Tensor, vocab_size: int) -> LazyTensor:
    """As floats, which the loader takes, and which are exact for any valid id."""
    if (ids := read_whole(tensor)).dtype.kind not in "iu" or not ((ids >= 0) & (ids < vocab_size)).all():
        raise CheckpointError(f"{name} must hold token ids from 0 to {vocab_size - 1}. Download the draft again.")
    return LazyTensor(tensor.path, np.dtype(np.float64), ids.shape, ids.astype(np.float64).copy)


def _share_tables(draft: Draft, target: Decoder, tensors: dict[str, Tensor], layout: Layout) -> None:
    """Takes the copies of the target's embedding and head out of `tensors`. EAGLE keeps a table that is no copy."""
    for role, table in (("embed", target.embed), ("head", target.output_table)):
        name = f"{draft.tensor_names[role]}.weight"
        if getattr(draft, role) is not None or name not in tensors:
            continue
        if (shape := tensors[name].shape) != table.weight.shape:
            raise CheckpointError(
                f"It does not fit the target: {name} has shape {list(shape)}, and the target's has "
                f"{list(table.weight.shape)}. Use a draft that was trained for this model."
            )
        if _is_copy(tensors[name], table, layout):
            del tensors[name]
        elif isinstance(draft, NextN):
            logger.warning("The draft's %s is not a copy of the target's. NextN uses the target's all the same.", name)
            del tensors[name]
        else:
            logger.warning(
                "The draft's %s is not a copy of the target's, so it may have been trained for another model. "
                "It keeps its own, which takes %d MB more.",
                *(name, table.weight.size * draft.dtype.itemsize // 10**6),
            )
            setattr(draft, role, draft.table(shape[0]))


def _is_copy(stored: Tensor, table: Embedding, layout: Layout) -> bool:
    """Compares every row, allowing for a copy in another float type."""
    floor = 1e-7 * stored.shape[1] ** 0.5  # Rows of unused tokens can be smaller than float16 can hold.

    @functools.partial(jax.jit, out_shardings=layout.sharding())
    def close(table: Embedding, first: int, rows: jax.Array) -> jax.Array:
        held = table.unscaled(first + jnp.arange(len(rows))[None])[0].astype(jnp.float32)
        distance = jnp.linalg.norm(rows.astype(jnp.float32) - held, axis=-1)
        return (distance <= _ROUNDING * jnp.linalg.norm(held, axis=-1) + floor).all()

    return all(close(table, place[0].start, rows).addressable_data(0) for place, rows in blocks_of(stored))
