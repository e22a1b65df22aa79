"""Sound inputs for each target, from which the fuzzer starts."""

import io
import json
import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers

from benchmarks.common.gguf_writer import write_gguf
from tests.fixtures import randomized
from tests.fuzz.targets import FORMATS
from tests.models import derived
from tests.text.formats import WRITERS


def _saved(tensors, **options):
    torch.save(tensors, file := io.BytesIO(), **options)
    return file.getvalue()


def seeds_of(name, folder):
    tensors = {"a": torch.ones(2, 3), "b.c": torch.zeros(1, dtype=torch.bfloat16)}
    if name == "safetensors":
        return [safetensors.torch.save(tensors)]
    if name == "pickle":
        return [_saved(tensors), _saved(tensors, _use_new_zipfile_serialization=False)]
    if name == "gguf":
        sizes = {"vocab_size": 4, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
        write_gguf(folder / "seed", randomized(transformers.LlamaConfig(**sizes, num_hidden_layers=1)), lambda _: "F16")
        return [(folder / "seed").read_bytes()]
    if name == "config":
        named = ((family, derived.config_of(family).to_dict()) for family in derived.SETTINGS)
        return [json.dumps(own | {"architectures": [f"{family}ForCausalLM"]}).encode() + b"\0" for family, own in named]
    if name == "batch":
        chat = {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "n": 2, "stop": ["b"]}
        rows = [
            chat,
            {"custom_id": 1, "url": "/v1/responses", "body": {"input": "a"}},
            {"prompt": [1, 2], "logprobs": 1},
        ]
        return [
            "\n".join(map(json.dumps, rows)).encode(),
            json.dumps(rows).encode(),
            b'id;prompt;top_p\r\n1;"a";0,5\r\n',
        ]
    call = [("get", {"text": "a", "count": 1, "more": [{"b": None}]})]
    return [bytes([list(FORMATS).index(family), 7]) + write(call).encode() for family, write in WRITERS.items()]


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    for number, seed in enumerate(seeds_of(name, folder)):
        (folder / f"seed-{number}").write_bytes(seed)
