"""jaxserve as a model of lm-evaluation-harness. `python -m jaxserve.lm_eval` is its command, with this added."""

import itertools
from collections.abc import Sequence
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from jaxserve.api import checks
from jaxserve.engine.engine import Engine
from jaxserve.errors import EngineError, InvalidArgumentError


@register_model("jaxserve")
class JaxserveLM(TemplateLM):
    """Tokenizes and truncates as the harness's `hf` model does.

    `pretrained` is an engine, or what `Engine` takes along with `keywords`. `max_length` is the most tokens that a
    prediction is made from. `lora_path` names a loaded adapter.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        lora_path: str | None = None,
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__()
        if (rows := max_batch_size if batch_size == "auto" else batch_size) is not None:
            if "max_running_requests" in keywords:
                raise InvalidArgumentError("max_running_requests needs batch_size='auto' and no max_batch_size.")
            keywords["max_running_requests"] = int(rows) if isinstance(rows, str) and rows.isdigit() else rows
        if isinstance(pretrained, Engine) and keywords:
            raise InvalidArgumentError(f"{', '.join(keywords)} cannot be set on an engine that has started.")
        self.engine = pretrained if isinstance(pretrained, Engine) else Engine(pretrained, **keywords)
        self.tokenizer: Any = self.engine.tokenizer
        if self.tokenizer is None:
            raise InvalidArgumentError("The harness works on text. Leave skip_tokenizer_init out.")
        longest = self.engine.get_server_info()["context_length"] - 1  # The predicted token takes a place too.
        self.max_length = longest if max_length is None else checks.integer("max_length", max_length, 1, longest)
        self._add_special_tokens = add_bos_token is None or checks.flag("add_bos_token", add_bos_token)
        self._lora_path = lora_path

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """It becomes part of a file name in the harness's cache."""
        info = self.engine.get_server_info()
        return (info["tokenizer_path"] or info["model_path"]).replace("/", "--")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have written the first token already.
            begun = string.startswith(self.tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = self._add_special_tokens and not begun
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        ending = "add_generation_prompt" if add_generation_prompt else "continue_final_message"
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **{ending: True})

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        pairs: list[Any] = [(None, *make_disjoint_window(window)) for windows in texts for window in windows]
        scores = iter(self._loglikelihood_tokens(pairs))
        return [sum(logprob for logprob, _ in itertools.islice(scores, len(windows))) for windows in texts]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        prompts, settings = [], []
        for text, asked in (request.args for request in requests):
            params = dict(normalize_gen_kwargs(asked))
            count, stops = params.pop("max_gen_toks"), [stop for stop in params.pop("until") if stop]
            if params.pop("do_sample"):
                params.setdefault("temperature", 1.0)
            else:
                params["temperature"] = 0
            count = checks.integer("max_gen_toks", count, 1, self.max_length - 1)
            prompts.append(self.tok_encode(text)[count - self.max_length :] or [self.prefix_token_id])
            settings.append(params | {"max_new_tokens": count, "stop": stops})
        return [result["text"] for result in self._generate(prompts, settings)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """The harness passes `disable_tqdm` for its own bars. The engine's shows only in a terminal or a notebook."""
        prompts, starts = [], []
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise InvalidArgumentError(
                    f"A continuation has {len(continuation)} tokens, but max_length is {self.max_length}. Raise it."
                )
            prompts.append((context + continuation)[-self.max_length - 1 :])
            starts.append(len(prompts[-1]) - len(continuation))
        options = {"return_logprob": True, "logprob_start_len": starts, "top_logprobs_num": 1}
        scores = []
        for result in self._generate(prompts, {"max_new_tokens": 0}, **options):
            given, best = (result["meta_info"][f"input_{kind}_logprobs"] for kind in ("token", "top"))
            is_greedy = all(entry[1] == top[0][1] for entry, top in zip(given, best, strict=True))
            scores.append((sum(entry[0] for entry in given), is_greedy))
        return scores

    def _generate(self, prompts: list[list[int]], params: Any, **options: Any) -> list[dict[str, Any]]:
        if not prompts:
            return []
        results = self.engine.generate(None, params, prompts, lora_path=self._lora_path, **options)
        if len(results) != len(prompts):
            raise InvalidArgumentError("n must be 1. For several samples, set the task's `repeats`.")
        for reason in (result["meta_info"]["finish_reason"] for result in results):
            if reason["type"] == "abort":
                raise EngineError(f"A request was aborted, so the task has no score. {reason['message']}")
        return results


if __name__ == "__main__":
    cli_evaluate()
