"""Stores a checkpoint of the current format version: `python -m tests.checkpoint.stored.make`.

Run it once for each new version. The older folders stay as they are, since users still hold such checkpoints.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from jaxserve import convert
from jaxserve.checkpoint.io.orbax import FORMAT_VERSION
from tests.fixtures import TINY, oracle_logits, random_prompts, randomized

if __name__ == "__main__":
    output = Path(__file__).parent / f"version_{FORMAT_VERSION}"
    config = transformers.LlamaConfig(**TINY | {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8})
    [ids] = random_prompts([8])
    with tempfile.TemporaryDirectory() as folder:
        randomized(config).to(torch.bfloat16).save_pretrained(folder)
        oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        convert.main(["--model", folder, "--output", str(output)])
    np.savez(output.with_suffix(".npz"), ids=ids, logits=oracle_logits(oracle, ids))
