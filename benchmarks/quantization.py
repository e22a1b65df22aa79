"""What each quantized format saves and costs on a real checkpoint. transformers and PyTorch are the oracle."""

import argparse
import codecs
import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import jax
import numpy as np
import torch
import transformers

import jaxserve
from benchmarks.common.formats import FORMATS, write_quantized
from benchmarks.common.gguf_writer import write_gguf
from benchmarks.common.report import print_table
from jaxserve.checkpoint.open import open_source, open_tensors

GGUF_TYPES = ("Q8_0", "Q4_0")
NAMES = (*FORMATS, *(f"GGUF {kind}" for kind in GGUF_TYPES))


def text() -> str:
    """English prose that every Python has: The Zen of Python, by Tim Peters, and the language's own help on names."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    from pydoc_data.topics import topics

    return codecs.decode(this.s, "rot13") + "\n\n" + topics["naming"][:4000]


def oracle_of(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write(name: str, floats: Path, scratch: Path) -> tuple[Path, Any]:
    """The checkpoint `floats` in one of `NAMES`, and transformers' model with the dequantized weights."""
    oracle = oracle_of(floats)
    if name in FORMATS:
        settings, pack = FORMATS[name]
        weights = write_quantized(floats, path := scratch / "model", settings, lambda _, matrix: pack(matrix))
        oracle.load_state_dict({key: torch.tensor(weight) for key, weight in weights.items()}, strict=False)
    else:
        write_gguf(path := scratch / "model.gguf", oracle, lambda key: name.split()[1] if "blk" in key else "BF16")
    return path, oracle


def projection_bytes(path: Path, model: Any) -> tuple[int, int]:
    """In the file, and on the device."""
    if path.is_file():
        stored = sum(t.n_bytes for t in gguf.GGUFReader(path).tensors if "blk" in t.name and len(t.shape) > 1)
    else:
        tensors = open_tensors(open_source(path))
        stored = sum(t.nbytes for name, t in tensors.items() if "_proj." in name)
    return stored, sum(leaf.nbytes for layer in model.layers for leaf in jax.tree.leaves((layer.attention, layer.mlp)))


def _checkpoints(floats: Path, files: list[Path]) -> Iterator[tuple[str, Path, Any]]:
    yield "float32", floats, oracle_of(floats)
    for name in NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            yield name, *write(name, floats, Path(scratch))
    for file in files:
        oracle = transformers.AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32
        )
        yield file.name, file, oracle


def _fp8_cache(model: str, ids: list[int]) -> tuple[float, np.ndarray]:
    """Only the engine has a cache. Returns the perplexity and the best tokens."""
    with jaxserve.Engine(model, dtype="float32", max_total_tokens=2048, kv_cache_dtype="fp8_e4m3") as engine:
        asked: dict[str, Any] = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1}
        meta = engine.generate(None, {"max_new_tokens": 0}, ids, **asked)["meta_info"]
    best = np.array([top[0][1] for top in meta["input_top_logprobs"]])
    return np.exp(-np.mean([entry[0] for entry in meta["input_token_logprobs"]])), best


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="More files of that model. Needs accelerate.")
    arguments = parser.parse_args()
    logging.getLogger("jaxserve").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    open_tensors(source := open_source(arguments.model))
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(text())
    rows: list[list[Any]] = []
    for name, path, oracle in _checkpoints(source.folder, arguments.gguf):
        model = jaxserve.load_model(path, "float32")
        logits = torch.tensor(np.asarray(jax.jit(jaxserve.forward)(model, np.array([ids]))[0, :-1]))
        difference = (logits - oracle(torch.tensor([ids])).logits[0, :-1]).abs().max()
        logprobs = logits.log_softmax(-1)
        if not rows:
            exact = logprobs
        perplexity = (-logprobs[range(len(logprobs)), ids[1:]]).mean().exp()
        divergence = (exact.exp() * (exact - logprobs)).sum(-1).mean()
        same = (logprobs.argmax(-1) == exact.argmax(-1)).float().mean()
        sizes = (f"{size / 1e6:.1f}" for size in projection_bytes(path, model))
        rows.append([name, *sizes, f"{perplexity:.2f}", f"{divergence:.4f}", f"{same:.1%}", f"{difference:.0e}"])
    perplexity, best = _fp8_cache(arguments.model, ids)
    rows.append(
        [
            "FP8 cache",
            *rows[0][1:3],
            f"{perplexity:.2f}",
            None,
            f"{np.mean(best == exact.argmax(-1).numpy()):.1%}",
            None,
        ]
    )
    print(f"{len(ids)} tokens")
    print_table(["Format", "File, MB", "Device, MB", "Perplexity", "KL", "Same best token", "Logit difference"], rows)


if __name__ == "__main__":
    main()
