"""`classify` and `rerank` on a decoder: from its classifier, or from the odds that it answers yes and not no."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxserve.api.request_options import ClassifyOptions, DecoderOptions, RerankOptions, declared_options
from jaxserve.api.results import aborted, stopped
from jaxserve.checkpoint.sentence_files import Declared
from jaxserve.checkpoint.tokenizer.tokenizer import Tokenizer
from jaxserve.engine.calls import Call, News
from jaxserve.engine.encoder.encoder import NOT_FINITE_OUTPUT, as_result, as_values
from jaxserve.engine.encoder.intake import EncoderIntake, Method, TextSizes
from jaxserve.engine.prompts import PromptReader
from jaxserve.engine.readout.embedder import Finish, as_prompts
from jaxserve.engine.requests.captures import CapturedStates, PerToken
from jaxserve.engine.requests.collector import Collector
from jaxserve.errors import InvalidArgumentError
from jaxserve.models.classifier import DecoderClassifier
from jaxserve.models.layers.decoder import Decoder


class Scorer:
    def __init__(
        self, model: Decoder, declared: Declared, context: int | None, tokenizer: Tokenizer | None, reader: PromptReader
    ) -> None:
        self._declared, self._reader, self._config = declared, reader, model.config
        self._pad_id = model.pad_id if isinstance(model, DecoderClassifier) else -1
        room = (context or model.config.rope.max_length) - (declared.answers is not None)  # An answer takes a place.
        self.limit = min(context or declared.max_length, room)
        # An intake copies the tokenizer, which a Qwen3 that only generates should not wait for.
        self._intake = functools.cache(
            functools.partial(EncoderIntake, TextSizes.of(model), declared, self.limit, tokenizer)
        )

    def prepare(
        self, method: Method, prompt: Any, input_ids: Any, options: Mapping[str, Any], prepare: Callable[..., Call]
    ) -> tuple[Call, Finish]:
        """The call to submit, and the function that makes results of its news. `prepare` makes any call."""
        known = declared_options(RerankOptions if method == "rerank" else ClassifyOptions).keys() - {"token_type_ids"}
        if unknown := options.keys() - known:
            raise InvalidArgumentError(f"{method} on this decoder does not take {min(unknown)}. Leave it out.")
        passed = {name: value for name, value in options.items() if name in declared_options(DecoderOptions)}
        own = {name: value for name, value in options.items() if name not in passed}
        prompts, dropped = as_prompts(self._intake().items(prompt, input_ids, own, method), self._reader)
        if (answers := self._declared.answers) is not None:
            passed |= {"return_logprob": True, "token_ids_logprob": list(answers)}
        prompts = dataclasses.replace(prompts, max_new_tokens=int(answers is not None))
        call = prepare(prompts, False, {"temperature": 0}, None, passed)
        if answers is None:
            for collector in call.collectors:
                self._keep_state(collector)

        def finish(news: News) -> Any:
            results = []
            for index, progress in news:
                meta, value = call.readers[index].embedding(progress, dropped[index])["meta_info"], None
                if meta["finish_reason"]["type"] != "abort":
                    if np.isfinite(logits := self._logits(call.collectors[index])).all():
                        [value] = as_values(method, logits, self._declared)
                    else:
                        meta["finish_reason"] = aborted("not_finite", NOT_FINITE_OUTPUT)
                    if answers is not None and value is not None:  # Even if the token that was drawn ends a text.
                        meta["finish_reason"] = stopped(None)
                results.append(as_result(method, value, meta))
            return results[0] if prompts.single else results

        return call, finish

    def _keep_state(self, collector: Collector) -> None:
        """That of the token which `DecoderClassifier` reads. Only what lies before it can come from the cache."""
        ids, final = collector.request.prompt, self._config.num_layers
        place = next((place for place in reversed(range(len(ids))) if ids[place] != self._pad_id), 0)
        states = {final: PerToken((self._config.hidden_size,), np.float32, place)}
        collector.captures = CapturedStates(form=False, logits_at=None, final=final, states=states)

    def _logits(self, collector: Collector) -> np.ndarray:
        """`[1, labels]`."""
        if collector.captures is None:
            yes, no = np.array(collector.output_logprobs[0][-1], float)
            return np.array([[yes - no]])
        assert collector.classifier is not None
        [states] = collector.captures.states.values()
        with np.errstate(all="ignore"):
            return states.before(states.start + 1) @ collector.classifier.T
