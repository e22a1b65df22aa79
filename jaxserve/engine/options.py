"""`Engine`'s keywords, declared once for Python and for the command line."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxserve.engine import checks
from jaxserve.errors import InvalidArgumentError


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model_path: str = field(metadata={"help": "A hub id, or a folder with config.json and safetensors files."})
    revision: str | None = _option(None, "A branch, tag or commit of the hub repository.")
    tokenizer_path: str | None = _option(None, "A hub id or folder to take the tokenizer from.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer, and work with token ids alone.")
    dtype: str = _option("auto", "float32, bfloat16 or float16. auto is bfloat16 on an accelerator, float32 on a CPU.")
    load_format: str = _option("auto", "auto reads safetensors. dummy makes random weights from config.json alone.")
    context_length: int | None = _option(None, "Most tokens in a request, prompt and output together.")
    chat_template: str | None = _option(None, "A Jinja template, or its path, to use instead of the checkpoint's.")
    json_model_override_args: str | None = _option(None, "A JSON object whose keys replace those of config.json.")
    random_seed: int | None = _option(None, "Seeds the stream from which requests without a seed draw theirs.")

    mem_fraction_static: float | None = _option(None, "Share of the device's memory for weights plus cache.")
    max_total_tokens: int | None = _option(None, "Tokens that the cache holds, over all requests.")
    max_running_requests: int | None = _option(None, "Most requests in a step. 256 on an accelerator, 64 on a CPU.")
    max_queued_requests: int | None = _option(None, "Refuse new calls while this many requests wait.")
    chunked_prefill_size: int | None = _option(
        None, "Most prompt tokens in a step. 8192 on an accelerator, 512 on a CPU."
    )
    page_size: int | None = _option(None, "Tokens in a cache page. 64 on an accelerator, 16 on a CPU.")
    disable_radix_cache: bool = _option(False, "Do not reuse the cache of shared prefixes.")

    device: str | None = _option(None, "cpu, cuda or tpu, with an optional :index. JAX's first device by default.")
    kernel_backend: str = _option("auto", "auto, xla (the references) or tuned (GPU kernels, or an error).")
    disable_shared_experts_fusion: bool = _option(
        False, "Run shared experts as their own MLP, not among the routed ones."
    )
    log_level: str | None = _option(None, "Level of the `jaxserve` logger: debug, info, warning, error or critical.")

    def __post_init__(self) -> None:
        for name in ("model_path", "revision", "tokenizer_path", "chat_template", "device"):
            if not isinstance(getattr(self, name), str | None):
                raise checks.refuse(name, getattr(self, name), "a string")
        for name in (
            "context_length",
            "max_total_tokens",
            "max_running_requests",
            "max_queued_requests",
            "chunked_prefill_size",
            "page_size",
        ):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checks.integer(name, getattr(self, name), 1))
        if self.random_seed is not None:
            object.__setattr__(
                self, "random_seed", checks.integer("random_seed", self.random_seed, -(2**63), 2**64 - 1)
            )
        if self.mem_fraction_static is not None:
            checks.number("mem_fraction_static", self.mem_fraction_static, 0, 1, above=True)
        checks.flag("skip_tokenizer_init", self.skip_tokenizer_init)
        checks.flag("disable_radix_cache", self.disable_radix_cache)
        checks.flag("disable_shared_experts_fusion", self.disable_shared_experts_fusion)
        checks.choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        checks.choice("kernel_backend", self.kernel_backend, ("auto", "xla", "tuned"))
        if self.log_level is not None:
            checks.choice("log_level", str(self.log_level).lower(), ("debug", "info", "warning", "error", "critical"))
        for name in ("tokenizer_path", "chat_template"):
            if self.skip_tokenizer_init and getattr(self, name) is not None:
                raise InvalidArgumentError(f"{name} has no use with skip_tokenizer_init=True. Leave one of them out.")

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> "EngineOptions":
        own = [spec.name for spec in dataclasses.fields(cls)]
        given = {}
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


_ONE_DEVICE = "this version runs on one device"
_NO_DRAFTS = "this version has no speculative decoding"
_NO_ADAPTERS = "this version has no LoRA adapters"
_NO_QUANTIZATION = "this version has no quantized weights or caches"

FIXED_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "trust_remote_code": ((True, False), "it is a boolean, and either way no code from a checkpoint is run"),
    "tokenizer_mode": (("auto",), "tokenizer.json is always used"),
    **dict.fromkeys(("tp_size", "ep_size", "dp_size", "attn_dp_size", "nnodes"), ((1,), _ONE_DEVICE)),
    "node_rank": ((0,), _ONE_DEVICE),
    "enable_dp_attention": ((False,), _ONE_DEVICE),
    "dist_init_addr": ((), _ONE_DEVICE),
    **dict.fromkeys(("quantization", "quantization_param_path"), ((), _NO_QUANTIZATION)),
    "kv_cache_dtype": (("auto",), _NO_QUANTIZATION),
    **dict.fromkeys(
        ("speculative_algorithm", "speculative_draft_model_path", "speculative_num_steps"), ((), _NO_DRAFTS)
    ),
    **dict.fromkeys(("lora_paths", "max_loras_per_batch", "max_lora_rank", "max_device_loras"), ((), _NO_ADAPTERS)),
    "enable_lora": ((False,), _NO_ADAPTERS),
    "enable_return_hidden_states": ((False,), "this version returns no hidden states"),
    "is_embedding": ((False,), "this version has no embedding models"),
    "reasoning_parser": ((), "this version does not separate reasoning from the answer"),
}
"""SGLang's keywords that select nothing here: the values that describe what jaxserve does anyway, and why
others fail.
"""
