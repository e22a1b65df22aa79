"""BERT-base and Gemma 3's vision tower with random weights, beside their limits and beside transformers."""

import argparse
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.common.limits import FLOPS_PER_SECOND
from benchmarks.common.report import print_table
from benchmarks.common.runners import dummy_engine

type Config = dict[str, Any]
type Work = Callable[[], object]

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
BERT = dict(zip(_SIZES, (768, 3072, 12, 12), strict=True)) | {"architectures": ["BertModel"], "vocab_size": 30522}
VISION = dict(zip(_SIZES, (1152, 4304, 27, 16), strict=True)) | {"image_size": 896, "patch_size": 14}
TINY = dict(zip(_SIZES, (64, 128, 2, 2), strict=True))
TEXTS, IMAGES, PEER_BATCH = 4096, 8, 256


def limit_seconds(config: Config, lengths: list[int]) -> float:
    """The products of every layer, attention included, at the sustained rate."""
    hidden, width, layers, _ = (config[key] for key in _SIZES)
    each = sum(2 * n * (4 * hidden**2 + 2 * hidden * width) + 4 * n * n * hidden for n in lengths)
    return layers * each / FLOPS_PER_SECOND


def median_seconds(name: str, work: Work, runs: int) -> float:
    """The first run compiles, and is left out."""
    times = []
    for _ in range(runs + 1):
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
        del result  # Freeing millions of floats is not part of the call.
    print(f"{name}: {', '.join(f'{seconds:.4f}' for seconds in times)} s", file=sys.stderr, flush=True)
    return statistics.median(times[1:])


def our_bert(config: Config, texts: list[list[int]], options: dict[str, Any]) -> Work:
    encoder = dummy_engine(config, **options)

    def work() -> object:
        results = encoder.encode(input_ids=texts)
        if len(results) != len(texts) or any(result["embedding"] is None for result in results):
            raise RuntimeError("Some texts have no embedding")
        return results

    return work


def our_vision(config: Config, pixels: np.ndarray) -> Work:
    import jax
    import jax.numpy as jnp

    from jaxserve.checkpoint.mapping.weights import randomize_weights
    from jaxserve.kernels.ops import choose_ops
    from jaxserve.models.config import Settings
    from jaxserve.models.vision.siglip import SiglipTower
    from jaxserve.sharding.mesh import Layout, Sizes

    device = jax.devices()[0]
    tower = SiglipTower.from_config(Settings(config), jnp.float32 if device.platform == "cpu" else jnp.bfloat16)
    randomize_weights(tower, Layout.of(Sizes(), [device]))
    ops = choose_ops(tower.kernel_needs, device)
    print(f"{device.device_kind}, {tower.dtype}, kernels {ops.report(tower.kernel_needs)}", flush=True)
    weights, structure = jax.tree.flatten(tower)
    images = jax.device_put(pixels.astype(tower.dtype), device)
    options = ops.compiler_options(len(pixels) * tower.positions.shape[0])
    run = jax.jit(lambda weights, images: structure.unflatten(weights)(images, ops), compiler_options=options)
    if not np.isfinite(np.asarray(run(weights, images), np.float32)).all():
        raise RuntimeError("The tower's output is not finite")
    return lambda: run(weights, images).block_until_ready()


@contextmanager
def _peer_device() -> Iterator[Any]:
    """Makes tensors on the GPU if there is one, and gives the type to use there."""
    import torch

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield torch.bfloat16 if torch.cuda.is_available() else torch.float32


def _forward_only(model: Any, batches: list[dict[str, Any]]) -> Work:
    import torch

    @torch.inference_mode()
    def work() -> object:
        for batch in batches:
            hidden = model(**batch).last_hidden_state
        return hidden[0, 0, 0].item()  # Waits for the device.

    return work


