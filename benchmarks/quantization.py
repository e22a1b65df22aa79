"""What quantizing a real checkpoint saves and costs: bytes, and the change in its predictions against float32."""

import argparse
import codecs
import contextlib
import io
from typing import Any

import jax
import numpy as np

import jaxserve
from benchmarks.report import print_table

SETTINGS: dict[str, dict[str, str]] = {
    "float32": {},
    "FP8 weights": {"quantization": "fp8"},
    "int8 weights": {"quantization": "int8"},
    "FP8 cache": {"kv_cache_dtype": "fp8_e4m3"},
}


def text() -> str:
    """English prose that every Python has: The Zen of Python, by Tim Peters, and the language's own help on names."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    from pydoc_data.topics import topics

    return codecs.decode(this.s, "rot13") + "\n\n" + topics["naming"][:4000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    rows, exact = [], None
    for name, options in SETTINGS.items():
        with jaxserve.Engine(model, dtype="float32", max_total_tokens=2048, **options) as engine:
            asked: dict[str, Any] = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1}
            meta = engine.generate(text(), {"max_new_tokens": 0}, **asked)["meta_info"]
            layers = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.model.layers))
        best = np.array([top[0][1] for top in meta["input_top_logprobs"]])
        exact = best if exact is None else exact
        perplexity = np.exp(-np.mean([entry[0] for entry in meta["input_token_logprobs"]]))
        rows.append([name, layers / 1e6, f"{perplexity:.2f}", 100 * np.mean(best == exact)])
    print(f"{meta['prompt_tokens']} tokens")
    print_table(["Setting", "Layers' weights, MB", "Perplexity", "Same best token, %"], rows)


if __name__ == "__main__":
    main()
