"""What a draft gains at batch 1, on prompts that it has not seen."""

import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import jaxserve
from jaxserve.progress import progress_bar
from jaxserve.train_draft.work import Ids

_LOOP = 8
"""An answer loops if a run of so many tokens comes twice. That is easy to guess, and would flatter a draft."""


class Figures(NamedTuple):
    prompts: int
    looping: int
    """They are left out, unless all loop."""
    rounds: int
    tokens_per_round: float
    plain_tokens_per_second: float
    tokens_per_second: float

    def report(self) -> str:
        counted = self.prompts - self.looping
        which = f"the {counted} whose answers do not loop" if counted else "all, though every answer loops"
        return (
            f"Of {self.prompts} held-out prompts, on {which}:\n"
            f"{self.tokens_per_round:.2f} tokens a round, in the {self.rounds:,} rounds that had drafts.\n"
            f"{self.tokens_per_second / self.plain_tokens_per_second:.2f} times the speed at batch 1: "
            f"{self.tokens_per_second:,.1f} tokens a second, against {self.plain_tokens_per_second:,.1f}."
        )


def measure(keywords: dict[str, Any], draft: Path, drafts: int, prompts: list[Ids], tokens: int) -> Figures:
    print("Timing the model without the draft, and with it.", file=sys.stderr)
    speculation = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(draft)}
    plain = _answers(keywords, prompts, tokens)
    drafted = _answers(keywords | speculation | {"speculative_num_steps": drafts}, prompts, tokens)
    loops = [
        _loops(one["output_ids"]) or _loops(other["output_ids"]) for one, other in zip(plain, drafted, strict=True)
    ]
    counted = [number for number, looping in enumerate(loops) if not looping or all(loops)]
    without, own = ([results[number]["meta_info"] for number in counted] for results in (plain, drafted))
    rounds = sum(meta["spec_verify_ct"] for meta in own)
    given = sum(meta["spec_verify_ct"] * meta["spec_accept_length"] for meta in own)
    return Figures(len(prompts), sum(loops), rounds, given / max(rounds, 1), _speed(without), _speed(own))


def _answers(keywords: dict[str, Any], prompts: list[Ids], tokens: int) -> list[Any]:
    """Greedy ones, each from a run in which nothing was compiled."""
    params, results = {"temperature": 0, "max_new_tokens": tokens}, list[Any]()
    with (
        jaxserve.Engine(**keywords, max_running_requests=1, chunked_prefill_size=128) as engine,
        progress_bar(len(prompts), "Timing") as bar,
    ):
        while len(results) < len(prompts):
            engine.flush_cache()
            before = engine.get_server_info()
            result = engine.generate(None, params, prompts[len(results)][tokens - before["context_length"] :])
            while (after := engine.get_server_info())["programs_pending"]:
                time.sleep(0.05)
            if after["programs"] == before["programs"]:
                results.append(result)
                bar.update()
    return results


def _loops(ids: Ids) -> bool:
    runs = [tuple(ids[start : start + _LOOP]) for start in range(len(ids) - _LOOP + 1)]
    return len(set(runs)) < len(runs)


def _speed(metas: list[Any]) -> float:
    return sum(meta["completion_tokens"] for meta in metas) / sum(meta["e2e_latency"] for meta in metas)
