"""The text that a model writes for its draft to learn from."""

import functools
import itertools
import random
import sys
from typing import Any

from jaxserve.errors import InvalidArgumentError
from jaxserve.progress import progress_bar
from jaxserve.train_draft.prompts import Reader
from jaxserve.train_draft.work import Ids, Plan, Work


def prompts_for(engine: Any, reader: Reader, given: list[Ids] | None, plan: Plan, work: Work) -> tuple[list[Ids], ...]:
    """Those to train on, and those that are held out."""
    most = 16 if plan.on_cpu else 64
    if given is None:
        print("Writing prompts.", file=sys.stderr)
        asked = _in_parts("prompts", plan.answers + most, plan, work, functools.partial(_ask, engine, reader, plan))
        if len(given := list(map(list, dict.fromkeys(tuple(ids) for ids in asked if ids)))) < 2:
            raise InvalidArgumentError("The model wrote no two different prompts. Give it some with --prompts.")
    shuffled, held = random.Random(plan.seed).sample(given, len(given)), min(most, max(len(given) // 5, 1))
    return shuffled[held:], shuffled[:held]


def answers_to(engine: Any, prompts: list[Ids], plan: Plan, work: Work) -> list[tuple[Ids, Ids]]:
    """Each prompt with an answer. If there are too few, each has several."""
    context = engine.get_server_info()["context_length"]

    def answer(numbers: range) -> list[Ids]:
        own = [prompts[number % len(prompts)][plan.length - context :] for number in numbers]
        room = [plan.length - min(len(prompt), plan.length // 2) for prompt in own]
        params = [_sampling(plan, number, 0.6, tokens) for number, tokens in zip(numbers, room, strict=True)]
        return [result["output_ids"] for result in engine.generate(None, params, own)]

    print(f"Writing {plan.answers:,} answers to {min(len(prompts), plan.answers):,} prompts.", file=sys.stderr)
    return list(zip(itertools.cycle(prompts), _in_parts("answers", plan.answers, plan, work, answer), strict=False))


def _ask(engine: Any, reader: Reader, plan: Plan, numbers: range) -> list[Ids]:
    """A model that is given the start of a user's turn writes what a user might. Empty where it writes nothing."""
    opening, params = reader.opening(), [_sampling(plan, ~number, 1, plan.length // 6) for number in numbers]
    results = engine.generate(None, params, [opening] * len(numbers))
    return [reader.of_text(text) if (text := result["text"].strip()) else [] for result in results]


def _sampling(plan: Plan, number: int, temperature: float, tokens: int) -> dict[str, Any]:
    return {"temperature": temperature, "max_new_tokens": tokens, "seed": plan.seed << 31 | number % 2**31}


def _in_parts(name: str, count: int, plan: Plan, work: Work, write: Any) -> list[Ids]:
    size, written = 64 if plan.on_cpu else 4096, list[Ids]()
    with progress_bar(count, name.capitalize()) as bar:
        for start in range(0, count, size):
            numbers = range(start, min(start + size, count))
            written += work.kept(f"{name}-{start}", functools.partial(write, numbers))
            bar.update(len(numbers))
    return written
