"""Sends a million mixed requests to a server with a tiny model: `python -m tests.endurance.serving`.

It fails if an answer is wrong, if a page, thread or file handle is lost, or if the server's memory keeps growing.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import string
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import torch
import transformers

from jaxserve.client import AsyncClient
from tests.fixtures import TINY, randomized
from tests.serve.harness import ADMIN_KEY, Server
from tests.sidecar.harness import eventually
from tests.text.formats import byte_tokenizer
from tests.training.adapters import ATTENTION, save_peft

CONTEXT, CLIENTS, ADAPTERS = 64, 192, ("a", "b", "c")
FLAGS = {
    "max-running-requests": 64,
    "chunked-prefill-size": 128,
    "page-size": 4,
    "max-total-tokens": 640,
    "max-loras-per-batch": 2,
    "admin-api-key": ADMIN_KEY,
    "grpc-port": 0,
}
"""The cache is too small for a full batch, and there are more adapters than slots."""
MEMORY_SLACK = 16e6
"""What the second half of the rounds may add. In the first, the server's bounded caches fill."""


def save_models(folder):
    """Returns each adapter's transformers model, and under `None` the base."""
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    sizes = {"vocab_size": len(byte_tokenizer(folder / "base", template=template).pretrained)}
    sizes |= {"max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    (base := randomized(transformers.LlamaConfig(**TINY | sizes))).save_pretrained(folder / "base")
    return {None: base} | {name: save_peft(folder / name, base, ATTENTION, seed) for seed, name in enumerate(ADAPTERS)}


@torch.no_grad()
def known_answers(models, chance, count=64, length=6):
    """Greedy requests, with transformers' ids and logprobs. Their prompts share pages across adapters."""
    stems, known = [chance.choices(range(256), k=12) for _ in range(4)], []
    for _ in range(count):
        prompt = chance.choice(stems)[: chance.randint(1, 12)]
        for name, model in models.items():
            ids, scores = list(prompt), []
            for _ in range(length):
                best = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(2)
                ids.append(best.indices[0].item())
                scores.append(best.values.tolist())
            if np.ptp(scores, axis=1).min() > 1e-3:  # Otherwise rounding may choose the other token.
                known.append((name, prompt, ids[len(prompt) :], [first for first, _ in scores]))
    return known


class Visitor:
    """Each of `KINDS` sends one request, and checks its answer."""

    KINDS = ("known", "known", "chat", "stream", "grammar", "abort", "disconnect", "refused")

    def __init__(self, session, sidecar, known, folder, seed):
        self.session, self.sidecar, self.answers, self.folder = session, sidecar, known, folder
        self.chance = random.Random(seed)

    async def visit(self, counts, total):
        while counts.total() < total:
            kind = self.chance.choice(self.KINDS) if self.chance.random() > 1e-3 else "reload"
            counts[kind] += 1
            if await getattr(self, kind)() is False:
                counts.update({kind: -1, f"{kind}, too late": 1})

    def word(self, longest=10):
        return "".join(self.chance.choices(string.ascii_lowercase, k=self.chance.randint(1, longest)))

    def body(self, **given):
        own = {"lora_path": self.chance.choice([None, *ADAPTERS]), "max_tokens": self.chance.randint(1, 6)}
        return own | {"cache_salt": self.chance.choice([None, self.word()]), "ignore_eos": True} | given

    async def post(self, route, body, status=200):
        async with self.session.post(route, json=body) as response:
            assert response.status == status, await response.text()
            return await response.json()

    async def known(self):
        adapter, prompt, ids, logprobs = self.chance.choice(self.answers)
        body = self.body(prompt=prompt, lora_path=adapter, max_tokens=len(ids), temperature=0, logprobs=0)
        [choice] = (await self.post("/v1/completions", body | {"return_token_ids": True}))["choices"]
        assert choice["token_ids"] == ids, (body, choice)
        assert np.abs(np.subtract(choice["logprobs"]["token_logprobs"], logprobs)).max() < 1e-4, (body, choice)

    async def chat(self):
        body = self.body(messages=[{"role": "user", "content": self.word()}], n=self.chance.randint(1, 2))
        usage = (await self.post("/v1/chat/completions", body))["usage"]
        assert usage["completion_tokens"] == body["n"] * body["max_tokens"]

    async def stream(self):
        body = self.body(prompt=self.word(), stream=True, stream_options={"include_usage": True}, top_p=0.9)
        async with self.session.post("/v1/completions", json=body) as response:
            *_, last, done, _ = (await response.text()).replace("data: ", "").split("\n\n")
        assert (json.loads(last)["usage"]["completion_tokens"], done) == (body["max_tokens"], "[DONE]")

    async def grammar(self):
        """One in ten is new to the server."""
        regex = "[a-f][0-9]" + (self.word(5) if self.chance.random() < 0.1 else "")
        body = self.body(prompt=self.word(), regex=regex, max_tokens=12, ignore_eos=False)
        assert re.fullmatch(regex, (await self.post("/v1/completions", body))["choices"][0]["text"])

    def endless(self):
        params = {"max_new_tokens": CONTEXT - 16, "ignore_eos": True}
        return {"text": self.word(), "sampling_params": params, "stream": True, "rid": f"{self.chance.random()}"}

    async def abort(self):
        async with self.session.post("/generate", json=(body := self.endless())) as response:
            first = await response.content.readline()
            over_http = self.chance.random() < 0.5
            await (self.post("/abort_request", {"rid": body["rid"]}) if over_http else self.sidecar.abort(body["rid"]))
            *_, last, _, _ = (first + await response.read()).replace(b"data: ", b"").split(b"\n\n")
        ending = json.loads(last)["meta_info"]["finish_reason"]["type"]
        assert ending in ("abort", "length")
        return ending == "abort"

    async def disconnect(self):
        """While the request is read, waits or runs."""
        body = self.endless() | {"stream": self.chance.random() < 0.5}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.chance.random() / 5), self.session.post("/generate", json=body) as response:
                await response.content.readline()

    async def refused(self):
        wrong = self.chance.choice([{"prompt": "a" * 2 * CONTEXT}, {"regex": "("}, {self.word() + "_": 1}])
        await self.post("/v1/completions", self.body(**{"prompt": "a"} | wrong), 400)

    async def reload(self):
        name = self.chance.choice(ADAPTERS)
        await self.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(self.folder / name)})


