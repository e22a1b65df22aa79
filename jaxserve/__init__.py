"""jaxserve: SGLang's model runtime rebuilt on JAX. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxserve.errors import (
    AbortedError,
    CheckpointError,
    EngineError,
    InvalidArgumentError,
    JaxserveError,
    QueueFullError,
)

if TYPE_CHECKING:
    from jaxserve.api.sampling_params import SamplingParams
    from jaxserve.checkpoint.load import load_model
    from jaxserve.checkpoint.lora.peft import load_lora, save_lora
    from jaxserve.checkpoint.save import save_model
    from jaxserve.engine.engine import Engine
    from jaxserve.engine.memory_plan import plan_memory
    from jaxserve.training.distil import draft_loss
    from jaxserve.training.drafts import init_draft, save_draft
    from jaxserve.training.forward import forward, token_logprobs
    from jaxserve.training.loop import train
    from jaxserve.training.lora import init_lora

__version__ = "0.1.0"
__all__ = [
    "AbortedError",
    "CheckpointError",
    "Engine",
    "EngineError",
    "InvalidArgumentError",
    "JaxserveError",
    "QueueFullError",
    "SamplingParams",
    "draft_loss",
    "forward",
    "init_draft",
    "init_lora",
    "load_lora",
    "load_model",
    "plan_memory",
    "save_draft",
    "save_lora",
    "save_model",
    "token_logprobs",
    "train",
]

# Imported on first use, so that `--help` and a bad flag do not wait for JAX.
_LAZY = {
    "Engine": "jaxserve.engine.engine",
    "SamplingParams": "jaxserve.api.sampling_params",
    "forward": "jaxserve.training.forward",
    "token_logprobs": "jaxserve.training.forward",
    "init_lora": "jaxserve.training.lora",
    "train": "jaxserve.training.loop",
    "init_draft": "jaxserve.training.drafts",
    "save_draft": "jaxserve.training.drafts",
    "draft_loss": "jaxserve.training.distil",
    "load_lora": "jaxserve.checkpoint.lora.peft",
    "save_lora": "jaxserve.checkpoint.lora.peft",
    "save_model": "jaxserve.checkpoint.save",
    "load_model": "jaxserve.checkpoint.load",
    "plan_memory": "jaxserve.engine.memory_plan",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
