"""`Engine`'s keywords, declared once for Python and for the command line."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxserve.api import checks
from jaxserve.errors import InvalidArgumentError

if TYPE_CHECKING:
    from jaxserve.sharding.mesh import Sizes

MAX_DRAFTS = 32
MAX_DEVICES = 65_536
REASONING_PARSERS = (
    "deepseek-r1",
    "deepseek-v3",
    "gemma4",
    "glm45",
    "gpt-oss",
    "hunyuan",
    "minimax",
    "mistral",
    "qwen3",
)
_CALL_FORMATS = (
    *("deepseekv3", "deepseekv31", "deepseekv32", "hermes", "hunyuan", "interns1", "llama3", "gemma4", "glm45"),
    *("glm47", "gpt-oss", "granite", "minimax-m2", "mistral", "qwen3_coder"),
)
TOOL_CALL_PARSERS = {
    **{name: name for name in _CALL_FORMATS},
    "glm": "glm45",
    **dict.fromkeys(("qwen", "qwen25"), "hermes"),
}
"""SGLang's names, and the format that each stands for."""


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model_path: str = field(metadata={"help": "A hub id, a checkpoint's folder, or a GGUF file in either."})
    revision: str | None = _option(None, "A branch, tag or commit of the hub repository.")
    tokenizer_path: str | None = _option(None, "A hub id or folder to take the tokenizer from.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer, and work with token ids alone.")
    dtype: str = _option("auto", "float32, bfloat16 or float16. auto is bfloat16 on an accelerator, float32 on a CPU.")
    load_format: str = _option("auto", "auto, safetensors or gguf. dummy makes random weights from the config alone.")
    quantization: str | None = _option(None, "fp8 or int8 quantizes a float checkpoint while it loads.")
    kv_cache_dtype: str = _option("auto", "auto is the model's dtype. fp8_e4m3 holds the cache in 8 bits.")
    quantization_param_path: str | None = _option(None, "A JSON file of scales for an FP8 cache.")
    context_length: int | None = _option(None, "Most tokens in a request, prompt and output together.")
    chat_template: str | None = _option(None, "A Jinja template, or its path, to use instead of the checkpoint's.")
    json_model_override_args: str | None = _option(None, "A JSON object whose keys replace those of config.json.")
    mm_process_config: str | Mapping[str, Any] | None = _option(
        None, "A JSON object whose entry image has keys that replace those of the image processor's config."
    )
    reasoning_parser: str = _option("auto", f"auto follows the template. Or none, {', '.join(REASONING_PARSERS)}.")
    tool_call_parser: str = _option("auto", f"auto follows the template. Or none, {', '.join(TOOL_CALL_PARSERS)}.")
    served_model_name: str | None = _option(None, "The model's name in requests and results. model_path by default.")
    random_seed: int | None = _option(None, "Seeds the stream from which requests without a seed draw theirs.")

    mem_fraction_static: float | None = _option(None, "Share of the device's memory for weights plus cache.")
    max_total_tokens: int | None = _option(None, "Tokens that the cache holds; with dp_size, each one's.")
    max_running_requests: int | None = _option(None, "Most requests in a step. 256 on an accelerator, 64 on a CPU.")
    max_queued_requests: int | None = _option(None, "Refuse new calls while this many requests wait.")
    chunked_prefill_size: int | None = _option(
        None, "Most prompt tokens in a step. 8192 on an accelerator, 512 on a CPU."
    )
    page_size: int | None = _option(None, "Tokens in a cache page. 64 on an accelerator, 16 on a CPU.")
    max_mamba_cache_size: int | None = _option(
        None, "Recurrent states that a hybrid model keeps, for requests and as snapshots; each group's, with dp_size."
    )
    disable_radix_cache: bool = _option(False, "Do not reuse the cache of shared prefixes.")
    hicache_size: float | None = _option(None, "Gigabytes of host memory for pages that the device's cache evicts.")

    device: str | None = _option(None, "cpu, cuda or tpu, with an optional :index. JAX's first device by default.")
    kernel_backend: str = _option("auto", "auto, xla (the references) or tuned (GPU kernels, or an error).")
    disable_shared_experts_fusion: bool = _option(
        False, "Run shared experts as their own MLP, not among the routed ones."
    )
    enable_deterministic_inference: bool = _option(
        False, "Give a request the same bits whatever else runs, and the same as deterministic=True does in training."
    )

    tp_size: int = _option(1, "The number of devices, over all hosts. Heads, MLPs and the vocabulary are split.")
    ep_size: int = _option(1, "Splits the experts into this many sets of devices. It divides tp_size.")
    dp_size: int = _option(1, "Copies of the model, each on tp_size devices of its own.")
    enable_dp_attention: bool = _option(
        False, "Make dp_size groups of the tp_size devices instead, which share the experts but not their requests."
    )
    moe_a2a_backend: str = _option(
        "none", "none sends every token to every group. ragged sends it only to its experts."
    )
    nnodes: int = _option(1, "The number of hosts. Each runs the same command, with its own node_rank.")
    node_rank: int = _option(0, "This host's number. Rank 0 takes the requests.")
    dist_init_addr: str | None = _option(None, "host:port of rank 0, where the hosts meet.")
    dist_timeout: int = _option(600, "Seconds to wait for all hosts to start.")

    speculative_algorithm: str | None = _option(None, "Drafts tokens with NEXTN, EAGLE, EAGLE3, DFLASH or NGRAM.")
    speculative_draft_model_path: str | None = _option(None, "The draft's hub id or folder. NEXTN needs none.")
    speculative_draft_model_revision: str | None = _option(None, "A branch, tag or commit of the draft's repository.")
    speculative_num_steps: int | None = _option(None, "The most drafts in a round. 3, or all of a DFLASH block.")
    speculative_eagle_topk: int | None = _option(None, "1, since drafts are chains.")
    speculative_num_draft_tokens: int | None = _option(None, "Tokens verified in a round: one more than are drafted.")
    speculative_max_batch_size: int | None = _option(
        None, "Drafting pauses while more requests run in a group. By default the engine decides."
    )

    lora_paths: Sequence[str] | Mapping[str, str] | None = _option(None, "Adapters to load, each as path or name=path.")
    enable_lora: bool = _option(False, "Keep shared experts apart, so that adapters loaded later may change them.")
    max_loras_per_batch: int = _option(4, "Adapters that can run in one step. Requests for others wait.")
    max_lora_rank: int | None = _option(None, "Refuse adapters of a higher rank.")

    log_level: str | None = _option(None, "Level of the `jaxserve` logger: debug, info, warning, error or critical.")

    def __post_init__(self) -> None:
        put = vars(self).__setitem__
        for name in (
            *("model_path", "revision", "tokenizer_path", "chat_template", "served_model_name", "device"),
            *("dist_init_addr", "quantization", "quantization_param_path"),
            *("speculative_algorithm", "speculative_draft_model_path", "speculative_draft_model_revision"),
        ):
            if not isinstance(getattr(self, name), str | None):
                raise checks.refuse(name, getattr(self, name), "a string")
        for name in (
            *("context_length", "max_total_tokens", "max_running_requests", "max_queued_requests"),
            *("chunked_prefill_size", "page_size", "max_mamba_cache_size"),
            *("ep_size", "nnodes", "dist_timeout"),
            *("speculative_eagle_topk", "speculative_num_draft_tokens", "speculative_max_batch_size"),
            *("max_loras_per_batch", "max_lora_rank"),
        ):
            if getattr(self, name) is not None:
                put(name, checks.integer(name, getattr(self, name), 1))
        for name in ("tp_size", "dp_size"):
            put(name, checks.integer(name, getattr(self, name), 1, MAX_DEVICES))
        if self.random_seed is not None:
            put("random_seed", checks.integer("random_seed", self.random_seed, -(2**63), 2**64 - 1))
        if self.mem_fraction_static is not None:
            put("mem_fraction_static", checks.number("mem_fraction_static", self.mem_fraction_static, 0, 1, above=True))
        for spec in dataclasses.fields(self):
            if isinstance(spec.default, bool):
                put(spec.name, checks.flag(spec.name, getattr(self, spec.name)))
        checks.choice("load_format", self.load_format, ("auto", "safetensors", "gguf", "dummy"))
        checks.choice("kernel_backend", self.kernel_backend, ("auto", "xla", "tuned"))
        if self.log_level is not None:
            checks.choice("log_level", str(self.log_level).lower(), ("debug", "info", "warning", "error", "critical"))
        checks.choice("reasoning_parser", self.reasoning_parser, ("auto", "none", *REASONING_PARSERS))
        checks.choice("tool_call_parser", self.tool_call_parser, ("auto", "none", *TOOL_CALL_PARSERS))
        for name in ("tokenizer_path", "chat_template", "reasoning_parser", "tool_call_parser"):
            if self.skip_tokenizer_init and getattr(self, name) not in (getattr(EngineOptions, name), "none"):
                raise InvalidArgumentError(f"{name} has no use with skip_tokenizer_init=True. Leave one of them out.")

        checks.choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8_e4m3"))
        if self.quantization_param_path is not None and (self.kv_cache_dtype == "auto" or self.load_format == "dummy"):
            raise InvalidArgumentError(
                "quantization_param_path needs kv_cache_dtype='fp8_e4m3' and real weights. Pass those, or leave it out."
            )
        put("mm_process_config", self.mm_process_config and json.dumps({"image": self.image_settings}))
        self._check_parallelism()
        self._check_speculation()
        if self.lora_paths is not None:
            put("lora_paths", _named_paths(self.lora_paths))

    @property
    def sizes(self) -> "Sizes":
        from jaxserve.sharding.mesh import Sizes  # Not above, where `--help` would wait for JAX.

        return Sizes(self.tp_size, self.ep_size, self.dp_size // self.replicas)

    @property
    def replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def image_settings(self) -> dict[str, Any]:
        given = self.mm_process_config or {"image": {}}
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            match json.loads(given if isinstance(given, str) else json.dumps(given)):
                case {"image": dict(settings), **others} if not others:
                    return settings
        raise checks.refuse("mm_process_config", given, 'a JSON object such as {"image": {"max_pixels": 1000000}}')

    @property
    def arrangement(self) -> tuple[bool, bool]:
        """Whether shared experts are fused with the routed ones, and whether the cache is FP8."""
        apart = self.disable_shared_experts_fusion or self.enable_lora or self.lora_paths
        return not apart, self.kv_cache_dtype != "auto"

    def _check_parallelism(self) -> None:
        self.sizes.checked()
        object.__setattr__(self, "node_rank", checks.integer("node_rank", self.node_rank, 0, self.nnodes - 1))
        if self.enable_dp_attention and self.dp_size == 1:
            raise InvalidArgumentError("enable_dp_attention needs a dp_size above 1. Pass that, or leave it out.")
        if self.replicas > 1 and self.nnodes > 1:
            raise InvalidArgumentError("With nnodes above 1, dp_size needs enable_dp_attention. Or serve on each host.")
        checks.choice("moe_a2a_backend", self.moe_a2a_backend, ("none", "ragged"))
        if self.hicache_size is not None:
            vars(self)["hicache_size"] = checks.number("hicache_size", self.hicache_size, 0, 10**6) or None
        for name, off in (("disable_radix_cache", False), ("enable_dp_attention", False), ("nnodes", 1)):
            if self.hicache_size and getattr(self, name) != off:
                raise InvalidArgumentError(f"hicache_size does not work with {name}. Leave one of them out.")
        for name in ("max_running_requests", "chunked_prefill_size") if self.enable_dp_attention else ():
            if (getattr(self, name) or self.dp_size) < self.dp_size:
                raise checks.refuse(
                    name, getattr(self, name), f"at least dp_size ({self.dp_size}), among which it is shared"
                )
        if self.enable_deterministic_inference and self.tp_size > 1:
            raise InvalidArgumentError(
                "enable_deterministic_inference does not work with tp_size above 1. Leave it out."
            )
        if self.tp_size % self.nnodes:
            raise checks.refuse(
                "nnodes", self.nnodes, f"a divisor of tp_size ({self.tp_size}), which counts all hosts' devices"
            )
        if self.nnodes == 1:
            for name in ("dist_init_addr", "dist_timeout"):
                if getattr(self, name) != getattr(EngineOptions, name):
                    raise InvalidArgumentError(f"{name} has no use with nnodes=1. Leave it out, or set nnodes.")
        elif not (port := re.fullmatch(r"\S+:(\d{1,5})", self.dist_init_addr or "")) or not 0 < int(port[1]) < 2**16:
            raise checks.refuse("dist_init_addr", self.dist_init_addr, "the host:port of rank 0 when nnodes is above 1")

    def _check_speculation(self) -> None:
        """Also fills in the number of steps, if the number of tokens gives it."""
        algorithm = self.speculative_algorithm and self.speculative_algorithm.upper()
        unused = {None: "speculative_", "NGRAM": "speculative_draft_model_"}.get(algorithm)
        for name, value in vars(self).items():
            if unused and name.startswith(unused) and value is not None:
                raise InvalidArgumentError(f"{name} has no use with speculative_algorithm={algorithm!r}. Leave it out.")
        if algorithm is None:
            return
        checks.choice("speculative_algorithm", algorithm, ("NEXTN", "EAGLE", "EAGLE3", "DFLASH", "NGRAM"))
        if self.speculative_eagle_topk not in (None, 1):
            raise checks.refuse(
                "speculative_eagle_topk", self.speculative_eagle_topk, "1: drafts are chains, not trees"
            )
        steps, verified = self.speculative_num_steps, self.speculative_num_draft_tokens
        if steps is None and verified is not None:
            steps = checks.integer("speculative_num_draft_tokens", verified, 2, MAX_DRAFTS + 1) - 1
        if steps is not None and verified not in (
            None,
            checks.integer("speculative_num_steps", steps, 1, MAX_DRAFTS) + 1,
        ):
            expected = f"{steps + 1}, one more than speculative_num_steps: drafts are chains, not trees"
            raise checks.refuse("speculative_num_draft_tokens", verified, expected)
        vars(self).update(speculative_algorithm=algorithm, speculative_num_steps=steps)

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "EngineOptions":
        own = [spec.name for spec in dataclasses.fields(cls)]
        given = {}
        keywords = {name: v.tolist() if isinstance(v, np.ndarray | np.generic) else v for name, v in keywords.items()}
        if (groups := keywords.get("attn_dp_size")) is not None:  # SGLang's newer name for these two.
            alias = {"dp_size": checks.integer("attn_dp_size", groups, 1), "enable_dp_attention": groups > 1}
            if any(keywords.get(name) not in (None, value) for name, value in alias.items()):
                raise InvalidArgumentError("attn_dp_size contradicts dp_size or enable_dp_attention. Pass it alone.")
            if checks.integer("tp_size", keywords.get("tp_size") or 1, 1) % groups:
                raise checks.refuse("attn_dp_size", groups, "a divisor of tp_size, which is the number of devices")
            keywords = {**keywords, **alias, "attn_dp_size": None}
        if (slots := keywords.get("max_device_loras")) is not None:
            if keywords.get("max_loras_per_batch") not in (None, checks.integer("max_device_loras", slots, 1)):
                raise InvalidArgumentError("max_device_loras contradicts max_loras_per_batch. Pass only one.")
            keywords = {**keywords, "max_loras_per_batch": slots, "max_device_loras": None}
        if keywords.get("reasoning_parser", "auto") is None:  # As in SGLang.
            keywords = {**keywords, "reasoning_parser": "none"}
        for name, value in keywords.items():
            if name not in own and name not in FIXED_OPTIONS:
                raise checks.unknown("Engine option", name, own)
            if value is None or (name == "chunked_prefill_size" and value == -1):
                continue
            if name in own:
                given[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
                continue
            accepted, reason = FIXED_OPTIONS[name]
            if value not in accepted:
                raise InvalidArgumentError(f"{name}={value!r} is not supported: {reason}. Leave it out.")
        if "model_path" not in given:
            raise InvalidArgumentError("model_path is missing. Pass a hub id or a checkpoint's folder.")
        return cls(**given)


def _named_paths(paths: object) -> dict[str, str]:
    entries = (
        [paths] if isinstance(paths, str | os.PathLike) else paths.items() if isinstance(paths, Mapping) else paths
    )
    named: dict[str, str] = {}
    for entry in entries if isinstance(entries, Collection) else [None]:
        if isinstance(entry, str | os.PathLike):
            name, _, path = os.fspath(entry).partition("=")
            entry = (name, path or name)
        match entry:
            case (str(name), str() | os.PathLike() as path) if name not in named:
                named[name] = os.fspath(path)
            case _:
                raise checks.refuse("lora_paths", paths, "paths, name=path strings or a dict, with no name twice")
    return named


FIXED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "trust_remote_code": ((True, False), "it is a boolean, and either way no code from a checkpoint is run"),
    "attn_dp_size": ((), "it is read as dp_size with enable_dp_attention"),
    "tokenizer_mode": (("auto",), "the checkpoint's files choose the tokenizer"),
    "max_device_loras": ((), "it is read as max_loras_per_batch"),
    "enable_return_hidden_states": ((True, False), "it is a boolean, and either way any request may ask for them"),
    "is_embedding": ((True, False), "it is a boolean, and either way encode works on every model"),
}
"""SGLang's keywords that select nothing here: the values that describe what jaxserve does anyway, and why
others fail.
"""
