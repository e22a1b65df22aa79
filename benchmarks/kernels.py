"""The tuned kernels beside their limits and their peers, on a GPU. A peer that is not installed is reported as such."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jax
import torch

from benchmarks.common import kernel_peers as peers
from benchmarks.common.kernel_cases import (
    LAUNCHES,
    AbsorbedCase,
    AttentionCase,
    DeltaCase,
    ExpandedCase,
    ExpertsCase,
    GatedCase,
    MatmulCase,
    QuantizedCase,
    compile_launches,
    launch_arguments,
    limit_microseconds,
    microseconds,
    time_launches,
)
from benchmarks.common.report import figure, print_table
from benchmarks.hotspots import print_hotspots
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import Tuning

_GQA_PEERS = {"FlashInfer": peers.flashinfer_gqa, "cuDNN, not paged": peers.cudnn_unpaged}
_QWEN3 = {"routed": 128, "choices": 8, "shared": 0, "width": 768}
_EXPERTS: dict[str, dict[str, Any]] = {
    "qwen3": _QWEN3,
    "qwen3-fp8": _QWEN3 | {"kind": "fp8"},
    "gpt-oss": {"kind": "mxfp4", "routed": 32, "choices": 4, "shared": 0, "hidden": 2880, "width": 2880},
}
CASES: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "gqa-decode": ("paged_attention", AttentionCase([2048] * 64), _GQA_PEERS),
    "gqa-prefill": ("paged_attention", AttentionCase([4096] * 4, new=4096), _GQA_PEERS),
    **{
        f"mla-decode-{heads}": (
            "absorbed_attention",
            AbsorbedCase([4096] * 64, group=heads),
            {"FlashInfer": peers.flashinfer_mla},
        )
        for heads in (16, 128)
    },
    "mla-prefill-16": ("expanded_attention", ExpandedCase([4096] * 4, new=4096, group=16), {}),
    **{
        f"grouped-{rows}": ("experts", MatmulCase(rows), {"torch._grouped_mm": peers.torch_grouped_mm})
        for rows in (384, 24_576)
    },
    "gated-256": ("dense", GatedCase(256), {"cuBLAS, without the SiLU": peers.torch_product_alone}),
    **{f"delta-{rows}x{new}": ("delta_net", DeltaCase(rows, new), {}) for rows, new in ((1, 1), (64, 1), (1, 8192))},
    **{
        f"block-fp8-{rows}": ("quantized_dense", QuantizedCase("fp8", 128, rows, ((16_384, 4096),)), {})
        for rows in (16, 4096)
    },
    **{
        f"{name}-experts-{tokens}": ("experts", ExpertsCase(tokens, **sizes), {})
        for name, sizes in _EXPERTS.items()
        for tokens in (1, 64, 4096)
    },
}


def time_peer(build: Callable[[Any], Callable[[], object]], case: Any) -> float | str:
    try:
        launch = build(case)
        return microseconds(lambda: [launch() for _ in range(LAUNCHES)], lambda _: torch.cuda.synchronize())
    except (ImportError, RuntimeError) as error:
        return f"not run ({str(error).splitlines()[0][:60]})"


def print_kernels(program: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    print_hotspots(lambda: jax.block_until_ready(program(*arguments)), LAUNCHES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--profile", action="store_true", help="Also give each op's kernels, without the host's time.")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")  # PyTorch shares the GPU.
    device = jax.devices()[0]
    rows, programs, tuning = [], dict[str, Any](), Tuning.for_device(device)
    for name in arguments.only:
        op, case, rivals = CASES[name]
        ops = Ops((op,), tuning)
        ours = time_launches(programs.setdefault(name, compile_launches(case, ops)), case, ops)
        theirs = "; ".join(f"{rival} {figure(time_peer(build, case))}" for rival, build in rivals.items())
        rows.append([name, ours, case.flops / ours / 1e6, limit_microseconds(case), theirs])
    print(device.device_kind)
    print_table(["Kernel", "µs", "TFLOP/s", "H100 limit, µs", "Peers, µs"], rows)
    for name in programs if arguments.profile else ():  # Last, since the profiler slows all later launches.
        op, case, _ = CASES[name]
        print(f"\n{name}")
        print_kernels(programs[name], jax.block_until_ready(launch_arguments(case, Ops((op,), tuning))))


if __name__ == "__main__":
    main()
