"""jaxserve and its peers behind the one `Generate` signature."""

import base64
from typing import Any

import numpy as np

from benchmarks.common.shapes import config_folder
from benchmarks.common.workloads import Generate


def dummy_engine(config: dict[str, Any], **options: Any) -> Any:
    import jaxserve

    with config_folder(config) as folder:
        return jaxserve.Engine(folder, load_format="dummy", skip_tokenizer_init=True, **options)


def engine_generate(engine: Any) -> Generate:
    """For jaxserve's engine or for SGLang's."""

    def generate(prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
        options = {"return_logprob": bool(sampling.pop("return_logprob", False))}
        params = [{"temperature": 0, **sampling, "max_new_tokens": count, "ignore_eos": True} for count in new_tokens]
        results = engine.generate(input_ids=prompts, sampling_params=params, **options)
        if [result["meta_info"]["completion_tokens"] for result in results] != new_tokens:
            raise RuntimeError(f"Requests ended early: {[r['meta_info']['finish_reason'] for r in results][:3]}")

    return generate


def print_distinct_experts(name: str, engine: Any, config: dict[str, Any], shrink: int) -> None:
    """How many each layer uses in the last step of `decode-64`. Lopsided routing would flatter the times."""
    prompts = np.random.default_rng(0).integers(0, config["vocab_size"], (64, 896 // shrink)).tolist()
    params, last = {"temperature": 0, "max_new_tokens": 256 // shrink + 1, "ignore_eos": True}, []
    for result in engine.generate(input_ids=prompts, sampling_params=params, return_routed_experts=True):
        if isinstance(chosen := result["meta_info"]["routed_experts"], str):  # SGLang's form.
            shape = (-1, config["num_hidden_layers"], config["num_experts_per_tok"])
            chosen = np.frombuffer(base64.b64decode(chosen), np.int32).reshape(shape)
        last.append(chosen[-1])
    counts = [len(np.unique(layer)) for layer in np.stack(last, axis=1) if layer.max() > 0]
    print(f"{name}, distinct experts a layer at batch 64: {counts}", flush=True)


def transformers_generate(model: Any) -> Generate:
    """One left-padded batch, run until its longest output is done."""
    import torch

    def generate(prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        mask = torch.tensor(
            [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device
        )
        settings = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
        out = model.generate(
            ids, attention_mask=mask, max_new_tokens=max(new_tokens), eos_token_id=None, pad_token_id=0, **settings
        )
        if out.cpu().shape[1] != width + max(new_tokens):
            raise RuntimeError("transformers ended early")

    return generate
