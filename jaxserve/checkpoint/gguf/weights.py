"""A GGUF file's tensors under the names of the hub's checkpoints, and which of them stay packed."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxserve.checkpoint.gguf.config import ROPE_TENSORS
from jaxserve.checkpoint.gguf.header import Entry
from jaxserve.checkpoint.gguf.matrix import FLOATS, Matrix, unpaired
from jaxserve.checkpoint.io.lazy import LazyTensor, Tensor, read_whole
from jaxserve.checkpoint.io.source import Source
from jaxserve.checkpoint.io.stored import damaged
from jaxserve.checkpoint.quant.projections import Storage, projections, share_of
from jaxserve.errors import CheckpointError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.linear import Linear
from jaxserve.sharding.mesh import Layout

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(.*)\.(weight|bias)")
_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"attn_{part}_a_norm": f"self_attn.{part}_a_layernorm" for part in ("q", "kv")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{
        f"ffn_{part}{suffix}": f"mlp.{owner}{part}_proj"
        for part in ("gate", "up", "down")
        for suffix, owner in (("", ""), ("_exps", "experts.#."), ("_shexp", "shared_experts."))
    },
}
_OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


class Weights:
    """Needs only the headers until `decode`."""

    def __init__(
        self, name: str, files: Source, entries: Mapping[str, Entry], architecture: str, config: Mapping[str, Any]
    ) -> None:
        self._name, self._files, self._entries = name, files, entries
        self._architecture, self._head = architecture, config["head_dim"]
        self._matrices: dict[str, Matrix] = {}
        """Those that a `Linear` could hold packed, by module."""
        self._floats: dict[str, Tensor] = {}
        self._expanded: list[Matrix] = []
        """What `_floats` is made of."""
        for entry in entries.values():
            match = _NAME.fullmatch(entry.name)
            is_draft = match and match[1] and int(match[1]) >= config["num_hidden_layers"]
            if entry.name not in ROPE_TENSORS and not (is_draft and architecture == "deepseek2"):
                self._add(entry, *(match.groups() if match else (None, "", "")))

    @property
    def experts_are_alike(self) -> bool:
        """Whether the shared experts could be stacked with the routed ones."""
        return all(
            self._storage(name.replace("shared_experts", "experts.0")) == matrix.storage
            for name, matrix in self._matrices.items()
            if "shared_experts" in name
        )

    def check_routing(self, config: Mapping[str, Any]) -> None:
        """`config` has the user's overrides."""
        if self._architecture == "deepseek2" and None in (config["n_group"], config["topk_group"]):
            raise CheckpointError(
                f"{self._name} has no expert_group_count, and its experts are not those of a known model, so its "
                "routing is unknown. Pass the n_group and topk_group of the model's own config.json, as in "
                """json_model_override_args='{"n_group": 8, "topk_group": 4}'. Both are 1 if it has no groups."""
            )

    def plan(self, model: Decoder, layout: Layout) -> None:
        """Declares each projection as the file has it."""
        self._declare(model, layout)

    def _declare(self, model: Decoder, layout: Layout) -> dict[str, Linear]:
        """Returns, for each module that stays packed, what holds it."""
        held: dict[str, Linear] = {}
        for projection in projections(model):
            held |= projection.store_as([self._storage(part[0]) for part in projection.parts], layout)
        return held

    def decode(self, model: Decoder, layout: Layout) -> dict[str, Tensor]:
        """The tensors as the model's parameters take them."""
        held, tensors, expanded = self._declare(model, layout), dict(self._floats), list(self._expanded)
        for name, matrix in self._matrices.items():
            if holder := held.get(name):
                parts = matrix.packed(holder.group, share_of(holder, layout))
            else:
                parts = {"weight": matrix.floats()}
                expanded.append(matrix)
            tensors |= {f"{name}.{leaf}": part for leaf, part in parts.items()}
        if expanded := [matrix for matrix in expanded if matrix.type not in FLOATS]:
            kinds = sorted({f"{matrix.name.split('.')[-2]} ({matrix.type.name})" for matrix in expanded})
            logger.warning(
                f"{self._name}: {', '.join(kinds)} cannot stay packed. As {model.dtype} they take "
                f"{sum(math.prod(matrix.shape) for matrix in expanded) * model.dtype.itemsize:,} bytes, in place of "
                f"{sum(matrix.data.nbytes for matrix in expanded):,} in the file."
            )
        self._files.fetch(sorted({entry.file for entry in self._entries.values()}))
        return tensors

    def _storage(self, module: str) -> Storage:
        return self._matrices[module].storage if module in self._matrices else Storage()

    def _add(self, entry: Entry, layer: str | None, part: str, leaf: str) -> None:
        prefix, matrix = "" if layer is None else f"model.layers.{layer}.", Matrix.of(entry)
        table = _OUTSIDE if layer is None else _IN_A_LAYER | _OWN_NAMES.get(self._architecture, {})
        paired = self._head if self._architecture == "llama" and part in ("attn_q", "attn_k") else 0
        if paired and (paired % 2 or entry.shape[0] % paired):
            raise damaged(entry.data.path, f"{entry.name} does not hold heads of {paired} rows, in pairs")
        if layer is not None and part in ("attn_k_b", "attn_v_b"):
            self._add_kv_b(layer)
        elif part == "exp_probs_b":
            self._add_vector(f"{prefix}mlp.gate.e_score_correction_bias", entry, lambda values: values)
        elif part not in table:
            raise CheckpointError(f"{self._name} holds {entry.name}, which no supported model has. Use another file.")
        elif len(entry.shape) == 1:
            less = np.float32(self._architecture == "gemma3")  # Its vectors are norms, stored with their offset added.
            name = f"{prefix}{table[part]}.{leaf}"
            self._add_vector(name, entry, lambda values: unpaired(values, paired) if paired else values - less)
        elif leaf != "weight" or len(entry.shape) != (3 if "#" in table[part] else 2):
            raise damaged(entry.data.path, f"{entry.name} cannot have the shape {list(entry.shape)}")
        elif "#" in table[part]:
            experts, rows, _ = entry.shape
            for expert in range(experts):
                name = prefix + table[part].replace("#", str(expert))
                self._matrices[name] = matrix.cut(expert * rows, (expert + 1) * rows)
        else:
            self._matrices[prefix + table[part]] = replace(matrix, paired=paired)

    def _add_vector(self, name: str, entry: Entry, change: Callable[[np.ndarray], np.ndarray]) -> None:
        self._expanded.append(matrix := Matrix.of(entry))
        stored = matrix.floats()
        self._floats[name] = LazyTensor(
            stored.path, np.dtype(np.float32), entry.shape, lambda: change(read_whole(stored).ravel())
        )

    def _add_kv_b(self, layer: str) -> None:
        """From its two halves, of which the keys' is transposed in each head. Some files have the whole as well."""
        name = f"model.layers.{layer}.self_attn.kv_b_proj.weight"
        keys, values, whole = (self._entries.get(f"blk.{layer}.attn_{part}_b.weight") for part in ("k", "v", "kv"))
        if whole or name in self._floats:
            return
        if not keys or not values or len(values.shape) != 3 or keys.shape[:-1] != values.shape[::2]:
            raise CheckpointError(
                f"{self._name} lacks a matching pair blk.{layer}.attn_k_b and attn_v_b. Use another file."
            )
        self._expanded += (halves := [Matrix.of(keys), Matrix.of(values)])
        (heads, rank, key_dim), (k, v) = keys.shape, (half.floats() for half in halves)

        def joined() -> np.ndarray:
            both = (read_whole(k).reshape(heads, rank, -1).mT, read_whole(v).reshape(heads, -1, rank))
            return np.concatenate(both, 1, dtype=np.float32)

        self._floats[name] = LazyTensor(
            k.path, np.dtype(np.float32), (heads * (key_dim + values.shape[1]), rank), joined
        )
