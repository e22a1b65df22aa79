"""From the engine's results and deltas to messages that fit a default client."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxserve.v1 import sidecar_pb2 as pb

PIECE_BYTES = 256 << 10
"""For each field of a response. There are nine that can be long, so a whole one stays near 2 MiB at most."""

_TEXTS = ("text", "reasoning_content", "content")
_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH, "abort": pb.FINISH_REASON_ABORT}
_COPIED = (
    *("prompt_tokens", "completion_tokens", "cached_tokens"),
    *("e2e_latency", "weight_version", "spec_verify_ct", "spec_accept_length"),
)


def pieces(request_id: str, sample: int, result: Mapping[str, Any]) -> Iterator[pb.GenerateResponse]:
    """The k-th holds the k-th piece of each field. They are made one by one, as the client takes them."""
    meta, names = result["meta_info"], dict[str, Any](request_id=request_id, sample=sample)
    fields: dict[str, Iterator[Any]] = {name: _cut(result.get(name) or "", bytes_each=4) for name in _TEXTS}
    fields["output_ids"] = _cut(result["output_ids"], bytes_each=5)
    fields["tool_calls"] = ([pb.ToolCall(id=call["id"], **call["function"])] for call in result.get("tool_calls", ()))
    if "output_token_logprobs" in meta:
        fields |= {f"{side}_logprobs": _logprobs(meta, side) for side in ("input", "output")}
    if ended := meta["finish_reason"] is not None:
        fields["hidden_states"] = _tensors(meta.get("hidden_states"), "<f4")
        fields["routed_experts"] = _tensors(meta.get("routed_experts"), "<i4")
    held = None
    for each in itertools.zip_longest(*fields.values()):
        if held is not None:
            yield held
        held = pb.GenerateResponse(**names, **dict(zip(fields, each, strict=True)))
    if ended:
        held = held or pb.GenerateResponse(**names)
        held.finish.CopyFrom(_finish(meta))
    if held is not None:
        yield held


def _logprobs(meta: Mapping[str, Any], side: str) -> Iterator[list[pb.TokenLogprobs]]:
    columns = (meta.get(f"{side}_{kind}_logprobs", ()) for kind in ("token", "top", "token_ids"))
    rows = list(itertools.zip_longest(*columns))
    widest = max((len(top or ()) + len(asked or ()) for _, top, asked in rows), default=0)
    for piece in _cut(rows, bytes_each=32 + 9 * widest):
        yield [
            pb.TokenLogprobs(
                logprob=token[0],
                token_id=token[1],
                top_logprobs=[entry[0] for entry in top or ()],
                top_ids=[entry[1] for entry in top or ()],
                token_ids_logprobs=[entry[0] for entry in asked or ()],
            )
            for token, top, asked in piece
        ]


def embeddings(results: Sequence[Mapping[str, Any]]) -> Iterator[pb.EmbedResponse]:
    widest = max(len(result["embedding"] or ()) for result in results)
    for piece in _cut(results, bytes_each=256 + 4 * widest):
        yield pb.EmbedResponse(embeddings=[pb.Embedding(**_encoded(result)) for result in piece])


def scores(results: Sequence[Mapping[str, Any]]) -> pb.RerankResponse:
    return pb.RerankResponse(scores=[pb.PassageScore(**_encoded(result)) for result in results])


def _encoded(result: Mapping[str, Any]) -> dict[str, Any]:
    values, meta = result["embedding"], result["meta_info"]
    return {
        "values": [values] if isinstance(values, float) else values,
        "prompt_tokens": meta["prompt_tokens"],
        "truncated_tokens": meta["truncated_tokens"],
        "error": meta["finish_reason"].get("message"),
    }


def _cut(values: Sequence[Any], bytes_each: int) -> Iterator[Any]:
    count = max(PIECE_BYTES // bytes_each, 1)
    return (values[start : start + count] for start in range(0, len(values), count))


def _tensors(arrays: Any, dtype: str) -> Iterator[pb.TensorPiece]:
    """`arrays` is None, one array, or one for each layer."""
    for layer, array in arrays.items() if isinstance(arrays, Mapping) else [(None, arrays)]:
        if array is not None:
            flat = np.ravel(array)
            for piece in _cut(flat, bytes_each=4) if flat.size else [flat]:  # type: ignore[arg-type]
                yield pb.TensorPiece(shape=array.shape, layer=layer, data=piece.astype(dtype).tobytes())


def _finish(meta: Mapping[str, Any]) -> pb.Finish:
    reason = meta["finish_reason"]
    matched = reason.get("matched")
    return pb.Finish(
        reason=_REASONS[reason["type"]],
        message=reason.get("message"),
        code=reason.get("code"),
        weight_versions=[
            pb.WeightVersion(first_token=at, version=name) for at, name in meta.get("weight_versions", ())
        ],
        **{"matched_text" if isinstance(matched, str) else "matched_token_id": matched},
        **{name: meta.get(name) for name in _COPIED},
    )
