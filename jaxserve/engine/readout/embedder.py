"""`encode` on a decoder: requests that generate nothing, and whose final hidden states are pooled."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxserve.api.request_options import DecoderOptions, declared_options
from jaxserve.api.results import EncodeResult, aborted
from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.calls import Call, News
from jaxserve.engine.encoder.encoder import NOT_FINITE_OUTPUT
from jaxserve.engine.encoder.intake import EncoderIntake, Items, TextSizes, checked_dimensions
from jaxserve.engine.prompts import PromptReader, Prompts
from jaxserve.engine.requests.captures import CapturedStates, PerToken
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.encoders.pooling import Pooling, normalize
from jaxserve.models.layers.decoder import Decoder

type Finish = Callable[[News], Any]

_FOR_TEXTS = ("prompt_name", "truncate")


class RunningPool(PerToken):
    """Pools one prompt's states as their chunks arrive, so that it holds a few vectors however long the prompt is."""

    def __init__(self, modes: tuple[str, ...], length: int) -> None:
        super().__init__((), np.float32, length - 1 if set(modes) == {"lasttoken"} else 0)
        self._modes, self._length = modes, length
        self._vectors: dict[str, np.ndarray] = {}

    def add(self, start: int, values: np.ndarray) -> None:
        if not len(states := values[self.end - start :].astype(np.float32)):
            return
        vectors, length = self._vectors, self._length
        weights = {
            "mean": np.full(len(states), 1 / length),
            "mean_sqrt_len_tokens": np.full(len(states), length**-0.5),
            "weightedmean": (self.end + 1 + np.arange(len(states))) / (length * (length + 1) / 2),
        }
        for mode in set(self._modes):
            if mode in weights:
                vectors[mode] = vectors.get(mode, 0) + np.einsum("t,th->h", weights[mode].astype(np.float32), states)
            elif mode == "max":
                vectors[mode] = np.maximum(vectors.get(mode, -np.inf), states.max(axis=0))
            elif mode == "lasttoken":
                vectors[mode] = states[-1].copy()
            else:
                vectors.setdefault(mode, states[0].copy())
        self.end += len(states)

    def vector(self) -> np.ndarray:
        return np.concatenate([self._vectors[mode] for mode in self._modes])


class Embedder:
    """With no `declared` modules, a prompt is read as `generate` reads it, and its last state is normalised."""

    def __init__(
        self,
        model: Decoder,
        declared: Declared | None,
        limit: int | None,
        tokenizer: Tokenizer | None,
        reader: PromptReader,
    ) -> None:
        self._reader, self._final = reader, model.config.num_layers
        self._pooling = Pooling(("lasttoken",), model.config.hidden_size, (normalize,))
        self._texts = None
        if declared is not None:
            self._pooling = declared.pooling
            self._texts = EncoderIntake(TextSizes.of(model), declared, limit or declared.max_length, tokenizer)

    def prepare(
        self, prompt: Any, input_ids: Any, options: Mapping[str, Any], prepare: Callable[..., Call]
    ) -> tuple[Call, Finish]:
        """The call to submit, and the function that makes results of its news. `prepare` makes any call."""
        known = {*declared_options(DecoderOptions), "image_data", "dimensions", *(_FOR_TEXTS if self._texts else ())}
        if unknown := options.keys() - known:
            raise InvalidArgumentError(f"encode on this decoder does not take {min(unknown)}. Leave it out.")
        dimensions = checked_dimensions(options.get("dimensions"), self._pooling.size)
        prompts, dropped = self._prompts(prompt, input_ids, {name: options.get(name) for name in _FOR_TEXTS})
        call = prepare(
            dataclasses.replace(prompts, max_new_tokens=0, returns_embedding=True),
            stream=False,
            sampling_params=None,
            image_data=options.get("image_data"),
            options={name: options[name] for name in declared_options(DecoderOptions) if name in options},
        )
        pools = [RunningPool(self._pooling.modes, len(collector.request.prompt)) for collector in call.collectors]
        if self._texts is not None:
            for collector, pool in zip(call.collectors, pools, strict=True):
                collector.captures = CapturedStates(
                    form=False, logits_at=None, final=self._final, states={self._final: pool}
                )

        def finish(news: News) -> EncodeResult | list[EncodeResult]:
            results = []
            for index, progress in news:
                results.append(result := call.readers[index].embedding(progress, dropped[index]))
                if result["meta_info"]["finish_reason"]["type"] == "abort":
                    result["embedding"] = None
                elif self._texts is not None or dimensions:
                    pooled = call.collectors[index].embedding if self._texts is None else pools[index].vector()
                    self._finish(result, pooled, dimensions)
            return results[0] if prompts.single else results

        return call, finish

    def _prompts(self, prompt: Any, input_ids: Any, options: Mapping[str, Any]) -> tuple[Prompts, list[int]]:
        """Also how many tokens were cut from each."""
        if self._texts is None:
            return (prompts := self._reader.plain(prompt, input_ids)), [0] * len(prompts.items)
        return as_prompts(self._texts.items(prompt, input_ids, options), self._reader)

    def _finish(self, result: EncodeResult, pooled: np.ndarray | None, dimensions: int | None) -> None:
        vector = None if pooled is None else self._pooling.finish(pooled[None], dimensions)[0]
        if vector is not None and np.isfinite(vector).all():
            result["embedding"] = vector.tolist()
        else:
            result["embedding"] = None
            result["meta_info"]["finish_reason"] = aborted("not_finite", NOT_FINITE_OUTPUT)


def as_prompts(items: Items, reader: PromptReader) -> tuple[Prompts, list[int]]:
    """Also how many tokens were cut from each."""
    rows, dropped = list[Any](), list[int]()
    for block in items.blocks:
        rows += [ids.tolist() for ids in np.split(block.ids, np.cumsum(block.lengths)[:-1])]
        dropped += block.dropped.tolist()
    if not rows:
        return reader.plain([], None), dropped
    return reader.plain(None, rows[0] if items.single else rows), dropped
