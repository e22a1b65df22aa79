"""Makes results of one request's output, on the caller's thread."""

import itertools
import math
from typing import Any, cast

import numpy as np

from jaxserve.api.results import EncodeResult, GenerateResult, Logprob, MetaInfo, brief, stopped
from jaxserve.engine.requests.collector import Collector, Progress
from jaxserve.text.parsers.answer import Parts

_START = Progress()


class Reader:
    """Each `Progress` that it is given must be later than the one before."""

    def __init__(self, collector: Collector) -> None:
        self._collector, self._read = collector, _START
        self._text, self._parts = "", Parts("", "", [])

    def so_far(self, progress: Progress) -> GenerateResult:
        text, parts = self._advance(progress)
        before, self._text = self._parts, self._text + text
        self._parts = Parts(
            before.reasoning + parts.reasoning, before.content + parts.content, before.calls + parts.calls
        )
        return self._result(self._text, self._parts, _START, progress)

    def new(self, progress: Progress) -> GenerateResult:
        """Only what has come since the last result. Arrays come whole, with the finish reason."""
        since = self._read
        return self._result(*self._advance(progress), since, progress, arrays=progress.finish_reason is not None)

    def embedding(self, progress: Progress, truncated_tokens: int) -> EncodeResult:
        """With the last token's state, if the step gave one."""
        meta: Any = {**self._counts(progress), "truncated_tokens": truncated_tokens}
        if meta["finish_reason"]["type"] == "length":
            meta["finish_reason"] = stopped(None)
        vector = self._collector.embedding
        return brief(EncodeResult(embedding=None if vector is None else vector.tolist(), meta_info=meta))

    def _advance(self, progress: Progress) -> tuple[str, Parts]:
        collector, since, self._read = self._collector, self._read, progress
        if (late := collector.late_text) is not None:
            ids, request = collector.ids, collector.request
            late.push(ids[:-1] if ids and ids[-1] in request.stop_ids and not request.params.no_stop_trim else ids)
            text = late.take(last=True)
        else:
            text = "".join(collector.pieces[since.pieces : progress.pieces])
        if collector.parser is None:
            return text, Parts("", "", [])
        return text, collector.parser.feed(text, last=progress.finish_reason is not None)

    def _result(self, text: str, parts: Parts, since: Progress, now: Progress, arrays: bool = True) -> GenerateResult:
        collector, meta = self._collector, self._counts(now)
        if collector.request.logprobs:
            meta |= self._logprobs(since, now)
        if collector.speculates:
            meta["spec_verify_ct"], meta["spec_accept_length"] = now.rounds, now.round_tokens / max(now.rounds, 1)
        if collector.routed is not None and arrays:
            meta["routed_experts"] = collector.routed.before(collector.computed(now.tokens))
        if collector.captures is not None and now.finish_reason:
            meta |= collector.captures.results(collector.computed(now.tokens))
        if collector.sites is not None and now.finish_reason:
            meta |= collector.sites.results(collector.computed(now.tokens))
        result: dict[str, Any] = {"text": text}
        if (parser := collector.parser) is not None:
            result["content"] = parts.content or (None if parser.called else "")
            result["reasoning_content"] = None if parser.reasoning is None else parts.reasoning
            result["tool_calls"] = parts.calls
        result |= {"output_ids": collector.ids[since.tokens : now.tokens], "meta_info": meta}
        return brief(cast(GenerateResult, result))

    def _counts(self, progress: Progress) -> MetaInfo:
        collector, request = self._collector, self._collector.request
        versions = collector.versions[: progress.versions]
        meta: MetaInfo = {
            "id": request.result_id,
            "finish_reason": progress.finish_reason,
            "prompt_tokens": len(request.prompt),
            "completion_tokens": progress.tokens,
            "cached_tokens": collector.cached_tokens,
            "weight_version": versions[-1][1] if versions else None,
            "e2e_latency": progress.time - request.arrived,
        }
        return meta | {"weight_versions": versions} if len(versions) > 1 else meta

    def _logprobs(self, since: Progress, now: Progress) -> MetaInfo:
        collector, asked = self._collector, self._collector.request.logprobs
        assert asked is not None
        sides = {
            "input": collector.prompt_logprobs[since.scored : now.scored],
            "output": collector.output_logprobs[since.tokens : now.tokens],
        }
        columns: dict[str, Any] = {}
        for side, scores in sides.items():
            columns[f"{side}_token_logprobs"] = [(None if math.isnan(s[0]) else s[0], s[1], None) for s in scores]
            if asked.top:
                columns[f"{side}_top_logprobs"] = [_listed(values, ids) for _, _, values, ids, _ in scores]
            if asked.ids:
                columns[f"{side}_token_ids_logprobs"] = [_listed(each[4], asked.ids) for each in scores]
        return cast(MetaInfo, columns)


def _listed(values: np.ndarray | None, ids: Any) -> list[Logprob] | None:
    return None if values is None else list(zip(values.tolist(), map(int, ids), itertools.repeat(None)))