async def one_round(server, known, folder, requests, number):
    own = {"headers": {"Authorization": f"Bearer {ADMIN_KEY}"}, "connector": aiohttp.TCPConnector(limit=0)}
    async with (
        aiohttp.ClientSession(server.url, **own) as session,
        AsyncClient(server.grpc_address, token=ADMIN_KEY) as rpc,
    ):
        counts = Counter()
        visitors = (Visitor(session, rpc, known, folder, f"{number} {index}") for index in range(CLIENTS))
        await asyncio.gather(*(visitor.visit(counts, requests) for visitor in visitors))
    return counts


def held_when_idle(server):
    eventually(lambda: not any(map(server.info().get, ("running_requests", "queued_requests", "pages_in_use"))))
    eventually(lambda: not server.metric("jaxserve_live_requests") and server.metric("jaxserve_open_calls") == 1)
    time.sleep(2)  # An idle engine gives freed memory back after a second.
    process = psutil.Process(server.process.pid)
    own = (memory := process.memory_info()).rss - memory.shared  # The system drops the libraries' pages as it likes.
    return {"threads": process.num_threads(), "files": process.num_fds(), "bytes": own}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=20, help="The server is measured after each, when it is idle.")
    arguments, counts, readings = parser.parse_args(), Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        known = known_answers(save_models(folder := Path(scratch)), random.Random(0))
        flags = [*(f"--{name}={value}" for name, value in FLAGS.items()), "--warmup", "--lora-paths"]
        with Server(folder / "base", folder, *flags, *(f"{name}={folder / name}" for name in ADAPTERS)) as server:
            eventually(lambda: server.http.get("/health").status_code == 200, 900)
            started = time.monotonic()
            for number in range(arguments.rounds):
                counts += asyncio.run(one_round(server, known, folder, arguments.requests // arguments.rounds, number))
                readings.append(held_when_idle(server))
                counters = {name: server.info()[name] for name in ("preemptions", "programs")}
                print(f"{counts.total():,} in {time.monotonic() - started:.0f} s", readings[-1], counters, flush=True)
                assert "Traceback" not in server.log(), server.log()
    print(dict(counts))
    early, last = readings[: (len(readings) + 1) // 2], readings[-1]
    assert counters["preemptions"] and counts["abort"] > counts["abort, too late"]
    for name, slack in {"threads": 0, "files": 0, "bytes": MEMORY_SLACK}.items():
        assert last[name] <= max(reading[name] for reading in early) + slack, f"The server holds more {name}."


if __name__ == "__main__":
    main()