def their_bert(config: Config, texts: list[list[int]]) -> Work:
    """At its best: sorted by length, already padded and on the device, and with no pooling or read-back."""
    import torch
    import transformers

    ordered, batches = sorted(texts, key=len), []
    with _peer_device() as dtype:
        model = transformers.BertModel(transformers.BertConfig(**config), add_pooling_layer=False).to(dtype).eval()
        for start in range(0, len(ordered), PEER_BATCH):
            batch = ordered[start : start + PEER_BATCH]
            ids = torch.tensor([text + [-1] * (len(batch[-1]) - len(text)) for text in batch])
            batches.append({"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()})
    return _forward_only(model, batches)


def their_vision(config: Config, pixels: np.ndarray) -> Work:
    import torch
    import transformers

    with _peer_device() as dtype:
        settings = transformers.SiglipVisionConfig(**config, vision_use_head=False)
        model = transformers.SiglipVisionModel(settings).to(dtype).eval()
        images = torch.tensor(pixels).to(dtype).permute(0, 3, 1, 2).contiguous()
    return _forward_only(model, [{"pixel_values": images}])


def _measure(name: str, ours: Work, theirs: Callable[[], Work], arguments: argparse.Namespace) -> list[float | None]:
    from benchmarks.hotspots import print_hotspots

    seconds = median_seconds(f"jaxserve {name}", ours, arguments.runs)
    if arguments.profile:
        print(f"\n{name}, one call")
        print_hotspots(ours, 1)
    return [seconds, None if arguments.no_peer else median_seconds(f"transformers {name}", theirs(), arguments.runs)]


def bert_row(arguments: argparse.Namespace) -> list[Any]:
    config, count = (BERT | TINY, 64) if arguments.shrink else (BERT, TEXTS)
    random = np.random.default_rng(0)
    lengths = random.integers(16, 257, count).tolist()
    texts = [random.integers(0, config["vocab_size"], length).tolist() for length in lengths]
    work = our_bert(config, texts, arguments.options)
    ours, theirs = _measure("bert", work, lambda: their_bert(config, texts), arguments)
    figures = (ours, limit_seconds(config, lengths), theirs)
    return [f"BERT, {count:,} texts", "texts/s", *(seconds and count / seconds for seconds in figures)]


def vision_row(arguments: argparse.Namespace) -> list[Any]:
    config = VISION | TINY | {"image_size": 112} if arguments.shrink else VISION
    size = config["image_size"]
    pixels = np.random.default_rng(0).random((IMAGES, size, size, 3), np.float32) * 2 - 1
    ours, theirs = _measure("vision", our_vision(config, pixels), lambda: their_vision(config, pixels), arguments)
    figures = (ours, limit_seconds(config, [(size // config["patch_size"]) ** 2] * IMAGES), theirs)
    return [
        f"Vision tower, {IMAGES} images",
        "ms an image",
        *(seconds and 1e3 * seconds / IMAGES for seconds in figures),
    ]


def main() -> None:
    every = {"bert": bert_row, "vision": vision_row}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=every, default=list(every), help="The rows to measure.")
    parser.add_argument("--runs", type=int, default=3, help="Each figure is the median of this many.")
    parser.add_argument("--profile", action="store_true", help="Also print where jaxserve's GPU time goes.")
    parser.add_argument("--no-peer", action="store_true", help="Leave transformers out.")
    parser.add_argument("--shrink", action="store_true", help="Tiny models and inputs, for a dry run.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords for BERT, as a JSON object.")
    arguments = parser.parse_args()
    # The models are small enough for both frameworks to share the GPU, which saves starting a process for each.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.4")

    rows = []
    for name in arguments.only:
        try:
            rows.append(every[name](arguments))
        except Exception:  # The other row is still worth having.
            traceback.print_exc()
    print_table(["Workload", "Unit", "jaxserve", "H100 limit", "transformers"], rows)
    sys.exit(len(rows) < len(arguments.only))


if __name__ == "__main__":
    main()
