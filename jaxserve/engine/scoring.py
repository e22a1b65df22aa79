"""`Engine.score`, as the arguments and the results of one call to `generate`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxserve.api import checks
from jaxserve.api.request_options import ScoreOptions, check_names, declared_options
from jaxserve.api.results import GenerateResult, Scores
from jaxserve.errors import AbortedError, InvalidArgumentError


def as_generate(
    query: Any, items: Any, label_token_ids: Any, item_first: bool, options: Mapping[str, Any], vocab_size: int
) -> dict[str, Any]:
    check_names(options, declared_options(ScoreOptions), "argument of score")
    if not (labels := checks.token_ids("label_token_ids", label_token_ids, vocab_size)):
        raise checks.refuse("label_token_ids", label_token_ids, "a list of at least one token id")
    entries = [items] if isinstance(items, str) else checks.as_list(items)
    if not isinstance(entries, list) or not entries:
        raise checks.refuse("items", items, "a list of at least one text, or of lists of ids")
    if not isinstance(query, str):
        query = checks.token_ids("query", query, vocab_size)
        entries = [checks.token_ids("An item", item, vocab_size) for item in entries]
    elif not all(isinstance(item, str) for item in entries):
        raise checks.refuse("items", items, "texts, as the query is")
    prompts = [item + query if checks.flag("item_first", item_first) else query + item for item in entries]
    if not all(prompts):
        raise InvalidArgumentError("query and an item are both empty. Put at least one token in either.")
    return {
        "prompt" if isinstance(query, str) else "input_ids": prompts,
        "sampling_params": {"max_new_tokens": 1, "temperature": 0},
        "return_logprob": True,
        "token_ids_logprob": labels,
        **options,
    }


def probabilities(results: list[GenerateResult], apply_softmax: bool) -> Scores:
    for index, result in enumerate(results):
        if (reason := result["meta_info"]["finish_reason"]) and reason["type"] == "abort":
            raise AbortedError(f"Item {index} could not be scored: {reason['message']}", reason["code"])
    logprobs = np.array([[entry[0] for entry in r["meta_info"]["output_token_ids_logprobs"][0]] for r in results])
    totals = np.logaddexp.reduce(logprobs, 1, keepdims=True) if apply_softmax else 0
    scores = Scores(np.exp(logprobs - totals).tolist())
    scores.prompt_tokens = sum(result["meta_info"]["prompt_tokens"] for result in results)
    return scores
