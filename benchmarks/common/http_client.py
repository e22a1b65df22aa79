"""Many streaming clients in one process, which imports nothing of the engine."""

import asyncio
import json
import time

import aiohttp


def stream_all(url: str, prompts: list[list[int]], new_tokens: list[int], sampling: dict[str, float]) -> list[float]:
    """Streams a completion of each prompt, all at once. Returns the seconds to each one's first chunk."""

    async def stream(session: aiohttp.ClientSession, prompt: list[int], count: int) -> float:
        body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "temperature": 0, **sampling}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started, first, lines = time.perf_counter(), 0.0, []
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                first = first or time.perf_counter() - started
                lines.append(line)
        if json.loads(lines[-4].removeprefix(b"data: "))["usage"]["completion_tokens"] != count:
            raise RuntimeError(f"A stream ended early: {lines[-4:]}")
        return first

    async def all_at_once() -> list[float]:
        unlimited = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout()) as session:
            return await asyncio.gather(*(stream(session, *each) for each in zip(prompts, new_tokens, strict=True)))

    return asyncio.run(all_at_once())
