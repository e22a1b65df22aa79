"""Write the logits beside this file: EAGLE's by its authors' code, and EAGLE-3's by SpecForge's.

Install eagle-llm 1.2.1 and specforge 0.2.0 with `--no-deps`, since only their model files are used. Then, from the
repository's root:

    TORCHDYNAMO_DISABLE=1 python -m tests.models.stored.eagle.make

Each file holds the target's greedy text and, for every start of it that holds the prompt, the draft's greedy chain
with the logits of each step. The weights follow from their names and shapes, which are stored too.
"""

import functools
import importlib.util
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers

from tests.models import drafts


def skip_init(*packages):
    """Registers packages without running an `__init__` that imports the training stack."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def eagle(config, target):
    skip_init("eagle", "eagle.model")
    from eagle.model.cnets import Model

    settings = SimpleNamespace(**config, rope_scaling=None, pretraining_tp=1, hidden_act="silu")
    model = Model(settings)
    return model, lambda hidden: hidden[-1], lambda ids, states: model(states, ids), target.lm_head


def eagle3(config, target):
    skip_init("specforge", "specforge.modeling", "specforge.modeling.draft")
    sys.modules["specforge.distributed"] = mock.Mock()  # Sequence parallelism, for training.
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    model, layers = LlamaForCausalLMEagle3(transformers.LlamaConfig(**config)), target.config.num_hidden_layers
    outputs = config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids", [1, layers // 2 - 1, layers - 4])

    def begin(hidden):  # transformers puts the embeddings first.
        return model.project_hidden_states(torch.cat([hidden[layer + 1] for layer in outputs], -1))

    def step(ids, states):
        length = ids.shape[1]
        positions = torch.arange(length)[None]
        return model.backbone(
            model.embed_input_ids(ids), states, None, drafts.causal_mask(length), positions, None, False
        )

    return model, begin, step, model.compute_logits


def main():
    target = drafts.llama_target()
    text = drafts.continued(target)
    for name, config in drafts.EAGLE_CONFIGS.items():
        model, *parts = (eagle if name == "eagle" else eagle3)(config, target)
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        model.eval().load_state_dict(drafts.eagle_weights(shapes, target))
        ids = np.arange(config["vocab_size"]) if name == "eagle" else model.t2d.nonzero()[:, 0].numpy()
        pair = drafts.Pair({}, target, text, functools.partial(drafts.chained_logits, target, *parts), ids)
        starts = [text[:length] for length in range(len(drafts.PROMPT), len(text) + 1)]
        chains = [pair.greedy_chain(tokens) for tokens in starts]
        logits = list(map(pair.oracle_logits, starts, chains))
        stored = {"text": text, "chains": chains, "logits": logits, "target_ids": ids, "shapes": json.dumps(shapes)}
        np.savez_compressed(drafts.STORED / f"{name}.npz", **stored)


if __name__ == "__main__":
    main()
