"""The public `Engine`."""

import asyncio
import logging
import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine import checks, scoring
from jaxserve.engine.calls import Stream
from jaxserve.engine.encoder import Encoder
from jaxserve.engine.follower import follow
from jaxserve.engine.generator import Generator
from jaxserve.engine.intake import Prompts
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.startup import start
from jaxserve.engine.updates import Updates
from jaxserve.errors import InvalidArgumentError
from jaxserve.sharding.hosts import Cluster, Hosts


class Engine:
    """Serves one model in this process, on one worker thread. Any thread or event loop may call it.

    `model_path` is a hub id or a folder. The keywords are listed in docs/python.md and by
    `python -m jaxserve.generate --help`.

    With a `node_rank` above 0 the constructor never returns. It runs rank 0's steps until that engine shuts down, and
    then raises `SystemExit(0)`, so every host can run the same script.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        options = EngineOptions.parse({"model_path": model_path, **keywords})
        if options.log_level is not None:
            _set_log_level(options.log_level)
        self._served = _serve(options)
        self._open = True

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        input_embeds: Any = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Continues a text or a list of ids, or several of either.

        Returns `{"text", "output_ids", "meta_info"}`; for several prompts or `n` > 1, a list of them ordered by prompt,
        then sample; with `stream=True`, an iterator of cumulative ones. `sampling_params` and the options, which
        docs/python.md lists, each take one value, or one for each prompt. `image_data` is a prompt's image or images;
        for several prompts, a list with an entry for each. `input_embeds` `[tokens, hidden]` stands in for a prompt.
        """
        options |= {"sampling_params": sampling_params, "image_data": image_data}
        return self._run(self._generator("generate").intake.plain(prompt, input_ids, input_embeds), stream, options)

    def chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`generate` for one conversation of OpenAI-style messages, or a list of them.

        It runs to the end by default.
        """
        options |= {"sampling_params": sampling_params}
        return self._run(self._generator("chat").intake.chat(messages, tools, chat_template_kwargs), stream, options)

    async def async_generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        input_embeds: Any = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`generate` for an event loop. Read a stream with `async for`. Cancelling the task aborts the requests."""
        options |= {"sampling_params": sampling_params, "image_data": image_data}
        return await self._async_run(
            self._generator("generate").intake.plain(prompt, input_ids, input_embeds), stream, options
        )

    async def async_chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`chat` for an event loop."""
        options |= {"sampling_params": sampling_params}
        return await self._async_run(
            self._generator("chat").intake.chat(messages, tools, chat_template_kwargs), stream, options
        )

    def encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`{"embedding", "meta_info"}` for a text or a list of ids; for several, a list of them.

        An encoder pools as its sentence-transformers files say. A decoder gives its last token's state, normalised.
        """
        return self._served.encode(prompt, input_ids, **options)

    async def async_encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`encode` for an event loop."""
        return await asyncio.to_thread(self.encode, prompt, input_ids, **options)

    def rerank(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """A cross-encoder's `{"score", "embedding", "meta_info"}` for a `[query, passage]` pair, or a list of them."""
        return self._served.rerank(prompt, input_ids, **options)

    async def async_rerank(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """`rerank` for an event loop."""
        return await asyncio.to_thread(self.rerank, prompt, input_ids, **options)

    def score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> list[list[float]]:
        """For each item, the probability of each label as the next token after the query and that item.

        Both are texts, or both ids. `apply_softmax` makes an item's probabilities add up to 1.
        `options` are those of `generate` that change the input, with `priority` and `rid`.
        """
        apply_softmax, size = checks.flag("apply_softmax", apply_softmax), self._generator("score").vocab_size
        results = self.generate(**scoring.as_generate(query, items, label_token_ids, item_first, options, size))
        return scoring.probabilities(results, apply_softmax)

    async def async_score(
        self,
        query: Any,
        items: Any,
        label_token_ids: Any,
        apply_softmax: bool = False,
        item_first: bool = False,
        **options: Any,
    ) -> list[list[float]]:
        """`score` for an event loop."""
        apply_softmax, size = checks.flag("apply_softmax", apply_softmax), self._generator("score").vocab_size
        results = await self.async_generate(
            **scoring.as_generate(query, items, label_token_ids, item_first, options, size)
        )
        return scoring.probabilities(results, apply_softmax)

    def abort(self, rid: str) -> None:
        """Ends with `abort` every sample of this request, or the one with this id. Does nothing if it has ended."""
        if not isinstance(rid, str):
            raise checks.refuse("rid", rid, "a string")
        self._generator("abort").worker.abort(rid)

    def update_weights_from_tensor(
        self, named_tensors: Any, *, draft: bool = False, weight_version: str | None = None
    ) -> tuple[bool, str]:
        """Serves a copy of a module's weights, or of some `(checkpoint name, array)` pairs. `draft` is for its pairs.

        Earlier requests finish on the old weights, and later ones wait. A failure raises, and changes nothing.
        """
        version = self._updates("update_weights_from_tensor").from_tensors(named_tensors, draft, weight_version)
        return True, f"The weights are at version {version}."

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        revision: str | None = None,
        draft: bool = False,
        weight_version: str | None = None,
    ) -> tuple[bool, str]:
        """`update_weights_from_tensor` for a checkpoint of the same shapes and formats."""
        version = self._updates("update_weights_from_disk").from_disk(model_path, revision, draft, weight_version)
        return True, f"The weights are at version {version}."

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter, for requests that pass its name as `lora_path`. It replaces one of that name."""
        self._updates("load_lora_adapter").load_adapter(lora_name, lora_path)

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: Any, config_dict: Mapping[str, Any] | None = None
    ) -> None:
        """The same for a copy of what `init_lora` gave, or for PEFT's tensors with their config."""
        self._updates("load_lora_adapter_from_tensors").load_adapter(lora_name, tensors, config_dict)

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Requests that have it already finish with it."""
        self._generator("unload_lora_adapter").adapters.unload(lora_name)

    def release_memory_occupation(self) -> None:
        """Frees the cache's memory once running requests have ended. The weights stay, as `model`."""
        self._updates("release_memory_occupation").release()

    def resume_memory_occupation(self) -> None:
        self._updates("resume_memory_occupation").resume()

    def flush_cache(self) -> None:
        """Empties the prefix cache. Running requests go on, and add nothing more to it."""
        if isinstance(self._served, Generator):
            self._served.worker.run(self._served.worker.groups.flush)

    def warmup(self) -> dict[str, Any]:
        """Compiles every program, so that no later request waits for one. Returns their count and the seconds taken."""
        return self._served.warmup()

    def get_server_info(self) -> dict[str, Any]:
        """The options as resolved, the kernels chosen, and counters. Never waits for the worker."""
        return self._served.info()

    def shutdown(self) -> None:
        """Ends running requests with `abort`, and frees the device's memory. Calling it again does nothing."""
        self._served.shutdown()
        self._open = False

    @property
    def model(self) -> Any:
        """The Flax module being served, for `jaxserve.forward`.

        Each read gives a new module over the served arrays, so assigning to it changes nothing here. Do not donate
        them.
        """
        return self._served.model

    @property
    def draft_model(self) -> Any:
        """As `model`, for NextN's or EAGLE's draft; else None."""
        return self._served.module(draft=True) if isinstance(self._served, Generator) else None

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None with `skip_tokenizer_init`."""
        return self._served.tokenizer

    @property
    def tokenizer_manager(self) -> SimpleNamespace:
        """Where SGLang scripts look for `tokenizer` and `context_len`."""
        return SimpleNamespace(tokenizer=self.tokenizer, context_len=self.get_server_info()["context_length"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        info = self.get_server_info()
        state = f"{info['dtype']} on {info['device_kind']}" if self._open else "shut down"
        return f"<Engine {info['model_path']}: {state}, context {info['context_length']}>"

    def _generator(self, method: str) -> Generator:
        if not isinstance(self._served, Generator):
            raise InvalidArgumentError(
                f"{method} needs a model that generates, and this is an encoder. Call encode or rerank."
            )
        return self._served

    def _updates(self, method: str) -> Updates:
        return self._generator(method).updates

    def _run(self, prompts: Prompts, stream: bool, options: Mapping[str, Any]) -> Any:
        generator = self._generator("generate")
        call = generator.submit(generator.prepare(prompts, stream, options))
        return Stream(call) if call.streams else call.results(call.wait())

    async def _async_run(self, prompts: Prompts, stream: bool, options: Mapping[str, Any]) -> Any:
        generator = self._generator("generate")
        # Tokenizing must not block the loop.
        call = generator.submit(await asyncio.to_thread(generator.prepare, prompts, stream, options))
        return Stream(call) if call.streams else call.results(await call.async_wait())


def _serve(options: EngineOptions) -> Generator | Encoder:
    hosts = Hosts()
    if options.dist_init_addr is not None:
        hosts = Cluster(options.nnodes, options.node_rank, options.dist_init_addr, options.dist_timeout)
    try:
        checkpoint = Checkpoint(
            options.model_path, options.revision, options.json_model_override_args, options.quantization
        )
        if checkpoint.is_encoder:
            return Encoder(checkpoint, options)
        started = start(checkpoint, options, hosts)
        if not hosts.rank:
            return Generator(started, options, hosts)
        follow(started.runner, hosts)
    except BaseException as error:
        hosts.leave(error)
        raise
    hosts.leave()
    raise SystemExit(0)


def _set_log_level(level: str) -> None:
    logger = logging.getLogger("jaxserve")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
