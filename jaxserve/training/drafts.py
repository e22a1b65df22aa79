"""A new draft for speculation, and its checkpoint."""

import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jaxserve.api import checks
from jaxserve.checkpoint.export.output import Output
from jaxserve.checkpoint.export.safetensors_writer import save_arrays
from jaxserve.checkpoint.io.file_names import SINGLE
from jaxserve.checkpoint.mapping.names import pieces_of
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.config import Arrangement
from jaxserve.models.decoders.llama import Llama
from jaxserve.models.drafts.base import Draft, check_fit
from jaxserve.models.drafts.eagle import EAGLE3_ARCHITECTURE, Eagle3
from jaxserve.models.drafts.nextn import NextN
from jaxserve.models.layers.contracts import paged_specs
from jaxserve.models.layers.decoder import Decoder, DecoderWithNextN
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.moe import StackedLinear
from jaxserve.models.layers.params import parameters
from jaxserve.models.registry import decoder_family
from jaxserve.models.splitting import Splitter
from jaxserve.sharding.mesh import Sizes

_ONLY_THE_TARGETS = (
    "indexer_types",
    "index_topk_pattern",
    "quantization_config",
    "auto_map",
    "layer_types",
    "mlp_layer_types",
    "torch_dtype",
    "eagle_config",
)


def init_draft(
    target: Decoder,
    algorithm: str,
    *,
    draft_vocab: ArrayLike | None = None,
    captures: Sequence[int] | None = None,
    fc_norm: bool | None = None,
    intermediate_size: int | None = None,
    seed: int = 0,
) -> Draft:
    """An untrained float32 draft: `EAGLE3` for any decoder, or `NEXTN` for a family that has such a layer.

    The rest is for EAGLE3. `draft_vocab` is the token ids that it can propose, by default all. `captures` are the
    hidden states that it reads, by default 2, L/2 and L-3. Each is normalised first, unless `fc_norm` is false.
    `intermediate_size` is the width of its MLP.
    """
    family = type(target)
    fitting = {"EAGLE3": Decoder, "NEXTN": DecoderWithNextN}.get(algorithm) if isinstance(algorithm, str) else None
    if fitting is None or not isinstance(target, fitting) or algorithm not in family.drafts:
        raise InvalidArgumentError(
            f"algorithm is {algorithm!r} and target is a {family.__name__}, but they must be EAGLE3 and a decoder with "
            "a head, or NEXTN and one whose family has a NextN layer."
        )
    config = text = json.loads(target.config_json)
    if section := getattr(family, "text_section", None):
        text = config[section]
    for key in _ONLY_THE_TARGETS:
        config.pop(key, None)
        text.pop(key, None)
    text |= {"num_hidden_layers": 1, "dtype": "float32"}
    make: Callable[..., Draft]
    if algorithm == "NEXTN":
        given = {"draft_vocab": draft_vocab, "captures": captures, "fc_norm": fc_norm}
        for name, value in (given | {"intermediate_size": intermediate_size}).items():
            if value is not None:
                raise InvalidArgumentError(f"{name} is for EAGLE3, not NEXTN. Leave it out.")
        name = next(name for name in json.loads(target.config_json)["architectures"] if decoder_family(name))
        config["architectures"], text[cast(Any, family).nextn_key] = [f"{name}NextN"], 1
        make = functools.partial(NextN, target=target.config, family=cast(Any, family), alone=True)
    else:
        ids = _vocabulary(draft_vocab, target.config.vocab_size)
        if not isinstance(fc_norm, bool | None):
            raise InvalidArgumentError(f"fc_norm is {fc_norm!r}, but must be True or False.")
        config = config if family is Llama else _llama_layer_for(target)
        if intermediate_size is not None:
            config["intermediate_size"] = checks.integer("intermediate_size", intermediate_size, 1, 2**20)
        config |= {"architectures": [EAGLE3_ARCHITECTURE], "tie_word_embeddings": False}
        config |= {"draft_vocab_size": len(ids), "fc_norm": fc_norm is not False}
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": _layers_left(captures, len(target.layers))}
        make = functools.partial(Eagle3, target=target.config)
    fused = any(isinstance(node, StackedLinear) and node.shared for _, node in nnx.iter_graph(target))
    draft = cast(Draft, Splitter(config, jnp.float32, Arrangement(fuse_shared=fused), make=make).build(Sizes()))
    random = np.random.default_rng(seed)
    for _, param in parameters(draft):
        mean, std = param.dummy  # Norms start neutral, and biases at zero.
        noise = random.standard_normal(param.shape, np.float32) if len(param.shape) > 1 else np.zeros(param.shape)
        param.set_value(jnp.asarray(mean + std / 2 * noise, param.dtype))
    # Starting from the target's last norm and head saves most of the data that learning them would take.
    norm = cast(Eagle3 | NextN, draft).norm
    gain = np.asarray(target.norm.weight[...], np.float32) + (target.config.norm_offset - draft.config.norm_offset)
    norm.weight.set_value(jnp.asarray(gain))
    if isinstance(draft, Eagle3) and draft.head is not None:
        rows = np.asarray(target.output_table.weight[...][ids], np.float32) / target.config.logit_divisor
        draft.head.weight.set_value(jnp.asarray(rows))
        draft.d2t.set_value(jnp.asarray(ids - np.arange(len(ids)), jnp.int32))
    return draft


