"""Write the logits beside this file: EAGLE's and DFlash's by their authors' code, and EAGLE-3's by two trainers'.

Install eagle-llm 1.2.1, specforge 0.2.0 and dflash 0.1.0 with `--no-deps`, since only their model files are used, and
speculators 0.9.0. Then, from the repository's root, with the names of some drafts or of none:

    TORCHDYNAMO_DISABLE=1 python -m tests.models.stored.drafts.make

Each file holds the target's greedy text and, for every start of it that holds the prompt, the draft's greedy chain
with the logits of each step. The weights follow from their names and shapes, which are stored too.
"""

import copy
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


def chained(*parts):
    return functools.partial(drafts.chained_logits, *parts)


def eagle(config, target):
    skip_init("eagle", "eagle.model")
    from eagle.model.cnets import Model

    settings = SimpleNamespace(**config, rope_scaling=None, pretraining_tp=1, hidden_act="silu")
    model = Model(settings)
    return model, chained(target, lambda hidden: hidden[-1], lambda ids, states: model(states, ids), target.lm_head)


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

    return model, chained(target, begin, step, model.compute_logits)


def speculator(config, target):
    """Its training pass runs a whole chain. That keeps a window where it was at the first step, which serving does not,
    so a draft with one is run layer by layer.
    """
    sys.modules["hs_connectors"] = mock.MagicMock()  # Moves training data.
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    settings = Eagle3SpeculatorConfig(**config)
    settings.transformer_layer_config._attn_implementation = "eager"
    model, states = Eagle3DraftModel(settings), config.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])

    def joined(hidden):
        return torch.cat([hidden[state] for state in states], -1)

    def step(ids, states):
        x, length = torch.cat((model.embed_tokens(ids), states), -1), ids.shape[1]
        rope, far = model.rotary_emb(x, torch.arange(length)[None]), torch.full((length, length), -torch.inf)
        for index, layer in enumerate(model.layers):
            window = model.sliding_window if index in model.sliding_window_indices else length
            x = layer(x, attention_mask=drafts.causal_mask(length) + far.tril(-window), position_embeddings=rope)
        return x

    @torch.no_grad()
    def whole_chain(tokens, chain):
        ids, logits = torch.tensor([[*tokens[1:], *chain]]), []
        features = joined(target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states)
        features = torch.nn.functional.pad(features, (0, 0, 0, len(chain)))
        with model.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(tokens) - 2].numpy())):
            model(features, ids, torch.zeros_like(ids), ttt_steps=len(chain) + 1)
        return np.stack(logits)

    if not model.uses_sliding_window_attn:
        return model, whole_chain
    return model, chained(target, lambda all: model.fc(joined(all)), step, lambda x: model.lm_head(model.norm(x)))


def dflash(config, target):
    skip_init("dflash")
    from dflash import model as theirs

    model = getattr(theirs, config["architectures"][0])(transformers.Qwen3Config(**config))

    @torch.no_grad()
    def block(tokens, chain):
        """A block has one guess fewer than a chain, so the last one is given twice."""
        hidden = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        ids = torch.tensor([[tokens[-1], *[model.mask_token_id] * (model.block_size - 1)]])
        hidden = model(
            position_ids=torch.arange(len(tokens) - 1 + model.block_size)[None],
            noise_embedding=theirs._raw_input_embeddings(
                target, ids, config["dflash_config"].get("input_embedding_scale", 1)
            ),
            target_hidden=theirs.extract_context_feature(hidden, model.target_layer_ids),
        )[:, 1:]
        logits = model.compute_logits(hidden, target.lm_head)[0]
        if isinstance(model, theirs.DFlash2DraftModel):
            with mock.patch.object(torch, "argmax", wraps=torch.argmax) as argmax:
                _, [candidates], _ = model.propose(hidden, ids[:, 0], target.lm_head, 0)
            scores = torch.cat([call.args[0] for call in argmax.call_args_list])
            logits = torch.full_like(logits, -torch.inf).scatter(1, candidates, scores)
        return torch.cat((logits, logits[-1:])).numpy()[: len(chain) + 1]

    return model, block


def main():
    target = drafts.llama_target()
    text = drafts.continued(target)
    makers = {"eagle": eagle, "eagle3": eagle3, "speculator": speculator, "dflash": dflash, "dflash2": dflash}
    for name in sys.argv[1:] or drafts.STORED_CONFIGS:
        config = drafts.STORED_CONFIGS[name]
        model, oracle = makers[name.partition("-")[0]](copy.deepcopy(config), target)
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        model.eval().load_state_dict(drafts.stored_weights(shapes, target))
        ids = model.t2d.nonzero()[:, 0].numpy() if "t2d" in shapes else np.arange(target.config.vocab_size)
        pair = drafts.Pair({}, target, text, oracle, ids)
        starts = [text[:length] for length in range(len(drafts.PROMPT), len(text) + 1)]
        chains = [pair.greedy_chain(tokens) for tokens in starts]
        logits = list(map(pair.oracle_logits, starts, chains))
        stored = {"text": text, "chains": chains, "logits": logits, "target_ids": ids, "shapes": json.dumps(shapes)}
        np.savez_compressed(drafts.STORED / f"{name}.npz", **stored)


if __name__ == "__main__":
    main()
