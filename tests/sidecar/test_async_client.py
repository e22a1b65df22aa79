"""`AsyncClient` gives what `Client` gives."""

import asyncio
import json

import grpc
import pytest

from jaxserve.client import AsyncClient, Client, Completion, request
from tests.fixtures import greedy
from tests.serve.harness import HELLO, KEY, THOUGHT, WEATHER
from tests.sidecar.harness import ENDLESS, job_file, texts_of


def test_it_has_every_method():
    assert {name for name in dir(Client) if name[0] != "_"} == {name for name in dir(AsyncClient) if name[0] != "_"}


def test_live_calls_and_jobs(web):
    async def requests():
        for prompt in ("a", ""):
            yield request(prompt, greedy(2))

    async def calls(blocking):
        async with AsyncClient(web.grpc_address, token=KEY) as client:
            assert (await client.wait_until_ready()).generates
            tools = {"tools": [{"type": "function", "function": WEATHER}], "parallel_tool_calls": True}
            [whole] = await client.generate(HELLO, greedy(9), **tools)
            [joined] = Completion.join([piece async for piece in client.stream(HELLO, greedy(9), **tools)])
            for sample in (whole, joined):
                assert (sample.reasoning_content, sample.content) == (THOUGHT, "")
                assert [json.loads(call["function"]["arguments"]) for call in sample.tool_calls] == [{"city": "Oslo"}]

            outcomes = {item: outcome async for item, outcome in client.generate_many(requests())}
            assert outcomes[0][0].text == blocking.generate("a", greedy(2))[0].text and "empty" in outcomes[1].message
            assert await client.embed(["a"], dimensions=4) == blocking.embed(["a"], dimensions=4)
            with pytest.raises(grpc.RpcError, match="cross-encoder"):
                await client.rerank("a", ["b"])

            job = await client.submit_job(job_file(3, name="async"))
            rows = [row async for row, _ in client.results(job.job_id, follow=True)]
            assert len(texts_of(rows)) == (await client.get_job(job.job_id)).finished_rows == 3
            await client.delete_job((await client.cancel_job(job.job_id)).job_id)
            assert job.job_id not in [each.job_id for each in await client.list_jobs()]

            stream = client.stream("a", ENDLESS)
            await anext(stream)
            await stream.aclose()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.generate("a", ENDLESS), 0.1)
            web.assert_becomes_idle()

    with Client(web.grpc_address, token=KEY) as blocking:
        asyncio.run(calls(blocking))