def save_draft(draft: Draft, target: Decoder, path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Writes a folder for `speculative_draft_model_path`, in the published layout. It appears whole or not at all."""
    check_pair(draft, target)
    config, arrays = json.loads(draft.config_json), dict[str, np.ndarray]()
    for place, param in parameters(draft):
        values = np.asarray(param[...])
        arrays |= {each.name: each.view(values).reshape(each.shape) for each in pieces_of(draft, place, param.shape)}
    if isinstance(draft, NextN):
        for role, table in (("embed", target.embed), ("head", target.output_table)):
            arrays[f"{draft.tensor_names[role]}.weight"] = np.asarray(table.weight[...])
    else:
        if len(draft.layers) == 1 and "transformer_layer_config" not in config:
            arrays = {name.replace("layers.0.", "midlayer."): array for name, array in arrays.items()}
        arrays["d2t"] = offsets = arrays["d2t"].astype(np.int64)
        arrays["t2d"] = np.isin(np.arange(target.config.vocab_size), offsets + np.arange(len(offsets)))
    size = sum(array.nbytes + 2048 for array in arrays.values())
    with Output(path, overwrite, label="path") as output, output.writing(size) as folder:
        save_arrays(folder / SINGLE, arrays)
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def check_pair(draft: Draft, target: Decoder) -> None:
    if not isinstance(draft, Eagle3 | NextN) or not isinstance(target, Decoder):
        raise InvalidArgumentError(
            f"draft is a {type(draft).__name__} and target is a {type(target).__name__}, but they must be an EAGLE3 "
            "or NEXTN draft, as from init_draft, and its decoder."
        )
    check_fit(draft.config, target.config, draft.feature_size // len(draft.captures))
    if max(draft.captures) > len(target.layers):
        raise InvalidArgumentError(f"The draft reads states {draft.captures} of a target with more layers than this.")
    quantized = any(isinstance(node, Linear) and node.kind for _, node in nnx.iter_graph(draft))
    if quantized or any(spec.fp8 for spec in paged_specs(draft.cache_specs)):
        raise InvalidArgumentError("The draft is quantized or has an FP8 cache. Load it without, or use init_draft.")


def _llama_layer_for(target: Decoder) -> dict[str, Any]:
    """A config at the target's width, which any `tp_size` that divides the target's heads divides too."""
    config, heads = target.config, math.gcd(*(layer.attention.heads for layer in target.layers))
    sizes = {"hidden_size": config.hidden_size, "intermediate_size": 3 * config.hidden_size // heads * heads}
    head_dim = 128 if config.hidden_size >= 64 * heads else 64
    attention = {"num_attention_heads": heads, "num_key_value_heads": math.gcd(heads, 8), "head_dim": head_dim}
    rope = {"rope_theta": 1e6, "max_position_embeddings": config.rope.max_length}
    rest = {"model_type": "llama", "vocab_size": config.vocab_size, "num_hidden_layers": 1, "dtype": "float32"}
    return rest | sizes | attention | rope


def _vocabulary(draft_vocab: ArrayLike | None, size: int) -> np.ndarray:
    ids = np.arange(size) if draft_vocab is None else np.asarray(draft_vocab)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size:
        raise InvalidArgumentError(f"draft_vocab must be a list of token ids from 0 to {size - 1}, not {ids!r}.")
    return np.unique(ids).astype(np.int64)


def _layers_left(captures: Sequence[int] | None, layers: int) -> list[int]:
    """A config names a hidden state by the layer that it leaves."""
    match captures := (2, layers // 2, layers - 3) if captures is None else captures:
        case [*own] if own and all(type(each) is int and 0 < each < layers for each in own) and own == sorted({*own}):
            return [each - 1 for each in own]
    raise InvalidArgumentError(
        f"captures is {captures!r}, but for a target of {layers} layers it must be rising numbers from 1 to "
        f"{layers - 1}."
    )
