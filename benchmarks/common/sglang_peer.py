"""The workloads on SGLang, for `benchmarks.engine`. It imports no JAX, so it can run in an environment of its own."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import runners, streams
from benchmarks.common.shapes import SHAPES, config_folder
from benchmarks.common.workloads import Timer, further_workloads, workloads

_GRAPHS = {
    "cuda_graph_bs_decode": [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256],
    "cuda_graph_bs_prefill": [128, 256, 384, 512, 768, 1024, 1280],
}
"""Its default lists are longer, and take minutes to capture."""
_RUNNING = 288
"""With just 256, the last request of a batch of 256 would wait for the others."""
_FOR_HYBRIDS = {"disable_radix_cache": True, "disable_prefill_cuda_graph": True, "cuda_graph_bs_prefill": None}
"""It does not start Qwen3.5's text model otherwise."""
_V2_DEFAULTS = {"moe_layer_freq": 1, "n_group": 1, "topk_group": 1, "topk_method": "greedy", "scoring_func": "softmax"}


def as_it_reads(config: dict[str, Any]) -> dict[str, Any]:
    """SGLang renames Gemma 4's head sizes itself only in a multimodal config, which needs a processor's files."""
    if "global_head_dim" in config:
        local, whole = config["head_dim"], config["global_head_dim"]
        config = config | {"swa_head_dim": local, "swa_v_head_dim": local, "head_dim": whole, "v_head_dim": whole}
        config["swa_num_key_value_heads"] = config["num_key_value_heads"]
        config["num_key_value_heads"] = config["num_global_key_value_heads"]
    if config["model_type"] == "deepseek_v2":
        config = _V2_DEFAULTS | config
    if "quantization_config" in config:
        left = ["in_proj_a", "in_proj_b", "in_proj_ba", "conv1d", "shared_expert_gate", "lm_head"]
        usual = {"activation_scheme": "dynamic", "zero_point": True, "modules_to_not_convert": left}
        config = config | {"quantization_config": usual | config["quantization_config"]}
    return config | {"torch_dtype": "bfloat16"}


def use_weights_of_the_usual_size() -> None:
    """SGLang's dummy values are all near 0.001. Norms and layers that scale by those can leave one token like another,
    and a mixture then reads a few experts.
    """
    import torch
    from sglang.srt.model_loader import loader

    tiny = loader.initialize_dummy_weights

    def usual(model: Any) -> None:
        tiny(model)
        tensors = model.state_dict()
        heads = {tensor.data_ptr() for name, tensor in tensors.items() if name.endswith("lm_head.weight")}
        for name, tensor in tensors.items():
            if name.endswith("embed_tokens.weight") and heads - {tensor.data_ptr()}:
                tensor.normal_()  # As jaxserve's is, unless it is also the head.
            elif tensor.ndim > 1 and tensor.dtype == torch.bfloat16 and name.endswith("weight"):
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            elif tensor.dtype == torch.float8_e4m3fn:
                tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16) * 1e3 * tensor.shape[-1] ** -0.5)
            elif name.endswith(("weight_scale", "weight_scale_inv", ".scales")):
                tensor.fill_(120 if tensor.dtype == torch.uint8 else 1e-3)  # MXFP4's are exponents.
            elif name.endswith(("weight", "qzeros")) and not tensor.is_floating_point():
                tensor.view(torch.uint8).random_()
            elif name.endswith(("norm.weight", "_1.weight", "_2.weight", ".scale", "expert_scale", "layer_scalar")):
                tensor.fill_(1)

    loader.initialize_dummy_weights = usual


def main(file: Path) -> None:
    """The file says what to measure, and gets the figures."""
    import sglang

    job, figures = json.loads(file.read_text()), {}
    config, shrink = SHAPES[job["shape"]], job["shrink"]
    with config_folder(as_it_reads(config)) as folder:
        settings = {"load_format": "dummy", "skip_tokenizer_init": True, "max_running_requests": _RUNNING, **_GRAPHS}
        settings |= _FOR_HYBRIDS if "linear_num_key_heads" in config else {}
        engine = sglang.Engine(model_path=folder, **settings | job["options"])
        try:
            timer = Timer(runners.engine_generate(engine), config["vocab_size"])
            for name in job["names"]:
                measure = (workloads(shrink) | further_workloads(shrink))[name].measure
                measure(lambda lengths, counts, **sampling: timer(lengths, [min(n, 4) for n in counts], **sampling))
                figures[name] = statistics.median(measure(timer) for _ in range(job["runs"]))
                print(f"SGLang {name}: {figures[name]:.5g}", file=sys.stderr, flush=True)
            if job["options"].get("enable_return_routed_experts"):
                runners.print_distinct_experts("SGLang", engine, config, shrink)
            if job["rate"]:
                waits = streams.arrivals(engine, config["vocab_size"], job["rate"], shrink)
                figures |= engine.loop.run_until_complete(waits)
            file.write_text(json.dumps({"version": sglang.__version__, "figures": figures}))
        finally:
            engine.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
elif __name__ == "__mp_main__":  # One of the processes that SGLang starts.
    use_weights_of_the_usual_size()
